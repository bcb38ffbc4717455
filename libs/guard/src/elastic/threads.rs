//! Telling the program's threads from those of the driver and the guard, by their names.

use core::ffi::CStr;

use tranche_sys as sys;

/// The name of the guard's thread. The driver's threads have it too, for a moment after a restore.
pub const GUARD_THREAD: &CStr = c"tranche-park";

#[cold]
pub fn is_programs_thread() -> bool {
    let name = sys::thread_name();
    !is_of_driver_or_guard(name.split(|byte| *byte == 0).next().unwrap_or_default())
}

/// Whether it is the thread from which the shared allocator gives back idle memory.
#[cold]
pub fn is_shrinker_thread() -> bool {
    sys::thread_name().starts_with(b"tranche-trim\0")
}

/// A program's threads have its name, which may well start with `cuda`. Taking one of the driver's for
/// the program's would only wake the process for nothing.
fn is_of_driver_or_guard(name: &[u8]) -> bool {
    let is_number = |digits: &[u8]| digits.len() == 11 && digits.iter().all(u8::is_ascii_hexdigit);
    name == GUARD_THREAD.to_bytes()
        || name == b"cuda-EvtHandlr"
        || name.strip_prefix(b"cuda").is_some_and(is_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_is_named_after_cuda_can_wake_its_process() {
        for name in ["cuda-EvtHandlr", "cuda00001400006", "tranche-park"] {
            assert!(is_of_driver_or_guard(name.as_bytes()), "{name}");
        }
        for name in [
            "cuda",
            "cuda-server",
            "cudaadd",
            "cuda_vector_add",
            "python",
        ] {
            assert!(!is_of_driver_or_guard(name.as_bytes()), "{name}");
        }
    }
}
