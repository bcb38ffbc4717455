//! Makes sure that no write of an earlier leader can land unseen. `fence.rs` has the other half.
//!
//! The new leader changes the `resourceVersion` of every pod that is unbound or asks for a new size,
//! and waits until its watch shows the change. By then each old write has either landed and been
//! counted, or will fail with a conflict.
//!
//! A pod that refuses every update cannot be fenced in this way, and must not stop the others. For such
//! a pod, the new leader waits until the old leader's last confirmation of the Lease has expired.

use std::time::Instant;

use backon::Retryable;
use futures::{StreamExt, stream};
use kube::ResourceExt;
use tranche_api::reasons::EventReason;
use tranche_runtime::{EventType, ObjectRef};

use super::context::{Context, MAX_PARALLEL_WRITES};
use crate::index;

/// The status codes of an API server that is busy, and has nothing against the pod.
const BUSY_CODES: [u16; 3] = [429, 503, 504];

enum Failure {
    /// The API server is busy or cannot be reached.
    Transient,
    /// It does not let this pod change, for the given reason.
    Refused(String),
}

/// The watch of pods must be running meanwhile.
pub async fn fence_off_old_leader(ctx: &Context) {
    let timing = ctx.config.timing;
    let deadline = Instant::now() + timing.confirmation_ttl + timing.retry_interval;
    let unfenced = ctx.scheduler.lock().pods_to_fence();
    let updated: Vec<_> = stream::iter(&unfenced)
        .map(async |(pod, version)| {
            let is_updated = fence_pod(ctx, &index::object_ref(pod), version, deadline).await;
            is_updated.then_some((pod, version))
        })
        .buffer_unordered(MAX_PARALLEL_WRITES)
        .collect()
        .await;

    let mut changes = ctx.scheduler_changed.subscribe();
    for (pod, version) in updated.into_iter().flatten() {
        while ctx.scheduler.lock().is_unfenced(&pod.uid, version) {
            // This cannot fail, because the context owns the sender.
            let _ = changes.changed().await;
        }
    }
}

/// Returns whether the pod has left `version`. It gives up if the pod is still refused after `deadline`.
async fn fence_pod(ctx: &Context, pod: &ObjectRef, version: &str, deadline: Instant) -> bool {
    let result = (|| leave_version(ctx, pod, version))
        .retry(ctx.config.timing.backoff())
        .when(|failure| matches!(failure, Failure::Transient) || Instant::now() <= deadline)
        .await;
    if let Err(Failure::Refused(why)) = &result {
        tracing::warn!(
            pod.namespace,
            pod.name,
            why,
            "every update of a pod is refused; going on without it"
        );
        let note = format!(
            "Tranche cannot update the pod, so it may wait a long time to be placed or resized: {why}"
        );
        let reason = EventReason::NotWritable.as_str();
        ctx.events
            .publish(pod, EventType::Warning, reason, &note)
            .await;
    }
    result.is_ok()
}

async fn leave_version(ctx: &Context, pod: &ObjectRef, version: &str) -> Result<(), Failure> {
    if !ctx.scheduler.lock().is_unfenced(&pod.uid, version) {
        return Ok(());
    }
    match ctx.pods.invalidate_writes(pod).await {
        Ok(Some(updated)) if updated.resource_version().as_deref() == Some(version) => Err(
            Failure::Refused("an admission webhook undid the update".into()),
        ),
        Ok(_) => Ok(()),
        Err(kube::Error::Api(status)) if !BUSY_CODES.contains(&status.code) => {
            Err(Failure::Refused(status.message))
        }
        Err(error) => {
            tracing::warn!(pod.namespace, pod.name, %error, "cannot update a pod while taking over as leader; trying again");
            Err(Failure::Transient)
        }
    }
}
