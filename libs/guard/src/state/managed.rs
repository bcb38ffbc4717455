//! The charges for managed memory. It is charged in full on every card that its pages could move
//! to, which is every card on which the process has made a context, before or since.

use tranche_ledger::{MAX_CARDS, limit::Uuid};

use super::{
    object_table::{Key, Role},
    tracker::Tracker,
};
use crate::{
    pools::Pools,
    refusal::{Reason, Refusal},
    units::MIB,
};

/// Each range is tracked as an object of this client, which the driver never makes.
const CLIENT: u32 = u32::MAX;
/// Ranges are aligned to far more than this. Addresses have 47 bits, so the rest fits in a handle.
const RANGE_ALIGNMENT: usize = 1 << 16;
/// The driver takes memory for managed pages 64 MiB at a time, and one batch ahead. It keeps that.
const BATCH_OVERHEAD: u64 = 128 * MIB;
/// Each context makes one range of this size for itself, which its overhead covers.
const CONTEXT_RANGE: u64 = 2 * MIB;

pub struct ManagedMemory {
    /// The cards that have had a context.
    cards: [Option<CardCharge>; MAX_CARDS],
    /// The sum of the ranges.
    bytes: u64,
    /// How many new contexts have yet to make their own range.
    context_ranges_due: u32,
}

/// What one card has been charged for the ranges.
#[derive(Clone, Copy)]
struct CardCharge {
    card: Uuid,
    bytes: u64,
}

impl ManagedMemory {
    pub const fn new() -> Self {
        Self {
            cards: [None; MAX_CARDS],
            bytes: 0,
            context_ranges_due: 0,
        }
    }

    /// Leaves the charges to the parent process.
    pub fn reset_after_fork(&mut self) {
        self.bytes = 0;
        for charge in self.cards.iter_mut().flatten() {
            charge.bytes = 0;
        }
    }

    /// Notes a context that has been made under `parent`, unless the ranges do not fit its card.
    pub fn add_context(&mut self, tracker: &mut Tracker, parent: Key) -> Result<(), Refusal> {
        if let Some(card) = tracker.get(parent).map(|object| object.card)
            && !self.cards.iter().flatten().any(|known| known.card == card)
        {
            let mut charge = CardCharge { card, bytes: 0 };
            charge.cover(&mut tracker.pools, self.bytes)?;
            if let Some(entry) = self.cards.iter_mut().find(|entry| entry.is_none()) {
                *entry = Some(charge);
            }
        }
        if !tracker.pools.is_moving {
            self.context_ranges_due = self.context_ranges_due.saturating_add(1);
        }
        Ok(())
    }

    /// Whether the process has managed memory that is charged.
    pub fn is_in_use(&self) -> bool {
        self.bytes != 0
    }

    /// Charges a range on every card, or on none.
    pub fn add_range(
        &mut self,
        tracker: &mut Tracker,
        start: usize,
        bytes: u64,
    ) -> Result<(), Refusal> {
        // A process with managed memory is never parked, so a restore makes only the contexts' ranges.
        if tracker.pools.is_moving {
            return Ok(());
        }
        if bytes == CONTEXT_RANGE && self.context_ranges_due > 0 {
            self.context_ranges_due -= 1;
            return Ok(());
        }
        if self.cards.iter().all(Option::is_none) || tracker.pools.exempts_managed_memory() {
            return Ok(());
        }
        let start = start & !(RANGE_ALIGNMENT - 1);
        self.remove_range(tracker, start);
        let untrackable = Reason::NoHostMemory.refusing(bytes);
        let total = self.bytes.checked_add(bytes).ok_or(untrackable)?;
        let key = range_key(start).ok_or(untrackable)?;
        tracker
            .add(key, CLIENT, Uuid::default(), Role::Managed { bytes })
            .map_err(|reason| reason.refusing(bytes))?;
        self.bytes = total;
        self.update_charges(&mut tracker.pools)
            .inspect_err(|_| self.remove_range(tracker, start))
    }

    /// Forgets the range that starts here, if one does.
    pub fn remove_range(&mut self, tracker: &mut Tracker, start: usize) {
        if let Some(key) = range_key(start)
            && let Some(range) = tracker.take(key)
            && let Role::Managed { bytes } = range.role
        {
            self.bytes = self.bytes.saturating_sub(bytes);
            let _ = self.update_charges(&mut tracker.pools);
        }
    }

    fn update_charges(&mut self, pools: &mut Pools) -> Result<(), Refusal> {
        for charge in self.cards.iter_mut().flatten() {
            charge.cover(pools, self.bytes)?;
        }
        Ok(())
    }
}

impl CardCharge {
    /// Raises or lowers the charge to what ranges of this total size can take from the card.
    fn cover(&mut self, pools: &mut Pools, range_bytes: u64) -> Result<(), Refusal> {
        let has_never_had_ranges = range_bytes == 0 && self.bytes == 0;
        let due = if has_never_had_ranges {
            0
        } else {
            range_bytes.saturating_add(BATCH_OVERHEAD)
        };
        if due > self.bytes {
            pools.charge(self.card, due - self.bytes)?;
        } else {
            pools.release(self.card, self.bytes - due);
        }
        self.bytes = due;
        Ok(())
    }
}

fn range_key(address: usize) -> Option<Key> {
    let handle = (address / RANGE_ALIGNMENT).try_into().ok()?;
    address
        .is_multiple_of(RANGE_ALIGNMENT)
        .then_some(Key::new(CLIENT, handle))
}
