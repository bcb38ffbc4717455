//! The process's environment as it is at the start.
//!
//! It is read directly: shells replace `getenv` and `setenv` with versions that cannot be called
//! before `main`.

use core::{
    ffi::{CStr, c_char},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

use tranche_ledger::{GUARD_FILE, POD_LIBRARIES, sys};

/// A copy of `LD_PRELOAD`, if it names a pool.
static PRELOAD: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    pub static mut environ: *mut *const c_char;
}

/// A variable's place in the environment, and its value with the final NUL.
pub fn find(name: &str) -> Option<(*mut *const c_char, &'static [u8])> {
    // SAFETY: the environment is null, or a list of C strings that ends in null. Nothing changes it
    // before `main`, and a program that changes it while other threads read it is already unsound.
    unsafe {
        let mut place = environ;
        while !place.is_null() && !(*place).is_null() {
            let entry = CStr::from_ptr(*place).to_bytes_with_nul();
            if let Some([b'=', value @ ..]) = entry.strip_prefix(name.as_bytes()) {
                return Some((place, value));
            }
            place = place.add(1);
        }
    }
    None
}

/// Keeps `LD_PRELOAD`, which programs unset or write over. Only the first call counts.
pub fn keep_preload() {
    if PRELOAD.load(Ordering::Acquire).is_null()
        && let Some((_, value)) = find("LD_PRELOAD")
        && folders(value).next().is_some()
        && let Ok(copy) = sys::map(None, value.len())
    {
        // SAFETY: the new mapping is as long as the value, and nothing else refers to it.
        unsafe { ptr::copy_nonoverlapping(value.as_ptr(), copy.as_ptr(), value.len()) };
        PRELOAD.store(copy.as_ptr().cast(), Ordering::Release);
    }
}

/// The pools that `tranche run` has put this process in.
pub fn pool_folders() -> impl Iterator<Item = &'static [u8]> {
    // Another library's constructor may get here before ours has run.
    keep_preload();
    let preload = PRELOAD.load(Ordering::Acquire);
    // SAFETY: the copy ends in NUL, and is never changed or unmapped.
    folders(
        if preload.is_null() {
            c""
        } else {
            unsafe { CStr::from_ptr(preload) }
        }
        .to_bytes(),
    )
}

/// The pools that a value of `LD_PRELOAD` names.
pub fn folders(preload: &[u8]) -> impl Iterator<Item = &[u8]> {
    preload
        .split(|byte| b": \0".contains(byte))
        .filter_map(|library| {
            library
                .strip_suffix(GUARD_FILE.as_bytes())?
                .strip_suffix(b"/")
        })
        .filter(|folder| *folder != POD_LIBRARIES.as_bytes())
}

/// Puts a new entry in the place of an old one, or else adds it. Only for before `main`.
pub fn put(old: Option<*mut *const c_char>, entry: *const c_char) -> Option<()> {
    // SAFETY: as in `find`. A new list has room for the old entries, this one and a final null, and
    // is never unmapped. The C library copies a list that it did not make before it adds to it.
    unsafe {
        if let Some(place) = old {
            place.write(entry);
            return Some(());
        }
        let count = (0..)
            .take_while(|i| !environ.is_null() && !(*environ.add(*i)).is_null())
            .count();
        let list = sys::map(None, (count + 2) * size_of::<usize>())
            .ok()?
            .cast::<*const c_char>()
            .as_ptr();
        (0..count).for_each(|index| ptr::write(list.add(index), *environ.add(index)));
        list.add(count).write(entry);
        environ = list;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_guard_in_the_variable_names_a_pool() {
        let value = b"/a/libtranche_guard.so:libm.so.6 /.tranche/lib/libtranche_guard.so /b/libtranche_guard.so";
        assert_eq!(folders(value).collect::<Vec<_>>(), [b"/a", b"/b"]);
    }
}
