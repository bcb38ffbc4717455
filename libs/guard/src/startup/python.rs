//! `PYTHONPATH` is extended when Python starts, because an image or a start-up script may set its own
//! after the node has had its turn.

use core::{
    arch::asm,
    ffi::{CStr, c_char},
};

use tranche_ledger::PYTHON_FOLDERS;

use super::node_driver::point_triton_at_node_driver;
use crate::environment;

unsafe extern "C" {
    static mut program_invocation_short_name: *const c_char;
}

/// Does nothing in a process that does not run Python. Only for before `main`.
pub fn prepare_python() {
    if is_named_python() || embeds_python() {
        extend_path();
        point_triton_at_node_driver();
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
    let ours = environment::get(PYTHON_FOLDERS).filter(|ours| !ours.is_empty())?;
    let current = environment::get("PYTHONPATH").unwrap_or_default();
    let is_already_first = matches!(current.strip_prefix(ours), Some([] | [b':', ..]));
    if is_already_first {
        return None;
    }
    // An empty folder in the list would stand for the current one.
    let separator: &[u8] = if current.is_empty() { b"" } else { b":" };
    environment::set("PYTHONPATH", &[ours, separator, current])
}
