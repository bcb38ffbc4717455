//! The ledger file: what each process of a pool holds on each card.
//!
//! A new ledger is [`SIGNATURE`] followed by zeroes, [`SIZE`] bytes in all. Process ids do not
//! cross containers, so the kernel's record locks stand in for them:
//!
//! - A process owns a slot for as long as it holds an open-file-description lock on the slot's
//!   first byte. The figures in a slot that nobody has locked mean nothing.
//! - A process raises its own figure, and keeps the rise only if it can then advance `turn`. So no
//!   process waits for another.
//! - Memory that other processes can hold has a record of its own, which counts until its maker has
//!   let go and none of its [beacons](crate::reference_lock) is lit.
//! - A [lender](crate::Shrinker) holds a process lock on the first byte of its seat.
//! - A guard of release 0.1 can be in the same pool. It makes its changes under a write lock on
//!   [`MUTEX_BYTE`], and does not advance `turn`.

use core::{
    mem::offset_of,
    sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst},
};

use crate::MAX_CARDS;

/// The first bytes of a ledger: its kind and version.
pub const SIGNATURE: &[u8; 16] = b"tranche-ledger 1";
/// The size of a ledger.
pub const SIZE: usize = size_of::<Ledger>();
/// The most processes of one pool that can have a card open at once.
pub const SLOTS: usize = 1024;
/// The most blocks of one pool that can be shared between processes at once.
pub const SHARED_BLOCKS: usize = 16_384;

/// The byte that a guard of release 0.1 locks while it changes the ledger.
pub(crate) const MUTEX_BYTE: u64 = 0;

/// The bytes that one process holds on each card, in the order of the limit file.
pub(crate) type Slot = [AtomicU64; MAX_CARDS];

/// A block that can outlive the process that made it.
#[repr(C)]
pub(crate) struct Shared {
    /// Zero in a vacant record. Written last.
    pub bytes: AtomicU64,
    pub column: AtomicU32,
    /// The maker's slot while it holds the block, and then [`NO_MAKER`].
    pub maker: AtomicU32,
    pub beacons: [AtomicU64; 2],
}

/// What has happened on one card since the pool was made. No decision depends on it.
#[repr(C)]
pub(crate) struct History {
    /// The most that the pool has held, rounded up to [`PEAK_STEP`] within its limit.
    pub peak: AtomicU64,
    pub refusals: AtomicU64,
    /// What the last refused request asked for, and what the pool held then.
    pub last_refusal: [AtomicU64; 2],
}

/// Making sure of a new peak takes a system call for each process, so it is done once in this much.
pub const PEAK_STEP: u64 = 64 << 20;

pub(crate) const NO_MAKER: u32 = u32::MAX;

#[repr(C)]
pub(crate) struct Ledger {
    signature: [AtomicU64; 2],
    /// How many slots have ever been owned. Later ones need not be read.
    pub slots_seen: AtomicU64,
    /// The same for the records of shared blocks.
    pub shared_seen: AtomicU64,
    /// For each card, the sum of those records, for those who read the ledger from outside.
    pub shared_total: Slot,
    /// How often lenders have been asked for memory. They sleep on it.
    pub requests: AtomicU32,
    /// How many seats have ever been taken.
    pub seats_seen: AtomicU32,
    /// For each lender's seat, the low half of the last request that it has answered.
    pub answers: [AtomicU16; SLOTS],
    pub history: [History; MAX_CARDS],
    /// How many charges have been made.
    pub turn: AtomicU64,
    /// The slot and the record at which the next query starts to look for the dead.
    pub next_slot: AtomicU64,
    pub next_block: AtomicU64,
    /// Zero. A later release may count things here that older guards can ignore.
    reserved: [AtomicU64; 168],
    pub slots: [Slot; SLOTS],
    pub shared: [Shared; SHARED_BLOCKS],
}

const _: () =
    assert!(offset_of!(Ledger, slots_seen) == 16 && offset_of!(Ledger, shared_total) == 32);
const _: () = assert!(offset_of!(Ledger, slots) == 4096 && offset_of!(Ledger, shared) == 135_168);
const _: () = assert!(offset_of!(Ledger, requests) == 160 && offset_of!(Ledger, answers) == 168);
const _: () = assert!(offset_of!(Ledger, history) == 2216 && SIZE == 659_456);

/// Where a slot starts, which is the byte that its owner locks.
pub(crate) const fn slot_offset(slot: usize) -> usize {
    offset_of!(Ledger, slots) + slot * size_of::<Slot>()
}

/// Where a record starts, which is the byte that is locked while it is filled or cleared.
pub(crate) const fn record_offset(record: usize) -> u64 {
    (offset_of!(Ledger, shared) + record * size_of::<Shared>()) as u64
}

impl Ledger {
    /// The slots that may be owned.
    pub fn seen(&self) -> &[Slot] {
        let seen = usize::try_from(self.slots_seen.load(SeqCst)).unwrap_or(SLOTS);
        self.slots.get(..seen).unwrap_or(&self.slots)
    }

    /// The byte that the lender in a seat locks.
    pub const fn seat_offset(seat: usize) -> u64 {
        (offset_of!(Self, answers) + seat * size_of::<AtomicU16>()) as u64
    }

    /// The seats that may be taken, each with that byte.
    pub fn seats(&self) -> impl Iterator<Item = (u64, &AtomicU16)> {
        let seats = self
            .answers
            .iter()
            .take(self.seats_seen.load(SeqCst) as usize);
        seats
            .enumerate()
            .map(|(seat, answer)| (Self::seat_offset(seat), answer))
    }

    /// The records that may be in use.
    pub fn records(&self) -> &[Shared] {
        let seen = usize::try_from(self.shared_seen.load(SeqCst)).unwrap_or(SHARED_BLOCKS);
        self.shared.get(..seen).unwrap_or(&self.shared)
    }

    /// The records that are in use, each with its number.
    pub fn shared_blocks(&self) -> impl Iterator<Item = (usize, &Shared)> {
        self.records()
            .iter()
            .enumerate()
            .filter(|(_, record)| record.bytes.load(SeqCst) != 0)
    }
}
