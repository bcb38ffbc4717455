//! The names of users.

use std::{ffi::CStr, mem, ptr};

/// A user's name, or the number if the machine knows of no name.
pub fn user_name(uid: u32) -> String {
    let mut strings = vec![0; 1 << 14];
    let mut found = ptr::null_mut();
    // SAFETY: zeroes are a valid `passwd`. The call writes only to the entry, to `found` and within
    // `strings`, where it leaves the name, with a NUL, if it finds the user.
    unsafe {
        let mut entry: libc::passwd = mem::zeroed();
        libc::getpwuid_r(
            uid,
            &mut entry,
            strings.as_mut_ptr(),
            strings.len(),
            &mut found,
        );
        if found.is_null() {
            return uid.to_string();
        }
        CStr::from_ptr(entry.pw_name).to_string_lossy().into()
    }
}
