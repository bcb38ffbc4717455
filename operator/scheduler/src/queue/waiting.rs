//! The queue itself.
//!
//! A pod is *pending* while the watch shows it with no node. It is *queued* from the first time that
//! the scheduler refuses it, which can be before the watch has shown it. To *requeue* a pod is to update
//! it, so that kube-scheduler asks about it again.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Instant};

use tranche_core::{Bytes, unschedulable::Diagnosis};

use super::{contenders::Contenders, diagnoses::Diagnoses, feasible::FeasibleNodes, turns::Turns};
use crate::{
    cache::{booking::QueuePosition, store::Nomination},
    types::{
        object::{PodUid, Seconds, Timestamp},
        pod::{Gate, PendingPod, PodInfo, PodMeta},
    },
};

/// How often a queued pod is looked at while nothing changes: pods age, and some get stuck.
const REVIEW_PERIOD: Seconds = 10;
/// How long a requeued pod is given before those behind it are requeued. kube-scheduler backs off for
/// up to 4 s.
const REQUEUE_TIMEOUT: Seconds = 5;
const MAX_RECENT_FEASIBLE: usize = 16;

/// Why a pod could not be requeued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequeueFailure {
    /// The API server is busy or away.
    Transient,
    /// It refuses changes to this pod.
    Refused,
}

/// A pod that the scheduler has refused.
pub struct QueuedPod {
    pub pod: Arc<PodInfo>,
    pub feasible: FeasibleNodes,
    /// Higher than that of each pod that was first refused earlier.
    sequence: u64,
    /// When it was first refused. Its time behind a gate is no part of its wait.
    pub queued_at: Timestamp,
    /// When kube-scheduler last asked about it.
    pub asked_at: Timestamp,
    /// When it was first requeued after that, as long as there is still room for it.
    pub requeued_at: Option<Timestamp>,
    /// The revision at which it was last looked at.
    pub reviewed: Option<u64>,
    review_by: Timestamp,
}

impl QueuedPod {
    /// Whether kube-scheduler has let a requeue pass. The pod then lacks something other than a card.
    pub fn is_unanswered(&self, now: Timestamp) -> bool {
        self.requeued_at
            .is_some_and(|at| now - at >= REQUEUE_TIMEOUT)
    }
}

/// A requeue that kube-scheduler has yet to answer.
struct Attempt {
    /// What the pod is expected to take. It keeps other pods from being requeued, but not from being
    /// placed.
    expected: Option<Nomination>,
    until: Timestamp,
}

struct Observed {
    pod: PendingPod,
    seen: Instant,
}

#[derive(Default)]
pub struct Queue {
    pending: HashMap<PodUid, Observed>,
    queued: HashMap<PodUid, QueuedPod>,
    pub contenders: Contenders,
    pub turns: Turns,
    /// The latest distinct sets of feasible nodes.
    recent_feasible: Vec<FeasibleNodes>,
    last_sequence: u64,
    attempts: HashMap<PodUid, Attempt>,
    /// How many pods to requeue beyond those that fit together, since others were not asked about.
    extra_attempts: usize,
    diagnoses: Diagnoses,
    /// Rises whenever an attempt ends, or a pod leaves the queue.
    revision: u64,
}

/// Pending pods.
impl Queue {
    pub fn observe(&mut self, pod: PendingPod) {
        let uid = pod.meta.key.uid.clone();
        let seen = Instant::now();
        self.pending.insert(uid, Observed { pod, seen });
    }

    pub fn forget(&mut self, uid: &str) {
        self.pending.remove(uid);
        self.dequeue(uid);
    }

    pub fn pending(&self) -> impl Iterator<Item = &PendingPod> {
        self.pending.values().map(|observed| &observed.pod)
    }

    pub fn is_pending(&self, uid: &str) -> bool {
        self.pending.contains_key(uid)
    }

    /// The pods that wait for any reason, but for those not yet tried and those behind another's gate.
    pub fn unschedulable(&self) -> impl Iterator<Item = &PodMeta> {
        self.pending()
            .filter(|pod| pod.gate == Gate::Quota || pod.has_failed_scheduling)
            .map(|pod| &*pod.meta)
    }

    /// When the watch showed a pod in this version, unless it has shown another since.
    pub fn seen_at(&self, uid: &str, version: &str) -> Option<Instant> {
        let observed = self.pending.get(uid)?;
        (observed.pod.version == version).then_some(observed.seen)
    }
}

/// Queued pods.
impl Queue {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn queued(&self) -> impl Iterator<Item = &QueuedPod> {
        self.queued.values()
    }

    pub fn get(&self, uid: &str) -> Option<&QueuedPod> {
        self.queued.get(uid)
    }

    /// By priority, and then by position. Lower is sooner.
    pub fn order(&self, pod: &PodInfo) -> (Reverse<i32>, QueuePosition) {
        (Reverse(pod.meta.priority), self.position(pod))
    }

    pub fn position(&self, pod: &PodInfo) -> QueuePosition {
        let queued = self.get(pod.uid());
        QueuePosition {
            created: pod.created,
            sequence: queued.map_or(u64::MAX, |queued| queued.sequence),
        }
    }

    /// Records a refusal, and gives the diagnosis to pass on. A pod that is queued keeps its position.
    /// With no revision as `reviewed`, it is looked at again in the next pass.
    pub fn enqueue(
        &mut self,
        pod: &Arc<PodInfo>,
        mut feasible: FeasibleNodes,
        diagnosis: Diagnosis,
        reviewed: Option<u64>,
        now: Timestamp,
    ) -> Diagnosis {
        self.last_sequence += 1;
        let recent = &mut self.recent_feasible;
        if !recent.iter().any(|other| feasible.share_with(other)) {
            recent.truncate(MAX_RECENT_FEASIBLE - 1);
            recent.insert(0, feasible.clone());
        }
        let earlier = self.get(pod.uid());
        let queued = QueuedPod {
            pod: pod.clone(),
            feasible,
            sequence: earlier.map_or(self.last_sequence, |earlier| earlier.sequence),
            queued_at: earlier.map_or(now, |earlier| earlier.queued_at),
            asked_at: now,
            requeued_at: None,
            reviewed,
            review_by: now + REVIEW_PERIOD,
        };
        if earlier.is_none() {
            self.contenders.push(pod, &queued.feasible, Bytes::ZERO);
        }
        self.queued.insert(pod.uid().into(), queued);
        self.diagnoses.answer(pod, diagnosis, now)
    }

    pub fn dequeue(&mut self, uid: &str) {
        // Another pod may have yielded to this one.
        if self.queued.remove(uid).is_some() {
            self.revision += 1;
        }
        self.diagnoses.forget(uid);
        self.end_attempt(uid);
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.queued.is_empty()
    }

    pub fn check_invariants(&self) -> Result<(), String> {
        let mut noted = self.attempts.keys().chain(self.diagnoses.pods());
        match noted.find(|uid| !self.queued.contains_key(*uid)) {
            Some(uid) => Err(format!(
                "something is kept of pod {uid}, which is not queued"
            )),
            None => Ok(()),
        }
    }
}

/// Requeueing.
impl Queue {
    pub fn due_for_review(
        &self,
        revision: u64,
        now: Timestamp,
    ) -> impl Iterator<Item = &QueuedPod> {
        self.queued().filter(move |queued| {
            let is_outdated = queued.requeued_at.is_none() && queued.reviewed != Some(revision);
            (queued.review_by <= now || is_outdated)
                && !self.attempts.contains_key(queued.pod.uid())
        })
    }

    /// What the pods that have just been requeued are expected to take.
    pub fn expected(&self) -> impl Iterator<Item = &Nomination> {
        let attempts = self.attempts.values();
        attempts.filter_map(|attempt| attempt.expected.as_ref())
    }

    /// Records that a pod was looked at. `expected` is the room that it would get, if it is requeued.
    pub fn record_review(
        &mut self,
        uid: &str,
        mut expected: Option<Nomination>,
        revision: u64,
        now: Timestamp,
    ) {
        let Some(queued) = self.queued.get_mut(uid) else {
            return;
        };
        queued.reviewed = Some(revision);
        queued.review_by = now + REVIEW_PERIOD;
        if expected.is_none() {
            queued.requeued_at = None;
        } else if queued.requeued_at.is_none() {
            // Only a pod's first requeue holds up those behind it.
            queued.requeued_at = Some(now);
            if self.extra_attempts > 0 {
                self.extra_attempts -= 1;
                expected = None;
            }
            let until = now + REQUEUE_TIMEOUT;
            self.attempts
                .insert(uid.into(), Attempt { expected, until });
        }
    }

    /// Records that kube-scheduler has asked about a pod.
    pub fn record_question(&mut self, uid: &str) {
        if self
            .get(uid)
            .is_some_and(|queued| queued.requeued_at.is_some())
        {
            self.extra_attempts = 0;
        }
        self.end_attempt(uid);
    }

    /// Lets the pods behind one that could not be requeued have their turn.
    pub fn record_failure(&mut self, uid: &str, failure: RequeueFailure, now: Timestamp) {
        self.end_attempt(uid);
        // One that is refused is given up in time, like any about which nothing is asked.
        if failure == RequeueFailure::Transient
            && let Some(queued) = self.queued.get_mut(uid)
            && queued.requeued_at.is_some()
        {
            queued.requeued_at = Some(now);
            queued.review_by = now + 1;
        }
    }

    /// Each attempt that goes unanswered is followed by three, so that many pods which lack something
    /// other than a card do not hold up the queue for long.
    pub fn expire(&mut self, now: Timestamp) {
        let expired = self.attempts.extract_if(|_, attempt| attempt.until <= now);
        let unanswered = expired.count();
        if unanswered > 0 {
            self.extra_attempts += 2 * unanswered;
            self.revision += 1;
        }
        self.diagnoses.expire(now);
    }

    fn end_attempt(&mut self, uid: &str) {
        if self.attempts.remove(uid).is_some() {
            self.revision += 1;
        }
    }
}
