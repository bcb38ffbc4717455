//! Books memory for a pod that its own scheduler has bound, and writes its placement.

use anyhow::Result;
use backon::Retryable;
use kube::{ResourceExt, api::Patch};
use serde_json::{Value, json};
use tranche_api::{names::PLACEMENT, own_scheduler::Reservation};
use tranche_core::unschedulable::Unschedulable;
use tranche_scheduler::BindOutcome;

use crate::{
    index::{self, UnplacedPod},
    leader::{Context, now},
};

/// Gives the reason if the node has no room. If this were cancelled, the booking would leak.
///
/// After a write that has landed, the booking is left for the watch to confirm. The watch has shown the
/// pod, so it will show its placement or its end.
pub async fn place(ctx: &Context, pod: &UnplacedPod, node: &str) -> Result<(), Unschedulable> {
    let assignment = ctx.scheduler.lock().begin_bind(&pod.info, node, now())?;
    let placement = index::placement(&assignment).to_annotation();
    let patch = Patch::Strategic(json!({
        "metadata": {"resourceVersion": pod.info.version, "annotations": {PLACEMENT: placement}},
        "status": {"conditions": [Reservation::Reserved(node.into()).to_condition()]},
    }));
    let log = |error: &anyhow::Error, _| {
        tracing::warn!(pod.id.namespace, pod.id.name, %error, "cannot write a pod's placement; trying again");
    };
    let attempts = (|| write(ctx, pod, &patch)).retry(ctx.config.timing.backoff());
    match attempts.notify(log).await {
        Ok(Written::Refused) => ctx.scheduler.lock().reserve_again(&pod.info, now()),
        Ok(Written::Gone) => ctx
            .scheduler
            .lock()
            .finish_bind(&pod.id.uid, BindOutcome::Failed),
        // The retries have no limit, so no error comes back.
        Ok(Written::Placed) | Err(_) => {}
    }
    Ok(())
}

enum Written {
    Placed,
    /// Usually because the pod has changed. Its next version is tried.
    Refused,
    Gone,
}

/// Fails while it is not known whether the patch has landed. It can land only once.
async fn write(ctx: &Context, pod: &UnplacedPod, patch: &Patch<Value>) -> Result<Written> {
    ctx.fence.confirm(pod.seen).await?;
    let latest = match ctx.pods.patch_status(&pod.id, patch).await {
        // It may conflict with an earlier attempt whose answer was lost.
        Err(kube::Error::Api(status)) if status.code == 409 => ctx.pods.get(&pod.id).await?,
        Err(kube::Error::Api(status)) if (400..429).contains(&status.code) => {
            tracing::warn!(
                pod.id.namespace,
                pod.id.name,
                status.message,
                "a pod's placement is refused"
            );
            tokio::time::sleep(ctx.config.timing.retry_interval).await;
            ctx.pods.get(&pod.id).await?
        }
        result => result?,
    };
    Ok(match latest {
        Some(pod) if pod.annotations().contains_key(PLACEMENT) => Written::Placed,
        Some(_) => Written::Refused,
        None => Written::Gone,
    })
}
