//! The backend `virtual`: Tranche's heap, on CUDA's virtual memory management (VMM).

mod fast_path;
mod upstream;

mod backend;

pub use self::{backend::VmmBackend, fast_path::FastPath};
