//! Evicts servers from a card that stays `Unhealthy` or `Lost`.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Pod;
use tranche_api::reasons::EventReason;
use tranche_scheduler::PodOnFailedCard;

use super::evacuation::{self, Candidate, Evacuation};
use crate::{index, leader::Context};

struct FailedCards {
    grace: Duration,
    /// When this leader first saw each card failed, by UUID.
    failed_since: HashMap<String, Instant>,
}

/// Pods are evicted once their card has been failed for `grace`.
pub async fn run(ctx: &Context, grace: Duration) {
    let failed_since = HashMap::new();
    evacuation::run(
        ctx,
        FailedCards {
            grace,
            failed_since,
        },
    )
    .await;
}

impl Evacuation for FailedCards {
    const EVICTED: EventReason = EventReason::CardEvicted;
    const NOT_EVICTED: EventReason = EventReason::CardNotEvicted;
    const CAUSE: &str = "its GPU has failed and has not recovered";

    fn candidates(&mut self, ctx: &Context) -> Vec<Candidate> {
        let pods = ctx.scheduler.lock().pods_on_failed_cards();
        // A card that has recovered is forgotten, so its next failure gets the whole grace period.
        let earlier = std::mem::take(&mut self.failed_since);
        let mut candidates = Vec::new();
        for PodOnFailedCard { pod, uuid } in pods {
            let pod = index::object_ref(&pod);
            let since = earlier.get(&uuid).copied().unwrap_or_else(Instant::now);
            self.failed_since.insert(uuid, since);
            let is_due = since.elapsed() >= self.grace;
            candidates.push(Candidate { pod, is_due });
        }
        candidates
    }

    fn reason_to_spare(&self, pod: &Pod) -> Option<String> {
        evacuation::reason_if_not_replaced(pod)
    }
}
