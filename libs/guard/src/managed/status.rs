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

use super::{is_named, page_map::PageMap};
use crate::memory::{self, PAGE};

const OUT_OF_MEMORY: u32 = 2;
const UNKNOWN: u32 = 999;

/// Each of the functions takes at most five integers or pointers.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> u32;

const HOOKS: [(&CStr, Function); 3] = [
    (c"cuMemAllocManaged", alloc_managed),
    (c"cuGetProcAddress", look_up::<1>),
    (c"cuGetProcAddress_v2", look_up::<2>),
];
/// What each name meant before. That may be the allocator's hook.
static BEFORE: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
static REFUSALS: AtomicU32 = AtomicU32::new(0);

pub fn note_refusal() {
    REFUSALS.fetch_add(1, SeqCst);
}

/// Puts the hooks in place, once for each time that the driver's library is loaded.
pub fn watch() {
    let mut is_new = false;
    tranche_sys::loader::each_image(|image| {
        if !is_named(image, b"libcuda.so") {
            return;
        }
        for ((name, hook), before) in HOOKS.into_iter().zip(&BEFORE) {
            // The allocator may have put its hook in front of ours, which must then not call it.
            if let Some(found) = image.find_export(name)
                && (before.load(SeqCst) == 0 || image.extent().contains(&found))
            {
                before.store(found, SeqCst);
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
        BEFORE
            .iter()
            .map(|before| before.load(SeqCst))
            .filter(|address| *address != 0)
    };
    let Some((lowest, highest)) = known().min().zip(known().max()) else {
        return;
    };
    let (within, pages) = (lowest..highest + 1, PageMap::open());
    let needs_rewriting = |place: usize| {
        let page = place / PAGE;
        let words = ptr::with_exposed_provenance::<usize>(page * PAGE);
        // SAFETY: it is used only once the page is known to be readable. Any bits are a number.
        let word = |index| unsafe { words.add(index).read_volatile() };
        pages
            .as_ref()
            .is_none_or(|pages| pages.may_be_written(page))
            && memory::is_mapped(page)
            && (0..PAGE / 8)
                .map(word)
                .any(|word| within.contains(&word) && hook_for(word).is_some())
            && memory::is_writable(page)
    };
    tranche_sys::loader::each_image(|image| {
        // A library that has one of these functions must go on calling the one behind it.
        let has_one = known()
            .chain([ptr::from_ref(&BEFORE).addr()])
            .any(|at| image.extent().contains(&at));
        let is_affordable = pages.is_some() || is_named(image, b"libcudart");
        if is_affordable && !has_one && !is_named(image, b"libcuda.so") {
            image.redirect_kept(&within, needs_rewriting, hook_for);
        }
    });
}

fn hook_for(address: usize) -> Option<usize> {
    let mut hooks = HOOKS.into_iter().zip(&BEFORE);
    let ((_, hook), _) =
        hooks.find(|(_, before)| address != 0 && before.load(SeqCst) == address)?;
    Some(hook as usize)
}

/// # Safety
///
/// The program must be calling hook `index` with these arguments.
unsafe fn forward(index: usize, [a, b, c, d, e]: [usize; 5]) -> u32 {
    let address = BEFORE.get(index).map_or(0, |before| before.load(SeqCst));
    // SAFETY: it is null or the function that the caller meant, which ignores words beyond its own.
    unsafe {
        mem::transmute::<usize, Option<Function>>(address).map_or(UNKNOWN, |f| f(a, b, c, d, e))
    }
}

unsafe extern "C" fn alloc_managed(a: usize, b: usize, c: usize, d: usize, e: usize) -> u32 {
    let refusals = REFUSALS.load(SeqCst);
    // SAFETY: the caller's own call.
    match unsafe { forward(0, [a, b, c, d, e]) } {
        UNKNOWN if REFUSALS.load(SeqCst) != refusals => OUT_OF_MEMORY,
        status => status,
    }
}

unsafe extern "C" fn look_up<const INDEX: usize>(
    name: usize,
    place: usize,
    c: usize,
    d: usize,
    e: usize,
) -> u32 {
    // SAFETY: the caller's own call. When it succeeds, it has written a function to `place`.
    unsafe {
        let status = forward(INDEX, [name, place, c, d, e]);
        if status == 0
            && let Some(found) = ptr::with_exposed_provenance_mut::<usize>(place).as_mut()
        {
            *found = hook_for(*found).unwrap_or(*found);
        }
        status
    }
}
