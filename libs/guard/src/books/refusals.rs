//! Counting refusals as a program meets them, which is less often than the driver does.

use tranche_ledger::sys;

use super::Books;
use crate::report::{RETRY, Refused};

/// The driver and the frameworks try a refused request again at once. Within this many milliseconds
/// it is the same one.
const AT_ONCE: u64 = 100;

impl Books {
    /// Says on standard error why memory was refused, and counts it.
    pub fn report(&mut self, refused: Refused) {
        let (now, has_allocator) = (sys::milliseconds(), self.pools.is_lender());
        self.reporter.refused(refused, has_allocator);
        // The allocator makes room before its second try, which takes longer.
        let window = if has_allocator { RETRY } else { AT_ONCE };
        if self
            .last_refusal
            .is_none_or(|(_, then)| now.wrapping_sub(then) >= window)
        {
            self.pools.count_refusal(refused, true);
            self.last_refusal = Some((refused, now));
        }
    }

    /// A refusal that the allocator has made good never reached the program.
    #[inline]
    pub(super) fn granted(&mut self, bytes: u64) {
        if let Some((refused, then)) = self.last_refusal.take_if(|(it, _)| bytes >= it.bytes)
            && sys::milliseconds().wrapping_sub(then) < RETRY
            && self.pools.is_lender()
        {
            self.pools.count_refusal(refused, false);
        }
    }
}
