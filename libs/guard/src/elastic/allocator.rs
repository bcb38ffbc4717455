//! The shared allocator's part in parking. It copies its own pages, several times as fast as the driver.

use core::{ffi::CStr, mem};

use crate::interpose::{CUDA_SUCCESS, find_function};

/// Its functions, which `ffi/guard.rs` of its crate describes. It is never unloaded.
pub struct Allocator {
    copy_out: extern "C" fn(),
    copy_in: extern "C" fn() -> u32,
    finish: extern "C" fn(),
}

impl Allocator {
    /// Has it give back its free pages. None if the process has no allocator with pages to copy.
    pub fn prepare() -> Option<Self> {
        // SAFETY: each has the type of its field, and the first returns a `bool`.
        unsafe {
            find::<extern "C" fn() -> bool>(c"tranche_guard_prepare")?().then_some(Self {
                copy_out: find(c"tranche_guard_copy_out")?,
                copy_in: find(c"tranche_guard_copy_in")?,
                finish: find(c"tranche_guard_finish")?,
            })
        }
    }

    /// What it cannot move stays on the card.
    pub fn copy_out(&self) {
        (self.copy_out)();
    }

    /// A failure, with this status, is for good.
    pub fn copy_in(&self) -> Result<(), u32> {
        match (self.copy_in)() {
            CUDA_SUCCESS => Ok(()),
            status => Err(status),
        }
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        (self.finish)();
    }
}

/// # Safety
///
/// `F` must be the function's type.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    find_function(name, |_| true).map(|address| unsafe { mem::transmute_copy(&address) })
}
