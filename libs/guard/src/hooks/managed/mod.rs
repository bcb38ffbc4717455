//! Managed memory, which is mapped rather than allocated.
//!
//! CUDA has the driver validate each new range, and that is where it is charged. No ioctl says that
//! a range has gone, so the guard hooks the calls by which NVIDIA's libraries unmap memory. It leaves
//! every other library's alone: RDMA stacks and allocators hook those calls themselves.

mod error_code;

mod ranges;

pub use ranges::{hook_cuda_libraries, initialize_uvm, validate_range};
