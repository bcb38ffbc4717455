//! The node agent: publishes the node's cards, gives each container its pool and its card, and
//! checks from outside that limits hold.
//!
//! A running container needs nothing more of it.

#![deny(unsafe_code)]

mod allotment;
mod audit;
pub mod driver;
mod host;
mod injection;
mod installation;
mod libraries;
mod neighbours;
mod offer;
mod placements;
pub mod pool_files;
mod provider;
mod report;
pub mod self_test;
mod store;

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, Config, runtime::watcher};
use tokio::{sync::watch, time::sleep};
use tranche_api::names::SCHEDULER;
use tranche_controller::follow;
use tranche_core::Share;
use tranche_device_plugin::Kubelet;

pub use crate::libraries::{Libraries, python_folders};
use crate::{
    allotment::{CardName, Choice},
    host::Host,
    provider::Pools,
    report::{Finding, Reporter, Unready},
};

/// How often a node that cannot be used is looked at again.
const RETRY: Duration = Duration::from_secs(5);
const SWEEP: Duration = Duration::from_secs(5);
/// How long pods that are already on their way are served after the node is closed.
const DRAIN: Duration = Duration::from_secs(2);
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
    /// Where /livez and /readyz are served
    #[arg(long, default_value = "0.0.0.0:8080")]
    health_address: SocketAddr,
}

impl Options {
    fn choice(&self) -> Choice {
        let cards = Some(self.cards.clone()).filter(|cards| !cards.is_empty());
        Choice { cards, reserve: self.reserve, reserve_by_card: Vec::new() }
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
    let reporter = Reporter::new(client.clone(), &options.node_name);
    let close = async {
        stop.await;
        reporter.close().await;
        sleep(DRAIN).await;
    };
    tokio::select! {
        never = work(&options, config, client, libraries, &reporter) => match never {},
        never = reporter.publish() => match never {},
        result = reporter.serve_health(options.health_address) => result,
        () = close => Ok(()),
    }
}

async fn work(
    options: &Options,
    config: Config,
    client: Client,
    libraries: Libraries,
    reporter: &Reporter,
) -> Infallible {
    let (pools, kubelet) = loop {
        let why = match set_up(options, config.clone(), client.clone(), libraries).await {
            Ok(parts) => break parts,
            Err(why) => why,
        };
        // A kubelet that comes back fails pods whose plugin is slow to register.
        let pause = if why.reason == "KubeletUnreachable" { RETRY / 20 } else { RETRY };
        reporter.found(Finding { offer: None, unready: Some(why), is_final: true });
        sleep(pause).await;
    };
    let (set_connected, connected) = watch::channel(false);
    let report = offer::run(&pools, client.clone(), &kubelet, options, reporter, connected);
    let sweep = async {
        loop {
            sleep(SWEEP).await;
            if let Err(error) = pools.sweep(&kubelet).await {
                tracing::warn!(error = format!("{error:#}"), "cannot clear away ended pods");
            }
        }
    };
    let own = format!("spec.nodeName={},spec.schedulerName={SCHEDULER}", options.node_name);
    let own = watcher::Config::default().fields(&own);
    let placements = follow(Api::all(client.clone()), own, |change| pools.pod_changed(change));
    let folder = PLUGIN_FOLDER.as_ref();
    tokio::select! {
        never = tranche_device_plugin::serve(folder, kubelet.clone(), pools.clone(), pools.slices.subscribe(), &set_connected) => never,
        never = report => never,
        never = sweep => never,
        never = placements => never,
        never = audit::run(pools.clone(), client, &kubelet, options, reporter) => never,
    }
}

async fn set_up(
    options: &Options,
    config: Config,
    client: Client,
    libraries: Libraries,
) -> Result<(Arc<Pools>, Kubelet), Unready> {
    let host = Host::new(&options.host_root);
    let folder = installation::find_kubelet(&host, options.kubelet_dir.as_deref())?;
    let installation = installation::find(&host, options.driver_root.as_deref())?;

    let node = Api::<Node>::all(client).get(&options.node_name).await;
    let status = node.map_err(Unready::because("NodeUnreadable"))?.status.unwrap_or_default();
    let port = status.daemon_endpoints.and_then(|all| all.kubelet_endpoint?.port.try_into().ok());
    let address = SocketAddr::new(options.node_ip, port.filter(|port| *port != 0).unwrap_or(10250));
    let kubelet = Kubelet::new(config, address, &host.view(&folder));
    let kubelet = kubelet.map_err(Unready::because("KubeletUnreachable"))?;

    let runtime = status.node_info.map(|info| info.container_runtime_version).unwrap_or_default();
    Ok((Arc::new(Pools::new(options, host, installation, &folder, &runtime, libraries)?), kubelet))
}
