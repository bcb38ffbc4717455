//! Sleeping until a word in memory changes. See `futex(2)`.

use core::sync::atomic::AtomicU32;

use crate::{
    syscall::{Syscall, out_address, syscall},
    time::Timespec,
};

const FUTEX_WAIT: usize = 0;
const FUTEX_WAKE: usize = 1;

/// Who shares a word. Its waiters and wakers must agree on this.
#[derive(Clone, Copy)]
pub enum FutexScope {
    /// Processes that map the same file.
    Shared = 0,
    /// The threads of one process: `FUTEX_PRIVATE_FLAG`.
    Private = 128,
}

/// Sleeps while `word` has the value `expected`. It can return early.
pub fn futex_wait(word: &AtomicU32, scope: FutexScope, expected: u32, timeout_ms: Option<u64>) {
    let mut timeout = timeout_ms.map(Timespec::from_ms);
    let arguments = [
        word.as_ptr().expose_provenance(),
        FUTEX_WAIT | scope as usize,
        expected as usize,
        timeout.as_mut().map_or(0, out_address),
    ];
    // SAFETY: the kernel only reads the word and the timeout, which is null or a `struct timespec`.
    let _ = unsafe { syscall(Syscall::Futex, arguments) };
}

/// Wakes one thread that is in [`futex_wait`] on this word.
pub fn futex_wake_one(word: &AtomicU32, scope: FutexScope) {
    wake(word, scope, 1);
}

/// Wakes every thread that is in [`futex_wait`] on this word.
pub fn futex_wake_all(word: &AtomicU32, scope: FutexScope) {
    wake(word, scope, i32::MAX as usize);
}

fn wake(word: &AtomicU32, scope: FutexScope, waiters: usize) {
    let address = word.as_ptr().expose_provenance();
    // SAFETY: the kernel uses only the word's address.
    let _ = unsafe {
        syscall(
            Syscall::Futex,
            [address, FUTEX_WAKE | scope as usize, waiters],
        )
    };
}
