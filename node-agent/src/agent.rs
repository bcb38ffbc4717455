//! Connects the agent's parts, and starts and stops them.

use std::{
    convert::Infallible,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, Config, ResourceExt, runtime::watcher};
use tokio::{
    sync::{oneshot, watch},
    task::block_in_place,
    time::{sleep, timeout},
};
use tranche_api::{
    delivery::Delivery, has_ended, own_scheduler::is_placed_by_tranche, reasons::ReadyReason,
};
use tranche_runtime::{
    Change, Events,
    http::{self, Limits, Server},
    metrics, watch_objects,
};

use crate::{
    allocations::{Manager, gc, read_records},
    blocking::{join, unblock},
    channels::{changed, current, next, publish},
    compute::{TimeReport, TimeSharer},
    conditions::NotReady,
    config::Options,
    edits::CDI_FOLDER,
    elastic::{Arbiter, ElasticReport},
    frontends::{
        device_plugin::{DevicePlugin, read_delivered},
        dra::{self, DraDriver},
    },
    host::{libraries::Libraries, reexec::reexec},
    inventory::{XidCounts, forget_health},
    metering::SharedMeter,
    monitor::Sampler,
    node::{NodeInfo, watch_node},
    policy::{Enforcer, Evaluation, audit},
    readiness::{NodeStatus, ReadinessCheck},
    resource_slices::{self, Published, keep_slots_published},
    startup::{Components, find_kubelet},
    state_dir::{disk::until_deleted, layout::StateDir},
    status::{
        card_events,
        gpu_node::{self, StatusSources, Written},
        metrics::MetricSources,
        parking::ParkingStatus,
        refusal_events,
        usage::Usage,
        usage_conditions,
    },
};

/// How often a node that cannot be used is looked at again.
const STARTUP_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The same while there is no kubelet. One that comes back fails pods whose plugin is slow to
/// register.
const KUBELET_RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long a stop waits for the API server.
const NOT_READY_WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long pods may still be bound after the node is marked not ready.
const BIND_WINDOW: Duration = Duration::from_secs(2);
/// The longest that a stop waits for the kubelet to admit those.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(15);
/// Long enough for a pod's other containers to follow its first.
const DRAIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A page of pods is all in memory at once.
const POD_PAGE_SIZE: u32 = 10;

/// Runs until `stop`. Containers get the `libraries`.
pub async fn run(
    options: Options,
    libraries: Libraries,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let config = Config::infer().await.context("cannot reach Kubernetes")?;
    let client = Client::try_from(config.clone())?;
    let agent = Agent {
        dra: Arc::new(DraDriver::new(client.clone())),
        client,
        config,
        options,
        libraries,
        plugin: Arc::default(),
        channels: Channels::default(),
    };
    let Agent {
        client, channels, ..
    } = &agent;
    tokio::select! {
        never = watch_node(client.clone(), &agent.options.node_name, &channels.node) => match never {},
        never = agent.plugin.serve() => match never {},
        never = resource_slices::watch(client.clone(), &agent.options.node_name, &channels.published) => match never {},
        never = agent.serve_dra() => match never {},
        never = agent.share_cards() => match never {},
        never = gpu_node::run(client, agent.status_sources(), &channels.written) => match never {},
        result = agent.serve_status() => result,
        result = agent.shut_down(stop) => result,
    }
}

struct Agent {
    options: Options,
    libraries: Libraries,
    config: Config,
    client: Client,
    plugin: Arc<DevicePlugin>,
    dra: Arc<DraDriver>,
    channels: Channels,
}

/// The channels that exist whether or not there is a driver. A part is lent only those that it
/// writes.
#[derive(Default)]
struct Channels {
    node: watch::Sender<Option<NodeInfo>>,
    published: watch::Sender<Published>,
    /// Whether some pod on the node has been seen to have claims.
    has_claims: watch::Sender<bool>,
    node_status: watch::Sender<Option<NodeStatus>>,
    evaluation: watch::Sender<Option<Arc<Evaluation>>>,
    usage: Usage,
    meter: watch::Sender<Option<Arc<SharedMeter>>>,
    xid_counts: watch::Sender<XidCounts>,
    eviction_count: watch::Sender<u64>,
    elastic: watch::Sender<Arc<ElasticReport>>,
    burst_eviction_count: watch::Sender<u64>,
    times: watch::Sender<Arc<TimeReport>>,
    /// Why the agent must re-execute itself.
    restart: watch::Sender<Option<NotReady>>,
    stopping: watch::Sender<Option<NotReady>>,
    written: watch::Sender<Written>,
}

impl Agent {
    async fn share_cards(&self) -> Infallible {
        let Self {
            options,
            client,
            channels,
            ..
        } = self;
        let Components {
            installation,
            tracker,
            manager,
            kubelet,
            injection,
        } = self.wait_until_usable().await;
        let events = Events::new(client.clone(), "tranche.dev/node", &options.node_name);
        let inventory = tracker.subscribe();
        let driver_changed = tracker.watch_health(channels.xid_counts.clone());
        let meter = Arc::new(SharedMeter::open(
            options.state_dir.clone(),
            inventory.clone(),
        ));
        channels.meter.send_replace(Some(meter.clone()));
        let pod_watch = tokio::spawn(watch_pods(
            client.clone(),
            options.node_name.clone(),
            manager.clone(),
            meter.clone(),
            channels.has_claims.clone(),
        ));
        self.dra.set_manager(manager.clone());
        let uses_dra = options.delivery == Delivery::Dra;
        let publish_slots = async {
            if !uses_dra {
                std::future::pending::<()>().await;
            }
            keep_slots_published(client, &options.node_name, channels.published.subscribe()).await
        };
        let readiness = ReadinessCheck {
            node_name: options.node_name.clone(),
            driver_version: installation.driver.version.clone(),
            injection,
            tracker,
            manager: manager.clone(),
            kubelet: kubelet.clone(),
            published: channels.published.subscribe(),
            dra_registration: uses_dra.then(|| self.dra.registration()),
        };
        let readiness = readiness.run(
            channels.node.subscribe(),
            self.plugin.registration(),
            &channels.node_status,
        );

        let arbiter = Arbiter::new(
            options,
            installation.clone(),
            inventory.clone(),
            manager.clone(),
        );
        let parking = ParkingStatus {
            client,
            events: &events,
            eviction_count: &channels.burst_eviction_count,
        };

        // Samples flow from the monitor to the audit, and evaluations from there to the rest.
        let samples = watch::Sender::new(None);
        let state = StateDir::new(&options.state_dir);
        let sharer = TimeSharer::new(installation.clone(), state.clone());
        let sampler = Sampler::new(
            installation,
            state,
            inventory.clone(),
            manager.subscribe(),
            channels.elastic.subscribe(),
        );
        let audit = audit::run(samples.subscribe(), &channels.evaluation);
        let enforcer = Enforcer::new(client.clone(), &events, options, &channels.eviction_count);

        tokio::select! {
            never = join(pod_watch) => never,
            never = self.plugin.advertise(kubelet.clone(), manager.clone(), inventory.clone()) => never,
            never = publish_slots => never,
            never = readiness => never,
            never = gc::run(&manager, &kubelet) => never,
            never = sampler.run(client, &kubelet, &samples) => never,
            never = arbiter.run(&channels.elastic) => never,
            never = sharer.run(manager.subscribe(), &channels.times) => never,
            never = parking.run(channels.elastic.subscribe()) => never,
            never = audit => never,
            never = meter.run(samples.subscribe(), channels.times.subscribe()) => never,
            never = enforcer.run(&kubelet, channels.evaluation.subscribe()) => never,
            never = channels.usage.run(channels.evaluation.subscribe(), channels.times.subscribe()) => never,
            never = refusal_events::run(&events, &manager, channels.usage.pods.subscribe()) => never,
            never = usage_conditions::run(client, &kubelet, channels.usage.pods.subscribe()) => never,
            never = card_events::run(&events, inventory, manager.subscribe()) => never,
            never = self.restart_to_release_driver() => never,
            never = self.restart_when(driver_changed) => never,
        }
    }

    /// After a change to the device plugin, the DRA driver stays for the pods that have claims.
    async fn serve_dra(&self) -> Infallible {
        let state = StateDir::new(&self.options.state_dir);
        let records = unblock(move || read_records(&state).unwrap_or_default()).await;
        if self.options.delivery != Delivery::Dra
            && !records.into_values().any(|pod| pod.uses_claims())
        {
            let mut has_claims = self.channels.has_claims.subscribe();
            // This cannot fail, because the agent owns the sender.
            let _ = has_claims.wait_for(|has_claims| *has_claims).await;
        }
        self.dra.serve().await
    }

    /// Until then it holds the driver only for moments, and has the plugin stand by for any pods.
    async fn wait_until_usable(&self) -> Components {
        let mut node_updates = self.channels.node.subscribe();
        loop {
            let node = current(&mut node_updates).await;
            let kubelet = find_kubelet(&self.options, &self.config, &node);
            let why = if let Some(why) = &node.release_driver {
                forget_health(&self.options.state_dir);
                why.clone()
            } else {
                let options = self.options.clone();
                let libraries = self.libraries;
                let kubelet = kubelet.clone();
                match unblock(move || Components::build(&options, libraries, &node, kubelet?)).await
                {
                    Ok(components) => return components,
                    Err(why) => why,
                }
            };
            self.plugin.set_standby_reason(&why.message);
            publish(
                &self.channels.node_status,
                Some(NodeStatus::without_driver(why)),
            );
            let pause = match kubelet {
                Ok(kubelet) => {
                    let state = StateDir::new(&self.options.state_dir);
                    self.plugin.stand_by(kubelet, state).await;
                    STARTUP_RETRY_INTERVAL
                }
                Err(_) => KUBELET_RETRY_INTERVAL,
            };
            let _ = timeout(pause, changed(&mut node_updates)).await;
        }
    }

    async fn restart_to_release_driver(&self) -> Infallible {
        let mut node_updates = self.channels.node.subscribe();
        node_updates.mark_changed();
        loop {
            if let Some(why) = next(&mut node_updates).await.release_driver {
                // The work on the driver may be over before the next start can see it.
                forget_health(&self.options.state_dir);
                self.channels.restart.send_replace(Some(why));
            }
        }
    }

    async fn restart_when(&self, reason: oneshot::Receiver<NotReady>) -> Infallible {
        if let Ok(why) = reason.await {
            self.channels.restart.send_replace(Some(why));
        }
        std::future::pending().await
    }

    fn status_sources(&self) -> StatusSources {
        let channels = &self.channels;
        StatusSources {
            node_name: self.options.node_name.clone(),
            node_status: channels.node_status.subscribe(),
            node: channels.node.subscribe(),
            stopping: channels.stopping.subscribe(),
            usage: channels.usage.report.subscribe(),
            unbooked_use: channels.usage.unbooked_use.subscribe(),
        }
    }

    /// The agent is ready once it has told the cluster either that the node is, or why it cannot
    /// be. A node with no GPU must not hold up a rollout.
    async fn serve_status(&self) -> Result<()> {
        let channels = &self.channels;
        let written = channels.written.subscribe();
        let sources = MetricSources {
            status: self.status_sources(),
            evaluation: channels.evaluation.subscribe(),
            pods: channels.usage.pods.subscribe(),
            xid_counts: channels.xid_counts.subscribe(),
            eviction_count: channels.eviction_count.subscribe(),
            elastic: channels.elastic.subscribe(),
            burst_eviction_count: channels.burst_eviction_count.subscribe(),
            times: channels.times.subscribe(),
            meter: channels.meter.subscribe(),
        };
        let health = http::health(move || written.borrow().is_settled);
        let scrape = metrics::router(move |registry| sources.collect(registry));
        Server::open(self.options.health_address, Limits::STATUS)?
            .serve(health.merge(scrape))
            .await
    }

    /// Waits for a reason to stop or restart, and then does so. The other parts run meanwhile.
    async fn shut_down(&self, stop: impl Future<Output = ()>) -> Result<()> {
        let mounted_folders = [&self.options.state_dir, Path::new(CDI_FOLDER)];
        let restart = async {
            let why = current(&mut self.channels.restart.subscribe()).await;
            self.drain(why).await;
            reexec()
        };
        tokio::select! {
            biased;
            () = stop => {}
            result = restart => match result? {},
            deleted = until_deleted(&mounted_folders) => {
                let message = format!("the folder {} has been deleted", deleted.display());
                self.drain(NotReady::new(ReadyReason::StateUnusable, &message)).await;
                bail!("{message}; it is made again as the agent's container restarts");
            }
        }
        let message = "the node's agent has been told to stop";
        self.drain(NotReady::new(ReadyReason::AgentStopped, message))
            .await;
        Ok(())
    }

    /// Marks the node not ready, and waits for the pods that were already on their way. The kubelet
    /// fails a pod that arrives while the agent is not running.
    async fn drain(&self, why: NotReady) {
        self.channels.stopping.send_replace(Some(why));
        let mut written = self.channels.written.subscribe();
        let is_written = written.wait_for(|written| written.is_stopping);
        let _ = timeout(NOT_READY_WRITE_TIMEOUT, is_written).await;
        if self.plugin.is_standing_by() {
            return;
        }
        let pods_admitted = async {
            sleep(BIND_WINDOW).await;
            while self.plugin.expects_a_pod() {
                sleep(DRAIN_POLL_INTERVAL).await;
            }
        };
        let _ = timeout(DRAIN_TIMEOUT, pods_admitted).await;
        let meter = self.channels.meter.borrow().clone();
        if let Some(meter) = meter {
            unblock(move || meter.save()).await;
        }
    }
}

/// Tells the manager and the meter of the node's pods. The manager may wait for the disk, so this
/// needs a task of its own.
async fn watch_pods(
    client: Client,
    node_name: String,
    manager: Arc<Manager>,
    meter: Arc<SharedMeter>,
    has_claims: watch::Sender<bool>,
) -> Infallible {
    let selector = format!("spec.nodeName={node_name}");
    let config = watcher::Config::default()
        .fields(&selector)
        .page_size(POD_PAGE_SIZE);
    // No selector can match both the pods of Tranche's scheduler and those that keep their own.
    let mut other_pods = std::collections::HashSet::new();
    let on_change = move |change: Change<Pod>| {
        match &change {
            Change::Apply(pod) if !is_placed_by_tranche(pod) => {
                other_pods.extend(pod.uid());
                return;
            }
            Change::Delete(pod) if other_pods.remove(&pod.uid) => return,
            _ => {}
        }
        meter.pod_changed(&change);
        block_in_place(|| match change {
            Change::Apply(pod) if has_ended(&pod) => manager.end(&pod.uid().unwrap_or_default()),
            Change::Apply(pod) if Delivery::of(&pod) == Delivery::Dra => {
                publish(&has_claims, true);
                manager.apply(&pod, |_| dra::read_delivered(&pod));
            }
            Change::Apply(pod) => manager.apply(&pod, read_delivered),
            Change::Delete(pod) => manager.end(&pod.uid),
            Change::InitDone { began } => {
                manager.finish_listing(SystemTime::now() - began.elapsed())
            }
        });
    };
    watch_objects(Api::all(client), config, on_change).await
}
