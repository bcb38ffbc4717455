//! The lock around this process's books, which survives `fork`.
//!
//! The lock holds the id of the process that took it. A child that finds its parent's id there was
//! forked while another thread was at the books. That thread does not exist in the child, which
//! takes the lock over and starts afresh.

use core::{
    cell::UnsafeCell,
    ptr,
    sync::atomic::{
        AtomicPtr, AtomicU32,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use tranche_ledger::sys::{self, Call};

use crate::{memory::PAGE, state::ProcessState};

const FREE: u32 = 0;
/// Set beside the holder's id when a thread may be asleep on the lock.
const CONTENDED: u32 = 1 << 31;
const FUTEX_WAIT_PRIVATE: usize = 128;
const FUTEX_WAKE_PRIVATE: usize = 129;

struct Shared {
    lock: AtomicU32,
    /// The process that the books belong to.
    owner: AtomicU32,
    state: UnsafeCell<ProcessState>,
}

// SAFETY: the books are reached only under the lock, and are tied to no thread.
unsafe impl Sync for Shared {}

static SHARED: Shared = Shared {
    lock: AtomicU32::new(FREE),
    owner: AtomicU32::new(0),
    state: UnsafeCell::new(ProcessState::new()),
};

/// Runs `step` with the books to itself. It must not call the driver, which can take long.
pub fn with_state<T>(step: impl FnOnce(&mut ProcessState) -> T) -> T {
    // SAFETY: the lock is held from `acquire` to `release`, and the reference ends in between.
    let result = step(unsafe { &mut *acquire() });
    release();
    result
}

fn acquire() -> *mut ProcessState {
    let me = process_id();
    let mut mine = me;
    let previous = loop {
        let seen = SHARED.lock.load(Relaxed);
        let held_here = seen & !CONTENDED == me;
        let wanted = if held_here { seen | CONTENDED } else { mine };
        if SHARED
            .lock
            .compare_exchange(seen, wanted, Acquire, Relaxed)
            .is_ok()
        {
            if !held_here {
                break seen;
            }
            futex(FUTEX_WAIT_PRIVATE, wanted);
            mine = wanted;
        }
    };
    let state = SHARED.state.get();
    let forked = ![0, me].contains(&SHARED.owner.swap(me, Relaxed));
    if previous != FREE {
        // SAFETY: the lock is held. The half-changed books are not read or dropped.
        unsafe { state.write(ProcessState::new()) };
    } else if forked {
        // SAFETY: the lock is held, and the books were whole at the fork.
        unsafe { (*state).start_in_child() };
    }
    state
}

/// The id is kept on a page that the kernel clears in a child. Before Linux 4.14 it is asked each time.
fn process_id() -> u32 {
    const MADV_WIPEONFORK: usize = 18;
    static KEPT: AtomicPtr<AtomicU32> = AtomicPtr::new(ptr::null_mut());
    static TRIED: AtomicU32 = AtomicU32::new(0);
    // SAFETY: the pointer is null, or to a page of zeroes that is never unmapped.
    if let Some(kept) = unsafe { KEPT.load(Acquire).as_ref() } {
        if kept.load(Relaxed) == 0 {
            kept.store(sys::process_id(), Relaxed);
        }
        return kept.load(Relaxed);
    }
    if TRIED.swap(1, Relaxed) == 0
        && let Ok(page) = sys::map(None, PAGE)
        // SAFETY: the page is ours, and zeroes are as valid there as any other value.
        && unsafe { sys::syscall(Call::Madvise, [page.addr().get(), PAGE, MADV_WIPEONFORK]) }.is_ok()
    {
        KEPT.store(page.as_ptr().cast(), Release);
    }
    sys::process_id()
}

fn release() {
    if SHARED.lock.swap(FREE, Release) & CONTENDED != 0 {
        futex(FUTEX_WAKE_PRIVATE, 1);
    }
}

fn futex(operation: usize, value: u32) {
    // SAFETY: the word is static, and the kernel only reads it.
    let _ = unsafe {
        sys::syscall(
            Call::Futex,
            [
                SHARED.lock.as_ptr().expose_provenance(),
                operation,
                value as usize,
            ],
        )
    };
}
