//! What the library's entry points do around their work.

use crate::{
    cuda,
    error::{Error, Result, Status, set_last_message},
    hooks,
    panic_boundary::catch_ffi,
};

/// Runs an entry point's work inside the panic boundary, and reports its error.
///
/// The hooks are installed first, because the driver may have been missing when this library was
/// loaded, and nothing below this module installs them.
#[inline]
pub fn run<T>(work: impl FnOnce() -> Result<T>) -> std::result::Result<T, Status> {
    let result = catch_ffi(|| {
        hooks::install();
        work()
    });
    result.map_err(report)
}

/// Makes an error's text this thread's last message.
#[cold]
pub fn report(error: Error) -> Status {
    match error {
        Error::WithMessage(_) => {}
        Error::Cuda(..) => set_last_message(cuda::describe(error)),
        _ => set_last_message(error),
    }
    error.status()
}
