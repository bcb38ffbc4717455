//! Makes `cuMemAllocManaged` say that it is out of memory when the guard has refused it.
//!
//! However its `mmap` or its ioctls fail, CUDA gives another error, as a rule `CUDA_ERROR_UNKNOWN`.
//! So the guard stands between that function and its callers: in the driver's symbol table, behind
//! `cuGetProcAddress`, and in the variables of libraries that have looked it up already.

use core::{
    ffi::CStr,
    mem, ptr,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
};

use tranche_sys::{self as sys, PAGE, loader};

use super::page_map::PageMap;

const CUDA_SUCCESS: u32 = 0;
const CUDA_ERROR_OUT_OF_MEMORY: u32 = 2;
const CUDA_ERROR_UNKNOWN: u32 = 999;

/// Each of the functions takes at most five integers or pointers.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> u32;

const HOOKS: [(&CStr, Function); 3] = [
    (c"cuMemAllocManaged", alloc_managed),
    (c"cuGetProcAddress", get_proc_address::<1>),
    (c"cuGetProcAddress_v2", get_proc_address::<2>),
];
/// What each name meant before. That may be the allocator's hook.
static ORIGINALS: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
static REFUSALS: AtomicU32 = AtomicU32::new(0);

pub fn note_refusal() {
    REFUSALS.fetch_add(1, SeqCst);
}

/// Puts the hooks in place, once for each time that the driver's library is loaded.
pub fn install_hooks() {
    let mut is_new = false;
    loader::each_image(|image| {
        if !image.file_name().starts_with(b"libcuda.so") {
            return;
        }
        for ((name, hook), original) in HOOKS.into_iter().zip(&ORIGINALS) {
            // The allocator may have put its hook in front of ours, which must then not call it.
            if let Some(found) = image.find_export(name)
                && (original.load(SeqCst) == 0 || image.extent().contains(&found))
            {
                original.store(found, SeqCst);
                image.redirect_export(name, hook as usize);
                is_new = true;
            }
        }
    });
    if is_new {
        redirect_earlier_lookups();
    }
}

fn redirect_earlier_lookups() {
    let known = || {
        ORIGINALS
            .iter()
            .map(|original| original.load(SeqCst))
            .filter(|address| *address != 0)
    };
    let Some((lowest, highest)) = known().min().zip(known().max()) else {
        return;
    };
    let within = lowest..highest + 1;
    let page_map = PageMap::open();
    let needs_rewriting = |address: usize| {
        let page = address / PAGE;
        let words = ptr::with_exposed_provenance::<usize>(page * PAGE);
        // SAFETY: it is used only once the page is known to be readable. Any bits are a number.
        let word = |index| unsafe { words.add(index).read_volatile() };
        page_map
            .as_ref()
            .is_none_or(|page_map| page_map.may_be_written(page))
            && sys::is_readable(page)
            && (0..PAGE / 8)
                .map(word)
                .any(|word| within.contains(&word) && hook_for(word).is_some())
            && sys::is_writable(page)
    };
    loader::each_image(|image| {
        // A library that has one of these functions must go on calling the one behind it.
        let has_one = known()
            .chain([ptr::from_ref(&ORIGINALS).addr()])
            .any(|address| image.extent().contains(&address));
        // Without the page map, every page must be read, which is too slow in large libraries.
        let is_affordable = page_map.is_some() || image.file_name().starts_with(b"libcudart");
        if is_affordable && !has_one && !image.file_name().starts_with(b"libcuda.so") {
            image.redirect_kept(&within, needs_rewriting, hook_for);
        }
    });
}

fn hook_for(address: usize) -> Option<usize> {
    let mut hooks = HOOKS.into_iter().zip(&ORIGINALS);
    let ((_, hook), _) =
        hooks.find(|(_, original)| address != 0 && original.load(SeqCst) == address)?;
    Some(hook as usize)
}

/// # Safety
///
/// The program must be calling hook `index` with these arguments.
unsafe fn forward(index: usize, [a, b, c, d, e]: [usize; 5]) -> u32 {
    let address = ORIGINALS
        .get(index)
        .map_or(0, |original| original.load(SeqCst));
    // SAFETY: it is null or the address of a function.
    let original = unsafe { mem::transmute::<usize, Option<Function>>(address) };
    match original {
        // SAFETY: it is the function that the caller meant, which ignores words beyond its own.
        Some(original) => unsafe { original(a, b, c, d, e) },
        None => CUDA_ERROR_UNKNOWN,
    }
}

unsafe extern "C" fn alloc_managed(a: usize, b: usize, c: usize, d: usize, e: usize) -> u32 {
    let refusals = REFUSALS.load(SeqCst);
    // SAFETY: the caller's own call.
    match unsafe { forward(0, [a, b, c, d, e]) } {
        CUDA_ERROR_UNKNOWN if REFUSALS.load(SeqCst) != refusals => CUDA_ERROR_OUT_OF_MEMORY,
        status => status,
    }
}

unsafe extern "C" fn get_proc_address<const INDEX: usize>(
    name: usize,
    result: usize,
    c: usize,
    d: usize,
    e: usize,
) -> u32 {
    // SAFETY: the caller's own call. When it succeeds, it has written a function to `result`.
    unsafe {
        let status = forward(INDEX, [name, result, c, d, e]);
        if status == CUDA_SUCCESS
            && let Some(found) = ptr::with_exposed_provenance_mut::<usize>(result).as_mut()
        {
            *found = hook_for(*found).unwrap_or(*found);
        }
        status
    }
}
