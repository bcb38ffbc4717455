//! How much effort may go on moving idle pages, while there is room to grow instead.
//!
//! A program whose blocks never fit its holes could have pages moved for ever, so moving gets a
//! small share of the time. But one large block that met an empty allowance would raise the pool's
//! peak for good. So leaps may also be avoided until they add up to the peak, however long that takes.

use std::time::Duration;

/// Moving gets one part in this many of all time.
const SHARE: u32 = 50;
/// The most time that can be saved up, and the longest wait for streams.
const MOST: Duration = Duration::from_millis(100);

pub struct Allowance {
    /// Up to when the share of time has been used.
    spent_until: Duration,
    /// The bytes of the leaps that have been avoided.
    leapt: u64,
    /// Streams have been too far behind, and a leap does not wait for them until then.
    impatient_until: Duration,
}

/// Leave to move pages once.
pub struct Permit {
    pub patience: Duration,
    given: Duration,
    is_leap: bool,
}

impl Allowance {
    pub fn new(now: Duration) -> Self {
        Self {
            spent_until: now,
            leapt: 0,
            impatient_until: now,
        }
    }

    pub fn permit(&mut self, now: Duration, peak: u64, is_leap: bool) -> Option<Permit> {
        self.spent_until = self.spent_until.max(now.saturating_sub(MOST * SHARE));
        let left = now.saturating_sub(self.spent_until) / SHARE;
        let is_leap = is_leap && self.leapt < peak;
        let patience = if is_leap && now >= self.impatient_until {
            MOST
        } else {
            left
        };
        (is_leap || !left.is_zero()).then_some(Permit {
            patience,
            given: now,
            is_leap,
        })
    }

    pub fn charge(&mut self, permit: Permit, bytes: u64, now: Duration, timed_out: bool) {
        match permit.is_leap {
            true => self.leapt += bytes,
            false => self.spent_until += (now - permit.given) * SHARE,
        }
        if timed_out && permit.patience == MOST {
            self.impatient_until = now + MOST * SHARE;
        }
    }
}
