//! The few Linux x86-64 system calls that the ledger and the guard make, without a C library.

#![no_std]
#![warn(clippy::indexing_slicing, clippy::unwrap_used, clippy::panic)]

pub mod loader;

use core::{arch::asm, ffi::CStr, ptr::NonNull, sync::atomic::AtomicU32};

/// An error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

#[allow(missing_docs, reason = "the kernel's own names")]
impl Errno {
    pub const ENOENT: Self = Self(2);
    pub const EINTR: Self = Self(4);
    pub const EAGAIN: Self = Self(11);
    pub const ENOMEM: Self = Self(12);
    pub const EFAULT: Self = Self(14);
    pub const ENFILE: Self = Self(23);
    pub const EMFILE: Self = Self(24);
}

/// The result of a system call.
pub type Result<T> = core::result::Result<T, Errno>;

/// System call numbers.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the kernel's own names")]
pub enum Call {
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
    Futex = 202,
    ClockGettime = 228,
    Openat = 257,
}

/// Makes a system call. Arguments that are left out are zero.
///
/// # Safety
///
/// The arguments must be as that call requires, and its effect must not break Rust's rules.
#[inline]
pub unsafe fn syscall<const N: usize>(call: Call, arguments: [usize; N]) -> Result<usize> {
    let argument = |i: usize| arguments.get(i).copied().unwrap_or(0);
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
pub fn out<T: ?Sized>(value: &mut T) -> usize {
    core::ptr::from_mut(value).cast::<u8>().expose_provenance()
}

/// A descriptor's number. Whoever opens one closes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fd(pub usize);

/// What tells one file from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileId {
    /// The file system's device number.
    pub device: u64,
    /// The inode's number.
    pub inode: u64,
}

impl FileId {
    /// One number for the two.
    pub fn key(self) -> u64 {
        self.device.rotate_left(40) ^ self.inode
    }
}

/// The commands of `fcntl` that concern record locks.
#[derive(Clone, Copy)]
pub enum Locking {
    /// `F_GETLK`: unlike [`Self::Test`], it also sees the descriptor's own locks.
    TestAsProcess = 5,
    /// `F_SETLK`: owned by the process. A forked child does not inherit it.
    TryAsProcess = 6,
    /// `F_OFD_GETLK`
    Test = 36,
    /// `F_OFD_SETLK`: lasts as long as any copy or mapping of the descriptor.
    TryAsDescription = 37,
}

/// The types of record lock.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the kernel's own names")]
pub enum Lock {
    Read = 0,
    Write = 1,
    Unlock = 2,
}

/// `struct flock`
#[repr(C)]
struct Flock {
    kind: i16,
    whence: i16,
    start: u64,
    length: u64,
    pid: i32,
}

impl Fd {
    /// Opens a file until `exec`, without waiting on a pipe that stands in its place.
    pub fn open(path: &CStr, writable: bool) -> Result<Self> {
        const AT_FDCWD: usize = (-100isize).cast_unsigned();
        const O_RDWR: usize = 2;
        const O_NONBLOCK_CLOEXEC: usize = 0o4000 | 0o2_000_000;
        let flags = O_NONBLOCK_CLOEXEC | if writable { O_RDWR } else { 0 };
        // SAFETY: the path ends in NUL and is only read.
        unsafe {
            syscall(
                Call::Openat,
                [AT_FDCWD, path.as_ptr().expose_provenance(), flags],
            )
        }
        .map(Self)
    }

    /// Moves a descriptor off the numbers of standard streams that the program has closed, where
    /// its output would end up in our file.
    pub fn above_standard_streams(self) -> Result<Self> {
        if self.0 > 2 {
            return Ok(self);
        }
        let copy = self.duplicate(3);
        self.close();
        copy
    }

    /// A copy that lasts until `exec`, with the first free number from `lowest`.
    pub fn duplicate(self, lowest: usize) -> Result<Self> {
        const F_DUPFD_CLOEXEC: usize = 1030;
        // SAFETY: no memory is involved.
        unsafe { syscall(Call::Fcntl, [self.0, F_DUPFD_CLOEXEC, lowest]) }.map(Self)
    }

    /// Closes a descriptor that the caller opened.
    pub fn close(self) {
        // SAFETY: no memory is involved.
        let _ = unsafe { syscall(Call::Close, [self.0]) };
    }

    /// Reads from a place in the file, and returns what was read.
    pub fn read_at(self, offset: usize, buffer: &mut [u8]) -> Result<&[u8]> {
        // SAFETY: the kernel writes at most `buffer.len()` bytes.
        let length = unsafe { syscall(Call::Pread, [self.0, out(buffer), buffer.len(), offset]) }?;
        Ok(buffer.get(..length).unwrap_or_default())
    }

    /// Writes as much of `bytes` as one call will.
    pub fn write(self, bytes: &[u8]) -> Result<usize> {
        // SAFETY: the kernel reads at most `bytes.len()` bytes.
        unsafe {
            syscall(
                Call::Write,
                [self.0, bytes.as_ptr().expose_provenance(), bytes.len()],
            )
        }
    }

    /// The file's identity and size.
    pub fn stat(self) -> Result<(FileId, u64)> {
        let mut stat = [0u64; 18];
        // SAFETY: `struct stat` is 18 words.
        unsafe { syscall(Call::Fstat, [self.0, out(&mut stat)]) }?;
        let [device, inode, _, _, _, _, size, ..] = stat;
        Ok((FileId { device, inode }, size))
    }

    /// Locks or unlocks one byte. For a test, tells whether another owner is in the way.
    pub fn lock(self, how: Locking, kind: Lock, byte: u64) -> Result<bool> {
        self.lock_range(how, kind, byte, 1)
    }

    /// The same for several bytes.
    pub fn lock_range(self, how: Locking, kind: Lock, start: u64, length: u64) -> Result<bool> {
        let mut lock = Flock {
            kind: kind as i16,
            whence: 0,
            start,
            length,
            pid: 0,
        };
        loop {
            // SAFETY: each of these commands takes a `struct flock`.
            match unsafe { syscall(Call::Fcntl, [self.0, how as usize, out(&mut lock)]) } {
                Err(Errno::EINTR) => {}
                result => return result.map(|_| lock.kind != Lock::Unlock as i16),
            }
        }
    }
}

/// Maps `length` writable bytes: of a file, shared, or else private zeroes.
pub fn map(file: Option<Fd>, length: usize) -> Result<NonNull<u8>> {
    const READ_WRITE: usize = 3;
    const SHARED: usize = 1;
    const PRIVATE_ANONYMOUS: usize = 0x22;
    let (flags, fd) = file.map_or((PRIVATE_ANONYMOUS, usize::MAX), |fd| (SHARED, fd.0));
    // SAFETY: the kernel chooses an unused address, so no memory in use changes.
    let address = unsafe { syscall(Call::Mmap, [0, length, READ_WRITE, flags, fd, 0]) }?;
    NonNull::new(core::ptr::with_exposed_provenance_mut(address)).ok_or(Errno::ENOMEM)
}

/// Keeps a mapping out of forked children.
///
/// # Safety
///
/// No child may use the mapping.
pub unsafe fn withhold_from_children(start: NonNull<u8>, length: usize) -> Result<()> {
    const MADV_DONTFORK: usize = 10;
    // SAFETY: the caller's promise.
    unsafe { syscall(Call::Madvise, [start.addr().get(), length, MADV_DONTFORK]) }.map(drop)
}

/// Undoes [`map`].
///
/// # Safety
///
/// Nothing may use the mapping afterwards.
pub unsafe fn unmap(start: NonNull<u8>, length: usize) {
    // SAFETY: the caller's promise.
    let _ = unsafe { syscall(Call::Munmap, [start.addr().get(), length]) };
}

/// Whether a path is known not to exist.
pub fn is_absent(path: &CStr) -> bool {
    // SAFETY: the path ends in NUL and is only read.
    unsafe { syscall(Call::Access, [path.as_ptr().expose_provenance(), 0]) == Err(Errno::ENOENT) }
}

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> usize {
    const RLIMIT_NOFILE: usize = 7;
    let mut limits = [0usize; 2];
    // SAFETY: `struct rlimit` is two words.
    let _ = unsafe { syscall(Call::Getrlimit, [RLIMIT_NOFILE, out(&mut limits)]) };
    limits[0]
}

/// This process's id.
pub fn process_id() -> u32 {
    // SAFETY: the call has no arguments and no effect.
    let id = unsafe { syscall(Call::Getpid, []) };
    id.ok().and_then(|id| id.try_into().ok()).unwrap_or(1)
}

/// A number that no other living thread of this process has.
pub fn thread_id() -> usize {
    let pointer;
    // SAFETY: on x86-64 the first word of a thread's control block is that block's address.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Milliseconds on the monotonic clock.
pub fn milliseconds() -> u64 {
    const CLOCK_MONOTONIC: usize = 1;
    let mut time = [0u64; 2];
    // SAFETY: `struct timespec` is two words.
    let _ = unsafe { syscall(Call::ClockGettime, [CLOCK_MONOTONIC, out(&mut time)]) };
    let [seconds, nanoseconds] = time;
    seconds
        .wrapping_mul(1000)
        .wrapping_add(nanoseconds / 1_000_000)
}

/// Sleeps for so many milliseconds, or until a signal comes.
pub fn sleep(milliseconds: u64) {
    // SAFETY: the argument is a `struct timespec`.
    let _ = unsafe { syscall(Call::Nanosleep, [out(&mut timespec(milliseconds))]) };
}

/// Sleeps for at most so many milliseconds, while a word that processes share has this value.
pub fn wait_while(word: &AtomicU32, value: u32, milliseconds: u64) {
    const FUTEX_WAIT: usize = 0;
    let (word, mut time) = (word.as_ptr().expose_provenance(), timespec(milliseconds));
    // SAFETY: the kernel only reads the word and the `struct timespec`.
    let _ = unsafe {
        syscall(
            Call::Futex,
            [word, FUTEX_WAIT, value as usize, out(&mut time)],
        )
    };
}

/// Wakes every process that is in [`wait_while`] on this word.
pub fn wake_all(word: &AtomicU32) {
    const FUTEX_WAKE: usize = 1;
    const ALL: usize = 0x7FFF_FFFF;
    // SAFETY: the kernel uses only the word's address.
    let _ = unsafe {
        syscall(
            Call::Futex,
            [word.as_ptr().expose_provenance(), FUTEX_WAKE, ALL],
        )
    };
}

fn timespec(milliseconds: u64) -> [u64; 2] {
    [milliseconds / 1000, milliseconds % 1000 * 1_000_000]
}
