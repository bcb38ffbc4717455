//! ReferenceLocks: how any process of a pool can tell that a shared block is still held.
//!
//! The driver keeps a block for as long as some descriptor of its control device refers to it. A
//! beacon is a range of that device's file. Each such descriptor carries a read lock in the range,
//! which the kernel drops at the very moment that the driver drops the reference. Nobody ever waits
//! for one of these locks.

use crate::sys::{Fd, FileId, Lock, Locking};

/// Each holder locks a byte of its own, so that one can leave without the others.
const WIDTH: u64 = 1 << 12;
/// A descriptor holds exported blocks in numbered places, each with this much of the file.
const PLACE: u64 = 1 << 46;
const BY_HANDLE: u64 = 1 << 62;

/// The start of a range. Zero is no beacon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReferenceLock(pub(crate) u64);

/// A block's beacons: one for each way in which it has been offered to others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct ReferenceLocks {
    /// Lit by the descriptors that it was exported to.
    pub exported: ReferenceLock,
    /// Lit by those who opened it by its maker's handle.
    pub by_handle: ReferenceLock,
}

impl ReferenceLocks {
    /// Those of a block that only its maker can hold.
    pub const NONE: Self = Self {
        exported: ReferenceLock::NONE,
        by_handle: ReferenceLock::NONE,
    };
}

impl ReferenceLock {
    /// No beacon.
    pub const NONE: Self = Self(0);

    /// The beacon of a block that is exported to a place. `unique` must differ for each block.
    pub fn exported(place: u16, unique: u64) -> Self {
        Self(u64::from(place) * PLACE + scatter(unique, PLACE))
    }

    /// The beacon of the block with this name. Its maker and its users work it out alike.
    pub fn by_handle(client: u32, handle: u32) -> Self {
        Self(BY_HANDLE + scatter(u64::from(client) << 32 | u64::from(handle), BY_HANDLE))
    }

    /// The beacon that a lock on this byte lights, if it is that of a block in this place.
    pub fn in_place(place: u16, byte: u64) -> Option<Self> {
        (byte / PLACE == u64::from(place)).then_some(Self(byte & !(WIDTH - 1)))
    }

    /// A beacon that one ledger keeps for a purpose of its own, which `name` stands for.
    pub(crate) fn private(ledger: FileId, name: u64) -> Self {
        Self(BY_HANDLE + scatter(scatter(ledger.key(), BY_HANDLE) ^ name, BY_HANDLE))
    }

    /// Keeps the beacon lit for as long as `holder` is open anywhere, or until [`Self::release`].
    /// Says whether it could.
    pub fn hold(self, holder: Fd, holder_id: u64) -> bool {
        holder
            .lock(
                Locking::TryAsDescription,
                Lock::Read,
                self.0 + holder_id % WIDTH,
            )
            .is_ok()
    }

    /// Undoes [`Self::hold`].
    pub fn release(self, holder: Fd, holder_id: u64) {
        let _ = holder.lock(
            Locking::TryAsDescription,
            Lock::Unlock,
            self.0 + holder_id % WIDTH,
        );
    }

    /// Puts out whatever a descriptor has lit for a place that has been filled anew.
    pub fn clear_place(holder: Fd, place: u16) {
        let _ = holder.lock_range(
            Locking::TryAsDescription,
            Lock::Unlock,
            u64::from(place) * PLACE,
            PLACE,
        );
    }
}

/// A multiple of [`WIDTH`] above zero and below `span`, spread evenly.
pub(crate) fn scatter(value: u64, span: u64) -> u64 {
    let mix = |value: u64| (value ^ value >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    ((mix(mix(value)) >> 2) & (span - 1) & !(WIDTH - 1)).max(WIDTH)
}

/// A descriptor of the control device, from which beacons can be seen.
#[derive(Clone, Copy)]
pub struct Probe {
    /// It is the program's, and may have been closed.
    pub fd: Fd,
    /// The file that it must be.
    pub device: Option<FileId>,
}

impl Probe {
    /// One that sees nothing, and so takes every beacon to be lit.
    pub const NONE: Self = Self {
        fd: Fd(usize::MAX),
        device: None,
    };

    /// One that looks through this descriptor, whatever its file.
    pub fn through(fd: Fd) -> Self {
        Self {
            fd,
            device: fd.stat().ok().map(|(file, _)| file),
        }
    }

    pub(crate) fn may_be_held(self, beacon: ReferenceLock) -> bool {
        let sees = || {
            self.fd
                .stat()
                .is_ok_and(|(file, _)| Some(file) == self.device)
        };
        let lit = || {
            self.fd
                .lock_range(Locking::TestAsProcess, Lock::Write, beacon.0, WIDTH)
        };
        beacon != ReferenceLock::NONE && (!sees() || lit() != Ok(false))
    }
}
