//! How much effort may go into remapping idle pages, while there is room to grow instead.
//!
//! A program whose blocks never fit its free spans could have pages remapped for ever, so remapping
//! gets a small part of the time. But one large block that met an empty budget would raise the
//! heap's peak for good. So large growths are avoided regardless of time, until they add up to the
//! peak of live bytes.

use std::time::Duration;

/// Remapping gets one part in this many of all time.
const TIME_DIVISOR: u32 = 50;
/// The most time that can be saved up, which is also the longest wait for streams.
const MAX_WAIT: Duration = Duration::from_millis(100);
/// A growth is large if it exceeds one part in this many of what is held.
const LARGE_GROWTH_DIVISOR: u64 = 64;

/// The growth that remapping would avoid. All its figures are in bytes.
#[derive(Clone, Copy)]
pub struct Growth {
    pub size: u64,
    /// What the heap holds before it.
    pub held: u64,
    /// The peak of live bytes, with the new block counted.
    pub peak_live: u64,
}

pub struct RemapBudget {
    /// The moment up to which the part of time has been spent.
    spent_until: Duration,
    /// The sum of the large growths that have been avoided.
    large_growths_avoided: u64,
    /// Streams have been too far behind, so until then a large growth gets no full wait for them.
    backoff_until: Duration,
}

/// Permission to remap pages once.
pub struct Permit {
    /// How long it may wait for streams.
    pub timeout: Duration,
    issued_at: Duration,
    /// The size of the growth, if that is charged as a large one and not by its time.
    large_growth: Option<u64>,
}

impl RemapBudget {
    pub fn new(now: Duration) -> Self {
        Self {
            spent_until: now,
            large_growths_avoided: 0,
            backoff_until: now,
        }
    }

    pub fn permit(&mut self, now: Duration, growth: Growth) -> Option<Permit> {
        let saving_since = now.saturating_sub(MAX_WAIT * TIME_DIVISOR);
        self.spent_until = self.spent_until.max(saving_since);
        let time_left = now.saturating_sub(self.spent_until) / TIME_DIVISOR;
        let is_large = growth.size > growth.held / LARGE_GROWTH_DIVISOR
            && self.large_growths_avoided < growth.peak_live;
        if !is_large && time_left.is_zero() {
            return None;
        }
        let timeout = if is_large && now >= self.backoff_until {
            MAX_WAIT
        } else {
            time_left
        };
        Some(Permit {
            timeout,
            issued_at: now,
            large_growth: is_large.then_some(growth.size),
        })
    }

    /// Call this when a permit's wait for streams has timed out, as well as [`Self::charge`].
    pub fn note_timeout(&mut self, permit: &Permit, now: Duration) {
        if permit.timeout == MAX_WAIT {
            self.backoff_until = now + MAX_WAIT * TIME_DIVISOR;
        }
    }

    pub fn charge(&mut self, permit: Permit, now: Duration) {
        match permit.large_growth {
            Some(size) => self.large_growths_avoided += size,
            None => self.spent_until += (now - permit.issued_at) * TIME_DIVISOR,
        }
    }
}
