//! The monotonic clock.

use core::{
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    loader::Image,
    syscall::{Syscall, out_address, syscall},
};

/// The address of the kernel's `clock_gettime` in this process, or else zero.
static VDSO_CLOCK: AtomicUsize = AtomicUsize::new(0);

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

/// If this is the kernel's own library, has the clock read through it, with no system call. The C
/// library's function is not used, because tools such as `faketime` replace it.
pub fn use_clock_of(image: &Image) {
    if image.name() == b"linux-vdso.so.1"
        && let Some(address) = image.find_export(c"__vdso_clock_gettime")
    {
        VDSO_CLOCK.store(address, Relaxed);
    }
}

/// The time on the monotonic clock, in milliseconds.
pub fn monotonic_ms() -> u64 {
    monotonic_us() / 1000
}

/// The same in microseconds.
pub fn monotonic_us() -> u64 {
    const CLOCK_MONOTONIC: usize = 1;
    type ClockGettime = extern "C" fn(usize, &mut Timespec) -> i32;
    let mut now = Timespec::default();
    // SAFETY: it is null, or the address of a function of that type which is never unloaded.
    let from_vdso =
        unsafe { mem::transmute::<usize, Option<ClockGettime>>(VDSO_CLOCK.load(Relaxed)) };
    if from_vdso.is_none_or(|read| read(CLOCK_MONOTONIC, &mut now) != 0) {
        // SAFETY: the kernel writes one `struct timespec`.
        let _ = unsafe {
            syscall(
                Syscall::ClockGettime,
                [CLOCK_MONOTONIC, out_address(&mut now)],
            )
        };
    }
    now.seconds
        .wrapping_mul(1_000_000)
        .wrapping_add(now.nanoseconds / 1000)
}

/// Sleeps for that long, or until a signal comes.
pub fn sleep_ms(milliseconds: u64) {
    sleep_us(milliseconds.saturating_mul(1000));
}

/// The same in microseconds.
pub fn sleep_us(microseconds: u64) {
    let mut duration = Timespec {
        seconds: microseconds / 1_000_000,
        nanoseconds: microseconds % 1_000_000 * 1000,
    };
    // SAFETY: the kernel reads one `struct timespec`.
    let _ = unsafe { syscall(Syscall::Nanosleep, [out_address(&mut duration)]) };
}
