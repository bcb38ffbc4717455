//! Making a system call.

use core::arch::asm;

/// An error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

#[allow(missing_docs, reason = "the kernel's own names")]
impl Errno {
    pub const ENOENT: Self = Self(2);
    pub const EINTR: Self = Self(4);
    pub const EAGAIN: Self = Self(11);
    pub const ENOMEM: Self = Self(12);
    pub const EACCES: Self = Self(13);
    pub const EFAULT: Self = Self(14);
    pub const ENFILE: Self = Self(23);
    pub const EMFILE: Self = Self(24);
}

/// The result of a system call.
pub type Result<T> = core::result::Result<T, Errno>;

/// System call numbers.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the kernel's own names")]
pub enum Syscall {
    Write = 1,
    Close = 3,
    Fstat = 5,
    Mmap = 9,
    Mprotect = 10,
    Munmap = 11,
    RtSigprocmask = 14,
    Ioctl = 16,
    Pread = 17,
    Access = 21,
    Madvise = 28,
    Nanosleep = 35,
    Getpid = 39,
    Execve = 59,
    Fcntl = 72,
    Readlink = 89,
    Getrlimit = 97,
    SchedGetPriorityMax = 146,
    Prctl = 157,
    Futex = 202,
    ClockGettime = 228,
    ExitGroup = 231,
    Openat = 257,
}

/// Makes a system call. Arguments that are left out are zero.
///
/// # Safety
///
/// The arguments must be as that call requires, and its effect must not break Rust's rules.
#[inline]
pub unsafe fn syscall<const N: usize>(call: Syscall, arguments: [usize; N]) -> Result<usize> {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: this is the kernel's calling convention; the caller answers for the effect.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") call as isize => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    match i32::try_from(result) {
        Ok(error @ -4095..0) => Err(Errno(-error)),
        _ => Ok(result.cast_unsigned()),
    }
}

/// The address of `value`, for a call that fills it in.
pub fn out_address<T: ?Sized>(value: &mut T) -> usize {
    core::ptr::from_mut(value).cast::<u8>().expose_provenance()
}
