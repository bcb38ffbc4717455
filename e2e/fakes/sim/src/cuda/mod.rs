//! As much of CUDA's driver API as the guard's and the allocator's tests use.

mod state;

mod pieces;

mod work;

mod memory;
mod pointers;

mod checkpoint;
mod contexts;
