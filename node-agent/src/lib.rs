//! The node agent: publishes the node's cards, gives each container its pool and its card, and
//! checks from outside that limits hold.
//!
//! A running container needs nothing more of it.

#![deny(unsafe_code)]

#[path = "inventory/selection.rs"]
mod allotment;
#[path = "policy/audit.rs"]
mod audit;
#[path = "host/driver.rs"]
pub mod driver;
#[path = "inventory/driver_test.rs"]
mod driver_trial;
#[path = "inventory/health/watcher.rs"]
mod health;
pub mod host;
#[path = "edits/injector.rs"]
mod injection;
#[path = "host/installation.rs"]
mod installation;
#[path = "host/ledger_volume.rs"]
mod ledger_volume;
#[path = "host/libraries.rs"]
mod libraries;
pub mod messages;
#[path = "status/metrics.rs"]
mod metrics;
#[path = "inventory/foreign_plugins.rs"]
mod neighbours;
#[path = "readiness.rs"]
mod offer;
#[path = "node.rs"]
mod own_node;
#[path = "allocations/resize.rs"]
mod placements;
#[path = "host/pool_files.rs"]
pub mod pool_files;
mod processes;
#[path = "allocations/manager.rs"]
mod provider;
#[path = "allocations/recovery.rs"]
mod recovery;
#[path = "status/gpu_node.rs"]
mod report;
#[path = "host/reexec.rs"]
mod restart;
#[path = "host/self_test.rs"]
pub mod self_test;
#[path = "frontends/device_plugin.rs"]
mod standby;
#[path = "state_dir/ownership.rs"]
mod state_folder;
#[path = "allocations/checkpoint.rs"]
mod store;
#[path = "allocations/gc.rs"]
mod sweep;

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use kube::{Api, Client, Config, runtime::watcher};
use tokio::{
    sync::{oneshot, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tranche_api::names::SCHEDULER;
use tranche_core::Share;
use tranche_device_plugin::Kubelet;
use tranche_runtime::{Events, watch_objects};

use crate::{
    allotment::{CardName, Choice},
    host::Host,
    own_node::OwnNode,
    provider::Pools,
    report::{Finding, Reporter, Unready},
    standby::Standby,
};
pub use crate::{
    health::newcomers::SUBCOMMAND as LIST_CARDS,
    libraries::{Libraries, python_variables},
};

/// How often a node that cannot be used is looked at again.
const RETRY: Duration = Duration::from_secs(5);
/// How long pods may still be bound after the node is closed, and the longest that those are waited for.
const DRAIN: Duration = Duration::from_secs(2);
const LONGEST_DRAIN: Duration = Duration::from_secs(15);
/// The kubelet uses this folder whatever its own is.
const PLUGIN_FOLDER: &str = "/var/lib/kubelet/device-plugins";

/// What becomes of memory that can move between the host and a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ManagedMemory {
    /// Charge it in full, wherever it is
    #[default]
    Charged,
    /// Do not count it
    Exempt,
}

/// The options of `tranche node`. Paths are the node's own.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// This node's name
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    /// This node's address, where its kubelet listens
    #[arg(long, env = "NODE_IP")]
    node_ip: IpAddr,
    /// Where the node's root folder is mounted
    #[arg(long, default_value = "/host")]
    host_root: PathBuf,
    /// Where pools and libraries are kept; it must be mounted at the same path
    #[arg(long, default_value = "/var/lib/tranche")]
    state_dir: PathBuf,
    /// The kubelet's folder [default: the usual places]
    #[arg(long)]
    kubelet_dir: Option<PathBuf>,
    /// The folder under which the NVIDIA driver is installed [default: the usual places]
    #[arg(long)]
    driver_root: Option<PathBuf>,
    /// How cards and driver reach a container
    #[arg(long, value_enum, default_value_t)]
    injection: injection::Choice,
    /// A card to share, by its index or UUID; may be repeated [default: all]
    #[arg(long = "card", value_name = "CARD", value_parser = CardName::parse)]
    cards: Vec<CardName>,
    /// What to keep back on each card, as an amount or a fraction
    #[arg(long, default_value = "0", value_parser = Share::parse_bound)]
    reserve: Share,
    /// Whether managed (unified) memory counts against limits
    #[arg(long, value_enum, default_value_t)]
    managed_memory: ManagedMemory,
    /// Whether a pod that stays over its booking is deleted, or only reported
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    evict: bool,
    /// Where /metrics, /livez and /readyz are served
    #[arg(long, default_value = "0.0.0.0:8080")]
    health_address: SocketAddr,
}

impl Options {
    fn choice(&self) -> Choice {
        let cards = Some(self.cards.clone()).filter(|cards| !cards.is_empty());
        Choice {
            cards,
            reserve: self.reserve,
            reserve_by_card: Vec::new(),
        }
    }
}

/// Runs until `stop`. Containers get the `libraries`.
pub async fn run(
    options: Options,
    libraries: Libraries,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let config = Config::infer().await.context("cannot reach Kubernetes")?;
    let client = Client::try_from(config.clone())?;
    let (reporter, node) = (
        Reporter::new(client.clone(), &options.node_name),
        watch::Sender::new(None),
    );
    let (provider, slices) = Default::default();
    let agent = Agent {
        options,
        libraries,
        config,
        client,
        reporter,
        node,
        provider,
        slices,
    };
    let Agent {
        options,
        client,
        reporter,
        node,
        ..
    } = &agent;
    let close = async {
        let (mut stop, mut restart) = (pin!(stop), reporter.restart.subscribe());
        let start_afresh = async {
            let why = restart
                .wait_for(Option::is_some)
                .await?
                .clone()
                .context("no reason")?;
            agent.close(why).await;
            restart::replace_process()
        };
        tokio::select! {
            biased;
            () = &mut stop => {}
            result = start_afresh => return result.map(|never| match never {}),
            () = state_folder::until_deleted(&options.state_dir) => {
                let message = format!("{} has been deleted", options.state_dir.display());
                agent.close(Unready { reason: "StateUnusable", message: message.clone() }).await;
                bail!("{message}, and is made again as the agent's container restarts");
            }
        }
        agent
            .close(Unready {
                reason: "AgentStopped",
                message: "the node's agent has been told to stop".into(),
            })
            .await;
        Ok(())
    };
    let pass_on_readiness = async {
        let mut node = node.subscribe();
        loop {
            if let Some(node) = &*node.borrow_and_update() {
                reporter.found_node(node.readiness.clone());
            }
            let _ = node.changed().await;
        }
    };
    tokio::select! {
        never = pass_on_readiness => never,
        never = OwnNode::follow(client.clone(), &options.node_name, node) => match never {},
        never = agent.work() => match never {},
        never = reporter.publish() => match never {},
        result = reporter.serve_status(options.health_address) => result,
        result = close => result,
    }
}

struct Agent {
    options: Options,
    libraries: Libraries,
    config: Config,
    client: Client,
    reporter: Reporter,
    node: watch::Sender<Option<OwnNode>>,
    provider: Arc<Standby>,
    /// How many to advertise.
    slices: watch::Sender<u64>,
}

impl Agent {
    async fn work(&self) -> Infallible {
        let (set_connected, connected) = watch::channel(false);
        let (register, kubelet) = oneshot::channel();
        let plugin = async {
            let Ok(kubelet) = kubelet.await else {
                return std::future::pending().await;
            };
            let (provider, slices) = (self.provider.clone(), self.slices.subscribe());
            let folder = PLUGIN_FOLDER.as_ref();
            tranche_device_plugin::serve(folder, kubelet, provider, slices, &set_connected).await
        };
        tokio::select! {
            never = plugin => never,
            never = self.share_cards(register, connected) => never,
        }
    }

    /// The plugin starts when `register` is sent the kubelet.
    async fn share_cards(
        &self,
        register: oneshot::Sender<Kubelet>,
        connected: watch::Receiver<bool>,
    ) -> Infallible {
        let Self {
            options,
            client,
            reporter,
            ..
        } = self;
        let (pools, kubelet) = self.wait_until_usable(register).await;
        let events = Events::new(client.clone(), "tranche.dev/node", &options.node_name);
        let own = format!(
            "spec.nodeName={},spec.schedulerName={SCHEDULER}",
            options.node_name
        );
        // A page is all in memory at once.
        let own = watcher::Config::default().fields(&own).page_size(10);
        let placements = watch_objects(Api::all(client.clone()), own, |change| {
            pools.pod_changed(change)
        });
        let let_go = async {
            let mut node = self.node.subscribe();
            loop {
                if let Some(why) = node
                    .borrow_and_update()
                    .as_ref()
                    .and_then(|it| it.hands_off.clone())
                {
                    // The work may be over before the next start can see it.
                    health::memory::forget(&options.state_dir);
                    reporter.start_afresh(why);
                }
                let _ = node.changed().await;
            }
        };
        tokio::select! {
            never = placements => never,
            never = let_go => never,
            never = offer::run(&pools, self.node.subscribe(), &kubelet, options, reporter, connected) => never,
            never = sweep::run(&pools, &kubelet) => never,
            never = health::run(pools.clone(), &events, options, reporter) => never,
            never = audit::run(pools.clone(), client.clone(), &events, &kubelet, options, reporter) => never,
        }
    }

    /// It holds the driver only for moments until then, and has the plugin stand by for any pods.
    async fn wait_until_usable(&self, register: oneshot::Sender<Kubelet>) -> (Arc<Pools>, Kubelet) {
        let (mut node, mut register) = (self.node.subscribe(), Some(register));
        loop {
            let Some(latest) = node.borrow_and_update().clone() else {
                let _ = node.changed().await;
                continue;
            };
            let kubelet = self.find_kubelet(&latest);
            let why = match (latest.hands_off, kubelet.clone()) {
                (Some(why), _) => {
                    health::memory::forget(&self.options.state_dir);
                    why
                }
                (None, Err(why)) => why,
                (None, Ok(kubelet)) => match self.set_up(latest.runtime, &kubelet).await {
                    Ok(pools) => {
                        let _ = self.provider.pools.set(pools.clone());
                        if let Some(register) = register {
                            let _ = register.send(kubelet.clone());
                        }
                        return (pools, kubelet);
                    }
                    Err(why) => why,
                },
            };
            self.provider.why.lock().clone_from(&why.message);
            self.reporter.found(Finding {
                offer: None,
                unready: Some(why),
                is_final: true,
            });
            // A kubelet that comes back fails pods whose plugin is slow to register.
            let pause = if kubelet.is_ok() { RETRY } else { RETRY / 20 };
            if let Ok(kubelet) = kubelet
                && register.is_some()
            {
                let in_use = standby::slices_in_use(&self.options.state_dir);
                self.slices.send_replace(in_use);
                if let Some(register) = register.take_if(|_| in_use > 0) {
                    let _ = register.send(kubelet);
                }
            }
            let _ = timeout(pause, node.changed()).await;
        }
    }

    fn find_kubelet(&self, node: &OwnNode) -> Result<Kubelet, Unready> {
        let Self {
            options, config, ..
        } = self;
        let host = Host::new(&options.host_root);
        let folder = host.view(installation::find_kubelet(
            &host,
            options.kubelet_dir.as_deref(),
        )?);
        let address = SocketAddr::new(options.node_ip, node.kubelet_port);
        Kubelet::new(config.clone(), address, &folder)
            .map_err(Unready::because("KubeletUnreachable"))
    }

    /// On a thread of its own, because a driver can be slow to answer and the plugin must not be.
    async fn set_up(&self, runtime: String, kubelet: &Kubelet) -> Result<Arc<Pools>, Unready> {
        let (options, libraries, slices) =
            (self.options.clone(), self.libraries, self.slices.clone());
        let kubelet_pods = kubelet.pods_folder.clone();
        let set_up = move || {
            let host = Host::new(&options.host_root);
            let installation = installation::find(&host, options.driver_root.as_deref())?;
            Pools::new(
                &options,
                host,
                installation,
                &runtime,
                libraries,
                slices,
                kubelet_pods,
            )
            .map(Arc::new)
        };
        spawn_blocking(set_up)
            .await
            .map_err(Unready::because("NoDriver"))?
    }

    /// Stops placements on the node, and sees in the pods that are on their way.
    async fn close(&self, why: Unready) {
        self.reporter.close(why).await;
        let Some(pools) = self.provider.pools.get() else {
            return;
        };
        let drain = async {
            sleep(DRAIN).await;
            while pools.expects_a_pod() {
                // A pod's other containers follow its first.
                sleep(DRAIN / 2).await;
            }
        };
        let _ = timeout(LONGEST_DRAIN, drain).await;
    }
}
