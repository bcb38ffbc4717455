//! Whether the driver still keeps the memory of a slot's owner.
//!
//! A forked child inherits the lock on its parent's slot, along with the driver's files. If it closes
//! those files, the memory goes when the parent does, although the slot stays locked. So an owner
//! holds three more kinds of lock:
//!
//! - one on the slot's [`SlotByte::Alive`], which no child inherits;
//! - a reference lock on each of the driver's descriptors through which it holds memory;
//! - one on the byte that [`declaration`] gives, which says on which files those are.

use core::{ffi::CStr, ptr::NonNull};

use tranche_sys::{self as sys, Access, ByteRange, Fd, FileId, LockOwner, LockType};

use crate::{
    error::Error,
    file::LedgerFile,
    layout::Ledger,
    reference_lock::{Probe, ReferenceLock, hash_offset},
};

/// Past the end of the file, each slot has a range of this width for its declaration.
const DECLARATION_SPAN: u64 = 1 << 52;
/// Besides the control device, this one keeps memory that has been mapped for CUDA.
const UVM_DEVICE: &CStr = c"/dev/nvidia-uvm";

/// The bytes of a slot that get locked, as offsets from its start.
#[derive(Clone, Copy)]
pub enum SlotByte {
    /// Locked by the slot's owner and by its forked children.
    Owned = 0,
    /// Locked by the owner alone.
    Alive = 2,
    /// Locked by whoever is claiming or clearing the slot.
    Changing = 4,
}

impl SlotByte {
    pub fn of(self, slot: usize) -> ByteRange {
        ByteRange::byte(Ledger::slot_offset(slot) as u64 + self as u64)
    }
}

/// The driver's files through which a process holds memory, in any order.
type DriverFiles = [Option<FileId>; 2];

/// The locks that tie a slot to its process and to the driver's files. Without them, a slot counts
/// for as long as it is locked.
pub struct LivenessLocks {
    slot: usize,
    /// A mapping that keeps the lock on [`SlotByte::Alive`].
    alive_mapping: NonNull<u8>,
    /// The files on which the reference lock is held. `None` once one could not be tracked.
    declared: Option<DriverFiles>,
}

// SAFETY: the mapping is never read, and belongs to the process, not to a thread.
unsafe impl Send for LivenessLocks {}

impl LivenessLocks {
    pub fn new(path: &CStr, ledger: FileId, slot: usize) -> Option<Self> {
        let fd = Fd::open(path, Access::ReadWrite).ok()?;
        let alive = SlotByte::Alive.of(slot);
        let is_locked = fd.file_id() == Some(ledger)
            && fd
                .try_lock(LockOwner::Description, LockType::Write, alive)
                .is_ok();
        let mapping = if is_locked {
            sys::map_shared(fd, 1).ok()
        } else {
            None
        };
        fd.close();
        let locks = Self {
            slot,
            alive_mapping: mapping?,
            declared: Some([None; 2]),
        };
        // SAFETY: the mapping is never read, and a child forgets the account that it inherits.
        unsafe { sys::dont_fork(locks.alive_mapping, 1) }.ok()?;
        Some(locks)
    }

    /// Holds the slot's reference lock on a descriptor of the driver's, and declares its file.
    pub fn track_driver_fd(&mut self, file: &LedgerFile, driver: Fd) -> Result<(), Error> {
        let Some(declared) = self.declared else {
            return Ok(());
        };
        let is_held = reference_lock(file, self.slot).hold(driver, 0);
        let device = driver.file_id().filter(|_| is_held);
        if device.is_some() && declared.contains(&device) {
            return Ok(());
        }
        let extended = match declared {
            [first, None] if device.is_some() => Some([device, first]),
            _ => None,
        };
        file.unlock(declaration_range(self.slot))?;
        self.declared = extended;
        if let Some(files) = extended {
            file.try_lock(declaration(self.slot, files))?;
        }
        Ok(())
    }
}

impl Drop for LivenessLocks {
    fn drop(&mut self) {
        // SAFETY: the mapping is never read.
        unsafe { sys::unmap(self.alive_mapping, 1) };
    }
}

/// Whether the driver may still keep the memory of another process's slot.
pub fn owner_may_hold_memory(file: &LedgerFile, slot: usize, probe: Probe) -> Result<bool, Error> {
    if file.is_locked(SlotByte::Alive.of(slot))? {
        return Ok(true);
    }
    if !file.is_locked(SlotByte::Owned.of(slot))? {
        return Ok(false);
    }
    // A new owner may have come since the first test. It locks `Alive` before it declares.
    if !file.is_locked(declaration_range(slot))? || file.is_locked(SlotByte::Alive.of(slot))? {
        return Ok(true);
    }
    // Only a forked child keeps the slot locked. The memory has gone if the reference lock is free
    // on exactly the files that the owner declared.
    let lock = reference_lock(file, slot);
    if probe.may_be_held(lock) {
        return Ok(true);
    }
    if file.is_locked(declaration(slot, [probe.device, None]))? {
        return Ok(false);
    }
    let Ok(uvm_fd) = Fd::open(UVM_DEVICE, Access::ReadOnly) else {
        return Ok(true);
    };
    let uvm = Probe::through(uvm_fd);
    let is_held = uvm.may_be_held(lock);
    uvm_fd.close();
    Ok(is_held || !file.is_locked(declaration(slot, [probe.device, uvm.device]))?)
}

fn reference_lock(file: &LedgerFile, slot: usize) -> ReferenceLock {
    ReferenceLock::private(file.id(), slot as u64)
}

fn declaration_range(slot: usize) -> ByteRange {
    ByteRange {
        start: (slot as u64 + 1) * DECLARATION_SPAN,
        length: DECLARATION_SPAN,
    }
}

/// The byte of a slot's range that stands for a set of files.
fn declaration(slot: usize, files: DriverFiles) -> ByteRange {
    let hashes = files
        .into_iter()
        .flatten()
        .map(|file| hash_offset(file.key(), DECLARATION_SPAN));
    ByteRange::byte(declaration_range(slot).start + hashes.sum::<u64>() % DECLARATION_SPAN)
}
