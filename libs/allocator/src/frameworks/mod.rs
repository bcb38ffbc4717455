//! The native halves of the Python package's adapters.
//!
//! What is exported here is for that package alone, which always comes with its own build of this
//! library. It is no part of the C ABI.

mod cupy;
mod dlpack;
mod torch;

use std::ffi::{CStr, c_char, c_int, c_void};

pub use self::torch::flush_cache as flush_caches;
use crate::{
    abi::{self, answer},
    config,
    cuda::{self, Context},
    error::Result,
    hooks,
};

/// A function of a library that is loaded, or of the program if `library` is null.
///
/// # Safety
///
/// `F` must be the function's type, or a pointer to the variable.
unsafe fn find<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// # Safety
///
/// `text` must be a C string.
unsafe fn share(what: &str, text: *const c_char) -> Result<tranche_core::Share> {
    // SAFETY: the caller's promise.
    config::parse_share(what, &unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_python_set_limit(device: c_int, text: *const c_char) -> c_int {
    // SAFETY: the package passes a string.
    abi::set_limit(device, || unsafe { share("the limit", text) }.map(Some))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_python_set_headroom(device: c_int, text: *const c_char) -> c_int {
    // SAFETY: the package passes a string.
    abi::set_headroom(device, || unsafe { share("the headroom", text) })
}

/// Fails if there is no driver, or a variable is wrong. It starts nothing.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_check() -> c_int {
    abi::status(|| cuda::load().and_then(|()| config::all().map(drop)))
}

/// With `start` 0, there are none until some library has started CUDA.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_device_count(out: Option<&mut usize>, start: c_int) -> c_int {
    answer(out, || {
        if start != 0 || cuda::is_started() {
            cuda::start()
        } else {
            Ok(0)
        }
    })
}

/// That of the current context, or else the first.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_current_device(out: Option<&mut c_int>) -> c_int {
    answer(out, || {
        cuda::start().and_then(|_| Context::current().map_or(Ok(0), Context::device))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_python_serve_xla(library: usize) -> bool {
    hooks::serve_default_pool(library)
}
