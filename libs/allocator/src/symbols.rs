//! Finding the functions of libraries that the process has loaded already.

use std::{
    ffi::{CStr, c_void},
    mem, ptr,
};

/// A library that the process has loaded already.
pub fn loaded_library(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string, and nothing new is loaded.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    (!library.is_null()).then_some(library)
}

/// A function or a variable of a loaded library, or of the program if `library` is null.
///
/// # Safety
///
/// `F` must be the function's type, or a pointer to the variable.
pub unsafe fn find<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and the caller has promised the type.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| mem::transmute_copy(&address))
    }
}

/// The name of the loaded file that has this address, without its folder.
pub fn file_at(address: usize) -> Option<String> {
    // SAFETY: zeroes are a valid `Dl_info`. On success its name is null or a C string.
    let path = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let address = ptr::without_provenance(address);
        if libc::dladdr(address, &mut info) == 0 || info.dli_fname.is_null() {
            return None;
        }
        CStr::from_ptr(info.dli_fname).to_string_lossy()
    };
    path.rsplit('/').next().map(str::to_owned)
}
