//! The charges for memory that passes between processes. See [`tranche_ledger::reference_lock`].

use tranche_ledger::{
    Import,
    reference_lock::{ReferenceLock, ReferenceLocks},
};
use tranche_sys::{self as sys, Fd};

use super::{
    object_table::{Key, Object, Role},
    tracker::Tracker,
};
use crate::refusal::{Reason, Refusal};

/// `select` takes no descriptor from this number on.
const FD_SETSIZE: usize = 1024;

/// A block of video memory that the driver has just given this process a handle to.
#[derive(Clone, Copy)]
pub struct ImportedBlock {
    pub key: Key,
    pub parent: u32,
    /// The descriptor of the control device that the handle belongs to.
    pub holder: Fd,
    /// Zero if it is not to be charged.
    pub bytes: u64,
    /// The reference lock by which its creator's pool knows it, if one does.
    pub origin: Option<ReferenceLock>,
    /// The descriptor that it came through, if only a copy of that can keep the lock held.
    pub source: Option<Fd>,
}

/// Readies a block for export at an index of a descriptor. Fails if it must not be shared.
pub fn prepare_export(tracker: &mut Tracker, key: Key, export_index: u16) -> Result<(), Refusal> {
    add_lock(tracker, key, |locks, serial| {
        if locks.exported == ReferenceLock::NONE {
            let unique = u64::from(key.client) << 32 ^ serial;
            locks.exported = ReferenceLock::exported(export_index, unique);
        }
    })
}

/// Notes that an index of a descriptor now holds this block, and no longer what it held before.
pub fn finish_export(tracker: &mut Tracker, key: Key, export_index: u16, holder: Fd) {
    ReferenceLock::release_export_index(holder, export_index);
    let lock = match tracker.get(key).map(|object| object.role) {
        Some(Role::Owned { locks, .. }) => locks.exported,
        Some(Role::Imported { import, .. }) => import.origin,
        _ => return,
    };
    lock.hold(holder, 0);
}

/// Readies a block for being opened by its handle. Fails if it must not be shared.
pub fn prepare_share_by_handle(tracker: &mut Tracker, key: Key) -> Result<(), Refusal> {
    add_lock(tracker, key, |locks, _| {
        locks.by_handle = ReferenceLock::by_handle(key.client, key.handle);
    })
}

/// The reference lock by which the creator of a block knows it, given a handle to it.
pub fn origin_of(tracker: &mut Tracker, key: Key) -> ReferenceLock {
    match tracker.get(key).map(|object| object.role) {
        Some(Role::Imported { import, .. }) => import.origin,
        _ => ReferenceLock::by_handle(key.client, key.handle),
    }
}

/// Keeps a block charged to its creator's pool, and charges it to each other pool of this process.
pub fn import(tracker: &mut Tracker, block: ImportedBlock) -> Result<(), Refusal> {
    let ImportedBlock { key, bytes, .. } = block;
    let Some(Object { card, .. }) = tracker.get(key.with_handle(block.parent)) else {
        return match bytes {
            0 => Ok(()),
            _ => Err(Reason::UnknownCard.refusing(bytes)),
        };
    };
    let import = Import {
        origin: block
            .origin
            .unwrap_or(ReferenceLock::by_handle(key.client, key.handle)),
        bytes,
        holder: block.holder,
        holder_id: tracker.newest_serial() + 1,
    };
    let source_copy = block.source.and_then(duplicate_high).unwrap_or(Fd::INVALID);
    let role = Role::Imported {
        import,
        source_copy,
    };
    if let Err(reason) = tracker.add(key, block.parent, card, role) {
        source_copy.close();
        return Err(reason.refusing(bytes));
    }
    import.origin.hold(import.holder, import.holder_id);
    if bytes != 0
        && let Err(reason) = tracker.pools.import(card, import)
    {
        tracker.remove(key);
        return Err(reason.refusing(bytes));
    }
    Ok(())
}

/// Lets `edit` add to a block's locks, given its serial number. The first lock moves its charge into
/// a shared record. It does nothing for an object that this process was not charged for.
fn add_lock(
    tracker: &mut Tracker,
    key: Key,
    edit: impl FnOnce(&mut ReferenceLocks, u64),
) -> Result<(), Refusal> {
    let Some(object) = tracker.get(key) else {
        return Ok(());
    };
    let Role::Owned { bytes, mut locks } = object.role else {
        return Ok(());
    };
    let before = locks;
    edit(&mut locks, object.serial);
    if before == ReferenceLocks::NONE {
        tracker.pools.share(object.card, bytes, locks)?;
    } else if locks != before {
        tracker.pools.replace_locks(before, locks);
    }
    tracker.set_role(object, Role::Owned { bytes, locks });
    Ok(())
}

/// A copy with a number that the program would be the last to get, and `select` could not take. The
/// program keeps all the numbers below those, and half of the rest.
fn duplicate_high(source: Fd) -> Option<Fd> {
    let limit = sys::descriptor_limit();
    let lowest = FD_SETSIZE.min(limit / 2);
    let copy = source.duplicate(lowest).ok()?;
    if copy.0 >= lowest + (limit - lowest) / 2 {
        copy.close();
        return None;
    }
    Some(copy)
}
