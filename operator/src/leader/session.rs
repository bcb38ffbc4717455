//! One period of leadership: read the cluster, fence off the old leader, and then serve.

use std::{fmt::Debug, sync::Arc};

use kube::{Api, Resource, runtime::watcher};
use serde::de::DeserializeOwned;
use tokio::sync::{SetOnce, watch};
use tranche_api::{
    names::{OWN_SCHEDULER, SCHEDULER},
    reasons::EventReason,
};
use tranche_runtime::{Change, watch_objects};
use tranche_scheduler::Event;

use super::{context::Context, takeover::fence_off_old_leader};
use crate::index;

/// Set once the first list of one kind of object has reached the scheduler.
type Synced = SetOnce<()>;

/// Runs until it is dropped. Once it is safe to place pods, it puts `ctx` in `leader` and starts
/// `controllers`.
pub async fn run(
    ctx: Arc<Context>,
    leader: &watch::Sender<Option<Arc<Context>>>,
    controllers: impl AsyncFn(&Context),
) {
    // A counter must exist at zero for its first rise to be seen as one.
    for reason in [
        EventReason::Reclaimed,
        EventReason::Preempted,
        EventReason::DriverUpgrade,
    ] {
        ctx.metrics.evictions(reason.as_str());
    }
    let [
        quotas,
        cluster_quotas,
        namespaces,
        nodes,
        gpu_nodes,
        pdbs,
        pods,
        other_pods,
    ] = std::array::from_fn(|_| Synced::new());
    let watch_pods = async {
        // A quota that arrives after the pods has to go through all of them, so quotas come first.
        for synced in [&quotas, &cluster_quotas, &namespaces] {
            synced.wait().await;
        }
        let ours = watcher::Config::default().fields(&format!("spec.schedulerName={SCHEDULER}"));
        let pod_event = |change: &Change<_>| {
            ctx.awaiting_claims.lock().observe(change);
            ctx.partial_claims.lock().observe(change);
            ctx.unstarted_pods.lock().observe(change);
            index::pod_event(change)
        };
        let with_own_scheduler = watcher::Config::default().labels(OWN_SCHEDULER);
        let other_pod_event = |change: &Change<_>| {
            ctx.unplaced_pods.lock().observe(change);
            // The end of this list says nothing of the pods that the extender has bound.
            pod_event(change).filter(|event| !matches!(event, Event::PodsListed(_)))
        };
        tokio::join!(
            feed_scheduler(&ctx, ours, pod_event, &pods),
            feed_scheduler(&ctx, with_own_scheduler, other_pod_event, &other_pods),
        );
    };
    let lead = async {
        for synced in [&nodes, &gpu_nodes, &pdbs, &pods, &other_pods] {
            synced.wait().await;
        }
        fence_off_old_leader(&ctx).await;
        tracing::info!("leading");
        leader.send_replace(Some(ctx.clone()));
        controllers(&ctx).await;
    };
    let quota_event = |change: &Change<_>| {
        ctx.quota_statuses.lock().observe(change);
        index::quota_event(change)
    };
    let cluster_quota_event = |change: &Change<_>| {
        ctx.quota_statuses.lock().observe_cluster_quota(change);
        index::cluster_quota_event(change)
    };
    let all = watcher::Config::default;
    tokio::join!(
        feed_scheduler(&ctx, all(), quota_event, &quotas),
        feed_scheduler(&ctx, all(), cluster_quota_event, &cluster_quotas),
        feed_scheduler(&ctx, all(), index::namespace_event, &namespaces),
        feed_scheduler(&ctx, all(), index::node_event, &nodes),
        feed_scheduler(&ctx, all(), index::gpu_node_event, &gpu_nodes),
        feed_scheduler(&ctx, all(), index::pdb_event, &pdbs),
        watch_pods,
        lead,
    );
}

/// Watches one kind of object for ever, and applies each change to the scheduler.
async fn feed_scheduler<K>(
    ctx: &Context,
    config: watcher::Config,
    to_event: impl Fn(&Change<K>) -> Option<Event>,
    synced: &Synced,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let on_change = |change| {
        if let Some(event) = to_event(&change) {
            ctx.scheduler.lock().apply(event);
        }
        ctx.scheduler_changed.send_replace(());
        if matches!(change, Change::InitDone { .. }) {
            // Later lists find it set already.
            let _ = synced.set(());
        }
    };
    watch_objects(Api::all(ctx.client.clone()), config, on_change).await;
}
