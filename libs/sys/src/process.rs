//! Facts about this process and thread.

use core::{arch::asm, ffi::CStr};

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

/// This thread's name, followed by zeroes.
pub fn thread_name() -> [u8; 16] {
    const PR_GET_NAME: usize = 16;
    let mut name = [0; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    let _ = unsafe { syscall(Syscall::Prctl, [PR_GET_NAME, out_address(&mut name)]) };
    name
}

/// Names this thread, and those that it goes on to start.
pub fn set_thread_name(name: &CStr) {
    const PR_SET_NAME: usize = 15;
    let arguments = [PR_SET_NAME, name.as_ptr().expose_provenance()];
    // SAFETY: the name ends in NUL and is only read.
    let _ = unsafe { syscall(Syscall::Prctl, arguments) };
}

/// Runs `step` with signals blocked, so that a thread which it starts never takes the program's.
pub fn with_signals_blocked<T>(step: impl FnOnce() -> T) -> T {
    const SIG_SETMASK: usize = 2;
    /// Signals 32 to 34, by which C libraries have every thread change its user.
    const RESERVED: u64 = 0b111 << 31;
    /// `SIGILL`, `SIGBUS`, `SIGFPE`, `SIGSEGV` and `SIGSYS`, which are the thread's own faults.
    const FAULTS: u64 = 1 << 3 | 1 << 6 | 1 << 7 | 1 << 10 | 1 << 30;
    let replace_mask = |mut mask: u64| {
        let mut before = 0u64;
        let (new, old) = (out_address(&mut mask), out_address(&mut before));
        // SAFETY: a mask has 8 bytes.
        let _ = unsafe { syscall(Syscall::RtSigprocmask, [SIG_SETMASK, new, old, 8]) };
        before
    };
    let before = replace_mask(!(RESERVED | FAULTS));
    let result = step();
    replace_mask(before);
    result
}

/// Ends the process at once, without running any of its code.
pub fn exit(status: u8) -> ! {
    loop {
        // SAFETY: the call does not return.
        let _ = unsafe { syscall(Syscall::ExitGroup, [status.into()]) };
    }
}
