//! The monotonic clock, in milliseconds.

use crate::syscall::{Syscall, out_address, syscall};

/// `struct timespec`
#[derive(Default)]
#[repr(C)]
pub(crate) struct Timespec {
    seconds: u64,
    nanoseconds: u64,
}

impl Timespec {
    pub fn from_ms(milliseconds: u64) -> Self {
        Self {
            seconds: milliseconds / 1000,
            nanoseconds: milliseconds % 1000 * 1_000_000,
        }
    }
}

/// The time on the monotonic clock.
pub fn monotonic_ms() -> u64 {
    const CLOCK_MONOTONIC: usize = 1;
    let mut now = Timespec::default();
    // SAFETY: the kernel writes one `struct timespec`.
    let _ = unsafe {
        syscall(
            Syscall::ClockGettime,
            [CLOCK_MONOTONIC, out_address(&mut now)],
        )
    };
    now.seconds
        .wrapping_mul(1000)
        .wrapping_add(now.nanoseconds / 1_000_000)
}

/// Sleeps for that long, or until a signal comes.
pub fn sleep_ms(milliseconds: u64) {
    let mut duration = Timespec::from_ms(milliseconds);
    // SAFETY: the kernel reads one `struct timespec`.
    let _ = unsafe { syscall(Syscall::Nanosleep, [out_address(&mut duration)]) };
}
