//! Reference locks: how any process of a pool can tell that a shared block is still held.
//!
//! The driver keeps a block for as long as some descriptor of its control device refers to it. Each
//! block is given a range of that device's file, and each such descriptor holds a read lock in the
//! range. The kernel drops the lock at the very moment that the driver drops the reference. Nobody
//! ever waits for one of these locks.
//!
//! Guards of different releases must compute the same ranges.

use tranche_sys::{ByteRange, Fd, FileId, LockOwner, LockType};

/// The width of a block's range. Each holder locks a byte of its own, so that one can leave without
/// the others.
const WIDTH: u64 = 1 << 12;
/// The driver exports blocks to a descriptor at numbered indices. Each index has this much of the file.
const EXPORT_INDEX_SPAN: u64 = 1 << 46;
/// All other ranges lie between this offset and twice it.
const BY_HANDLE: u64 = 1 << 62;

/// The start of a block's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReferenceLock(pub(crate) u64);

/// A block's reference locks: one for each way in which it has been offered to others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct ReferenceLocks {
    /// Held by the descriptors that it was exported to.
    pub exported: ReferenceLock,
    /// Held by those who opened it by its creator's handle.
    pub by_handle: ReferenceLock,
}

impl ReferenceLocks {
    /// Those of a block that only its creator can hold.
    pub const NONE: Self = Self {
        exported: ReferenceLock::NONE,
        by_handle: ReferenceLock::NONE,
    };
}

impl ReferenceLock {
    /// No lock.
    pub const NONE: Self = Self(0);

    /// The lock of a block that is exported at an index. `unique` must differ for each block.
    pub fn exported(export_index: u16, unique: u64) -> Self {
        Self(export_range(export_index).start + hash_offset(unique, EXPORT_INDEX_SPAN))
    }

    /// The lock of the block with this handle. Its creator and its users work it out alike.
    pub fn by_handle(client: u32, handle: u32) -> Self {
        let name = u64::from(client) << 32 | u64::from(handle);
        Self(BY_HANDLE + hash_offset(name, BY_HANDLE))
    }

    /// The lock that `byte` is part of, if it is that of a block exported at this index.
    pub fn from_locked_byte(export_index: u16, byte: u64) -> Option<Self> {
        (byte / EXPORT_INDEX_SPAN == u64::from(export_index)).then_some(Self(byte & !(WIDTH - 1)))
    }

    /// A lock that one ledger keeps for a purpose of its own, which `name` stands for.
    pub(crate) fn private(ledger: FileId, name: u64) -> Self {
        let salt = hash_offset(ledger.key(), BY_HANDLE);
        Self(BY_HANDLE + hash_offset(salt ^ name, BY_HANDLE))
    }

    /// Holds the lock for as long as `holder` is open anywhere, or until [`Self::release`]. Says
    /// whether it could. `holder_id` tells this hold from the others of that descriptor.
    pub fn hold(self, holder: Fd, holder_id: u64) -> bool {
        holder
            .try_lock(
                LockOwner::Description,
                LockType::Read,
                self.byte_of(holder_id),
            )
            .is_ok()
    }

    /// Undoes [`Self::hold`].
    pub fn release(self, holder: Fd, holder_id: u64) {
        let _ = holder.unlock(LockOwner::Description, self.byte_of(holder_id));
    }

    /// Releases whatever a descriptor holds for an index at which another block has been exported.
    pub fn release_export_index(holder: Fd, export_index: u16) {
        let _ = holder.unlock(LockOwner::Description, export_range(export_index));
    }

    fn byte_of(self, holder_id: u64) -> ByteRange {
        ByteRange::byte(self.0 + holder_id % WIDTH)
    }
}

fn export_range(export_index: u16) -> ByteRange {
    ByteRange {
        start: u64::from(export_index) * EXPORT_INDEX_SPAN,
        length: EXPORT_INDEX_SPAN,
    }
}

/// A multiple of [`WIDTH`] above zero and below `span`, spread evenly.
pub(crate) fn hash_offset(value: u64, span: u64) -> u64 {
    let mix = |value: u64| (value ^ value >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    ((mix(mix(value)) >> 2) & (span - 1) & !(WIDTH - 1)).max(WIDTH)
}

/// A descriptor of one of the driver's devices, through which reference locks are tested.
#[derive(Clone, Copy)]
pub struct Probe {
    /// It is the program's, and may have been closed.
    pub fd: Fd,
    /// The file that it must be.
    pub device: Option<FileId>,
}

impl Probe {
    /// One that can test nothing, and so takes every lock to be held.
    pub const NONE: Self = Self {
        fd: Fd::INVALID,
        device: None,
    };

    /// One that tests through this descriptor, whatever its file.
    pub fn through(fd: Fd) -> Self {
        Self {
            fd,
            device: fd.file_id(),
        }
    }

    /// False only if it is certain that nobody holds the lock.
    pub(crate) fn may_be_held(self, lock: ReferenceLock) -> bool {
        if lock == ReferenceLock::NONE {
            return false;
        }
        let is_the_device = self
            .fd
            .file_id()
            .is_some_and(|file| Some(file) == self.device);
        if !is_the_device {
            return true;
        }
        let range = ByteRange {
            start: lock.0,
            length: WIDTH,
        };
        self.fd
            .lock_conflicts(LockOwner::Process, LockType::Write, range)
            != Ok(false)
    }
}
