//! Files and their descriptors.

use core::ffi::CStr;

use crate::syscall::{Errno, Result, Syscall, out_address, syscall};

/// A descriptor's number. Whoever opens one closes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fd(pub usize);

/// What a file is opened for.
#[derive(Clone, Copy)]
pub enum Access {
    /// `O_RDONLY`
    ReadOnly = 0,
    /// `O_RDWR`
    ReadWrite = 2,
}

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

/// The parts of `struct stat` that are used.
#[derive(Clone, Copy)]
pub struct Stat {
    /// Which file it is.
    pub id: FileId,
    /// Its owner's user id.
    pub owner: u32,
    /// Its size in bytes.
    pub size: u64,
}

impl Fd {
    /// Standard error.
    pub const STDERR: Self = Self(2);
    /// A number that no descriptor has. Every call on it fails.
    pub const INVALID: Self = Self(usize::MAX);

    /// Opens a file until `exec`, without waiting on a pipe that stands in its place.
    pub fn open(path: &CStr, access: Access) -> Result<Self> {
        const AT_FDCWD: usize = (-100isize).cast_unsigned();
        const O_NONBLOCK: usize = 0o4000;
        const O_CLOEXEC: usize = 0o2_000_000;
        let flags = O_NONBLOCK | O_CLOEXEC | access as usize;
        let arguments = [AT_FDCWD, path.as_ptr().expose_provenance(), flags];
        // SAFETY: the path ends in NUL and is only read.
        unsafe { syscall(Syscall::Openat, arguments) }.map(Self)
    }

    /// Moves a descriptor off the numbers of standard streams that the program has closed, where
    /// its output would end up in our file.
    pub fn above_standard_streams(self) -> Result<Self> {
        if self.0 > Self::STDERR.0 {
            return Ok(self);
        }
        let copy = self.duplicate(Self::STDERR.0 + 1);
        self.close();
        copy
    }

    /// A copy that lasts until `exec`, with the first free number from `lowest`.
    pub fn duplicate(self, lowest: usize) -> Result<Self> {
        const F_DUPFD_CLOEXEC: usize = 1030;
        // SAFETY: no memory is involved.
        unsafe { syscall(Syscall::Fcntl, [self.0, F_DUPFD_CLOEXEC, lowest]) }.map(Self)
    }

    /// Closes a descriptor that the caller opened.
    pub fn close(self) {
        // SAFETY: no memory is involved.
        let _ = unsafe { syscall(Syscall::Close, [self.0]) };
    }

    /// Reads from an offset in the file, and returns what was read.
    pub fn read_at(self, offset: usize, buffer: &mut [u8]) -> Result<&[u8]> {
        let arguments = [self.0, out_address(buffer), buffer.len(), offset];
        // SAFETY: the kernel writes at most `buffer.len()` bytes.
        let length = unsafe { syscall(Syscall::Pread, arguments) }?;
        Ok(buffer.get(..length).unwrap_or_default())
    }

    /// Writes as much of `bytes` as one call will.
    pub fn write(self, bytes: &[u8]) -> Result<usize> {
        let arguments = [self.0, bytes.as_ptr().expose_provenance(), bytes.len()];
        // SAFETY: the kernel reads at most `bytes.len()` bytes.
        unsafe { syscall(Syscall::Write, arguments) }
    }

    /// The file's identity, owner and size.
    pub fn stat(self) -> Result<Stat> {
        let mut words = [0u64; 18];
        // SAFETY: `struct stat` is 18 words.
        unsafe { syscall(Syscall::Fstat, [self.0, out_address(&mut words)]) }?;
        let [device, inode, _, mode_and_owner, _, _, size, ..] = words;
        Ok(Stat {
            id: FileId { device, inode },
            owner: (mode_and_owner >> 32) as u32,
            size,
        })
    }

    /// Which file the descriptor refers to, unless it is closed.
    pub fn file_id(self) -> Option<FileId> {
        self.stat().ok().map(|stat| stat.id)
    }
}

/// Whether a path is known not to exist.
pub fn is_absent(path: &CStr) -> bool {
    // SAFETY: the path ends in NUL and is only read.
    let result = unsafe { syscall(Syscall::Access, [path.as_ptr().expose_provenance(), 0]) };
    result == Err(Errno::ENOENT)
}

/// The target of a symbolic link, unless it may have been cut short to fit the buffer.
pub fn read_link<'a>(link: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let arguments = [
        link.as_ptr().expose_provenance(),
        out_address(buffer),
        buffer.len(),
    ];
    // SAFETY: the path ends in NUL, and the kernel writes at most `buffer.len()` bytes.
    let length = unsafe { syscall(Syscall::Readlink, arguments) }.ok()?;
    buffer
        .get(..length)
        .filter(|target| target.len() < buffer.len())
}
