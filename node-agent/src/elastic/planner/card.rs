//! A card, as the planner sees it. Sizes are in bytes.

use std::time::Instant;

/// What no burst is given of a card, since a restore that meets a full card ruins its process.
pub const MARGIN: u64 = 128 << 20;

#[derive(Clone, Debug, Default)]
pub struct Card {
    /// What pods can book.
    pub capacity: u64,
    /// The whole, less what the driver reserves.
    pub usable: u64,
    /// All bookings, including those that wait to be admitted.
    pub booked: u64,
    /// Since when some booking has waited for that.
    pub awaited_since: Option<Instant>,
    /// What has for some time been in use outside any booking or grant.
    pub outside: u64,
    /// None unless the driver has just answered. Only its figures prove that memory is free.
    pub measurement: Option<Measurement>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Measurement {
    /// What is in use that no ledger accounts for, as when a process is still exiting.
    pub unexplained: u64,
    /// What is free, and not about to be taken by a restore.
    pub free: u64,
}

impl Card {
    /// What is left for bursts, once `foreign` is taken off the whole card. It can be negative.
    fn unbooked(&self, foreign: u64) -> i64 {
        let whole = self.capacity.min(self.usable.saturating_sub(foreign));
        signed(whole) - signed(self.booked)
    }

    /// What all bursts together may be granted.
    pub fn for_bursts(&self) -> i64 {
        self.unbooked(self.outside + MARGIN).max(0)
    }

    /// What they may go on holding beside the bookings.
    pub fn beside_bookings(&self) -> i64 {
        self.unbooked(self.outside).max(0)
    }

    /// The same by the driver's latest figures, less `margin`.
    pub fn proven(&self, margin: u64) -> Option<i64> {
        Some(self.unbooked(self.measurement?.unexplained + margin))
    }
}

/// A pod can write any figure in its ledger, and sums of them must not overflow.
pub fn signed(bytes: u64) -> i64 {
    bytes.min(1 << 50).cast_signed()
}
