//! The part of the shared allocator that knows nothing of CUDA.

#![forbid(unsafe_code)]

mod sizes;

pub use self::sizes::{ALIGNMENT, COARSE_PAGE, FINE_PAGE};
