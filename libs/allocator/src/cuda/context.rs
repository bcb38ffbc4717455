//! Making calls in a context, whatever the calling thread is in the middle of.

use std::{cell::Cell, ffi::c_int};

use super::{call, get, handle, sys};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context(pub usize);

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Whether this thread is making the allocator's own calls, which the hooks must leave alone.
pub fn is_inside() -> bool {
    DEPTH.get() > 0
}

/// While it lasts, a context is current, and calls do not disturb a graph that is being captured.
pub struct Entered {
    capture_mode: sys::CUstreamCaptureMode,
}

impl Context {
    /// A device's primary context, which is started if it has not been, or has been reset.
    pub fn primary(device: c_int) -> Result<Self> {
        // SAFETY: it takes only a place for its result.
        unsafe { get!(cuDevicePrimaryCtxRetain(device)) }.map(|it| Self(it.expose_provenance()))
    }

    pub fn is_primary_active(device: c_int) -> bool {
        let mut active = 0;
        // SAFETY: it takes only places for its results.
        unsafe {
            call!(cuDevicePrimaryCtxGetState(device, &mut 0, &mut active)).is_ok() && active != 0
        }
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

    /// Whether it is running, and no kernel has faulted in it.
    pub fn is_sound(self) -> bool {
        self.enter().and_then(|_entered| super::available()).is_ok()
    }

    /// Waits for all its work. That would break a capture, so none may be under way.
    pub fn synchronize(self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: it takes nothing.
        unsafe { call!(cuCtxSynchronize()) }
    }

    /// The same for what may be a device's primary context, which a reset leaves stopped.
    pub fn enter_primary(self, device: c_int) -> Result<Entered> {
        let entered = self.enter()?;
        if !Self::is_primary_active(device) {
            Self::primary(device)?;
        }
        Ok(entered)
    }

    pub fn enter(self) -> Result<Entered> {
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: a context is forgotten before it is destroyed, and the mode is read and written.
        unsafe {
            call!(cuCtxPushCurrent_v2(handle(self.0)))?;
            let _ = call!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
        }
        DEPTH.set(DEPTH.get() + 1);
        Ok(Entered { capture_mode })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        // SAFETY: these undo what `enter` did on this thread.
        unsafe {
            let _ = call!(cuThreadExchangeStreamCaptureMode(&mut self.capture_mode));
            let _ = get!(cuCtxPopCurrent_v2());
        }
    }
}
