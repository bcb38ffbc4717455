//! Turning the result of an entry point's work into what C is given.

use std::ffi::c_int;

use super::types::tranche_status;
use crate::{
    entry,
    error::{Error, Result, Status},
};

pub const OK: c_int = tranche_status::TRANCHE_OK as c_int;

/// Runs an entry point's work, and returns its `tranche_status`.
#[inline]
pub fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    match entry::run(work) {
        Ok(()) => OK,
        Err(status) => tranche_status::from(status) as c_int,
    }
}

/// Like [`status`], for work with a value. If the work fails, `out` is left at its default.
#[inline]
pub fn status_with_output<T: Default>(
    out: Option<&mut T>,
    work: impl FnOnce() -> Result<T>,
) -> c_int {
    let Some(out) = out else {
        return tranche_status::from(entry::report(null_pointer_error())) as c_int;
    };
    *out = T::default();
    status(|| work().map(|value| *out = value))
}

pub fn null_pointer_error() -> Error {
    Status::Invalid.with_message("a pointer argument that must not be null is null")
}
