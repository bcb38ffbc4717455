//! `PYTHONPATH` is extended when Python starts, because an image or a start-up script may set its own
//! after the node has had its turn.

use core::{
    arch::asm,
    ffi::{CStr, c_char},
    ptr,
};

use tranche_ledger::{PYTHON_FOLDERS, sys};

use crate::environment::{find, put};

unsafe extern "C" {
    static mut program_invocation_short_name: *const c_char;
}

pub fn prepare() {
    if is_named_python() || embeds_python() {
        extend_path();
        crate::node_driver::tell_triton();
    }
}

fn is_named_python() -> bool {
    // SAFETY: the C library sets this to null or a C string, before it runs any constructor.
    let name = unsafe {
        program_invocation_short_name
            .as_ref()
            .map(|name| CStr::from_ptr(name))
    };
    name.is_some_and(|name| name.to_bytes().starts_with(b"python"))
}

fn embeds_python() -> bool {
    let address: usize;
    // SAFETY: it reads the loader's entry for a weak symbol, which is null if nothing defines it.
    unsafe {
        asm!(
            ".weak Py_Initialize",
            "mov {}, qword ptr [rip + Py_Initialize@GOTPCREL]",
            out(reg) address,
            options(pure, readonly, nostack),
        );
    }
    address != 0
}

fn extend_path() -> Option<()> {
    let ours = find(PYTHON_FOLDERS)?
        .1
        .strip_suffix(b"\0")
        .filter(|ours| !ours.is_empty())?;
    let (place, theirs) = find("PYTHONPATH").unzip();
    let theirs = theirs.unwrap_or(b"\0");
    if let Some([b':' | 0, ..]) = theirs.strip_prefix(ours) {
        return None;
    }
    // An empty folder in the list would stand for the current one.
    let parts: [&[u8]; 4] = [
        b"PYTHONPATH=",
        ours,
        if theirs == b"\0" { b"" } else { b":" },
        theirs,
    ];
    let entry = sys::map(None, parts.iter().map(|part| part.len()).sum())
        .ok()?
        .as_ptr();
    parts.iter().fold(entry, |end, part| {
        // SAFETY: the new mapping is as long as all the parts, and nothing else refers to it.
        unsafe {
            ptr::copy_nonoverlapping(part.as_ptr(), end, part.len());
            end.add(part.len())
        }
    });
    put(place, entry.cast())
}
