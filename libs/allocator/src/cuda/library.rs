//! Opening the driver's library.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
    sync::{
        Once,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

use super::sys;

const NAME: &CStr = c"libcuda.so.1";

static HANDLE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Gives its handle, and whether something else had loaded it.
pub fn open() -> Option<(*mut c_void, bool)> {
    static GIVEN: Once = Once::new();
    // SAFETY: the name is a C string, and the library is never closed.
    let [before, handle] = [libc::RTLD_NOLOAD, 0]
        .map(|flag| unsafe { libc::dlopen(NAME.as_ptr(), libc::RTLD_LAZY | flag) });
    (!handle.is_null()).then(|| {
        HANDLE.store(handle, Relaxed);
        GIVEN.call_once(give_to_cudarc);
        (handle, !before.is_null())
    })
}

/// cudarc would try `libcuda.so` first, which in many images is the toolkit's stub.
fn give_to_cudarc() {
    extern "C" fn same_handle(_: *const c_char, _: c_int) -> *mut c_void {
        HANDLE.load(Relaxed)
    }
    let send_dlopen_to = |function: usize| {
        tranche_sys::loader::each_image(|image| {
            if image.extent().contains(&ptr::from_ref(&HANDLE).addr()) {
                image.redirect_imports(&[(c"dlopen", function)]);
            }
        });
    };
    // Read now: it is the very entry that is about to change.
    let real = std::hint::black_box(libc::dlopen as *const () as usize);
    send_dlopen_to(same_handle as *const () as usize);
    // SAFETY: it loads nothing new, and so cannot panic for want of the library.
    unsafe { sys::culib() };
    send_dlopen_to(real);
}
