//! One period of leadership: read the cluster, fence off the old leader, and then serve.

use std::{fmt::Debug, sync::Arc};

use kube::{Api, Resource, runtime::watcher};
use serde::de::DeserializeOwned;
use tokio::sync::{SetOnce, watch};
use tranche_api::names::SCHEDULER;
use tranche_runtime::{Change, watch_objects};
use tranche_scheduler::{Books, Cause};

use super::{context::Context, takeover::fence_off_old_leader};

/// Set once the first list of one kind of object has reached the scheduler.
type Synced = SetOnce<()>;

/// Runs until it is dropped. Once it is safe to place pods, it puts `ctx` in `leader` and starts
/// `controllers`.
pub async fn run(
    ctx: Arc<Context>,
    leader: &watch::Sender<Option<Arc<Context>>>,
    controllers: impl AsyncFn(&Context),
) {
    for cause in Cause::ALL {
        ctx.metrics.evictions(cause.reason());
    }
    let [quotas, nodes, gpu_nodes, pdbs, pods] = std::array::from_fn(|_| Synced::new());
    let watch_pods = async {
        // A quota that arrives after the pods has to go through all of them, so quotas come first.
        quotas.wait().await;
        let ours = watcher::Config::default().fields(&format!("spec.schedulerName={SCHEDULER}"));
        feed_scheduler(&ctx, ours, Books::pod_changed, &pods).await;
    };
    let lead = async {
        for synced in [&nodes, &gpu_nodes, &pdbs, &pods] {
            synced.wait().await;
        }
        fence_off_old_leader(&ctx).await;
        tracing::info!("leading");
        leader.send_replace(Some(ctx.clone()));
        controllers(&ctx).await;
    };
    let all = watcher::Config::default;
    tokio::join!(
        feed_scheduler(&ctx, all(), Books::quota_changed, &quotas),
        feed_scheduler(&ctx, all(), Books::node_changed, &nodes),
        feed_scheduler(&ctx, all(), Books::cards_changed, &gpu_nodes),
        feed_scheduler(&ctx, all(), Books::budget_changed, &pdbs),
        watch_pods,
        lead,
    );
}

/// Watches one kind of object for ever, and applies each change to the scheduler.
async fn feed_scheduler<K>(
    ctx: &Context,
    config: watcher::Config,
    apply: fn(&mut Books, Change<K>),
    synced: &Synced,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let on_change = |change| {
        let ends_list = matches!(change, Change::InitDone { .. });
        apply(&mut ctx.scheduler.lock(), change);
        ctx.scheduler_changed.send_replace(());
        if ends_list {
            // Later lists find it set already.
            let _ = synced.set(());
        }
    };
    watch_objects(Api::all(ctx.client.clone()), config, on_change).await;
}
