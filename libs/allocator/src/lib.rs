//! `libtranche.so`, the shared allocator: one heap of GPU memory for every library in a process.
//!
//! The heap's algorithm is the crate `tranche-heap`, which knows nothing of CUDA. This crate gives
//! each device a backend, which is that heap or one of CUDA's own allocators. It hooks the driver to
//! learn of streams and to make room when the driver runs out, and it exports `include/tranche.h`.
//!
//! To follow an allocation, start at `tranche_alloc` in `ffi/functions.rs`. Each module uses only
//! those listed before it.

// What needs no driver.
mod error;

mod config;

mod holder;

mod host_memory;

mod panic_boundary;

mod symbols;

mod threads;

// The driver, and what is known through it.
mod cuda;

mod limits;

mod streams;

mod staging;

mod watchers;

// Blocks: where they come from, and each device's state.
mod backends;

mod device;

mod ipc;

mod trim_thread;

mod parking;

mod allocation;

// The ways in: calls meant for the driver, calls from frameworks, and the C functions.
mod hooks;

mod entry;

mod frameworks;

mod ffi;

/// Hooks see most if they are in place before any other library starts CUDA.
#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        let _ = panic_boundary::catch_ffi(|| {
            hooks::install();
            Ok(())
        });
    }
    at_load
};
