//! Record locks on ranges of a file. See `fcntl(2)`. None of these calls waits.

use crate::{
    file::Fd,
    syscall::{Errno, Result, Syscall, out_address, syscall},
};

const F_GETLK: usize = 5;
const F_SETLK: usize = 6;
const F_OFD_GETLK: usize = 36;
const F_OFD_SETLK: usize = 37;
const F_UNLCK: i16 = 2;

/// Who owns a lock. An owner's locks never conflict with each other.
#[derive(Clone, Copy)]
pub enum LockOwner {
    /// The process. A forked child does not inherit the lock, and the process loses it when it
    /// closes any descriptor of the file.
    Process,
    /// The open file description. The lock lasts as long as any copy or mapping of the descriptor.
    Description,
}

/// The type of a lock.
#[derive(Clone, Copy)]
pub enum LockType {
    /// `F_RDLCK`, which conflicts only with write locks.
    Read = 0,
    /// `F_WRLCK`, which conflicts with every other lock.
    Write = 1,
}

/// The bytes that a lock covers. They may lie past the end of the file.
#[derive(Clone, Copy)]
pub struct ByteRange {
    /// The offset of the first.
    pub start: u64,
    /// How many there are.
    pub length: u64,
}

impl ByteRange {
    /// The one byte at `offset`.
    pub const fn byte(offset: u64) -> Self {
        Self {
            start: offset,
            length: 1,
        }
    }
}

/// `struct flock`
#[repr(C)]
struct Flock {
    lock_type: i16,
    whence: i16,
    start: u64,
    length: u64,
    pid: i32,
}

impl LockOwner {
    fn set_command(self) -> usize {
        match self {
            Self::Process => F_SETLK,
            Self::Description => F_OFD_SETLK,
        }
    }

    fn get_command(self) -> usize {
        match self {
            Self::Process => F_GETLK,
            Self::Description => F_OFD_GETLK,
        }
    }
}

impl Fd {
    /// Takes a lock. Fails with `EAGAIN` if another owner's lock conflicts with it.
    pub fn try_lock(self, owner: LockOwner, lock_type: LockType, range: ByteRange) -> Result<()> {
        self.fcntl_lock(owner.set_command(), lock_type as i16, range)
            .map(drop)
    }

    /// Releases the owner's locks in a range.
    pub fn unlock(self, owner: LockOwner, range: ByteRange) -> Result<()> {
        self.fcntl_lock(owner.set_command(), F_UNLCK, range)
            .map(drop)
    }

    /// Whether another owner's lock would conflict with this one. So a test as
    /// [`LockOwner::Process`] also sees the locks of this descriptor's own description.
    pub fn lock_conflicts(
        self,
        owner: LockOwner,
        lock_type: LockType,
        range: ByteRange,
    ) -> Result<bool> {
        let found = self.fcntl_lock(owner.get_command(), lock_type as i16, range)?;
        Ok(found != F_UNLCK)
    }

    /// Returns the type of lock that the kernel has left in the `struct flock`.
    fn fcntl_lock(self, command: usize, lock_type: i16, range: ByteRange) -> Result<i16> {
        let mut lock = Flock {
            lock_type,
            whence: 0,
            start: range.start,
            length: range.length,
            pid: 0,
        };
        loop {
            // SAFETY: each of the four commands takes a `struct flock`.
            match unsafe { syscall(Syscall::Fcntl, [self.0, command, out_address(&mut lock)]) } {
                Err(Errno::EINTR) => {}
                result => return result.map(|_| lock.lock_type),
            }
        }
    }
}
