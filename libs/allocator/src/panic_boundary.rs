//! What stands between the library's entry points and the rest of it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use crate::error::{Error, Result, Status};

const RUNNING: u8 = 0;
const FORKED: u8 = 1;
const BROKEN: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(RUNNING);

/// Runs a step, and turns a panic into an error. The books cannot be trusted after one, so every
/// later step is refused.
#[inline]
pub fn catch_ffi<T>(step: impl FnOnce() -> Result<T>) -> Result<T> {
    if !is_running() {
        return Err(stopped());
    }
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        STATE.store(BROKEN, Relaxed);
        Err(stopped())
    })
}

#[inline]
pub fn is_running() -> bool {
    STATE.load(Relaxed) == RUNNING
}

/// Call this once CUDA has started. A child cannot use it then, and may find our locks held.
pub fn stop_in_children() {
    extern "C" fn in_child() {
        STATE.store(FORKED, Relaxed);
    }
    // SAFETY: the handler only stores a number, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

#[cold]
fn stopped() -> Error {
    match STATE.load(Relaxed) {
        FORKED => Status::Unsupported.because(
            "CUDA cannot be used in a forked child once its parent has started it; spawn the process instead",
        ),
        _ => Status::Internal.because("the allocator has met a fault of its own and has stopped"),
    }
}
