//! The ledger file: what each process of a pool holds on each card.
//!
//! A new ledger is [`SIGNATURE`] followed by zeroes, [`SIZE`] bytes in all. Process ids do not
//! cross containers, so the kernel's record locks stand in for them:
//!
//! - A process owns a slot for as long as it holds an open-file-description lock on the slot's
//!   first byte. The figures in a slot that nobody has locked mean nothing.
//! - Figures rise, and slots change hands, only under a process lock on byte 0.

use core::{
    mem::offset_of,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::MAX_CARDS;

/// The first bytes of a ledger: its kind and version.
pub const SIGNATURE: &[u8; 16] = b"tranche-ledger 1";
/// The size of a ledger.
pub const SIZE: usize = size_of::<Ledger>();
/// The most processes of one pool that can have a card open at once.
pub const SLOTS: usize = 1024;

/// The byte that is locked while a charge is checked and made.
pub(crate) const MUTEX_BYTE: u64 = 0;

/// The bytes that one process holds on each card, in the order of the limit file.
pub(crate) type Slot = [AtomicU64; MAX_CARDS];

#[repr(C)]
pub(crate) struct Ledger {
    signature: [AtomicU64; 2],
    /// How many slots have ever been owned. Later ones need not be read.
    pub slots_seen: AtomicU64,
    /// Zero. A later release may count things here that older guards can ignore.
    reserved: [AtomicU64; 509],
    pub slots: [Slot; SLOTS],
}

const _: () = assert!(offset_of!(Ledger, slots_seen) == 16 && offset_of!(Ledger, slots) == 4096);
const _: () = assert!(SIZE == 135_168);

impl Ledger {
    /// The slots that may be owned, each with the byte that its owner locks.
    pub fn seen(&self) -> impl Iterator<Item = (u64, &Slot)> {
        let seen = usize::try_from(self.slots_seen.load(Relaxed)).unwrap_or(SLOTS);
        self.all().take(seen)
    }

    pub fn all(&self) -> impl Iterator<Item = (u64, &Slot)> {
        let byte = |index| (offset_of!(Ledger, slots) + index * size_of::<Slot>()) as u64;
        self.slots.iter().enumerate().map(move |(index, slot)| (byte(index), slot))
    }
}
