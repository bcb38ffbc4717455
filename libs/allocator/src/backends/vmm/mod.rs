//! The backend `virtual`: Tranche's heap, on CUDA's virtual memory management (VMM).

mod addresses;
mod fast_path;
mod shares;
mod upstream;

mod backend;

pub use self::{addresses::check_address_limit, backend::VmmBackend, fast_path::FastPath};
