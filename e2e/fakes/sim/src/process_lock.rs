//! The lock that calls take, and that `cuCheckpointProcessLock` holds. As in the real libraries, it
//! is one of the C library's read-write locks.

use std::{
    cell::{Cell, UnsafeCell},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

struct Lock(UnsafeCell<libc::pthread_rwlock_t>);

// SAFETY: it is only ever passed to the C library's functions for locks.
unsafe impl Sync for Lock {}

static LOCK: Lock = Lock(UnsafeCell::new(libc::PTHREAD_RWLOCK_INITIALIZER));
/// Whether the process's memory has left its cards. Some calls do not wait then, but crash or fail.
pub static IS_CHECKPOINTED: AtomicBool = AtomicBool::new(false);
static IS_HELD: AtomicBool = AtomicBool::new(false);

thread_local!(static IS_HOLDER: Cell<bool> = const { Cell::new(false) });

/// Runs a call of CUDA's, once the process is not locked by another thread.
pub fn during_call<T>(call: impl FnOnce() -> T) -> T {
    if IS_HOLDER.get() {
        return call();
    }
    // SAFETY: the lock is initialised, and never moves.
    assert_eq!(unsafe { libc::pthread_rwlock_rdlock(LOCK.0.get()) }, 0);
    let result = call();
    unlock();
    result
}

/// For a call that reads the card's memory before it takes the lock.
pub fn crash_if_checkpointed() {
    assert!(
        !IS_CHECKPOINTED.load(SeqCst),
        "the real driver crashes here"
    );
}

/// The same as [`during_call`] for NVML. This file stands for both libraries, so a call that always took the lock would look
/// like GPU work.
pub fn before_nvml_call() {
    if IS_HELD.load(SeqCst) {
        during_call(|| ());
    }
}

/// Keeps calls out, unless one is under way. The same thread must call [`release`].
pub fn try_hold() -> bool {
    // SAFETY: as above.
    let is_taken = unsafe { libc::pthread_rwlock_trywrlock(LOCK.0.get()) } == 0;
    IS_HELD.store(is_taken, SeqCst);
    IS_HOLDER.set(is_taken);
    is_taken
}

pub fn release() {
    IS_HELD.store(false, SeqCst);
    IS_HOLDER.set(false);
    unlock();
}

fn unlock() {
    // SAFETY: this thread holds the lock.
    unsafe { libc::pthread_rwlock_unlock(LOCK.0.get()) };
}
