//! What an allocator holds, and what it may hold.

use crate::{
    error::Error,
    label::{Label, MAX_HOLDERS},
    sizes::FINE_PAGE,
};

/// The figures of one device. All are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// The sum of the blocks that have not been freed.
    pub live: u64,
    /// The highest `live` since the peaks were last reset.
    pub peak_live: u64,
    /// The highest `live` before the peaks were last reset.
    earlier_peak_live: u64,
    /// What has been taken from the card.
    pub held: u64,
    /// The highest `held` since the peaks were last reset.
    pub peak_held: u64,
    /// The most that can be live. `held` can exceed it up to the end of a fine page.
    pub limit: u64,
    /// What growing must leave free on the card, or in the pod's pool.
    pub headroom: u64,
    /// `live`, by holder. All the blocks that belong to a stream's cache count for holder 0.
    pub live_by_holder: [u64; MAX_HOLDERS],
    /// The most that each of those can be.
    pub limit_by_holder: [u64; MAX_HOLDERS],
}

impl Default for Usage {
    fn default() -> Self {
        Self {
            live: 0,
            peak_live: 0,
            earlier_peak_live: 0,
            held: 0,
            peak_held: 0,
            limit: u64::MAX,
            headroom: 0,
            live_by_holder: [0; MAX_HOLDERS],
            limit_by_holder: [u64::MAX; MAX_HOLDERS],
        }
    }
}

impl Usage {
    /// Fails if one more block of this size would exceed the limit, or its holder's.
    #[inline]
    pub fn check_limit(&self, size: u64, label: Label) -> Result<(), Error> {
        let holder = label.index();
        if self.live + size > self.limit
            || self.live_by_holder[holder] + size > self.limit_by_holder[holder]
        {
            Err(Error::OutOfMemory)
        } else {
            Ok(())
        }
    }

    /// Counts a new block.
    #[inline]
    pub fn record_alloc(&mut self, size: u64, label: Label) {
        self.live_by_holder[label.index()] += size;
        self.live += size;
        self.peak_live = self.peak_live.max(self.live);
    }

    /// Stops counting a block.
    #[inline]
    pub fn record_free(&mut self, size: u64, label: Label) {
        self.live_by_holder[label.index()] -= size;
        self.live -= size;
    }

    /// Sets `held`, and raises its peak to match.
    pub fn set_held(&mut self, held: u64) {
        self.held = held;
        self.peak_held = self.peak_held.max(held);
    }

    /// Starts both peaks again from the present figures.
    pub fn reset_peaks(&mut self) {
        self.earlier_peak_live = self.all_time_peak_live();
        self.peak_live = self.live;
        self.peak_held = self.held;
    }

    /// Counts a live block for another holder.
    pub(crate) fn relabel(&mut self, size: u64, from: Label, to: Label) {
        self.live_by_holder[from.index()] -= size;
        self.live_by_holder[to.index()] += size;
    }

    pub(crate) fn all_time_peak_live(&self) -> u64 {
        self.peak_live.max(self.earlier_peak_live)
    }

    /// How much more may be held, when the upstream has `available` bytes left.
    pub(crate) fn max_growth(&self, available: u64) -> u64 {
        let max_held = self
            .limit
            .checked_next_multiple_of(FINE_PAGE)
            .unwrap_or(u64::MAX);
        let under_limit = max_held.saturating_sub(self.held);
        under_limit.min(available.saturating_sub(self.headroom))
    }
}
