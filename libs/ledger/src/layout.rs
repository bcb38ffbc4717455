//! The ledger file: what each process of a pool holds on each card.
//!
//! A new ledger is [`SIGNATURE`] followed by zeroes, [`SIZE`] bytes in all. Process ids do not
//! cross containers, so the kernel's record locks stand in for them:
//!
//! - A process owns a slot for as long as it holds an open-file-description lock on the slot's
//!   first byte. The figures in a slot that nobody has locked mean nothing.
//! - A process raises its own figure, and keeps the rise only if it can then advance
//!   `charge_sequence`. So no process waits for another.
//! - Memory that other processes can hold has a record of its own, which counts until its creator
//!   has released it and none of its [reference locks](crate::reference_lock) is held.
//! - A [shrinker](crate::Shrinker) holds a process lock on the first byte of its shrinker slot.
//! - A guard of release 0.1 can be in the same pool. It makes its changes under a write lock on
//!   the file's first byte, and does not advance `charge_sequence`.
//!
//! A card's index is its position in the [limit file](crate::limit).

use core::{
    mem::offset_of,
    sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst},
};

use tranche_sys::ByteRange;

use crate::{
    activity::ActivityWords,
    limit::MAX_CARDS,
    reference_lock::{Probe, ReferenceLock, ReferenceLocks},
};

/// The first bytes of a ledger: its kind and version.
pub const SIGNATURE: &[u8; 16] = b"tranche-ledger 1";
/// The size of a ledger.
pub const SIZE: usize = size_of::<Ledger>();
/// The most processes of one pool that can have a card open at once.
pub const SLOTS: usize = 1024;
/// The most blocks of one pool that can be shared between processes at once.
pub const SHARED_BLOCKS: usize = 16_384;
/// Making sure of a new peak takes a system call for each process, so it is done once in this much.
pub const PEAK_STEP: u64 = 64 << 20;

/// The byte that a guard of release 0.1 locks while it changes the ledger.
pub(crate) const MUTEX_BYTE: ByteRange = ByteRange::byte(0);
/// The creator of a shared block that its creator has released.
pub(crate) const NO_CREATOR: u32 = u32::MAX;

/// The bytes that one process holds on each card.
pub(crate) type Slot = [AtomicU64; MAX_CARDS];

#[repr(C)]
pub(crate) struct Ledger {
    signature: [AtomicU64; 2],
    /// How many slots have ever been owned. Later ones need not be read.
    pub slots_used: AtomicU64,
    /// The same for the records of shared blocks.
    pub records_used: AtomicU64,
    /// For each card, the sum of those records, for those who read the ledger from outside.
    pub shared_totals: [AtomicU64; MAX_CARDS],
    /// How often shrinkers have been asked for memory. They sleep on it.
    pub shrink_requests: AtomicU32,
    /// How many shrinker slots have ever been taken.
    pub shrinker_slots_used: AtomicU32,
    /// For each shrinker, the low half of the last request that it has answered.
    pub shrinker_slots: [AtomicU16; SLOTS],
    pub statistics: [CardStatistics; MAX_CARDS],
    /// How many charges have been made.
    pub charge_sequence: AtomicU64,
    /// The slot at which the next query starts to look for dead processes.
    pub slot_cursor: AtomicU64,
    /// The record at which it starts to look for blocks that nobody holds.
    pub record_cursor: AtomicU64,
    /// For each card, how much work the pool's contexts have lately had.
    pub activity: [ActivityWords; MAX_CARDS],
    /// Zero. A later release may count things here that older guards can ignore.
    reserved: [AtomicU64; 136],
    pub slots: [Slot; SLOTS],
    pub records: [BlockRecord; SHARED_BLOCKS],
}

const _: () = {
    assert!(offset_of!(Ledger, slots_used) == 16);
    assert!(offset_of!(Ledger, records_used) == 24);
    assert!(offset_of!(Ledger, shared_totals) == 32);
    assert!(offset_of!(Ledger, shrink_requests) == 160);
    assert!(offset_of!(Ledger, shrinker_slots_used) == 164);
    assert!(offset_of!(Ledger, shrinker_slots) == 168);
    assert!(offset_of!(Ledger, statistics) == 2216);
    assert!(offset_of!(Ledger, charge_sequence) == 2728);
    assert!(offset_of!(Ledger, slot_cursor) == 2736);
    assert!(offset_of!(Ledger, record_cursor) == 2744);
    assert!(offset_of!(Ledger, activity) == 2752);
    assert!(offset_of!(Ledger, slots) == 4096);
    assert!(offset_of!(Ledger, records) == 135_168);
    assert!(SIZE == 659_456);
};

/// What has happened on one card since the pool was made. No decision depends on it.
#[repr(C)]
pub(crate) struct CardStatistics {
    /// The most that the pool has held, rounded up to [`PEAK_STEP`] within its limit.
    pub peak: AtomicU64,
    pub refusals: AtomicU64,
    /// What the last refused request asked for.
    pub last_asked: AtomicU64,
    /// What the pool held then.
    pub last_held: AtomicU64,
}

/// A shared block, which can outlive the process that created it.
#[repr(C)]
pub(crate) struct BlockRecord {
    /// Zero in a vacant record. Written last.
    pub bytes: AtomicU64,
    pub card_index: AtomicU32,
    /// The creator's slot while it holds the block, and then [`NO_CREATOR`].
    pub creator: AtomicU32,
    exported_lock: AtomicU64,
    by_handle_lock: AtomicU64,
}

impl Ledger {
    /// Where a slot starts, which is the byte that its owner locks.
    pub const fn slot_offset(slot: usize) -> usize {
        offset_of!(Self, slots) + slot * size_of::<Slot>()
    }

    /// The byte that is locked while a record is filled or cleared.
    pub const fn record_byte(record: usize) -> ByteRange {
        ByteRange::byte((offset_of!(Self, records) + record * size_of::<BlockRecord>()) as u64)
    }

    /// The byte that the owner of a shrinker slot locks.
    pub const fn shrinker_byte(slot: usize) -> ByteRange {
        ByteRange::byte((offset_of!(Self, shrinker_slots) + slot * size_of::<AtomicU16>()) as u64)
    }

    /// The slots that have ever been owned.
    pub fn used_slots(&self) -> &[Slot] {
        let used = usize::try_from(self.slots_used.load(SeqCst)).unwrap_or(SLOTS);
        self.slots.get(..used).unwrap_or(&self.slots)
    }

    /// The records that have ever been filled.
    pub fn used_records(&self) -> &[BlockRecord] {
        let used = usize::try_from(self.records_used.load(SeqCst)).unwrap_or(SHARED_BLOCKS);
        self.records.get(..used).unwrap_or(&self.records)
    }

    /// The records that are filled now, each with its index.
    pub fn filled_records(&self) -> impl Iterator<Item = (usize, &BlockRecord)> {
        self.used_records()
            .iter()
            .enumerate()
            .filter(|(_, record)| !record.is_vacant())
    }

    /// At least what the pool holds on a card: it includes the figures of dead processes.
    pub fn upper_bound(&self, card_index: usize) -> u64 {
        // Slots come first, since a charge moves from a slot to a record.
        let in_slots = self
            .used_slots()
            .iter()
            .filter_map(|slot| slot.get(card_index))
            .map(|figure| figure.load(SeqCst))
            .fold(0, u64::saturating_add);
        let in_records = self
            .used_records()
            .iter()
            .map(|record| record.bytes_on(card_index))
            .fold(0, u64::saturating_add);
        in_slots.saturating_add(in_records)
    }

    /// Forgets a slot's owner. Its shared blocks stay charged for as long as others hold them.
    pub fn clear_slot(&self, slot: usize) {
        let creator = slot.try_into().unwrap_or(NO_CREATOR);
        for (_, record) in self.filled_records() {
            let _ = record
                .creator
                .compare_exchange(creator, NO_CREATOR, SeqCst, SeqCst);
        }
        if let Some(figures) = self.slots.get(slot) {
            for figure in figures {
                figure.store(0, SeqCst);
            }
        }
    }
}

impl BlockRecord {
    pub fn is_vacant(&self) -> bool {
        self.bytes.load(SeqCst) == 0
    }

    pub fn bytes_on(&self, card_index: usize) -> u64 {
        let bytes = self.bytes.load(SeqCst);
        if self.card_index.load(SeqCst) as usize == card_index {
            bytes
        } else {
            0
        }
    }

    pub fn locks(&self) -> ReferenceLocks {
        ReferenceLocks {
            exported: ReferenceLock(self.exported_lock.load(SeqCst)),
            by_handle: ReferenceLock(self.by_handle_lock.load(SeqCst)),
        }
    }

    pub fn set_locks(&self, locks: ReferenceLocks) {
        self.exported_lock.store(locks.exported.0, SeqCst);
        self.by_handle_lock.store(locks.by_handle.0, SeqCst);
    }

    pub fn has_lock(&self, lock: ReferenceLock) -> bool {
        let locks = self.locks();
        locks.exported == lock || locks.by_handle == lock
    }

    /// Whether some descriptor may still refer to the block.
    pub fn may_be_referenced(&self, probe: Probe) -> bool {
        let locks = self.locks();
        probe.may_be_held(locks.exported) || probe.may_be_held(locks.by_handle)
    }
}
