//! The C library's `errno`.

use core::ffi::c_int;

use tranche_sys::Errno;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

pub fn set(errno: Errno) {
    // SAFETY: the C library keeps this thread's `errno` there.
    unsafe { __errno_location().write(errno.0) };
}
