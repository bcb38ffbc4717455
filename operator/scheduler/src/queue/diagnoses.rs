//! Limiting how often a waiting pod's reason changes.
//!
//! kube-scheduler asks about every waiting pod whenever one ends, and writes a condition and events for
//! each answer that differs from the last. So the last answer is repeated, unless there is good cause.

use std::collections::HashMap;

use tranche_core::{
    fit::PoolRequest,
    unschedulable::{Diagnosis, Unschedulable},
};

use crate::types::{
    object::{PodUid, Seconds, Timestamp},
    pod::PodInfo,
};

/// A namespace's pods get this many new answers at once, and then one in each `REFILL_PERIOD`.
const BURST: i64 = 16;
const REFILL_PERIOD: Seconds = 10;
/// Beyond that, a pod that has come to lack something else is told after this long. The time doubles
/// with each such answer.
const INITIAL_BACKOFF: Seconds = 60;

/// What a pod lacks. A change of this matters more to its owner than a change of figures.
#[derive(Clone, Copy, PartialEq)]
enum Shortage {
    /// Nothing, once other pods have left.
    Time,
    Quota,
    PodMaximum,
    /// No node has cards that would do, even empty.
    SuitableCards,
    Room,
}

impl Shortage {
    fn of(diagnosis: &Diagnosis) -> Self {
        match diagnosis.reason {
            Unschedulable::WaitingForEvictions { .. } | Unschedulable::AlreadyBinding => Self::Time,
            Unschedulable::QuotaExceeded { .. } | Unschedulable::ElasticQuotaExceeded { .. } => {
                Self::Quota
            }
            Unschedulable::PodMaximumExceeded { .. }
            | Unschedulable::LimitAboveQuota { .. }
            | Unschedulable::ComputeWeightExceeded { .. }
            | Unschedulable::LatencyNotAllowed { .. } => Self::PodMaximum,
            Unschedulable::CardsTooSmall { .. }
            | Unschedulable::NoCardsAvailable { .. }
            | Unschedulable::NoElasticNode { .. }
            | Unschedulable::NoComputeNode { .. }
            | Unschedulable::NoMatchingCards { .. }
            | Unschedulable::TooFewCards { .. } => Self::SuitableCards,
            Unschedulable::InsufficientGpuMemory { .. }
            | Unschedulable::InsufficientSlices { .. }
            | Unschedulable::CardsOversubscribed { .. }
            | Unschedulable::InsufficientHostMemory { .. }
            | Unschedulable::AntiAffinity { .. }
            | Unschedulable::WaitingForOtherTeams { .. }
            | Unschedulable::AnnotationsTooLarge { .. } => Self::Room,
        }
    }
}

struct LastAnswer {
    diagnosis: Diagnosis,
    requests: Vec<PoolRequest>,
    at: Timestamp,
    backoff: Seconds,
}

#[derive(Default)]
pub struct Diagnoses {
    last: HashMap<PodUid, LastAnswer>,
    /// A token bucket for each namespace, kept as the time at which it will be full again.
    full_at: HashMap<String, Timestamp>,
}

impl Diagnoses {
    /// The answer for kube-scheduler: this diagnosis, or the one that the pod was last given.
    pub fn answer(&mut self, pod: &PodInfo, diagnosis: Diagnosis, now: Timestamp) -> Diagnosis {
        let mut backoff = INITIAL_BACKOFF;
        if let Some(last) = self.last.get(pod.uid()) {
            if last.diagnosis == diagnosis {
                return diagnosis;
            }
            backoff = last.backoff;
            let shortages = [Shortage::of(&last.diagnosis), Shortage::of(&diagnosis)];
            let lacks_something_else = shortages[0] != shortages[1];
            let follows_eviction = lacks_something_else && shortages.contains(&Shortage::Time);
            if last.requests != pod.requests || follows_eviction {
                // The pod's owner is told at once of what follows from the pod's own doing.
            } else if lacks_something_else && now - last.at >= backoff {
                backoff = backoff.saturating_mul(2);
            } else {
                let namespace = pod.meta.key.namespace.clone();
                let full_at = self.full_at.entry(namespace).or_insert(now);
                if *full_at - now >= BURST * REFILL_PERIOD {
                    return last.diagnosis.clone();
                }
                *full_at = now.max(*full_at) + REFILL_PERIOD;
            }
        }
        let answer = LastAnswer {
            diagnosis: diagnosis.clone(),
            requests: pod.requests.clone(),
            at: now,
            backoff,
        };
        self.last.insert(pod.uid().into(), answer);
        diagnosis
    }

    pub fn forget(&mut self, uid: &str) {
        self.last.remove(uid);
    }

    /// Drops the buckets that are full.
    pub fn expire(&mut self, now: Timestamp) {
        self.full_at.retain(|_, full_at| *full_at > now);
    }

    pub fn pods(&self) -> impl Iterator<Item = &PodUid> {
        self.last.keys()
    }
}
