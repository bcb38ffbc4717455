//! Facts about this process and thread.

use core::arch::asm;

use crate::syscall::{Syscall, out_address, syscall};

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> usize {
    const RLIMIT_NOFILE: usize = 7;
    let mut limits = [0usize; 2];
    // SAFETY: `struct rlimit` is two words.
    let _ = unsafe {
        syscall(
            Syscall::Getrlimit,
            [RLIMIT_NOFILE, out_address(&mut limits)],
        )
    };
    limits[0]
}

/// This process's id.
pub fn process_id() -> u32 {
    // SAFETY: the call has no arguments and no effect.
    let id = unsafe { syscall(Syscall::Getpid, []) };
    id.ok().and_then(|id| id.try_into().ok()).unwrap_or(1)
}

/// A number that no other living thread of this process has.
pub fn thread_id() -> usize {
    let pointer;
    // SAFETY: on x86-64 the first word of a thread's control block is that block's address.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}
