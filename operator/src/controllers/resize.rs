//! Writes the new placement of a running pod that asks for another size, and reports the progress.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use kube::api::Patch;
use serde_json::json;
use tranche_api::{
    condition,
    names::{PLACEMENT, RESIZED},
    reasons::EventReason,
};
use tranche_runtime::EventType;
use tranche_scheduler::{ResizePatch, ResizeStatus};

use super::trigger::Trigger;
use crate::{
    index,
    leader::{Context, MAX_PARALLEL_WRITES, now},
};

const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// The scheduler decides when a resize is tried again, by a clock that counts whole seconds.
const RESYNC_PERIOD: Duration = Duration::from_secs(1);

pub async fn run(ctx: &Context) {
    let mut trigger =
        Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL).with_resync_period(RESYNC_PERIOD);
    loop {
        let resizes = ctx.scheduler.lock().resize_patches(now());
        stream::iter(resizes)
            .for_each_concurrent(MAX_PARALLEL_WRITES, async |resize| {
                if let Err(error) = write(ctx, &resize).await {
                    let pod = &resize.pod;
                    tracing::warn!(pod.namespace, pod.name, %error, "cannot resize a pod");
                }
            })
            .await;
        trigger.next_change().await;
    }
}

/// The placement and the condition change together, in one write.
async fn write(ctx: &Context, resize: &ResizePatch) -> Result<()> {
    let pod = index::object_ref(&resize.pod);
    ctx.fence.confirm(resize.seen).await?;
    let mut patch = json!({"metadata": {"resourceVersion": resize.version}});
    if let Some(assignment) = &resize.assignment {
        let placement = index::placement(assignment);
        patch["metadata"]["annotations"][PLACEMENT] = placement.to_annotation().into();
    }
    if let Some(progress) = &resize.condition {
        let message = progress.message.clone();
        let is_done = progress.status == ResizeStatus::Resized;
        let reason = index::resize_reason(progress.status).as_str();
        let resized = condition(&[], RESIZED, is_done, reason, message);
        patch["status"]["conditions"] = json!([resized]);
    }
    match ctx.pods.patch_status(&pod, &Patch::Strategic(patch)).await {
        Ok(Some(_)) => {}
        // The pod has gone or changed, and the watch will say how.
        Ok(None) => return Ok(()),
        Err(kube::Error::Api(status)) if status.code == 409 => return Ok(()),
        Err(error) => return Err(error.into()),
    }
    if let Some(progress) = &resize.condition
        && progress.needs_event
    {
        let (type_, reason) = if progress.status == ResizeStatus::Resized {
            (EventType::Normal, EventReason::Resized)
        } else {
            (EventType::Warning, EventReason::ResizePending)
        };
        ctx.events
            .publish(&pod, type_, reason.as_str(), &progress.message)
            .await;
    }
    Ok(())
}
