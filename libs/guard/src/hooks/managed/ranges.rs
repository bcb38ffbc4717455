//! Seeing ranges of managed memory come and go.

use core::ffi::{c_int, c_void};

use tranche_sys::{Errno, loader};

use super::error_code;
use crate::{
    abi::{self, UVM_INITIALIZE_PARAMS, UVM_VALIDATE_VA_RANGE_PARAMS},
    hooks::charge::charge_or_shrink,
    ioctl::{Ioctl, Reply},
    region::Region,
    state::with_state,
};

const MAP_FIXED: c_int = 0x10;

type Address = *mut c_void;

unsafe extern "C" {
    fn mmap(
        start: Address,
        length: usize,
        prot: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> Address;
    fn munmap(start: Address, length: usize) -> c_int;
}

/// `UVM_INITIALIZE`. It turns HMM off, unless managed memory is exempt.
///
/// With HMM, pages from plain `malloc` move to the card when a kernel touches them, and no call shows
/// that. Without it, CUDA tells the program that the card cannot reach pageable memory, as it does on
/// any system that lacks HMM.
pub fn initialize_uvm(ioctl: Ioctl, argument: Region) -> Option<Reply> {
    let asked: UVM_INITIALIZE_PARAMS = argument.read(0)?;
    let is_exempt = with_state(|state| {
        state.tracker.pools.forget_tracked_fds();
        state.tracker.pools.exempts_managed_memory()
    });
    if !is_exempt {
        let flags = asked.flags | abi::UVM_INIT_FLAGS_DISABLE_HMM;
        argument.write(0, UVM_INITIALIZE_PARAMS { flags });
    }
    let reply = ioctl.forward();
    argument.write(0, asked);
    Some(reply)
}

/// `UVM_VALIDATE_VA_RANGE`, where managed memory is charged or refused.
pub fn validate_range(ioctl: Ioctl, argument: Region) -> Option<Reply> {
    let range: UVM_VALIDATE_VA_RANGE_PARAMS = argument.read(0)?;
    if charge_or_shrink(|state| state.add_managed_range(range.base, range.length)).is_none() {
        error_code::note_refusal();
        // CUDA ignores a status here, but gives the range up if the call itself fails.
        return Some(Err(Errno::ENOMEM));
    }
    let reply = ioctl.forward();
    if reply.is_err() {
        forget_range(range.base);
    }
    Some(reply)
}

/// Call this before a context is made. Calling it again does no harm.
pub fn hook_cuda_libraries() {
    let replacements = [
        (c"mmap", hooked_mmap as *const () as usize),
        (c"mmap64", hooked_mmap as *const () as usize),
        (c"munmap", hooked_munmap as *const () as usize),
    ];
    loader::each_image(|image| {
        let file_name = image.file_name();
        if file_name.starts_with(b"libcuda.so") || file_name.starts_with(b"libnvidia-") {
            image.redirect_imports(&replacements);
        }
    });
    error_code::install_hooks();
}

unsafe extern "C" fn hooked_mmap(
    start: Address,
    length: usize,
    prot: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> Address {
    if flags & MAP_FIXED != 0 {
        forget_range(start.addr());
    }
    // SAFETY: it is the caller's own call.
    unsafe { mmap(start, length, prot, flags, fd, offset) }
}

unsafe extern "C" fn hooked_munmap(start: Address, length: usize) -> c_int {
    // This comes first, because afterwards another thread may already have a new range here.
    forget_range(start.addr());
    // SAFETY: it is the caller's own call.
    unsafe { munmap(start, length) }
}

fn forget_range(start: usize) {
    with_state(|state| state.remove_managed_range(start));
}
