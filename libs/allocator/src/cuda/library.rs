//! Opening the driver's library.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    hint, ptr,
    sync::{
        Once,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

use cudarc::driver::sys;

const NAME: &CStr = c"libcuda.so.1";

static HANDLE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
static GIVEN_TO_CUDARC: Once = Once::new();

pub struct Opened {
    pub handle: *mut c_void,
    /// Whether it was loaded already, so that other libraries may have looked its functions up.
    pub was_loaded: bool,
}

/// Opens the library, which is never closed.
pub fn open() -> Option<Opened> {
    // SAFETY: the name is a C string.
    let dlopen = |flags| unsafe { libc::dlopen(NAME.as_ptr(), flags) };
    let was_loaded = !dlopen(libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null();
    let handle = dlopen(libc::RTLD_LAZY);
    if handle.is_null() {
        return None;
    }
    HANDLE.store(handle, Relaxed);
    GIVEN_TO_CUDARC.call_once(give_to_cudarc);
    Some(Opened { handle, was_loaded })
}

pub fn is_open() -> bool {
    GIVEN_TO_CUDARC.is_completed()
}

/// cudarc would try `libcuda.so` first, which in many images is the toolkit's stub. So while it
/// loads the driver, this library's own `dlopen` is one that returns the handle above.
fn give_to_cudarc() {
    extern "C" fn same_handle(_: *const c_char, _: c_int) -> *mut c_void {
        HANDLE.load(Relaxed)
    }
    let redirect_dlopen_to = |function: usize| {
        tranche_sys::loader::each_image(|image| {
            if image.extent().contains(&ptr::from_ref(&HANDLE).addr()) {
                image.redirect_imports(&[(c"dlopen", function)]);
            }
        });
    };
    // It must be read now, because it comes from the very entry that is about to change.
    let real_dlopen = hint::black_box(libc::dlopen as *const () as usize);
    redirect_dlopen_to(same_handle as *const () as usize);
    // SAFETY: it loads nothing new, and so cannot panic for want of the library.
    unsafe { sys::culib() };
    redirect_dlopen_to(real_dlopen);
}
