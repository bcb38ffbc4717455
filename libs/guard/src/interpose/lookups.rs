//! Finding the addresses that libraries have already looked up, and kept in their variables.

use core::{
    ffi::CStr,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use tranche_sys::{
    self as sys, PAGE,
    loader::{self, Image},
};

use super::page_map::PageMap;

/// Whether it is CUDA's library or NVML's.
pub fn is_driver_library(image: &Image) -> bool {
    let name = image.file_name();
    name.starts_with(b"libcuda.so") || name.starts_with(b"libnvidia-ml.so")
}

/// The address of a function, in the first library that has it and that `is_wanted`.
pub fn find_function(name: &CStr, is_wanted: fn(&Image) -> bool) -> Option<usize> {
    let mut found = None;
    loader::each_image(|image| {
        if found.is_none() && is_wanted(image) {
            found = image.find_export(name);
        }
    });
    found
}

/// Replaces each of the `originals` with its hook, in all but the driver, the guard and the libraries that
/// are spared. Zero stands for no address. It says whether it could look in every library.
pub fn redirect_earlier_lookups(
    originals: &[AtomicUsize],
    is_spared: &dyn Fn(&Image) -> bool,
    hook_for: &dyn Fn(usize) -> Option<usize>,
) -> bool {
    let addresses = originals.iter().map(|original| original.load(SeqCst));
    let known = addresses.filter(|address| *address != 0);
    let Some((lowest, highest)) = known.clone().min().zip(known.max()) else {
        return true;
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
        let is_guard = image.extent().contains(&originals.as_ptr().addr());
        // Without the page map, every page must be read, which is too slow in large libraries.
        let is_affordable = page_map.is_some() || image.file_name().starts_with(b"libcudart");
        if is_affordable && !is_guard && !is_driver_library(image) && !is_spared(image) {
            image.redirect_kept(&within, needs_rewriting, hook_for);
        }
    });
    page_map.is_some()
}
