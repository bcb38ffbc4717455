//! The pods that the scheduler has given up on for now.

use std::{cmp::Reverse, collections::HashMap};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};

use super::books::Claim;
use crate::follow::Id;

struct Waiter {
    claim: Claim,
    /// Higher priority first, then older.
    rank: (Reverse<i32>, Option<Timestamp>),
    /// The revision of the books at which it was last looked at.
    seen_at: Option<u64>,
}

#[derive(Default)]
pub struct Waiting {
    by_uid: HashMap<String, Waiter>,
}

impl Waiting {
    /// Takes note of a pod that has no node.
    pub fn observe(&mut self, pod: &Pod) {
        let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let refused = conditions.filter(|condition| condition.type_ == "PodScheduled");
        let refused = refused
            .filter_map(|condition| condition.reason.as_deref())
            .any(|why| why != "SchedulingGated");
        if refused && let Ok(claim) = Claim::of(pod) {
            let priority = pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0);
            let rank =
                (Reverse(priority), pod.metadata.creation_timestamp.as_ref().map(|time| time.0));
            self.by_uid.entry(claim.pod.uid.clone()).or_insert(Waiter {
                claim,
                rank,
                seen_at: None,
            });
        }
    }

    pub fn forget(&mut self, uid: &str) {
        self.by_uid.remove(uid);
    }

    pub fn try_again(&mut self, uid: &str) {
        if let Some(waiter) = self.by_uid.get_mut(uid) {
            waiter.seen_at = None;
        }
    }

    /// The first `most` pods that fit. Each pod is looked at once for each revision of the books.
    pub fn due(&mut self, revision: u64, most: usize, fits: impl Fn(&Claim) -> bool) -> Vec<Id> {
        let mut unseen: Vec<_> =
            self.by_uid.values_mut().filter(|waiter| waiter.seen_at != Some(revision)).collect();
        // Those passed over longest go first, so that pods held up by something else starve nobody.
        unseen.sort_by_key(|waiter| (waiter.seen_at, waiter.rank));
        let fitting = unseen.into_iter().filter_map(|waiter| {
            waiter.seen_at = Some(revision);
            fits(&waiter.claim).then(|| waiter.claim.pod.clone())
        });
        fitting.take(most).collect()
    }

    pub fn count_by_namespace(&self) -> HashMap<&str, i32> {
        let mut counts = HashMap::new();
        for waiter in self.by_uid.values() {
            *counts.entry(waiter.claim.pod.namespace.as_str()).or_default() += 1;
        }
        counts
    }
}
