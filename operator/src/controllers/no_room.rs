//! Evicts parked servers that cannot be woken, so that their replacements get a card with room.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Pod;
use tranche_api::reasons::EventReason;
use tranche_runtime::ObjectRef;

use super::evacuation::{self, Candidate, Evacuation};
use crate::{index, leader::Context};

struct NoRoom {
    grace: Duration,
    /// When this leader first saw that there was no room for each pod. A node's clock may be wrong, so
    /// the time in the pod's condition is not used.
    since: HashMap<ObjectRef, Instant>,
}

/// Pods are evicted once there has been no room for them for `grace`.
pub async fn run(ctx: &Context, grace: Duration) {
    let since = HashMap::new();
    evacuation::run(ctx, NoRoom { grace, since }).await;
}

impl Evacuation for NoRoom {
    const EVICTED: EventReason = EventReason::NoRoomEvicted;
    const NOT_EVICTED: EventReason = EventReason::NoRoomNotEvicted;
    const CAUSE: &str = "it is parked and its GPU has no room to wake it";

    fn candidates(&mut self, ctx: &Context) -> Vec<Candidate> {
        let pods = ctx.scheduler.lock().pods_with_no_room();
        // A pod that has woken is forgotten, so it gets the whole grace period again.
        let earlier = std::mem::take(&mut self.since);
        let mut candidates = Vec::new();
        for pod in pods.iter().map(index::object_ref) {
            let since = earlier.get(&pod).copied().unwrap_or_else(Instant::now);
            self.since.insert(pod.clone(), since);
            let is_due = since.elapsed() >= self.grace;
            candidates.push(Candidate { pod, is_due });
        }
        candidates
    }

    fn reason_to_spare(&self, pod: &Pod) -> Option<String> {
        evacuation::reason_if_not_replaced(pod)
    }
}
