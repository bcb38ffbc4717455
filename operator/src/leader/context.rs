//! What the extender and the controllers share during one session.

use std::sync::Arc;

use k8s_openapi::jiff;
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tranche_runtime::Events;
use tranche_scheduler::{Scheduler, Timestamp};

use super::{
    config::Config,
    fence::{Fence, LeaseEpoch},
    memberships::Memberships,
};
use crate::{
    index::{self, AwaitingClaims, PartialClaims, QuotaStatuses, UnplacedPods, UnstartedPods},
    metrics::Metrics,
    pods::Pods,
};

/// The name under which the leader applies the objects that only it writes.
pub const FIELD_MANAGER: &str = "tranche-operator";
/// How many writes one controller has in flight.
pub const MAX_PARALLEL_WRITES: usize = 16;
/// Each bind in flight has a connection of its own.
const MAX_PARALLEL_BINDS: usize = 32;

/// This replica's session, once it is ready to place pods. It is `None` on a follower.
pub type CurrentLeader = watch::Receiver<Option<Arc<Context>>>;

pub struct Context {
    pub config: Config,
    pub client: Client,
    pub pods: Pods,
    pub events: Events,
    pub metrics: Metrics,
    pub fence: Fence,
    /// The one lock under which cards and quotas are checked and booked.
    pub scheduler: Mutex<Scheduler>,
    pub quota_statuses: Mutex<QuotaStatuses>,
    pub memberships: Mutex<Memberships>,
    pub awaiting_claims: Mutex<AwaitingClaims>,
    pub partial_claims: Mutex<PartialClaims>,
    pub unstarted_pods: Mutex<UnstartedPods>,
    pub unplaced_pods: Mutex<UnplacedPods>,
    /// Wakes the controllers. It is sent after each watch event, and after the extender refuses a pod.
    pub scheduler_changed: watch::Sender<()>,
    pub bind_permits: Semaphore,
}

impl Context {
    pub fn new(client: Client, config: Config, metrics: Metrics, epoch: LeaseEpoch) -> Self {
        let mut scheduler = Scheduler::new(config.placement);
        if let Some(spec) = &config.default_quota {
            scheduler.apply(index::default_quota_event(spec));
        }
        Self {
            pods: Pods::new(client.clone()),
            events: Events::new(client.clone(), "tranche.dev/operator", &config.identity),
            fence: Fence::new(client.clone(), &config, epoch),
            scheduler: Mutex::new(scheduler),
            quota_statuses: Mutex::new(QuotaStatuses::new(config.default_quota.as_ref())),
            memberships: Mutex::default(),
            awaiting_claims: Mutex::default(),
            partial_claims: Mutex::default(),
            unstarted_pods: Mutex::default(),
            unplaced_pods: Mutex::default(),
            scheduler_changed: watch::Sender::new(()),
            bind_permits: Semaphore::new(MAX_PARALLEL_BINDS),
            config,
            client,
            metrics,
        }
    }
}

/// The time as the scheduler counts it. It reads no wall clock of its own.
pub fn now() -> Timestamp {
    jiff::Timestamp::now().as_second()
}
