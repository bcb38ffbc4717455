//! Putting the hooks in place.

use std::{fs, ops::Range, ptr, sync::atomic::Ordering::Relaxed};

use super::{
    list::all_hooks,
    table::{HOOKS, Hook, entry_for},
};
use crate::{
    cuda::{self, library::Opened},
    streams,
};

/// Loads the driver's library and hooks it, unless that has been done or there is no driver.
#[inline]
pub fn install() {
    if HOOKS.get().is_none() {
        install_now();
    }
}

#[cold]
fn install_now() {
    let Some(driver) = cuda::library::open() else {
        return;
    };
    let mut hooks = all_hooks();
    for hook in &hooks {
        // SAFETY: the handle is open, and the name is a C string.
        let real = unsafe { libc::dlsym(driver.handle, hook.name.as_ptr()) };
        hook.real.store(real.expose_provenance(), Relaxed);
    }
    hooks.retain(|hook| hook.real_address() != 0);
    hooks.sort_by_key(Hook::real_address);
    // If another thread has got here first, the rest is left to it.
    if HOOKS.set(hooks).is_ok() {
        redirect(HOOKS.wait(), &driver);
        if cuda::is_started() {
            streams::note_captures_may_be_missed();
        }
    }
}

/// Points the driver's exports at the hooks, and so too whatever other libraries have looked up.
fn redirect(hooks: &[Hook], driver: &Opened) {
    let (Some(lowest), Some(highest)) = (hooks.first(), hooks.last()) else {
        return;
    };
    let real_addresses = lowest.real_address()..highest.real_address() + 1;
    let writable = if driver.was_loaded {
        writable_ranges()
    } else {
        Vec::new()
    };
    let is_writable = |address| {
        let index = writable.partition_point(|range| range.end <= address);
        writable
            .get(index)
            .is_some_and(|range| range.contains(&address))
    };
    tranche_sys::loader::each_image(|image| {
        let extent = image.extent();
        // In an elastic pool, every function's address is in the guard.
        let is_driver = image.find_export(c"cuInit").is_some()
            || hooks
                .iter()
                .any(|hook| extent.contains(&hook.real_address()));
        let is_this_library = extent.contains(&ptr::from_ref(&HOOKS).addr());
        if is_driver {
            for hook in hooks {
                let _ = image.redirect_export(hook.name, hook.entry);
            }
        } else if driver.was_loaded && !is_this_library {
            image.redirect_kept(&real_addresses, is_writable, entry_for);
        }
    });
}

/// The process's writable mappings, in order.
fn writable_ranges() -> Vec<Range<usize>> {
    let Ok(maps) = fs::read("/proc/self/maps") else {
        // Then nothing that has been looked up already can be redirected.
        streams::note_captures_may_be_missed();
        return Vec::new();
    };
    let writable_range = |line: &str| {
        let (addresses, _) = line.split_once(" rw")?;
        let (start, end) = addresses.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(writable_range)
        .collect()
}
