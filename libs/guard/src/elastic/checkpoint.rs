//! The driver's checkpoint functions, which a process may call on itself.

use core::{ffi::CStr, mem};

use tranche_ledger::Obstacle;
use tranche_sys as sys;

use crate::interpose::{CUDA_SUCCESS, find_function, is_driver_library};

const CUDA_ERROR_NOT_READY: u32 = 600;
const CUDA_ERROR_NOT_SUPPORTED: u32 = 801;

/// Each function's argument has 64 bytes. Only the lock's has a field that is used: its first.
type Argument = [u64; 8];
type Function = unsafe extern "C" fn(u32, *mut Argument) -> u32;

/// The functions of the library that is loaded now.
pub struct Checkpointer {
    lock: Function,
    checkpoint: Function,
    restore: Function,
    unlock: Function,
    is_locked: bool,
}

impl Checkpointer {
    pub fn find() -> Result<Self, Obstacle> {
        Ok(Self {
            lock: find(c"cuCheckpointProcessLock")?,
            checkpoint: find(c"cuCheckpointProcessCheckpoint")?,
            restore: find(c"cuCheckpointProcessRestore")?,
            unlock: find(c"cuCheckpointProcessUnlock")?,
            is_locked: false,
        })
    }

    /// Blocks further CUDA calls, once those under way and the work that is queued have ended.
    pub fn lock(&mut self, timeout_ms: u32) -> Result<(), Obstacle> {
        call(self.lock, timeout_ms).map_err(|status| match status {
            CUDA_ERROR_NOT_READY => Obstacle::Busy,
            CUDA_ERROR_NOT_SUPPORTED => Obstacle::OldDriver,
            _ => Obstacle::Driver,
        })?;
        self.is_locked = true;
        Ok(())
    }

    /// Moves a locked process's GPU state to host memory. A failure leaves it as it was.
    pub fn checkpoint(&self) -> Result<(), Obstacle> {
        call(self.checkpoint, 0).map_err(|status| match status {
            CUDA_ERROR_NOT_SUPPORTED => Obstacle::Unsupported,
            _ => Obstacle::Driver,
        })
    }

    /// Moves it back. A failure, with this status, is for good.
    pub fn restore(&self) -> Result<(), u32> {
        call(self.restore, 0)
    }

    /// It does nothing to a process that is not locked.
    pub fn unlock(&mut self) -> Result<(), u32> {
        if mem::take(&mut self.is_locked) {
            call(self.unlock, 0)?;
        }
        Ok(())
    }
}

fn find(name: &CStr) -> Result<Function, Obstacle> {
    let address = find_function(name, is_driver_library).unwrap_or(0);
    // SAFETY: it is null, or one of the four functions, which all have this signature.
    unsafe { mem::transmute::<usize, Option<Function>>(address) }.ok_or(Obstacle::OldDriver)
}

fn call(function: Function, first_field: u32) -> Result<(), u32> {
    let mut argument = [first_field.into(), 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: the argument has the size that the function takes, and its reserved fields are zero.
    match unsafe { function(sys::process_id(), &mut argument) } {
        CUDA_SUCCESS => Ok(()),
        status => Err(status),
    }
}
