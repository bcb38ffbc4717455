//! When to have the scheduler look at a waiting pod again.
//!
//! Each wake costs several writes, so only as many pods are woken as fit together.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant},
};

use tranche_runtime::ObjectRef;

use super::{
    Books, Time,
    booking::Kind,
    claim::Claim,
    holds::{Hold, STARVATION, Verdict},
    place::Stage,
    waiting::Waiter,
};

/// How often a pod is looked at while the books do not change: pods age, and some get stuck.
pub const REVIEW: Time = STARVATION;
/// How long a pod that has been woken is given before those behind it are. The scheduler backs off for
/// up to 4 s.
const ANSWER: Time = 5;
/// A pod about which the scheduler does not ask for this long after a wake lacks something else
/// than a card. The scheduler will ask by itself when that changes.
const SILENCE: Time = 30;

/// A wake that the scheduler has yet to answer.
pub(super) struct Call {
    /// What the pod is expected to take. It keeps other pods from being woken, but not from being placed.
    room: Option<Hold>,
    until: Time,
}

/// Why a pod could not be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeFailure {
    /// The API server is busy or away.
    Passing,
    /// It refuses changes to this pod.
    Refused,
}

/// A pod whose call is in the books, and the hold that is out of them meanwhile.
type Displaced = (String, Option<Hold>);

impl Books {
    /// Looks at the waiting pods that are due, for about `effort`. Keeps their holds up to date, and
    /// gives up to `most` for which room can now be found or made.
    pub fn due_to_wake(&mut self, most: usize, effort: Duration, now: Time) -> Vec<ObjectRef> {
        self.release_placing(
            |stage| matches!(stage, Stage::Reserved { until, .. } if *until <= now),
        );
        self.end_charges(now);
        self.end_unanswered_calls(now);
        self.waiting.reasons.tidy(now);

        let (began, revision) = (Instant::now(), self.revision());
        let mut due = self.due_for_review(revision, now);
        let called: Vec<_> = self.waiting.calls.keys().cloned().collect();
        let mut displaced: Vec<_> = called.iter().filter_map(|uid| self.lay_call(uid)).collect();
        let (mut woken, mut is_in_line) = (Vec::new(), true);
        while let Some((claim, _)) = due.pop() {
            if self.review(&claim, revision, now) {
                displaced.extend(self.lay_call(claim.uid()));
                woken.push(claim.who.id.clone());
            }
            if woken.len() == most || began.elapsed() > effort {
                break;
            }
            // The rest of the time is for those passed over longest, so that a long queue is all seen.
            if is_in_line && began.elapsed() > effort / 2 {
                is_in_line = false;
                due.sort_by_key(|(_, reviewed)| Reverse(*reviewed));
            }
        }
        for (uid, hold) in displaced {
            let call = self.lift_hold(&uid);
            if let Some(hold) = hold {
                self.lay_hold(hold);
            }
            if let Some(call) = call {
                self.fleet.tidy(call.slot);
            }
        }
        woken
    }

    /// Lets the pods behind one that could not be woken have their turn.
    pub fn wake_failed(&mut self, uid: &str, failure: WakeFailure, now: Time) {
        self.waiting.end_call(uid);
        // One that is refused is given up, with its hold, like any about which nothing is asked.
        if failure == WakeFailure::Passing
            && let Some(waiter) = self.waiting.waiters.get_mut(uid)
            && waiter.woken.is_some()
        {
            (waiter.woken, waiter.review_by) = (Some(now), now + 1);
        }
    }

    /// Each call that goes unanswered is followed by three, so that many pods which lack something else
    /// do not hold up the queue for long.
    fn end_unanswered_calls(&mut self, now: Time) {
        let unanswered = self
            .waiting
            .calls
            .extract_if(|_, call| call.until <= now)
            .count();
        if unanswered > 0 {
            self.waiting.spare_calls += 2 * unanswered;
            self.waiting.revision += 1;
        }
    }

    /// The first in line is last. Each has the revision at which it was last looked at.
    fn due_for_review(&self, revision: u64, now: Time) -> Vec<(Arc<Claim>, Option<u64>)> {
        let is_due = |waiter: &&Waiter| {
            let is_outdated = waiter.woken.is_none() && waiter.reviewed != Some(revision);
            (waiter.review_by <= now || is_outdated)
                && !self.waiting.calls.contains_key(waiter.claim.uid())
        };
        let due = self.waiting.waiters.values().filter(is_due);
        let mut due: Vec<_> = due
            .map(|waiter| (waiter.claim.clone(), waiter.reviewed))
            .collect();
        due.sort_by_cached_key(|(claim, _)| {
            (
                claim.who.priority,
                Reverse(self.waiting.place_in_line(claim)),
            )
        });
        due
    }

    /// Puts the room of a pod's call in the books, in place of its hold.
    fn lay_call(&mut self, uid: &str) -> Option<Displaced> {
        let room = self.waiting.calls.get(uid)?.room.clone()?;
        let hold = self.lift_hold(uid);
        self.lay_hold(room);
        Some((uid.into(), hold))
    }

    /// Whether to wake the pod.
    fn review(&mut self, claim: &Claim, revision: u64, now: Time) -> bool {
        let Some(mut waiter) = self.waiting.waiters.remove(claim.uid()) else {
            return false;
        };
        let had = self.lift_hold(claim.uid());
        let is_known = self.waiting.is_unbound(claim.uid());
        let silent_since = waiter.woken.or((!is_known).then_some(waiter.asked));
        if silent_since.is_some_and(|then| now - then >= SILENCE) {
            self.waiting.stop(claim.uid());
            self.replace_hold(had, None);
            return false;
        }
        let slots = waiter.eligible(&self.fleet);
        // Only the scheduler knows if the pod can run on a node now, so it is asked before any eviction.
        let (place, hold) = match self.decide(claim, &slots, had.as_ref(), now) {
            Verdict::Fits(slot, fit) => (Some((slot, fit)), had.clone()),
            Verdict::Evict(plan) => (Some((plan.slot, plan.fit)), had.clone()),
            Verdict::Hold(hold) => (None, Some(hold)),
            Verdict::Wait => (None, None),
        };
        // A pod that has been woken before holds up nobody again.
        if let Some((slot, fit)) = place.as_ref().filter(|_| waiter.woken.is_none()) {
            let room = if self.waiting.spare_calls > 0 {
                self.waiting.spare_calls -= 1;
                None
            } else {
                let rank = self.rank(claim, had.as_ref());
                Some(self.hold(claim, *slot, fit, Kind::Held, rank, now))
            };
            self.waiting.calls.insert(
                claim.uid().into(),
                Call {
                    room,
                    until: now + ANSWER,
                },
            );
        }
        self.replace_hold(had, hold);
        waiter.woken = place.is_some().then(|| waiter.woken.unwrap_or(now));
        (waiter.reviewed, waiter.review_by) = (Some(revision), now + REVIEW);
        self.waiting.waiters.insert(claim.uid().into(), waiter);
        place.is_some()
    }
}
