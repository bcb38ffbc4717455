//! The Linux x86-64 system calls that the guard and the ledger make, and edits to the dynamic
//! loader's tables.
//!
//! This crate runs inside users' processes, under any C library. So it makes its system calls
//! itself, allocates nothing and cannot panic.

#![no_std]
#![cfg_attr(
    not(test),
    warn(clippy::indexing_slicing, clippy::unwrap_used, clippy::panic)
)]

mod elf;
mod syscall;

mod file;
mod process;
mod time;

mod futex;
mod memory;
mod record_lock;

pub mod loader;

pub use file::{Access, Fd, FileId, Stat, is_absent, read_link};
pub use futex::{FutexScope, futex_wait, futex_wake_all, futex_wake_one};
pub use memory::{
    PAGE, dont_fork, is_readable, is_writable, map_anonymous, map_shared, unmap, wipe_on_fork,
};
pub use process::{
    descriptor_limit, exit, process_id, set_thread_name, thread_id, thread_name,
    with_signals_blocked,
};
pub use record_lock::{ByteRange, LockOwner, LockType};
pub use syscall::{Errno, Result, Syscall, out_address, syscall};
pub use time::{monotonic_ms, monotonic_us, sleep_ms, sleep_us, use_clock_of};
