//! The lists of libraries that glibc's loader puts into every process.

use tranche_ledger::{GUARD_FILE, POD_LIBRARIES};

/// The longest list that a pod or an image may bring.
pub const MAX_KIB: u64 = 64;
/// How the name of a container's list ends, if the hook is to add the image's libraries to it.
pub const IMAGE_LIST_SUFFIX: &str = ".image.preload";

/// Only the names are kept, so that no comment or NUL can hide the guard. It comes last because it
/// passes no `ioctl` on to a later library, and a tracer does.
pub fn with_guard(own: &[u8]) -> Vec<u8> {
    let lines = own.split(|byte| *byte == b'\n');
    let uncommented = lines.filter_map(|line| line.split(|byte| *byte == b'#').next());
    let names = uncommented.flat_map(|line| line.split(|byte| b": \t\0".contains(byte)));
    let guard = format!("{POD_LIBRARIES}/{GUARD_FILE}");
    let all = names
        .filter(|name| !name.is_empty())
        .chain([guard.as_bytes()]);
    all.flat_map(|name| [name, b"\n"])
        .collect::<Vec<_>>()
        .concat()
}
