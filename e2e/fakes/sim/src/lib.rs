//! A simulated GPU: fakes of `libcuda.so.1` and `libnvidia-ml.so.1`, in one file.
//!
//! Like the real libraries, they learn and do everything through `ioctl`, so a preloaded guard sees
//! their calls and needs no test mode. A seccomp filter turns the system call itself into a signal,
//! which the simulated [`driver`] answers. Memory is the host's, and is taken only where
//! it is written to.
//!
//! Layouts are written here as plain offsets, apart from the guard's, so that the two cannot share
//! a mistake.

#![allow(
    non_snake_case,
    missing_docs,
    clippy::missing_safety_doc,
    reason = "NVIDIA's own API"
)]

mod cards;
mod client;
mod cuda;
mod driver;
mod nvml;
mod process_lock;
mod raw;
mod replay;
mod scheduling;
mod trap;
mod unowned;
mod utilization;

/// The real library makes this call as it is loaded.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        // SAFETY: it takes only a number.
        unsafe { libc::sched_get_priority_max(libc::SCHED_RR) };
    }
    at_load
};
