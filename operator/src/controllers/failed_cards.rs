//! Evicts servers from a card that stays `Unhealthy` or `Lost`.
//!
//! Only the pods of Deployments and StatefulSets are evicted, since those are made again at no cost
//! to their owners. An eviction would count against a Job, and would be the end of a bare pod.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::ResourceExt;
use tranche_api::reasons::EventReason;
use tranche_scheduler::PodOnFailedCard;

use super::evacuation::{self, Candidate, Evacuation};
use crate::{index, leader::Context};

/// The label that a Deployment gives its ReplicaSets' pods.
pub const TEMPLATE_HASH: &str = "pod-template-hash";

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
        let replaces_pod = |owner: &OwnerReference| {
            let is_deployment =
                owner.kind == "ReplicaSet" && pod.labels().contains_key(TEMPLATE_HASH);
            owner.controller == Some(true)
                && owner.api_version.starts_with("apps/")
                && (is_deployment || owner.kind == "StatefulSet")
        };
        if pod.owner_references().iter().any(replaces_pod) {
            return None;
        }
        Some(
            "it belongs to no Deployment or StatefulSet. Create it again to get another card"
                .into(),
        )
    }
}
