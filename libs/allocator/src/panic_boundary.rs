//! Keeps a panic from unwinding into the user's program, and a forked child out of the allocator.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use crate::error::{Error, Result, Status};

const RUNNING: u8 = 0;
const FORKED: u8 = 1;
const PANICKED: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(RUNNING);

/// Runs a step, and turns a panic into an error. The allocator's state cannot be trusted after a
/// panic, so every later step is refused.
#[inline]
pub fn catch_ffi<T>(step: impl FnOnce() -> Result<T>) -> Result<T> {
    if !is_running() {
        return Err(stopped_error());
    }
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        STATE.store(PANICKED, Relaxed);
        Err(stopped_error())
    })
}

/// Like [`catch_ffi`], for a shortcut that gives nothing if the long way must be taken. Its result
/// stays in registers, where a `Result` would be copied through memory.
#[inline]
pub fn try_shortcut<T>(step: impl FnOnce() -> Option<T>) -> Option<T> {
    if !is_running() {
        return None;
    }
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        STATE.store(PANICKED, Relaxed);
        None
    })
}

#[inline]
pub fn is_running() -> bool {
    STATE.load(Relaxed) == RUNNING
}

/// Call this once CUDA has started. A forked child cannot use CUDA then, and may find our locks held.
pub fn stop_in_forked_children() {
    extern "C" fn in_child() {
        STATE.store(FORKED, Relaxed);
    }
    // SAFETY: the handler only stores a number, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

#[cold]
fn stopped_error() -> Error {
    match STATE.load(Relaxed) {
        FORKED => Status::Unsupported.with_message(
            "CUDA cannot be used in a forked child once its parent has started it; spawn the \
             process instead",
        ),
        _ => Status::Internal.with_message(
            "Tranche's allocator has stopped after an internal error; restart the program, and \
             report this as a bug",
        ),
    }
}
