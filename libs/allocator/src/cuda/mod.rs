//! The driver's API, loaded at run time.

mod context;
pub mod fence;
pub mod library;
pub mod pages;

use std::{
    ffi::{CStr, c_int},
    ptr,
    sync::OnceLock,
};

pub use cudarc::driver::sys;

pub use self::context::{Context, Entered, is_inside};
use crate::{
    error::{Error, Result, Status},
    hooks, panic_boundary,
};

pub const OUT_OF_MEMORY: u32 = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
/// CUDA 12.2, which driver 535 brought. cudarc would panic on a function that an older one lacks.
const OLDEST: c_int = 12_020;

/// Calls the driver. It must be used in an `unsafe` block, after [`load`] has succeeded.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($function), $crate::cuda::sys::$function($($argument),*) as u32)
    };
}
pub(crate) use call;

/// The same, for a function whose first argument is its result.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        $crate::cuda::call!($function(value.as_mut_ptr(), $($argument),*)).map(|()| value.assume_init())
    }};
}
pub(crate) use get;

#[inline]
pub fn check(function: &'static str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        OUT_OF_MEMORY => Err(Error::OutOfMemory),
        _ => Err(Error::Cuda(function, code)),
    }
}

/// Loads the driver's library, and starts nothing.
pub fn load() -> Result<()> {
    hooks::install().then_some(()).ok_or_else(|| {
        Status::NoDriver.because(
            "the NVIDIA driver's library, libcuda.so.1, cannot be loaded; install the driver, or give this container a GPU",
        )
    })
}

/// Whether some library of this process has started CUDA.
pub fn is_started() -> bool {
    // SAFETY: it takes only a place for its result.
    load().is_ok() && unsafe { get!(cuDeviceGetCount()) }.is_ok()
}

/// Starts CUDA, though no context, and gives the number of devices.
pub fn start() -> Result<usize> {
    static DEVICES: OnceLock<usize> = OnceLock::new();
    if let Some(count) = DEVICES.get() {
        return Ok(*count);
    }
    load()?;
    // SAFETY: these take only places for their results.
    let found = unsafe {
        call!(cuInit(0)).and_then(|()| Ok((get!(cuDriverGetVersion())?, get!(cuDeviceGetCount())?)))
    };
    match found {
        Ok((OLDEST.., count)) => Ok(*DEVICES.get_or_init(|| {
            panic_boundary::stop_in_children();
            count.unsigned_abs() as usize
        })),
        Ok(_) => {
            Err(Status::NoDriver.because("the NVIDIA driver is too old; install 535 or later"))
        }
        Err(error) => Err(Status::NoDriver.because(format_args!("CUDA does not start: {error}"))),
    }
}

pub fn error_name(code: u32) -> String {
    // The code may be newer than cudarc's enum of them, so it is passed as a number.
    type GetName = unsafe extern "C" fn(u32, *mut *const std::ffi::c_char) -> u32;
    let mut name = ptr::null();
    // SAFETY: that is the function's type, and it gives a static string.
    unsafe {
        match optional::<GetName>("cuGetErrorName").map(|get_name| get_name(code, &mut name)) {
            Some(0) => CStr::from_ptr(name).to_string_lossy().into_owned(),
            _ => format!("CUDA error {code}"),
        }
    }
}

/// A function that not every supported driver has.
///
/// # Safety
///
/// `F` must be its type.
pub unsafe fn optional<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller's promise. The library stays loaded.
    unsafe {
        sys::culib()
            .get::<F>(name.as_bytes())
            .ok()
            .map(|function| *function)
    }
}

/// Whether a device has a feature.
pub fn supports(device: c_int, feature: sys::CUdevice_attribute) -> bool {
    // SAFETY: it takes only a place for its result.
    unsafe { get!(cuDeviceGetAttribute(feature, device)) }.is_ok_and(|value| value != 0)
}

/// What the current context's card, or the pod's share of it, has left.
pub fn available() -> Result<u64> {
    // SAFETY: it takes only places for its results.
    unsafe { get!(cuMemGetInfo_v2(&mut 0)) }.map(|free| free as u64)
}

/// A size or an address, as the driver's functions take it.
#[expect(
    clippy::cast_possible_truncation,
    reason = "this builds for 64 bits only"
)]
pub const fn word(value: u64) -> usize {
    value as usize
}

pub fn location(device: c_int) -> sys::CUmemLocation {
    sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: device,
    }
}

/// Leave for a device to read and write.
pub fn access(device: c_int) -> sys::CUmemAccessDesc {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    sys::CUmemAccessDesc {
        location: location(device),
        flags,
    }
}

/// A new stream-ordered pool of CUDA's, which keeps what is freed to it until it is trimmed.
pub fn new_pool(device: c_int) -> Result<usize> {
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut never = u64::MAX;
    // SAFETY: the one field for which zero is not valid is written before the whole is read.
    unsafe {
        let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let fields = properties.as_mut_ptr();
        (&raw mut (*fields).allocType)
            .write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
        (&raw mut (*fields).location).write(location(device));
        let pool = get!(cuMemPoolCreate(fields))?;
        call!(cuMemPoolSetAttribute(
            pool,
            threshold,
            (&raw mut never).cast()
        ))?;
        Ok(pool.expose_provenance())
    }
}

/// One of the driver's handles, which are kept as numbers so that they can cross threads.
pub fn handle<T>(number: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(number)
}
