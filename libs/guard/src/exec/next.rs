//! The C library's own functions, as `dlsym(RTLD_NEXT)` would find them.

use core::{
    ffi::CStr,
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The functions that ours call in the end, each with its address once that has been looked up.
static NEXT: [(&CStr, AtomicUsize); 8] = [
    (c"execve", AtomicUsize::new(0)),
    (c"execvpe", AtomicUsize::new(0)),
    (c"fexecve", AtomicUsize::new(0)),
    (c"execveat", AtomicUsize::new(0)),
    (c"posix_spawn", AtomicUsize::new(0)),
    (c"posix_spawnp", AtomicUsize::new(0)),
    (c"system", AtomicUsize::new(0)),
    (c"popen", AtomicUsize::new(0)),
];

/// Finds each function in the first library that has it and was loaded after this one.
pub fn look_up_all() {
    let mut is_after_us = false;
    tranche_sys::loader::each_image(|image| {
        for (name, address) in &NEXT {
            if is_after_us && address.load(Relaxed) == 0 {
                address.store(image.find_export(name).unwrap_or(0), Relaxed);
            }
        }
        is_after_us |= image.extent().contains(&NEXT.as_ptr().addr());
    });
}

/// The function that this name would mean without the guard.
///
/// # Safety
///
/// `F` must be the type of a pointer to that function.
pub unsafe fn next<F>(name: &CStr) -> Option<F> {
    let (_, address) = NEXT.iter().find(|(known, _)| *known == name)?;
    // Another library's constructor may get here before ours has run.
    if address.load(Relaxed) == 0 {
        look_up_all();
    }
    // SAFETY: the caller's promise. Zero stands for `None`.
    unsafe { mem::transmute_copy(&address.load(Relaxed)) }
}
