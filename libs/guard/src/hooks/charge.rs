//! Making a charge. Before one is refused, the pool's other processes may give back what they hold idle.

use tranche_ledger::SHRINK_TIMEOUT;
use tranche_sys as sys;

use crate::{
    elastic,
    refusal::{Reason, Refusal},
    state::{ProcessState, with_state},
};

const RETRY_INTERVAL_MS: u64 = 1;
/// The longest wait while memory keeps coming back, as it does slowly from a busy driver.
const TOTAL_SHRINK_TIMEOUT_MS: u64 = 5 * SHRINK_TIMEOUT;

/// Makes a charge at the first try, or reports why not.
#[inline]
pub fn charge_or_report<T>(
    charge: impl FnOnce(&mut ProcessState) -> Result<T, Refusal>,
) -> Option<T> {
    with_state(|state| charge(state).map_err(|refusal| state.report(refusal)).ok())
}

/// Makes a charge, or reports why not. It has other processes shrink, or waits for a larger grant, if
/// that could help. It holds no lock while it waits.
#[inline]
pub fn charge_or_shrink<T>(charge: impl Fn(&mut ProcessState) -> Result<T, Refusal>) -> Option<T> {
    let mut result = with_state(&charge);
    if let Err(refusal) = &result
        && let Reason::OverLimit { limit, .. } = refusal.reason
        && refusal.bytes <= limit
    {
        result = retry_while_shrinking(&charge);
    }
    if let Err(refusal) = result
        && let Reason::OverGrant(shortage) = refusal.reason
    {
        if elastic::defer(shortage, refusal.bytes) {
            return None;
        }
        result = elastic::wait_in_driver(refusal, || with_state(&charge));
    }
    result
        .map_err(|refusal| with_state(|state| state.report(refusal)))
        .ok()
}

#[cold]
fn retry_while_shrinking<T>(
    charge: impl Fn(&mut ProcessState) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let started = sys::monotonic_ms();
    let requests = with_state(|state| state.tracker.pools.request_shrink());
    let mut least_used = u64::MAX;
    let mut last_progress = started;
    loop {
        // In this order, so that the last try sees all that the last shrinker gave back.
        let is_pending = with_state(|state| state.tracker.pools.is_shrink_pending(&requests));
        let result = with_state(&charge);
        let now = sys::monotonic_ms();
        let Err(Refusal {
            reason: Reason::OverLimit { used, .. },
            ..
        }) = result
        else {
            return result;
        };
        if used < least_used {
            least_used = used;
            last_progress = now;
        }
        let has_timed_out = now.wrapping_sub(last_progress) >= SHRINK_TIMEOUT
            || now.wrapping_sub(started) >= TOTAL_SHRINK_TIMEOUT_MS;
        if !is_pending || has_timed_out {
            return result;
        }
        sys::sleep_ms(RETRY_INTERVAL_MS);
    }
}
