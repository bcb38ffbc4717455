//! The lock around this process's state, which survives `fork`.
//!
//! The lock holds the id of the process that took it. A child that finds its parent's id there was
//! forked while another thread was changing the state. That thread does not exist in the child, which
//! takes the lock over and starts with an empty state.

use core::{
    cell::UnsafeCell,
    ptr,
    sync::atomic::{
        AtomicBool, AtomicPtr, AtomicU32,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use tranche_sys::{self as sys, FutexScope, PAGE};

use super::process::ProcessState;
use crate::pools::ElasticPool;

const UNLOCKED: u32 = 0;
/// Set beside the holder's id when a thread may be asleep on the lock.
const CONTENDED: u32 = 1 << 31;

struct LockedState {
    lock: AtomicU32,
    /// The process that the state belongs to, or zero before its first use.
    owner: AtomicU32,
    state: UnsafeCell<ProcessState>,
}

// SAFETY: the state is reached only under the lock, and is tied to no thread.
unsafe impl Sync for LockedState {}

static GLOBAL: LockedState = LockedState {
    lock: AtomicU32::new(UNLOCKED),
    owner: AtomicU32::new(0),
    state: UnsafeCell::new(ProcessState::new()),
};

/// Runs `step` with the state to itself. It must not call the driver, which can take long.
pub fn with_state<T>(step: impl FnOnce(&mut ProcessState) -> T) -> T {
    // SAFETY: the lock is held from `acquire` to `release`, and the reference ends in between.
    let result = step(unsafe { &mut *acquire() });
    release();
    result
}

/// The same for the process's elastic pool, if it has one.
pub fn with_elastic<T>(step: impl FnOnce(&mut ElasticPool<'_>) -> T) -> Option<T> {
    with_state(|state| state.tracker.pools.with_elastic(step))
}

fn acquire() -> *mut ProcessState {
    let pid = cached_process_id();
    let replaced = take_lock(pid);
    let state = GLOBAL.state.get();
    let last_owner = GLOBAL.owner.swap(pid, Relaxed);
    if replaced != UNLOCKED {
        // SAFETY: the lock is held. The half-changed state is not read or dropped.
        unsafe { state.write(ProcessState::new()) };
    } else if last_owner != 0 && last_owner != pid {
        // SAFETY: the lock is held, and the state was whole at the fork.
        unsafe { (*state).reset_after_fork() };
    }
    state
}

/// Waits only for threads of this process. Returns the value that it has replaced in the lock.
fn take_lock(pid: u32) -> u32 {
    let mut when_taken = pid;
    loop {
        let seen = GLOBAL.lock.load(Relaxed);
        let is_held_here = seen & !CONTENDED == pid;
        let wanted = if is_held_here {
            seen | CONTENDED
        } else {
            when_taken
        };
        if GLOBAL
            .lock
            .compare_exchange(seen, wanted, Acquire, Relaxed)
            .is_err()
        {
            continue;
        }
        if !is_held_here {
            return seen;
        }
        sys::futex_wait(&GLOBAL.lock, FutexScope::Private, wanted, None);
        // Other threads may still be asleep, so this one must wake the next in its turn.
        when_taken = wanted;
    }
}

fn release() {
    if GLOBAL.lock.swap(UNLOCKED, Release) & CONTENDED != 0 {
        sys::futex_wake_one(&GLOBAL.lock, FutexScope::Private);
    }
}

/// The id is kept on a page that the kernel clears in a child. Before Linux 4.14 it is asked each time.
fn cached_process_id() -> u32 {
    static CACHE: AtomicPtr<AtomicU32> = AtomicPtr::new(ptr::null_mut());
    static HAS_TRIED_TO_MAP: AtomicBool = AtomicBool::new(false);
    // SAFETY: the pointer is null, or to a page of zeroes that is never unmapped.
    if let Some(cached) = unsafe { CACHE.load(Acquire).as_ref() } {
        if cached.load(Relaxed) == 0 {
            cached.store(sys::process_id(), Relaxed);
        }
        return cached.load(Relaxed);
    }
    if !HAS_TRIED_TO_MAP.swap(true, Relaxed)
        && let Ok(page) = sys::map_anonymous(PAGE)
        // SAFETY: the page is ours, and zeroes are as valid there as any other value.
        && unsafe { sys::wipe_on_fork(page, PAGE) }.is_ok()
    {
        CACHE.store(page.as_ptr().cast(), Release);
    }
    sys::process_id()
}
