//! The process's environment as it is at the start.
//!
//! It is read directly: shells replace `getenv` and `setenv` with versions that cannot be called
//! before `main`.

use core::{
    ffi::{CStr, c_char},
    iter, ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

use tranche_ledger::{GUARD_FILE, POD_LIBRARIES};

use crate::buffer::Buffer;

/// A copy of `LD_PRELOAD`, if it names a pool.
static PRELOAD: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    pub static mut environ: *mut *const c_char;
}

struct Variable {
    /// Its pointer in `environ`.
    entry: *mut *const c_char,
    value: &'static [u8],
}

/// A variable's value.
pub fn get(name: &str) -> Option<&'static [u8]> {
    find(name).map(|variable| variable.value)
}

/// Sets a variable to `parts`, one after another. Only for before `main`.
pub fn set(name: &str, parts: &[&[u8]]) -> Option<()> {
    let prefix = [name.as_bytes(), b"="];
    let text = Buffer::c_string(prefix.iter().chain(parts).copied())?.leak();
    let Some(variable) = find(name) else {
        return append(text.cast());
    };
    // SAFETY: the entry is in the environment's list, which no other thread uses before `main`.
    unsafe { variable.entry.write(text.cast()) };
    Some(())
}

fn find(name: &str) -> Option<Variable> {
    // SAFETY: the environment is null, or a list of C strings that ends in null. Nothing changes it
    // before `main`, and a program that changes it while other threads read it is already unsound.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            let text = CStr::from_ptr(*entry).to_bytes();
            if let Some([b'=', value @ ..]) = text.strip_prefix(name.as_bytes()) {
                return Some(Variable { entry, value });
            }
            entry = entry.add(1);
        }
    }
    None
}

fn append(text: *const c_char) -> Option<()> {
    // SAFETY: as in `find`. The new list has room for the old entries, this one and a final null, and
    // is never unmapped. The C library copies a list that it did not make before it adds to it.
    unsafe {
        let count = (0..)
            .take_while(|index| !environ.is_null() && !(*environ.add(*index)).is_null())
            .count();
        let list: *mut *const c_char = Buffer::new((count + 2) * size_of::<usize>())?.leak().cast();
        for index in 0..count {
            list.add(index).write(*environ.add(index));
        }
        list.add(count).write(text);
        environ = list;
    }
    Some(())
}

/// Copies `LD_PRELOAD`, which programs unset or write over. Only the first call counts.
pub fn save_preload() {
    if PRELOAD.load(Ordering::Acquire).is_null()
        && let Some(value) = get("LD_PRELOAD")
        && pool_folders_in(value).next().is_some()
        && let Some(copy) = Buffer::c_string(iter::once(value))
    {
        PRELOAD.store(copy.leak().cast(), Ordering::Release);
    }
}

/// The pools that `tranche run` has put this process in.
pub fn pool_folders() -> impl Iterator<Item = &'static [u8]> {
    // Another library's constructor may get here before ours has run.
    save_preload();
    let saved = PRELOAD.load(Ordering::Acquire);
    let preload = if saved.is_null() {
        c""
    } else {
        // SAFETY: the copy ends in NUL, and is never changed or unmapped.
        unsafe { CStr::from_ptr(saved) }
    };
    pool_folders_in(preload.to_bytes())
}

/// The pools that a value of `LD_PRELOAD` names.
pub fn pool_folders_in(preload: &[u8]) -> impl Iterator<Item = &[u8]> {
    preload
        .split(|byte| matches!(byte, b':' | b' '))
        .filter_map(|library| {
            library
                .strip_suffix(GUARD_FILE.as_bytes())?
                .strip_suffix(b"/")
        })
        .filter(|folder| *folder != POD_LIBRARIES.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_guard_in_the_variable_names_a_pool() {
        let value = b"/a/libtranche_guard.so:libm.so.6 /.tranche/lib/libtranche_guard.so /b/libtranche_guard.so";
        assert_eq!(pool_folders_in(value).collect::<Vec<_>>(), [b"/a", b"/b"]);
    }
}
