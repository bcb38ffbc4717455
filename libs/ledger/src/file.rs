//! An open ledger, and the locks under which its parts are changed.

use core::{cell::Cell, ffi::CStr, ptr::NonNull};

use tranche_sys::{self as sys, Access, ByteRange, Errno, Fd, FileId, LockOwner, LockType};

use crate::{
    error::Error,
    layout::{Ledger, MUTEX_BYTE, SIGNATURE, SIZE},
};

/// Opens a ledger for reading and writing, without checking its contents.
pub fn open_descriptor(path: &CStr) -> sys::Result<Fd> {
    Fd::open(path, Access::ReadWrite)?.above_standard_streams()
}

/// A ledger in memory. It stays mapped unless a [`LedgerFile`] owns it.
pub struct Mapping {
    start: NonNull<Ledger>,
    pub file_id: FileId,
}

// SAFETY: the mapping holds only atomics, and belongs to the process, not to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps a file, if it is a ledger of this version.
    pub fn new(fd: Fd) -> Result<Self, Error> {
        let stat = fd.stat()?;
        if stat.size < SIZE as u64 || fd.read_at(0, &mut [0; SIGNATURE.len()])? != SIGNATURE {
            return Err(Error::Damaged);
        }
        Ok(Self {
            start: sys::map_shared(fd, SIZE)?.cast(),
            file_id: stat.id,
        })
    }

    pub fn ledger(&self) -> &Ledger {
        // SAFETY: the mapping is `SIZE` bytes, aligned to a page, and lasts as long as `self`. It
        // holds only atomics, for which any bits are valid, whatever other processes write.
        unsafe { self.start.as_ref() }
    }
}

/// A mapped ledger, with a descriptor through which its locks are taken and tested.
pub struct LedgerFile {
    mapping: Mapping,
    /// Programs close descriptors that are not theirs, so call [`Self::keep_open`] before using this
    /// one. The locks of the first descriptor do not depend on it: the mapping keeps those alive.
    pub fd: Fd,
    excludes_older_guards: Cell<bool>,
}

impl LedgerFile {
    pub fn open(path: &CStr) -> Result<Self, Error> {
        let fd = open_descriptor(path)?;
        Ok(Self {
            mapping: Mapping::new(fd).inspect_err(|_| fd.close())?,
            fd,
            excludes_older_guards: Cell::new(false),
        })
    }

    pub fn ledger(&self) -> &Ledger {
        self.mapping.ledger()
    }

    pub fn id(&self) -> FileId {
        self.mapping.file_id
    }

    /// Opens the file again if the program has closed or replaced the descriptor.
    pub fn keep_open(&mut self, path: &CStr) -> Result<(), Error> {
        if !self.is_open() {
            self.fd = open_descriptor(path)?;
            if !self.is_open() {
                self.fd.close();
                return Err(Error::Damaged);
            }
        }
        Ok(())
    }

    /// Whether anything other than this descriptor has a lock in the range.
    pub fn is_locked(&self, range: ByteRange) -> sys::Result<bool> {
        self.fd
            .lock_conflicts(LockOwner::Description, LockType::Write, range)
    }

    /// Takes a write lock for this descriptor.
    pub fn try_lock(&self, range: ByteRange) -> sys::Result<()> {
        self.fd
            .try_lock(LockOwner::Description, LockType::Write, range)
    }

    pub fn unlock(&self, range: ByteRange) -> sys::Result<()> {
        self.fd.unlock(LockOwner::Description, range)
    }

    /// Changes the slot or record that `byte` stands for, unless another process is changing it.
    pub fn try_changing<T>(
        &self,
        byte: ByteRange,
        change: impl FnOnce() -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        self.excluding_older_guards(|| {
            match self.try_lock(byte) {
                Err(Errno::EAGAIN) => return Ok(None),
                locked => locked?,
            }
            let result = change();
            let _ = self.unlock(byte);
            result
        })
    }

    /// Keeps guards of release 0.1 out, with a read lock that any number of processes can hold. They
    /// meet later ones under a `tranche run` of another release, or if an agent is replaced between
    /// two containers of a pod.
    pub fn excluding_older_guards<T>(
        &self,
        step: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.is_excluding_older_guards() {
            return step();
        }
        loop {
            match self
                .fd
                .try_lock(LockOwner::Process, LockType::Read, MUTEX_BYTE)
            {
                Ok(()) => break,
                Err(Errno::EAGAIN) => sys::sleep_ms(1),
                Err(errno) => return Err(errno.into()),
            }
        }
        self.excludes_older_guards.set(true);
        let result = step();
        self.excludes_older_guards.set(false);
        let _ = self.fd.unlock(LockOwner::Process, MUTEX_BYTE);
        result
    }

    /// Whether the caller is inside [`Self::excluding_older_guards`].
    pub fn is_excluding_older_guards(&self) -> bool {
        self.excludes_older_guards.get()
    }

    /// False only if it is certain that no guard of release 0.1 is changing the ledger.
    pub fn older_guard_may_be_changing(&self) -> bool {
        self.fd
            .lock_conflicts(LockOwner::Process, LockType::Read, MUTEX_BYTE)
            != Ok(false)
    }

    fn is_open(&self) -> bool {
        self.fd.file_id() == Some(self.id())
    }
}

impl Drop for LedgerFile {
    fn drop(&mut self) {
        if self.is_open() {
            self.fd.close();
        }
        // SAFETY: every reference into the mapping borrows `self`.
        unsafe { sys::unmap(self.mapping.start.cast(), SIZE) };
    }
}
