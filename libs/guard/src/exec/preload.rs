//! Adds this process's guards to an environment that lacks them.

use core::{
    ffi::{CStr, c_char, c_int},
    ptr, slice,
};

use tranche_ledger::GUARD_FILE;
use tranche_sys as sys;

use super::folders;
use crate::environment::{environ, pool_folders, pool_folders_in};

/// C strings, up to a null. An environment may itself be null.
pub type CStringList = *const *const c_char;

const VARIABLE: &[u8] = b"LD_PRELOAD=";
/// What is mapped after `vfork` stays with the parent, so all but huge environments are built on
/// the stack, in this many words.
const STACK_WORDS: usize = 1024;

unsafe extern "C" {
    fn putenv(entry: *mut c_char) -> c_int;
}

/// Calls `start` with an environment that has the guards, unless no program may be started.
///
/// # Safety
///
/// `environment` must be an environment that does not change meanwhile.
pub unsafe fn with_guards(
    environment: CStringList,
    start: &mut dyn FnMut(CStringList) -> c_int,
) -> Option<c_int> {
    folders::wait_for_guards()?;
    // SAFETY: the caller's promise.
    let entries = unsafe { entries(environment) };
    match Preload::lacking_in(entries.clone()) {
        None => Some(start(environment)),
        Some(preload) => with_entry(entries, preload, start),
    }
}

/// For the functions that pass on the process's own environment.
///
/// # Safety
///
/// No other thread may be changing it.
pub unsafe fn add_to_own_environment() -> Option<()> {
    folders::wait_for_guards()?;
    // SAFETY: the caller's promise.
    let Some(preload) = Preload::lacking_in(unsafe { entries(environ) }) else {
        return Some(());
    };
    let entry = sys::map_anonymous(preload.size()).ok()?.as_ptr();
    // SAFETY: the new mapping has that size, and is never unmapped, as `putenv` requires.
    unsafe {
        preload.write(slice::from_raw_parts_mut(entry, preload.size()));
        (putenv(entry.cast()) == 0).then_some(())
    }
}

/// # Safety
///
/// The list must be an environment that lasts, unchanged, for `'a`.
unsafe fn entries<'a>(list: CStringList) -> impl Iterator<Item = &'a CStr> + Clone {
    (0..).map_while(move |index| {
        if list.is_null() {
            return None;
        }
        // SAFETY: the caller's promise. Nothing past the first null is read.
        let entry = unsafe { list.add(index).read() };
        // SAFETY: each entry before that is a C string.
        (!entry.is_null()).then(|| unsafe { CStr::from_ptr(entry) })
    })
}

#[inline(never)]
fn with_entry<'a>(
    entries: impl Iterator<Item = &'a CStr> + Clone,
    preload: Preload<'_>,
    start: &mut dyn FnMut(CStringList) -> c_int,
) -> Option<c_int> {
    let others = entries.filter(|entry| !entry.to_bytes().starts_with(VARIABLE));
    // The others, ours and a null; and then the text of ours.
    let pointers = others.clone().count() + 2;
    let words = pointers + preload.size().div_ceil(size_of::<usize>());
    let mut stack = [ptr::null::<c_char>(); STACK_WORDS];
    let mapped_size = words * size_of::<usize>();
    let mapped = if words > STACK_WORDS {
        Some(sys::map_anonymous(mapped_size).ok()?)
    } else {
        None
    };
    let list = mapped.map_or(stack.as_mut_ptr(), |mapped| mapped.as_ptr().cast());
    // SAFETY: the list has room for `words` words, all of them zero, and the two parts are apart.
    let (targets, text) = unsafe {
        let text = slice::from_raw_parts_mut(list.add(pointers).cast(), preload.size());
        (slice::from_raw_parts_mut(list, pointers - 1), text)
    };
    preload.write(text);
    for (target, entry) in targets
        .iter_mut()
        .zip(others.map(CStr::as_ptr).chain([text.as_ptr().cast()]))
    {
        *target = entry;
    }
    let result = start(list);
    if let Some(mapped) = mapped {
        // SAFETY: the program has been started, or has failed to be, so nothing uses the list.
        unsafe { sys::unmap(mapped, mapped_size) };
    }
    Some(result)
}

/// The value of an `LD_PRELOAD` that lacks some of the guards.
#[derive(Clone, Copy)]
struct Preload<'a>(&'a [u8]);

impl<'a> Preload<'a> {
    fn lacking_in(entries: impl Iterator<Item = &'a CStr>) -> Option<Self> {
        // Of several, the loader takes the last.
        let value = entries
            .filter_map(|entry| entry.to_bytes().strip_prefix(VARIABLE))
            .last();
        let preload = Self(value.unwrap_or_default());
        preload.missing().next().map(|_| preload)
    }

    fn missing(self) -> impl Iterator<Item = &'static [u8]> {
        pool_folders().filter(move |ours| pool_folders_in(self.0).all(|folder| folder != *ours))
    }

    /// The new entry. The guards come last, because they would skip any `ioctl` after their own.
    fn bytes(self) -> impl Iterator<Item = &'a u8> {
        let guards = self
            .missing()
            .flat_map(|folder| [b":", folder, b"/", GUARD_FILE.as_bytes()]);
        let guards = guards.skip(if self.0.is_empty() { 1 } else { 0 });
        [VARIABLE, self.0]
            .into_iter()
            .chain(guards.map(|part| -> &'a [u8] { part }))
            .flatten()
            .chain(b"\0")
    }

    fn size(self) -> usize {
        self.bytes().count()
    }

    fn write(self, text: &mut [u8]) {
        for (target, byte) in text.iter_mut().zip(self.bytes()) {
            *target = *byte;
        }
    }
}
