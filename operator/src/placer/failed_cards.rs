//! Moving servers off a card that stays `Unhealthy` or `Lost`.
//!
//! Only the pods of Deployments and StatefulSets are evicted, since those are made again at no cost
//! to their owners. An eviction would count against a Job, and would be the end of a bare pod.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::ResourceExt;
use tranche_api::names::events;
use tranche_runtime::ObjectRef;

use super::{evacuate::Evacuation, term::Term};

/// The label that a Deployment gives its ReplicaSets' pods.
pub const TEMPLATE_HASH: &str = "pod-template-hash";

pub struct FailedCards {
    grace: Duration,
    /// When this leader first saw each card failed, by UUID.
    since: HashMap<String, Instant>,
}

impl FailedCards {
    pub fn new(grace: Duration) -> Self {
        Self {
            grace,
            since: HashMap::new(),
        }
    }
}

impl Evacuation for FailedCards {
    const EVICTED: &str = events::CARD_EVICTED;
    const STAYS: &str = events::CARD_NOT_EVICTED;
    const CAUSE: &str = "its GPU has failed and has not recovered";

    fn due(&mut self, term: &Term) -> Vec<ObjectRef> {
        let pods = term.books.lock().on_failed_cards();
        let before = std::mem::take(&mut self.since);
        let mut due = Vec::new();
        for (pod, card) in pods {
            let since = before.get(&card).copied().unwrap_or_else(Instant::now);
            self.since.insert(card, since);
            if since.elapsed() >= self.grace {
                due.push(pod);
            }
        }
        due
    }

    fn objection(&self, pod: &Pod) -> Option<String> {
        let replaces_it = |owner: &OwnerReference| {
            let is_of_deployment =
                owner.kind == "ReplicaSet" && pod.labels().contains_key(TEMPLATE_HASH);
            owner.controller == Some(true)
                && owner.api_version.starts_with("apps/")
                && (is_of_deployment || owner.kind == "StatefulSet")
        };
        let why = "it belongs to no Deployment or StatefulSet. Create it again to get another card";
        (!pod.owner_references().iter().any(replaces_it)).then(|| why.into())
    }
}
