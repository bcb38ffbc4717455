//! Waiting for a larger grant.
//!
//! A process cannot be parked while one of its threads waits inside an ioctl, so pools that grow at the
//! same time could block each other. The usual allocation functions are therefore hooked: the ioctl is
//! refused at once, and the function waits and is called again. Other requests wait in the ioctl.
//! `cuMemAllocAsync` is among those: just after it has been refused, the driver will not checkpoint.

use core::sync::atomic::{
    AtomicU64, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};

use tranche_sys as sys;

use super::gate;
use crate::{
    interpose::{CUDA_SUCCESS, HookTable},
    pools::Prospect,
    refusal::{Reason, Refusal, Shortage},
    state::{with_elastic, with_state},
};

const POLL_INTERVAL_MS: u64 = 5;

static HOOKS: HookTable<5> = HookTable::new([
    (c"cuGetProcAddress", get_proc_address::<0>),
    (c"cuGetProcAddress_v2", get_proc_address::<1>),
    (c"cuMemAlloc_v2", allocate::<2>),
    (c"cuMemAllocPitch_v2", allocate::<3>),
    (c"cuMemCreate", allocate::<4>),
]);

/// A call of one of those functions.
struct Call {
    /// Zero in a vacant one. Only this thread uses the other fields.
    thread: AtomicUsize,
    /// The size of the last ioctl that was beyond the grant, or zero.
    bytes: AtomicU64,
    card_index: AtomicUsize,
    needs: AtomicU64,
}

/// A thread whose place is taken waits in the ioctl.
static CALLS: [Call; 251] = [const {
    Call {
        thread: AtomicUsize::new(0),
        bytes: AtomicU64::new(0),
        card_index: AtomicUsize::new(0),
        needs: AtomicU64::new(0),
    }
}; 251];

fn place_of(thread: usize) -> Option<&'static Call> {
    CALLS.get(thread % CALLS.len())
}

pub fn hook() {
    HOOKS.install();
}

/// Leaves the waiting to the hooked function that this thread is in, if it is in one.
pub fn defer(shortage: Shortage, bytes: u64) -> bool {
    let thread = sys::thread_id();
    let Some(call) = place_of(thread).filter(|call| call.thread.load(Relaxed) == thread) else {
        return false;
    };
    call.bytes.store(bytes.max(1), Relaxed);
    call.card_index.store(shortage.card_index, Relaxed);
    call.needs.store(shortage.needs, Relaxed);
    true
}

/// Tries a charge again whenever the grant seems to have room for it, until the wait is over.
#[cold]
pub fn wait_in_driver<T>(
    mut refusal: Refusal,
    charge: impl Fn() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let member = with_elastic(|pool| pool.member()).ok_or(refusal)?;
    let mut waited_ms = 0;
    member.waiting_in_driver(|| {
        while let Reason::OverGrant(shortage) = refusal.reason {
            let result = if wait(shortage, &mut waited_ms) {
                Some(charge())
            } else {
                None
            };
            member.end_need(shortage.card_index);
            refusal = match result.ok_or(refusal)? {
                Ok(charged) => return Ok(charged),
                Err(next) => next,
            };
        }
        Err(refusal)
    })
}

/// Says whether to try again. It adds the time that it takes to `waited_ms`.
fn wait(shortage: Shortage, waited_ms: &mut u64) -> bool {
    loop {
        let prospect = with_elastic(|pool| pool.ask(shortage, *waited_ms));
        if prospect.is_none_or(|prospect| prospect == Prospect::None) {
            return false;
        }
        // Even after a grant, so that a request which keeps failing does not spin.
        sys::sleep_ms(POLL_INTERVAL_MS);
        *waited_ms += POLL_INTERVAL_MS;
        // A process that is being parked wakes only by a call, for which there is no deadline.
        if prospect == Some(Prospect::Granted) || gate::is_closed() {
            return true;
        }
    }
}

unsafe extern "C" fn allocate<const INDEX: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> u32 {
    // SAFETY: the caller's own call. One that has failed has had no effect, and can be made again.
    let forward = || unsafe { HOOKS.forward(INDEX, [a, b, c, d, e]) };
    let thread = sys::thread_id();
    let Some(call) = place_of(thread).filter(|call| call.claim(thread)) else {
        return forward();
    };
    let mut status = forward();
    if call.bytes.load(Relaxed) != 0 {
        status = call.retry(status, &forward);
    }
    call.thread.store(0, Release);
    status
}

impl Call {
    fn claim(&self, thread: usize) -> bool {
        let claimed = self.thread.compare_exchange(0, thread, Acquire, Relaxed);
        claimed.is_ok()
    }

    #[cold]
    fn retry(&self, mut status: u32, forward: &dyn Fn() -> u32) -> u32 {
        let mut waited_ms = 0;
        while let bytes @ 1.. = self.bytes.swap(0, Relaxed)
            && status != CUDA_SUCCESS
        {
            let shortage = Shortage {
                card_index: self.card_index.load(Relaxed),
                needs: self.needs.load(Relaxed),
            };
            if gate::outside(|| wait(shortage, &mut waited_ms)) {
                status = forward();
            } else {
                with_state(|state| state.report(Reason::OverGrant(shortage).refusing(bytes)));
            }
            with_elastic(|pool| pool.member().end_need(shortage.card_index));
        }
        status
    }
}

unsafe extern "C" fn get_proc_address<const INDEX: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> u32 {
    // SAFETY: the caller's own call.
    unsafe { HOOKS.get_proc_address(INDEX, [a, b, c, d, e]) }
}
