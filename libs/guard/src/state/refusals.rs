//! Counting refusals as a program meets them, which is less often than the driver does.

use tranche_ledger::sys;

use super::ProcessState;
use crate::report::Refused;

/// The driver and the frameworks try a refused request again at once. Within this many milliseconds
/// it is the same one.
const AT_ONCE: u64 = 100;

impl ProcessState {
    /// Says on standard error why memory was refused, and counts it.
    pub fn report(&mut self, refused: Refused) {
        let now = sys::milliseconds();
        self.reporter.refused(refused);
        if self
            .last_refusal
            .is_none_or(|then| now.wrapping_sub(then) >= AT_ONCE)
        {
            self.pools.count_refusal(refused);
            self.last_refusal = Some(now);
        }
    }
}
