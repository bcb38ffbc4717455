//! The functions that C and the Python package call.
//!
//! `include/tranche.h` is generated from `types.rs` and `functions.rs`, so the comments on their
//! public items are written for C programmers. After a change, run
//! `WRITE_HEADER=1 cargo test --package tranche-allocator --test header`.

mod types;

mod devices;
mod result;

mod functions;
mod guard;
mod python;
mod python_holders;
