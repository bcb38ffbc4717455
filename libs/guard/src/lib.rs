//! The guard: a library, preloaded into every process of a pool, that replaces `ioctl`.
//!
//! Whichever API asks for video memory, the request reaches the kernel driver as one of a few
//! ioctls. The guard charges each to the pool's ledger before the driver sees it, and makes size
//! queries report the limit. Everything else passes straight through.
//!
//! An allocation takes this path:
//!
//! 1. `ioctl.rs` decodes the call, and `hooks/dispatch.rs` picks its hook.
//! 2. `hooks/allocate.rs` asks for a charge, and **refuses the call** if it gets none.
//! 3. `hooks/charge.rs` tries the charge, and tries again once other processes have freed memory.
//! 4. `state/` knows which card the call is for, and remembers the charge until the object is freed.
//! 5. `pools/` reads the limit, which `tranche_ledger::Account::charge` compares with the pool's use.
//! 6. `RmCall::refuse` in `ioctl.rs` answers as the driver does when the card is full, and CUDA turns
//!    that into its out-of-memory error. *RM* is the driver's resource manager.
//!
//! Managed memory is refused in `hooks/managed/`, and imported memory in `hooks/sharing/`. In an
//! elastic pool a charge may wait for a larger grant, and the process may be parked: see `elastic/`. A pool's
//! part of a card's time is kept in `compute/`.
//!
//! As shipped (the `hook` profile) it has no standard library and needs no other, so that one file
//! loads under any C library.

#![cfg_attr(panic = "abort", no_std)]
#![cfg_attr(
    not(test),
    warn(clippy::indexing_slicing, clippy::unwrap_used, clippy::panic)
)]

// Each group of modules uses only the groups above it.
mod buffer;
mod errno;
#[cfg(panic = "abort")]
mod no_unwinding;
mod region;
mod text;
mod units;

mod abi;
mod environment;

mod client;
mod interpose;
mod ioctl;
mod refusal;

mod pools;
mod thread;

mod state;

mod compute;
mod elastic;

#[cfg(all(feature = "exec", not(test)))]
mod exec;
mod hooks;
mod startup;

use core::ffi::{c_int, c_ulong, c_void};

use tranche_sys::{Errno, Syscall, syscall};

/// Replaces the C library's `ioctl`. On x86-64 a variadic call passes these three alike.
///
/// # Safety
///
/// As for the C library's.
#[cfg_attr(not(test), unsafe(no_mangle))]
pub unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { guarded_ioctl(fd, request, argument) }
}

/// The same under a private name, whose address is sure to be this library's.
#[inline(never)]
unsafe extern "C" fn guarded_ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the program is making this call, and the value is dropped before it returns.
    let call = unsafe { ioctl::Ioctl::new(fd, request, argument.expose_provenance()) };
    to_c(hooks::handle(call))
}

/// A system call's result, as the C library gives it.
#[inline(always)]
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_possible_wrap,
    reason = "as libc does"
)]
fn to_c(result: Result<usize, Errno>) -> c_int {
    match result {
        Ok(value) => value as c_int,
        Err(error) => {
            errno::set(error);
            -1
        }
    }
}

/// Replaces the C library's function, only because CUDA's library calls it as it is loaded. That is the one
/// sign of its loading that comes before a program can look up its functions, and keep their addresses.
#[cfg_attr(not(test), unsafe(no_mangle))]
pub extern "C" fn sched_get_priority_max(policy: c_int) -> c_int {
    elastic::prepare_for_library();
    let policy = policy.cast_unsigned() as usize;
    // SAFETY: it takes only a number.
    to_c(unsafe { syscall(Syscall::SchedGetPriorityMax, [policy]) })
}

#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[cfg_attr(test, expect(dead_code))]
extern "C" fn at_load() {
    startup::prefer_node_driver();
    environment::save_preload();
    startup::prepare_python();
    tranche_sys::loader::each_image(|image| {
        tranche_sys::use_clock_of(image);
        // A library that is opened with RTLD_DEEPBIND looks in the C library before it looks in ours.
        if image.name().ends_with(b"libc.so.6") {
            image.redirect_export(c"ioctl", guarded_ioctl as *const () as usize);
        }
    });
}
