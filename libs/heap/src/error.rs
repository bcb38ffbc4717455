//! The failures that are the heap's own.

use std::collections::TryReserveError;

/// A failure of the heap itself. Methods return it converted into their upstream's error type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// Neither the limit nor the upstream has room for the block.
    OutOfMemory,
    /// There is no host memory for the heap's own tables.
    OutOfHostMemory,
    /// No live block starts at this address.
    NotABlock(u64),
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfHostMemory
    }
}

/// Whether a result says that there is no room, either in the heap or upstream.
pub fn is_out_of_memory<T, E: From<Error> + PartialEq>(result: &Result<T, E>) -> bool {
    matches!(result, Err(error) if *error == Error::OutOfMemory.into())
}
