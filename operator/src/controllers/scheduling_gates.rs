//! Removes Tranche's scheduling gate from a pod once its quotas have room for it.
//!
//! The gate keeps a node autoscaler from adding a node for a pod that only lacks quota. This controller
//! runs even with autoscaler support turned off, because pods keep the gates that they were given.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, stream};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tranche_api::{names::QUOTA_GATE, reasons::EventReason};
use tranche_runtime::{EventType, ObjectRef};
use tranche_scheduler::GatedPod;

use super::trigger::Trigger;
use crate::{
    index,
    leader::{Context, MAX_PARALLEL_WRITES, now},
};

const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// Events are written one after another, so a long queue must not hold up the next pass.
const MAX_EVENTS_PER_PASS: usize = 16;

pub async fn run(ctx: &Context) {
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    // The blocked pods that have had their event.
    let mut notified = HashSet::new();
    loop {
        let mut admitted = HashSet::new();
        let mut blocked = HashSet::new();
        let gated = ctx.scheduler.lock().gated_pods(now());
        for GatedPod { pod, may_pass } in gated {
            let pod = index::object_ref(&pod);
            if may_pass {
                admitted.insert(pod);
            } else {
                blocked.insert(pod);
            }
        }
        notified.retain(|pod| admitted.contains(pod) || blocked.contains(pod));
        if admitted.is_empty() && blocked.is_empty() {
            trigger.next_change().await;
            continue;
        }

        stream::iter(&admitted)
            .for_each_concurrent(MAX_PARALLEL_WRITES, |pod| remove_gate(ctx, pod))
            .await;
        blocked.retain(|pod| !notified.contains(pod));
        for pod in blocked.into_iter().take(MAX_EVENTS_PER_PASS) {
            let note = "the pod is held back until its quota has room (see tranche top)";
            ctx.events
                .publish(
                    &pod,
                    EventType::Warning,
                    EventReason::QuotaFull.as_str(),
                    note,
                )
                .await;
            notified.insert(pod);
        }
        trigger.next_interval().await;
    }
}

async fn remove_gate(ctx: &Context, pod: &ObjectRef) {
    let patch = Patch::Strategic(json!({
        "metadata": {"uid": pod.uid},
        "spec": {"schedulingGates": [{"name": QUOTA_GATE, "$patch": "delete"}]},
    }));
    let api = ctx.pods.api(pod);
    if let Err(error) = api.patch(&pod.name, &PatchParams::default(), &patch).await {
        tracing::warn!(pod.namespace, pod.name, %error, "cannot remove a pod's scheduling gate");
    }
}
