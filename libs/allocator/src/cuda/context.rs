//! Making calls in a context, whatever the calling thread is in the middle of.

use std::{cell::Cell, ffi::c_int};

use cudarc::driver::sys;

use super::{
    api::{call, check, get, optional_function, pointer},
    memory,
};
use crate::error::{Result, Status};

/// A `CUcontext`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context(pub usize);

thread_local! {
    /// How many [`Entered`] this thread has.
    static ENTERED_COUNT: Cell<u32> = const { Cell::new(0) };
}

/// Whether this thread is making the allocator's own calls, which the hooks must leave alone.
pub fn is_own_call() -> bool {
    ENTERED_COUNT.get() > 0
}

/// While it lasts, a context is current, and calls do not disturb a graph that is being captured.
pub struct Entered {
    former_capture_mode: sys::CUstreamCaptureMode,
}

impl Context {
    /// Retains a device's primary context, which starts it if it is not running.
    pub fn retain_primary(device: c_int) -> Result<Self> {
        // SAFETY: it takes only a place for its result.
        let context = unsafe { get!(cuDevicePrimaryCtxRetain(device)) }?;
        Ok(Self(context.expose_provenance()))
    }

    pub fn is_primary_active(device: c_int) -> bool {
        let mut flags = 0;
        let mut active = 0;
        // SAFETY: it takes only places for its results.
        let result = unsafe { call!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) };
        result.is_ok() && active != 0
    }

    #[inline]
    pub fn current() -> Option<Self> {
        // SAFETY: it takes only a place for its result.
        let context = unsafe { get!(cuCtxGetCurrent()) }.ok()?;
        (!context.is_null()).then(|| Self(context.expose_provenance()))
    }

    pub fn device(self) -> Result<c_int> {
        let _entered = self.enter()?;
        // SAFETY: it takes only a place for its result.
        unsafe { get!(cuCtxGetDevice()) }
    }

    /// What is free on its card, or in the pod's pool on that.
    pub fn available_memory(self) -> Result<u64> {
        let _entered = self.enter()?;
        memory::available()
    }

    /// Whether it is running, and no kernel has faulted in it.
    pub fn is_healthy(self) -> bool {
        self.available_memory().is_ok()
    }

    /// Waits for all its work. That would break a capture, so none may be under way.
    pub fn synchronize(self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: it takes nothing.
        unsafe { call!(cuCtxSynchronize()) }
    }

    /// Makes its copies and fills finish before they return, as `CU_CTX_SYNC_MEMOPS` does.
    pub fn synchronize_memory_operations(self) -> Result<()> {
        const CU_CTX_SYNC_MEMOPS: u32 = 0x80;
        type SetFlags = unsafe extern "C" fn(u32) -> u32;
        let _entered = self.enter()?;
        // SAFETY: that is the function's type, and the other takes only a place for its result.
        unsafe {
            let set_flags = optional_function::<SetFlags>("cuCtxSetFlags").ok_or_else(|| {
                Status::Unsupported.with_message(
                    "SYNC_MEMOPS on the shared allocator's memory needs a driver for CUDA 12.1 or later",
                )
            })?;
            let flags = get!(cuCtxGetFlags())?;
            check(&"cuCtxSetFlags", set_flags(flags | CU_CTX_SYNC_MEMOPS))
        }
    }

    /// Like [`Self::enter`], but it also starts the device's primary context again after a reset.
    pub fn enter_primary(self, device: c_int) -> Result<Entered> {
        let entered = self.enter()?;
        if !Self::is_primary_active(device) {
            Self::retain_primary(device)?;
        }
        Ok(entered)
    }

    /// Makes it current until the result is dropped.
    pub fn enter(self) -> Result<Entered> {
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: a context is forgotten before it is destroyed, and the mode is read and written.
        unsafe {
            call!(cuCtxPushCurrent_v2(pointer(self.0)))?;
            let _ = call!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
        }
        ENTERED_COUNT.set(ENTERED_COUNT.get() + 1);
        Ok(Entered {
            former_capture_mode: capture_mode,
        })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        ENTERED_COUNT.set(ENTERED_COUNT.get() - 1);
        let capture_mode = &mut self.former_capture_mode;
        // SAFETY: these undo what `enter` did on this thread.
        unsafe {
            let _ = call!(cuThreadExchangeStreamCaptureMode(capture_mode));
            let _ = get!(cuCtxPopCurrent_v2());
        }
    }
}
