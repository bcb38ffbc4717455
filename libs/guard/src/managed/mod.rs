//! Managed memory, which is mapped rather than allocated.
//!
//! CUDA has the driver validate each new range, and that is where it is charged. No ioctl says that
//! a range has gone, so the guard watches the calls by which NVIDIA's libraries unmap memory. It
//! leaves every other library's alone: RDMA stacks and allocators hook those calls themselves.

mod page_map;
mod status;

use core::ffi::{c_int, c_void};

use tranche_ledger::sys::{self, Errno};
use tranche_sys::loader::Image;

use crate::{
    abi::{ValidateRange, uvm},
    driver::Ioctl,
    memory::Region,
    process::with_state,
    reclaim::charge_with_reclaim,
};

const MAP_FIXED: c_int = 0x10;

unsafe extern "C" {
    fn mmap(
        start: *mut c_void,
        length: usize,
        access: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    fn munmap(start: *mut c_void, length: usize) -> c_int;
}

/// Turns HMM off, unless managed memory is exempt. With it, pages from plain `malloc` move to the
/// card when a kernel touches them, and no call shows that. CUDA then tells the program, as it does
/// on any system without HMM, that the card cannot reach pageable memory.
pub fn start_uvm(call: Ioctl, argument: Region) -> Option<sys::Result<usize>> {
    let flags: u64 = argument.read(0)?;
    let is_exempt = with_state(|state| {
        state.pools.expect_new_descriptor();
        state.pools.exempt_managed_memory()
    });
    if !is_exempt {
        argument.write(0, flags | uvm::DISABLE_HMM);
    }
    let result = call.forward();
    argument.write(0, flags);
    Some(result)
}

pub fn validate(call: Ioctl, argument: Region) -> Option<sys::Result<usize>> {
    let ValidateRange { start, length, .. } = argument.read(0)?;
    // CUDA ignores a status here, but gives the range up if the call itself fails.
    if charge_with_reclaim(|state| state.add_range(start, length)).is_none() {
        status::note_refusal();
        return Some(Err(Errno::ENOMEM));
    }
    Some(
        call.forward()
            .inspect_err(|_| with_state(|state| state.remove_range(start))),
    )
}

/// Call this before a context is made. Calling it again does no harm.
pub fn watch_cuda() {
    let (map, unmap) = (
        watched_mmap as *const () as usize,
        watched_munmap as *const () as usize,
    );
    tranche_sys::loader::each_image(|image| {
        if is_named(image, b"libcuda.so") || is_named(image, b"libnvidia-") {
            image.redirect_imports(&[(c"mmap", map), (c"mmap64", map), (c"munmap", unmap)]);
        }
    });
    status::watch();
}

fn is_named(image: &Image, start: &[u8]) -> bool {
    image
        .name()
        .rsplit(|byte| *byte == b'/')
        .next()
        .is_some_and(|file| file.starts_with(start))
}

unsafe extern "C" fn watched_mmap(
    start: *mut c_void,
    length: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    if flags & MAP_FIXED != 0 {
        with_state(|state| state.remove_range(start.addr()));
    }
    // SAFETY: the caller's own call.
    unsafe { mmap(start, length, access, flags, fd, offset) }
}

unsafe extern "C" fn watched_munmap(start: *mut c_void, length: usize) -> c_int {
    // Beforehand, because afterwards another thread may already have a new range here.
    with_state(|state| state.remove_range(start.addr()));
    // SAFETY: the caller's own call.
    unsafe { munmap(start, length) }
}
