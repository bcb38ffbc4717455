//! Reading a ledger from outside its pool.
//!
//! The pool's processes can write anything there, cut the file short, or hold its locks for ever.
//! So this maps nothing, waits for nothing, and reads a bounded amount.

use core::{array, ffi::CStr, mem::offset_of};

use tranche_sys::{self as sys, Access, ByteRange, Fd, LockOwner, LockType};

use crate::{
    activity::{Activity, ActivityWords, INTERVAL_US},
    layout::{CardStatistics, Ledger, SIGNATURE, SLOTS, Slot},
    limit::MAX_CARDS,
};

/// Testing a lock takes longer the more locks a file has. After this long, the owners of the
/// remaining slots are taken to be alive.
pub(crate) const LOCK_TEST_TIMEOUT_MS: u64 = 20;

/// What a pool says of itself on one card, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuUsage {
    /// Shared blocks that nobody holds any more may still be counted.
    pub held: u64,
    /// The most that it has held.
    pub peak: u64,
    /// How many requests have been refused for the limit. The program may have freed memory and
    /// carried on.
    pub refusals: u64,
    /// The size of the last of those.
    pub last_asked: u64,
    /// What the pool held then.
    pub last_held: u64,
}

/// A ledger's figures for each card, in the order of the limit file, unless it is missing or damaged.
pub fn read(path: &CStr) -> Option<[GpuUsage; MAX_CARDS]> {
    let fd = Fd::open(path, Access::ReadOnly).ok()?;
    let cards = read_open(fd);
    fd.close();
    cards
}

/// The pool's activity on each card in the interval that has last ended, unless the ledger is missing.
pub fn read_activity(path: &CStr) -> Option<[Activity; MAX_CARDS]> {
    let fd = Fd::open(path, Access::ReadOnly).ok()?;
    let interval = (sys::monotonic_us() / INTERVAL_US).wrapping_sub(1);
    let mut buffer = [0; MAX_CARDS * size_of::<ActivityWords>()];
    let bytes = fd.read_at(offset_of!(Ledger, activity), &mut buffer);
    fd.close();
    let bytes = bytes.ok()?;
    Some(array::from_fn(|card_index| {
        let words = words(bytes, card_index * size_of::<ActivityWords>());
        Activity::of(words.unwrap_or_default(), interval)
    }))
}

fn read_open(fd: Fd) -> Option<[GpuUsage; MAX_CARDS]> {
    let mut buffer = [0; offset_of!(Ledger, slots)];
    let header = fd.read_at(0, &mut buffer).ok()?;
    if !header.starts_with(SIGNATURE) {
        return None;
    }
    let mut cards = [GpuUsage::default(); MAX_CARDS];
    for (card_index, card) in cards.iter_mut().enumerate() {
        *card = usage_in_header(header, card_index)?;
    }

    let [slots_used] = words(header, offset_of!(Ledger, slots_used))?;
    let slots_used = usize::try_from(slots_used).unwrap_or(SLOTS).min(SLOTS);
    let started = sys::monotonic_ms();
    for offset in (0..slots_used).map(Ledger::slot_offset) {
        let mut buffer = [0; size_of::<Slot>()];
        let figures: [u64; MAX_CARDS] = words(fd.read_at(offset, &mut buffer).ok()?, 0)?;
        if figures == [0; MAX_CARDS] {
            continue;
        }
        let is_out_of_time = sys::monotonic_ms().wrapping_sub(started) > LOCK_TEST_TIMEOUT_MS;
        let first_byte = ByteRange::byte(offset as u64);
        if is_out_of_time
            || fd
                .lock_conflicts(LockOwner::Description, LockType::Write, first_byte)
                .ok()?
        {
            for (card, bytes) in cards.iter_mut().zip(figures) {
                card.held = card.held.saturating_add(bytes);
            }
        }
    }
    Some(cards)
}

/// A card's statistics. Its `held` counts only the shared blocks.
fn usage_in_header(header: &[u8], card_index: usize) -> Option<GpuUsage> {
    let shared_total = offset_of!(Ledger, shared_totals) + size_of::<u64>() * card_index;
    let statistics = offset_of!(Ledger, statistics) + size_of::<CardStatistics>() * card_index;
    let [held] = words(header, shared_total)?;
    let [peak, refusals, last_asked, last_held] = words(header, statistics)?;
    Some(GpuUsage {
        held,
        peak,
        refusals,
        last_asked,
        last_held,
    })
}

pub(crate) fn words<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u64; N]> {
    let (words, _) = bytes.get(offset..)?.as_chunks();
    Some(words.first_chunk()?.map(u64::from_le_bytes))
}
