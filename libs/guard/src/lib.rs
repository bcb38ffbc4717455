//! The guard: a library, preloaded into every process of a pool, that replaces `ioctl`.
//!
//! Whichever API asks for video memory, the request reaches the kernel driver as one of a few
//! ioctls. The guard charges each to the pool's ledger before the driver sees it, and makes size
//! queries report the limit. Everything else passes straight through.
//!
//! As shipped (the `hook` profile) it has no standard library and needs no other, so that one file
//! loads under any C library.

#![cfg_attr(panic = "abort", no_std)]
#![cfg_attr(
    not(test),
    warn(clippy::indexing_slicing, clippy::unwrap_used, clippy::panic)
)]

mod abi;
mod driver;
mod environment;
#[cfg(all(feature = "exec", not(test)))]
mod exec;
mod hook;
mod loader_cache;
mod managed;
mod memory;
mod node_driver;
mod objects;
mod pools;
mod process;
mod python;
mod reclaim;
mod report;
mod sharing;
mod sizes;
mod state;
mod text;

use core::ffi::{c_int, c_ulong, c_void};

const MIB: u64 = 1 << 20;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

/// Stands in for the C library's `ioctl`. On x86-64 a variadic call passes these three alike.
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
    // SAFETY: the caller's own ioctl.
    let call = unsafe { driver::Ioctl::new(fd, request, argument.expose_provenance()) };
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_possible_wrap,
        reason = "as libc does"
    )]
    match hook::handle(call) {
        Ok(value) => value as c_int,
        Err(errno) => {
            // SAFETY: the C library keeps this thread's `errno` there.
            unsafe { __errno_location().write(errno.0) };
            -1
        }
    }
}

#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[cfg_attr(test, expect(dead_code))]
extern "C" fn at_load() {
    node_driver::prefer();
    environment::keep_preload();
    python::prepare();
    // A library that is opened with RTLD_DEEPBIND looks in the C library before it looks in ours.
    tranche_sys::loader::each_image(|image| {
        if image.name().ends_with(b"libc.so.6") {
            image.redirect_export(c"ioctl", guarded_ioctl as *const () as usize);
        }
    });
}

#[cfg(panic = "abort")]
mod no_unwinding {
    /// Never linked in: a test looks for this message in the shipped file.
    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
        let _ = tranche_ledger::sys::Fd(2).write(b"tranche: the guard panicked\n");
        // SAFETY: the instruction traps and does not return.
        unsafe { core::arch::asm!("ud2", options(noreturn)) }
    }

    // `core` refers to this symbol. Left undefined, it stops every program from starting.
    core::arch::global_asm!(
        ".globl rust_eh_personality",
        ".hidden rust_eh_personality",
        "rust_eh_personality: ud2",
    );
}
