//! PyTorch on the pool.
//!
//! PyTorch's pluggable allocator loses statistics, graphs and more, so its native allocator stays,
//! and is changed in two ways. Its cache takes segments from the pool, and is emptied when others
//! need them. And in `direct`, ordinary tensors skip that cache altogether.

mod direct;
mod library;

use std::{
    cell::Cell,
    ffi::c_int,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use self::library::{Library, PoolId, loaded};
use super::find;
use crate::{
    abi::status,
    cuda::{self, sys::CUresult},
    device,
    error::{Error, Status, warn},
    hooks,
    panic_boundary::catch_ffi,
    streams::ANY,
};

/// What PyTorch aligns and rounds its blocks to.
const GRAIN: u64 = 512;

static LIBRARY: OnceLock<Library> = OnceLock::new();
/// Whether ordinary tensors skip the cache.
static DIRECT: AtomicBool = AtomicBool::new(false);
/// The private pools that are being allocated to, for graphs or by `MemPool`, and their number.
static PRIVATE: Mutex<Vec<(i8, PoolId)>> = Mutex::new(Vec::new());
static PRIVATE_COUNT: AtomicUsize = AtomicUsize::new(0);
static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Functions of the CUDA runtime that PyTorch uses.
struct Runtime {
    device: unsafe extern "C" fn(&mut c_int) -> u32,
    free: unsafe extern "C" fn(u64) -> u32,
}

thread_local! {
    /// Whether this thread is inside PyTorch's cache, which must not be entered again.
    static IN_CACHE: Cell<bool> = const { Cell::new(false) };
}

/// Gives the segments that PyTorch holds idle back to the pool.
pub fn flush_cache() {
    let (Some(torch), Some(device)) = (LIBRARY.get(), device::started().next()) else {
        return;
    };
    // PyTorch throws if its events fail or a capture is under way, and nothing here could catch that.
    let is_quiet =
        || PRIVATE_COUNT.load(Relaxed) == 0 && device::started().all(|it| it.context.is_sound());
    if !IN_CACHE.replace(true) {
        if hooks::unless_capturing(is_quiet) == Some(true)
            && let Ok(_entered) = device.context.enter()
        {
            // SAFETY: the function is the allocator's own, and thread-safe.
            unsafe { (torch.native.empty_cache)(torch.allocator, 0, 0) };
        }
        IN_CACHE.set(false);
    }
}

fn in_cache<T>(step: impl FnOnce() -> T) -> T {
    let before = IN_CACHE.replace(true);
    let result = step();
    IN_CACHE.set(before);
    result
}

/// `cudaMalloc`, as the cache calls it. If this fails, the cache frees what it can and tries again.
extern "C" fn take_segment(out: &mut u64, size: u64) -> u32 {
    let mut ordinal = 0;
    // SAFETY: it takes only a place for its result.
    let found = RUNTIME
        .get()
        .map_or(0, |runtime| unsafe { (runtime.device)(&mut ordinal) });
    let take = || {
        if size == 0 {
            Ok(0)
        } else {
            device::alloc(ordinal, size, GRAIN, ANY)
        }
    };
    match (found == 0).then(|| in_cache(|| catch_ffi(take))) {
        None => found,
        Some(Ok(address)) => {
            *out = address;
            0
        }
        // The runtime has the same numbers for these as the driver.
        Some(Err(error)) if error.status() == Status::OutOfMemory => cuda::OUT_OF_MEMORY,
        Some(Err(error)) => {
            warn(error);
            CUresult::CUDA_ERROR_UNKNOWN as u32
        }
    }
}

/// `cudaFree`, as the cache calls it.
extern "C" fn free_segment(address: u64) -> u32 {
    match (
        catch_ffi(|| device::free(address, Some(ANY))),
        RUNTIME.get(),
    ) {
        // SAFETY: it is the call that the cache meant to make.
        (Err(Error::NotABlock(_)), Some(runtime)) => unsafe { (runtime.free)(address) },
        _ => 0,
    }
}

/// Call this once PyTorch is loaded, and before it has used a GPU. If it fails, nothing has changed.
#[unsafe(no_mangle)]
extern "C" fn tranche_torch_install() -> c_int {
    status(|| {
        let lacks = |what: &str| {
            Status::Unsupported.because(format_args!("this build of PyTorch lacks {what}"))
        };
        let torch_cuda = loaded(c"libtorch_cuda.so").ok_or_else(|| lacks("libtorch_cuda.so"))?;
        let found = Library::find(torch_cuda).map_err(|what| lacks(&what))?;
        // SAFETY: those are the functions' types.
        let runtime =
            unsafe { find(torch_cuda, c"cudaGetDevice").zip(find(torch_cuda, c"cudaFree")) };
        let (device, free) = runtime.ok_or_else(|| lacks("a shared CUDA runtime"))?;
        if RUNTIME.set(Runtime { device, free }).is_ok() {
            let (take, free) = (
                take_segment as *const () as usize,
                free_segment as *const () as usize,
            );
            tranche_sys::loader::each_image(|image| {
                if image.name().ends_with(b"/libc10_cuda.so") {
                    image.redirect_imports(&[(c"cudaMalloc", take), (c"cudaFree", free)]);
                }
            });
            LIBRARY.get_or_init(|| found).subclass(&direct::METHODS);
        }
        Ok(())
    })
}

/// Turns the direct path on or off.
#[unsafe(no_mangle)]
extern "C" fn tranche_torch_direct(wanted: bool) {
    DIRECT.store(wanted, Relaxed);
}
