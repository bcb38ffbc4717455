//! What a device's pool holds and may hold, whatever its backend.

use crate::{
    error::{Error, Result},
    pool::FINE_PAGE,
};

/// All in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// In blocks that have not been freed.
    pub live: u64,
    pub peak_live: u64,
    /// The highest that `peak_live` had been when it was reset.
    former_peak: u64,
    /// Taken from the card.
    pub held: u64,
    pub peak_held: u64,
    /// The most that can be live. What is held can reach the end of that page.
    pub limit: u64,
    /// What growing leaves free on the card, or in the pod's share.
    pub headroom: u64,
}

impl Default for Usage {
    fn default() -> Self {
        Self {
            live: 0,
            peak_live: 0,
            former_peak: 0,
            held: 0,
            peak_held: 0,
            limit: u64::MAX,
            headroom: 0,
        }
    }
}

impl Usage {
    #[inline]
    pub fn admit(&self, size: u64) -> Result<()> {
        if self.live + size > self.limit {
            Err(Error::OutOfMemory)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn took(&mut self, size: u64) {
        self.live += size;
        self.peak_live = self.peak_live.max(self.live);
    }

    #[inline]
    pub fn gave_back(&mut self, size: u64) {
        self.live -= size;
    }

    pub fn hold(&mut self, held: u64) {
        (self.held, self.peak_held) = (held, self.peak_held.max(held));
    }

    pub fn reset_peaks(&mut self) {
        self.former_peak = self.most_ever_live();
        (self.peak_live, self.peak_held) = (self.live, self.held);
    }

    pub fn most_ever_live(&self) -> u64 {
        self.peak_live.max(self.former_peak)
    }

    /// How much more may be held, when the card has this much available.
    pub fn room(&self, available: u64) -> u64 {
        let most = self
            .limit
            .checked_next_multiple_of(FINE_PAGE)
            .unwrap_or(u64::MAX);
        most.saturating_sub(self.held)
            .min(available.saturating_sub(self.headroom))
    }
}
