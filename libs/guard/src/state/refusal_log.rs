//! Telling of refusals, on standard error and in the ledger, without a flood.
//!
//! The guard cannot know whether a refusal will harm the program. Frameworks and the shared
//! allocator meet one, free their cached memory and try again.

use tranche_sys::{self as sys, Fd};

use crate::{pools::Pools, refusal::Refusal, text::Text};

/// The least time between two lines of one process. Frameworks probe for memory.
const LINE_INTERVAL_MS: u64 = 10_000;
/// The driver and the frameworks try a refused request again at once. Within this time it counts
/// as the same one.
const COUNT_INTERVAL_MS: u64 = 100;

pub struct RefusalLog {
    lines: RateLimit<LINE_INTERVAL_MS>,
    counts: RateLimit<COUNT_INTERVAL_MS>,
}

impl RefusalLog {
    pub const fn new() -> Self {
        Self {
            lines: RateLimit::new(),
            counts: RateLimit::new(),
        }
    }

    #[cold]
    pub fn report(&mut self, pools: &mut Pools, refusal: Refusal) {
        let now = sys::monotonic_ms();
        if self.lines.allows(now) {
            let line = Text::<512>::format(format_args!("tranche: {refusal}\n"));
            let _ = Fd::STDERR.write(line.as_bytes());
        }
        if self.counts.allows(now) {
            pools.record_refusal(refusal);
        }
    }
}

/// Allows one event in each interval.
struct RateLimit<const INTERVAL_MS: u64> {
    last_allowed: Option<u64>,
}

impl<const INTERVAL_MS: u64> RateLimit<INTERVAL_MS> {
    const fn new() -> Self {
        Self { last_allowed: None }
    }

    fn allows(&mut self, now: u64) -> bool {
        let is_due = self
            .last_allowed
            .is_none_or(|then| now.wrapping_sub(then) >= INTERVAL_MS);
        if is_due {
            self.last_allowed = Some(now);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_that_are_dropped_do_not_delay_the_next_one() {
        let mut limit = RateLimit::<100>::new();
        let allowed = [0, 50, 99, 100, 199, 200].map(|now| limit.allows(now));
        assert_eq!(allowed, [true, false, false, true, false, true]);
    }
}
