//! What waiting pods have been told.
//!
//! The scheduler asks about every waiting pod whenever one ends, and writes a condition and events for
//! each answer that differs from the last. So the last answer is repeated, unless there is good cause.

use std::collections::HashMap;

use tranche_core::fit::DeviceRequest;

use super::{Time, claim::Claim};

/// A namespace's pods get this many new answers at once, and then one in each `PERIOD`.
const BURST: Time = 16;
const PERIOD: Time = 10;
/// Beyond that, a pod that has come to lack something else is told after this long. The time doubles
/// with each such answer.
const FIRST_DELAY: Time = 60;

/// What a pod lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Lack {
    /// Nothing, once other pods have left.
    Time,
    Quota,
    /// A quota's `perPod.max` is below its size.
    Permission,
    /// No node has cards that would do, even empty.
    Cards,
    Room,
}

/// Why a pod must wait.
pub struct Reason {
    pub lack: Lack,
    /// In the words that reach its events.
    pub text: String,
}

struct Told {
    reason: Reason,
    needs: Vec<DeviceRequest>,
    at: Time,
    delay: Time,
}

#[derive(Default)]
pub struct Reasons {
    /// By UID.
    told: HashMap<String, Told>,
    /// When each namespace will have its whole burst again.
    rested_at: HashMap<String, Time>,
}

impl Reasons {
    /// The answer for the scheduler: these words, or those that the pod was last given.
    pub fn tell(&mut self, claim: &Claim, reason: Reason, now: Time) -> String {
        let mut delay = FIRST_DELAY;
        if let Some(told) = self.told.get(claim.uid()) {
            if told.reason.text == reason.text {
                return reason.text;
            }
            delay = told.delay;
            let lacks = [told.reason.lack, reason.lack];
            let is_different = told.reason.lack != reason.lack;
            if told.needs != claim.needs || (is_different && lacks.contains(&Lack::Time)) {
                // These follow a change to the pod, or an eviction for it.
            } else if is_different && now - told.at >= delay {
                delay = delay.saturating_mul(2);
            } else {
                let rested_at = self
                    .rested_at
                    .entry(claim.who.id.namespace.clone())
                    .or_insert(now);
                if *rested_at - now >= BURST * PERIOD {
                    return told.reason.text.clone();
                }
                *rested_at = now.max(*rested_at) + PERIOD;
            }
        }
        let text = reason.text.clone();
        let told = Told {
            reason,
            needs: claim.needs.clone(),
            at: now,
            delay,
        };
        self.told.insert(claim.uid().into(), told);
        text
    }

    pub fn forget(&mut self, uid: &str) {
        self.told.remove(uid);
    }

    /// Drops what no longer bears on any answer.
    pub fn tidy(&mut self, now: Time) {
        self.rested_at.retain(|_, rested_at| *rested_at > now);
    }

    pub fn is_empty(&self) -> bool {
        self.told.is_empty()
    }
}
