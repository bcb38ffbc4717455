//! `libtranche.so`: one pool of GPU memory for every library in a process.
//!
//! `pool` is the algorithm, and knows nothing of CUDA. `backends` puts it, or one of CUDA's own
//! allocators, behind each `device`. `hooks` stands between other libraries and the driver, to learn
//! of streams and to make room when the driver runs out. `abi` is `include/tranche.h`.

mod abi;
mod backends;
mod config;
mod cuda;
mod device;
mod error;
mod frameworks;
mod hooks;
mod ipc;
mod panic_boundary;
mod pod;
mod pool;
mod streams;
mod usage;

/// Hooks see most if they are in place before any other library starts CUDA.
#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        let _ = panic_boundary::catch_ffi(|| Ok(hooks::install()));
    }
    at_load
};
