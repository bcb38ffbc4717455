//! PyTorch's own cache, which takes its segments from us and gives them back when others need them.

use std::{cell::Cell, ffi::c_int, sync::OnceLock};

use tranche_heap::ALIGNMENT;

use super::state::{LIBRARY, is_private_pool_active};
use crate::{
    allocation,
    cuda::{self, SUCCESS, sys::CUresult},
    device,
    error::{Error, Status, warn},
    holder::Holder,
    panic_boundary::catch_ffi,
    streams::{self, ANY},
};

pub static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Functions of the CUDA runtime that PyTorch uses.
pub struct Runtime {
    /// `cudaGetDevice`
    pub get_device: unsafe extern "C" fn(&mut c_int) -> u32,
    /// `cudaFree`
    pub free: unsafe extern "C" fn(u64) -> u32,
}

thread_local! {
    /// Whether this thread is inside PyTorch's cache, which must not be entered again.
    static IN_CACHE: Cell<bool> = const { Cell::new(false) };
}

/// Has PyTorch free the segments that it holds idle. This is the out-of-memory callback.
pub fn flush() {
    let (Some(torch), Some(device)) = (LIBRARY.get(), device::started().next()) else {
        return;
    };
    // PyTorch throws if its events fail or a capture is under way, and nothing here could catch that.
    let cannot_throw =
        || !is_private_pool_active() && device::started().all(|device| device.context.is_healthy());
    if !IN_CACHE.replace(true) {
        if streams::unless_capturing(cannot_throw) == Some(true)
            && let Ok(_entered) = device.context.enter()
        {
            // SAFETY: the function is the allocator's own, and thread-safe.
            unsafe { (torch.native.empty_cache)(torch.allocator, 0, 0) };
        }
        IN_CACHE.set(false);
    }
}

/// Runs a step during which [`flush`] does nothing on this thread.
pub fn in_cache<T>(step: impl FnOnce() -> T) -> T {
    let before = IN_CACHE.replace(true);
    let result = step();
    IN_CACHE.set(before);
    result
}

/// `cudaMalloc`, as the cache calls it. If this fails, the cache frees what it can and tries again.
pub extern "C" fn alloc_segment(out: &mut u64, size: u64) -> u32 {
    let mut ordinal = 0;
    if let Some(runtime) = RUNTIME.get() {
        // SAFETY: it takes only a place for its result.
        let code = unsafe { (runtime.get_device)(&mut ordinal) };
        if code != SUCCESS {
            return code;
        }
    }
    let alloc = || {
        if size == 0 {
            Ok(0)
        } else {
            allocation::alloc(ordinal, size, ALIGNMENT, ANY, Holder::TorchCache)
        }
    };
    // The runtime has the same numbers for these codes as the driver.
    match in_cache(|| catch_ffi(alloc)) {
        Ok(address) => {
            *out = address;
            SUCCESS
        }
        Err(error) if error.status() == Status::OutOfMemory => {
            if let Some(device) = device::if_started(ordinal) {
                device.warn_of_other_holders(Holder::Torch);
            }
            cuda::OUT_OF_MEMORY
        }
        Err(error) => {
            warn(cuda::describe(error));
            CUresult::CUDA_ERROR_UNKNOWN as u32
        }
    }
}

/// `cudaFree`, as the cache calls it.
pub extern "C" fn free_segment(address: u64) -> u32 {
    let freed = catch_ffi(|| device::free(address, Some(ANY)));
    match (freed, RUNTIME.get()) {
        // SAFETY: it is the call that the cache meant to make.
        (Err(Error::NotABlock(_)), Some(runtime)) => unsafe { (runtime.free)(address) },
        _ => SUCCESS,
    }
}
