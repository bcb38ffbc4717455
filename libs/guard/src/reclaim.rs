//! Before memory is refused, the pool's other processes may give back what they hold idle.

use tranche_ledger::{SHRINK_TIMEOUT, sys};

use crate::{
    driver::{Client, Ioctl},
    objects::Key,
    process::with_state,
    report::{Refusal, Refused},
    state::ProcessState,
};

/// The time between two tries, in milliseconds.
const PAUSE: u64 = 1;
/// The longest wait while memory keeps coming back, as it does slowly from a busy driver.
const LONGEST: u64 = 5 * SHRINK_TIMEOUT;

/// Makes a charge, or says on standard error why not. It holds no lock while it waits.
#[inline]
pub fn charge_with_reclaim<T>(
    charge: impl Fn(&mut ProcessState) -> Result<T, Refused>,
) -> Option<T> {
    let refused = match with_state(&charge) {
        Ok(charged) => return Some(charged),
        Err(refused) => refused,
    };
    let result = match refused.why {
        Refusal::OverLimit { limit, .. } if refused.bytes <= limit => borrow(charge),
        _ => Err(refused),
    };
    result
        .map_err(|refused| with_state(|state| state.report(refused)))
        .ok()
}

/// Frees an object that the driver has just made, and that the program is to be refused.
pub fn discard(call: Ioctl, parent: u32, key: Key) {
    let newest = with_state(|state| state.newest());
    Client {
        fd: call.fd,
        handle: key.client,
    }
    .free(parent, key.handle);
    with_state(|state| state.remove(key, newest));
}

#[cold]
fn borrow<T>(charge: impl Fn(&mut ProcessState) -> Result<T, Refused>) -> Result<T, Refused> {
    let (start, requests) = (
        sys::milliseconds(),
        with_state(|state| state.pools.request_shrink()),
    );
    let (mut least_used, mut progress) = (u64::MAX, start);
    loop {
        // In this order, so that the last try sees all that the last lender gave back.
        let awaited = with_state(|state| state.pools.is_shrink_pending(&requests));
        let (result, now) = (with_state(&charge), sys::milliseconds());
        let Err(Refused {
            why: Refusal::OverLimit { used, .. },
            ..
        }) = result
        else {
            return result;
        };
        if used < least_used {
            (least_used, progress) = (used, now);
        }
        if !awaited
            || now.wrapping_sub(progress) >= SHRINK_TIMEOUT
            || now.wrapping_sub(start) >= LONGEST
        {
            return result;
        }
        sys::sleep(PAUSE);
    }
}
