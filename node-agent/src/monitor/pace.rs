//! When to take a sample. Asking what a card has lost in all costs little, and asking who holds it
//! costs more with every process.

use std::time::{Duration, Instant};

/// The least time between samples while nothing changes.
const IDLE: Duration = Duration::from_secs(5);
/// A sample is followed by a pause of this many times the work that it took, up to the longest.
const REST: u32 = 400;
const LONGEST: Duration = Duration::from_secs(10);
/// How many samples follow a change. Several conclusions need that many to agree.
const FOLLOW_UP: u32 = 5;

/// What the last sample left open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    None,
    /// Something may be wrong that harms nobody else.
    Some,
    /// A pod is over its booking, or has no share and is on booked memory.
    Grave,
}

#[derive(Default)]
pub struct Pace {
    signs: Vec<u64>,
    owed: u32,
    /// When the last sample was taken, and the work that it took.
    last: Option<(Instant, Duration)>,
}

impl Pace {
    /// `look` gives figures that change when a sample would. It is not called while none can be due.
    pub fn is_due(&mut self, look: impl FnOnce() -> Vec<u64>, doubt: Doubt, now: Instant) -> bool {
        let has_rested = |(then, work): (Instant, Duration)| now - then >= LONGEST.min(work * REST);
        if doubt != Doubt::Grave && !self.last.is_none_or(has_rested) {
            return false;
        }
        if std::mem::replace(&mut self.signs, look()) != self.signs {
            self.owed = FOLLOW_UP;
        }
        self.owed > 0
            || doubt != Doubt::None
            || self.last.is_none_or(|(then, _)| now - then >= IDLE)
    }

    pub fn took(&mut self, work: Duration, now: Instant) {
        (self.owed, self.last) = (self.owed.saturating_sub(1), Some((now, work)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The samples in 100 ticks of 0.4 s.
    fn samples(work_ms: u64, sign: fn(u64) -> u64, doubt: Doubt) -> usize {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let is_taken = |tick: &u64| {
            let now = start + Duration::from_millis(400 * tick);
            let is_due = pace.is_due(|| vec![sign(*tick)], doubt, now);
            is_due
                .then(|| pace.took(Duration::from_millis(work_ms), now))
                .is_some()
        };
        (0..100).filter(is_taken).count()
    }

    #[test]
    fn a_quiet_or_crowded_node_is_sampled_less_unless_a_pod_is_over() {
        assert_eq!(samples(1, |tick| tick, Doubt::None), 100);
        assert_eq!(samples(1, |_| 7, Doubt::None), 5 + 7);
        assert_eq!(samples(5, |tick| tick, Doubt::None), 20);
        assert_eq!(samples(900, |tick| tick, Doubt::None), 4);
        assert_eq!(samples(900, |_| 7, Doubt::None), 4);
        assert_eq!(samples(900, |_| 7, Doubt::Grave), 100);
    }
}
