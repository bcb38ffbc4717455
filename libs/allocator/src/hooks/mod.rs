//! Stands between the process's other libraries and some of the driver's functions.
//!
//! Later lookups find a hook in the driver's symbol table or through `cuGetProcAddress`. Earlier
//! ones are found where libraries keep them, in their own variables. No code is rewritten.

mod contexts;
mod memory;
mod streams;

use std::{
    ffi::CStr,
    fs, mem,
    ops::Range,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

pub use self::{
    memory::{proxy_pool, serve_default_pool},
    streams::unless_capturing,
};
use crate::{
    cuda::{self, OUT_OF_MEMORY, sys::CUresult},
    device,
    error::{Error, Result, Status},
    panic_boundary,
};

/// Every hooked function takes integers and pointers, or a struct of them. This many words cover
/// the six registers and the most that any has on the stack.
const WORDS: usize = 14;

/// One call of a driver function.
struct Call {
    function: usize,
    arguments: [usize; WORDS],
}

struct Hook {
    name: &'static CStr,
    /// The driver's own function.
    real: &'static AtomicUsize,
    entry: usize,
}

/// Makes a hook for each name, with an entry point of its own.
macro_rules! hooks {
    ($($handler:path: $($name:literal)*;)*) => {
        vec![$($({
            static REAL: AtomicUsize = AtomicUsize::new(0);
            extern "C" fn entry(
                a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize,
                h: usize, i: usize, j: usize, k: usize, l: usize, m: usize, n: usize,
            ) -> u32 {
                let arguments = [a, b, c, d, e, f, g, h, i, j, k, l, m, n];
                dispatch(&Call { function: REAL.load(Relaxed), arguments }, $handler)
            }
            Hook { name: $name, real: &REAL, entry: entry as *const () as usize }
        },)*)*]
    };
}

fn all() -> Vec<Hook> {
    let mut hooks = hooks! {
        look_up: c"cuGetProcAddress" c"cuGetProcAddress_v2";
        streams::create: c"cuStreamCreate" c"cuStreamCreateWithPriority";
        streams::destroy: c"cuStreamDestroy" c"cuStreamDestroy_v2";
        streams::begin_capture:
            c"cuStreamBeginCapture" c"cuStreamBeginCapture_v2" c"cuStreamBeginCaptureToGraph";
        streams::begin_capture_per_thread: c"cuStreamBeginCapture_ptsz"
            c"cuStreamBeginCapture_v2_ptsz" c"cuStreamBeginCaptureToGraph_ptsz";
        streams::end_capture: c"cuStreamEndCapture";
        streams::end_capture_per_thread: c"cuStreamEndCapture_ptsz";
        contexts::create: c"cuCtxCreate_v2" c"cuCtxCreate_v3" c"cuCtxCreate_v4";
        contexts::retain_primary: c"cuDevicePrimaryCtxRetain";
        contexts::destroy: c"cuCtxDestroy" c"cuCtxDestroy_v2";
        contexts::reset_primary: c"cuDevicePrimaryCtxReset" c"cuDevicePrimaryCtxReset_v2";
        contexts::release_primary: c"cuDevicePrimaryCtxRelease" c"cuDevicePrimaryCtxRelease_v2";
        contexts::enable_peer: c"cuCtxEnablePeerAccess";
        memory::alloc: c"cuMemAllocFromPoolAsync";
        memory::alloc_per_thread: c"cuMemAllocFromPoolAsync_ptsz";
        memory::free: c"cuMemFreeAsync";
        memory::free_per_thread: c"cuMemFreeAsync_ptsz";
        memory::free_at_once: c"cuMemFree_v2";
        memory::open_pool_to: c"cuMemPoolSetAccess";
        memory::share: c"cuIpcGetMemHandle";
        memory::open: c"cuIpcOpenMemHandle" c"cuIpcOpenMemHandle_v2";
        memory::close: c"cuIpcCloseMemHandle";
        retry_managed: c"cuMemAllocManaged";
        retry_page: c"cuMemCreate";
        // Code is loaded, and its local memory taken, by whichever of these first needs it.
        retry: c"cuMemAlloc_v2" c"cuMemAllocPitch_v2" c"cuMemAllocAsync" c"cuMemAllocAsync_ptsz"
            c"cuArrayCreate_v2" c"cuArray3DCreate_v2" c"cuMipmappedArrayCreate" c"cuCtxSetLimit"
            c"cuModuleLoad" c"cuModuleLoadData" c"cuModuleLoadDataEx" c"cuModuleLoadFatBinary"
            c"cuModuleGetFunction" c"cuModuleGetGlobal_v2" c"cuLibraryLoadData"
            c"cuLibraryLoadFromFile" c"cuLibraryGetModule" c"cuLibraryGetGlobal"
            c"cuKernelGetFunction" c"cuKernelGetAttribute" c"cuKernelSetAttribute" c"cuFuncLoad"
            c"cuFuncGetAttribute" c"cuFuncSetAttribute" c"cuLaunchKernel" c"cuLaunchKernel_ptsz"
            c"cuLaunchKernelEx" c"cuLaunchKernelEx_ptsz" c"cuLaunchCooperativeKernel"
            c"cuLaunchCooperativeKernel_ptsz" c"cuGraphInstantiate_v2"
            c"cuGraphInstantiateWithFlags" c"cuGraphInstantiateWithParams"
            c"cuGraphInstantiateWithParams_ptsz" c"cuGraphUpload" c"cuGraphUpload_ptsz"
            c"cuGraphLaunch" c"cuGraphLaunch_ptsz";
    };
    hooks.push(memory::default_pool_hook());
    hooks
}

/// In the order of their real functions.
static HOOKS: OnceLock<Vec<Hook>> = OnceLock::new();

/// Loads the driver's library and hooks it, unless that has been done. Says whether it is there.
pub fn install() -> bool {
    if HOOKS.get().is_some() {
        return true;
    }
    let Some((driver, was_loaded)) = cuda::library::open() else {
        return false;
    };
    // SAFETY: the handle is open, and names are C strings.
    let find = |name: &CStr| unsafe { libc::dlsym(driver, name.as_ptr()) }.expose_provenance();
    let mut hooks = all();
    hooks
        .iter()
        .for_each(|hook| hook.real.store(find(hook.name), Relaxed));
    hooks.retain(|hook| hook.real.load(Relaxed) != 0);
    hooks.sort_by_key(|hook| hook.real.load(Relaxed));
    if HOOKS.set(hooks).is_ok() {
        redirect(was_loaded);
        if cuda::is_started() {
            crate::streams::doubt_captures();
        }
    }
    true
}

fn redirect(was_loaded: bool) {
    let hooks = HOOKS.get().map_or(&[][..], Vec::as_slice);
    let reals = || hooks.iter().map(|hook| hook.real.load(Relaxed));
    let (Some(lowest), Some(highest)) = (reals().min(), reals().max()) else {
        return;
    };
    let writable = if was_loaded {
        writable_ranges()
    } else {
        Vec::new()
    };
    let is_writable = |place| {
        writable
            .get(writable.partition_point(|it| it.end <= place))
            .is_some_and(|it| it.contains(&place))
    };
    tranche_sys::loader::each_image(|image| {
        let extent = image.extent();
        if reals().any(|real| extent.contains(&real)) {
            hooks
                .iter()
                .for_each(|hook| _ = image.redirect_export(hook.name, hook.entry));
        } else if was_loaded && !extent.contains(&ptr::from_ref(&HOOKS).addr()) {
            image.redirect_kept(&(lowest..highest + 1), is_writable, entry_for);
        }
    });
}

/// In order. Without `/proc` there are none, and so no telling what has been looked up already.
fn writable_ranges() -> Vec<Range<usize>> {
    let maps = fs::read("/proc/self/maps").inspect_err(|_| crate::streams::doubt_captures());
    let range = |line: &str| {
        let (start, end) = line.split_once(" rw")?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    String::from_utf8_lossy(&maps.unwrap_or_default())
        .lines()
        .filter_map(range)
        .collect()
}

fn entry_for(real: usize) -> Option<usize> {
    let hooks = HOOKS.get()?;
    let first = hooks.get(hooks.partition_point(|hook| hook.real.load(Relaxed) < real))?;
    (first.real.load(Relaxed) == real).then_some(first.entry)
}

#[inline]
fn dispatch(call: &Call, handler: fn(&Call) -> u32) -> u32 {
    if !panic_boundary::is_running() {
        return call.forward();
    }
    panic_boundary::catch_ffi(|| Ok(handler(call))).unwrap_or(CUresult::CUDA_ERROR_UNKNOWN as u32)
}

impl Call {
    #[inline]
    fn forward(&self) -> u32 {
        type W = usize;
        type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> u32;
        let [a, b, c, d, e, f, g, h, i, j, k, l, m, n] = self.arguments;
        // SAFETY: it is the function that the caller meant, with each word where the caller put it.
        // On x86-64 a function ignores the words beyond its own.
        unsafe {
            mem::transmute::<usize, Function>(self.function)(
                a, b, c, d, e, f, g, h, i, j, k, l, m, n,
            )
        }
    }

    /// An argument that is an `int`, whose register's upper half means nothing.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_possible_wrap,
        reason = "as above"
    )]
    fn int(&self, index: usize) -> i32 {
        self.arguments[index] as i32
    }

    /// What an argument points to.
    ///
    /// # Safety
    ///
    /// The function must take a pointer to a `T` there.
    #[expect(clippy::mut_from_ref, reason = "it is the caller's memory")]
    unsafe fn place<T>(&self, index: usize) -> Option<&mut T> {
        // SAFETY: the caller's promise, and the program's.
        unsafe { cuda::handle::<T>(self.arguments[index]).as_mut() }
    }

    /// A stream argument of a function for which null is the calling thread's own.
    fn per_thread_stream(&self, index: usize) -> usize {
        Some(self.arguments[index])
            .filter(|stream| *stream != 0)
            .unwrap_or(crate::streams::PER_THREAD)
    }

    /// The driver cannot take memory back while a thread waits in it for more, so room is made here.
    #[inline]
    fn retry_after(&self, refusals: &[u32], make_room: fn() -> Result<()>) -> u32 {
        let code = self.forward();
        if !refusals.contains(&code) || cuda::is_inside() || device::started().next().is_none() {
            return code;
        }
        let _ = make_room();
        self.forward()
    }
}

/// What the driver would have said.
fn code_of(result: Result<()>) -> u32 {
    match result.map_err(|error| (error, error.status())) {
        Ok(()) => 0,
        Err((Error::Cuda(_, code), _)) => code,
        Err((_, Status::OutOfMemory)) => OUT_OF_MEMORY,
        Err((error, status)) => {
            crate::error::warn(error);
            match status {
                Status::Unsupported => CUresult::CUDA_ERROR_NOT_SUPPORTED as u32,
                _ => CUresult::CUDA_ERROR_INVALID_VALUE as u32,
            }
        }
    }
}

fn look_up(call: &Call) -> u32 {
    let code = call.forward();
    // SAFETY: the second argument is the place for the function.
    if let (0, Some(found)) = (code, unsafe { call.place::<usize>(1) }) {
        *found = entry_for(*found).unwrap_or(*found);
    }
    code
}

fn retry(call: &Call) -> u32 {
    call.retry_after(&[OUT_OF_MEMORY], device::shrink_all)
}

/// When the guard refuses managed memory, the driver does not know why, and the guard's own hook
/// may come before this one.
fn retry_managed(call: &Call) -> u32 {
    call.retry_after(
        &[OUT_OF_MEMORY, CUresult::CUDA_ERROR_UNKNOWN as u32],
        device::shrink_all,
    )
}

/// PyTorch's cache may be the caller, and in no state to be emptied.
fn retry_page(call: &Call) -> u32 {
    call.retry_after(&[OUT_OF_MEMORY], || {
        device::started().try_for_each(device::Device::shrink)
    })
}
