//! Calling the driver's functions, and reading their errors.

use std::{
    ffi::{CStr, c_char, c_int},
    ptr,
};

use cudarc::driver::sys;

use crate::error::{Error, Result};

pub const SUCCESS: u32 = sys::CUresult::CUDA_SUCCESS as u32;
pub const OUT_OF_MEMORY: u32 = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;

/// Calls the driver. It must be used in an `unsafe` block, after the library has been loaded.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::api::check(
            &stringify!($function),
            cudarc::driver::sys::$function($($argument),*) as u32,
        )
    };
}
pub(crate) use call;

/// Like [`call!`], for a function whose first argument is the place for its result.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        $crate::cuda::api::call!($function(value.as_mut_ptr(), $($argument),*))
            .map(|()| value.assume_init())
    }};
}
pub(crate) use get;

/// Turns the code that a function returned into a result.
#[inline]
pub fn check(function: &'static &'static str, code: u32) -> Result<()> {
    match code {
        SUCCESS => Ok(()),
        OUT_OF_MEMORY => Err(Error::OutOfMemory),
        _ => Err(Error::Cuda(function, code)),
    }
}

/// An error's text for a user, with the driver's name for a CUDA error.
pub fn describe(error: Error) -> String {
    if let Error::Cuda(function, code) = error
        && let Some(name) = error_name(code)
    {
        return format!("{function} failed with {name}");
    }
    error.to_string()
}

fn error_name(code: u32) -> Option<String> {
    // The code may be newer than cudarc's enum of them, so it is passed as a number.
    type GetErrorName = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
    let mut name = ptr::null();
    // SAFETY: that is the function's type, and on success it gives a static string.
    unsafe {
        let get_error_name = optional_function::<GetErrorName>("cuGetErrorName")?;
        (get_error_name(code, &mut name) == SUCCESS)
            .then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

/// A function that not every supported driver has.
///
/// # Safety
///
/// `F` must be its type.
pub unsafe fn optional_function<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller has promised the type, and the library stays loaded.
    let symbol = unsafe { sys::culib().get::<F>(name.as_bytes()) };
    symbol.ok().map(|function| *function)
}

/// Whether a device has a feature.
pub fn supports(device: c_int, feature: sys::CUdevice_attribute) -> bool {
    // SAFETY: it takes only a place for its result.
    unsafe { get!(cuDeviceGetAttribute(feature, device)) }.is_ok_and(|value| value != 0)
}

/// A size or an address, as the driver's functions take it.
#[expect(
    clippy::cast_possible_truncation,
    reason = "this builds for 64 bits only"
)]
pub const fn to_usize(value: u64) -> usize {
    value as usize
}

/// The pointer for a handle or an address. Those are kept as numbers so that they can cross threads.
pub fn pointer<T>(number: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(number)
}
