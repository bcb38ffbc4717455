//! The books' part in managed memory. It is charged in full on every card that its pages could move
//! to, which is every card on which the process has made a context, before or since.

use tranche_ledger::{MAX_CARDS, limit::Uuid};

use super::ProcessState;
use crate::{
    MIB,
    objects::{Key, Object, Role},
    report::{Refusal, Refused},
};

/// Each range is an object of this client, which the driver never makes.
const CLIENT: u32 = u32::MAX;
/// The driver takes memory for managed pages 64 MiB at a time, and one batch ahead. It keeps that.
const BATCH: u64 = 128 * MIB;
/// Each context makes one range of this size for itself, which its overhead covers.
const CONTEXT_RANGE: u64 = 2 * MIB;

pub struct Managed {
    /// The cards that have had a context, and what each has been charged.
    cards: [Option<(Uuid, u64)>; MAX_CARDS],
    /// The sum of the ranges.
    bytes: u64,
    /// How many new contexts have yet to make their own range.
    context_ranges_due: u32,
}

impl Managed {
    pub const fn new() -> Self {
        Self {
            cards: [None; MAX_CARDS],
            bytes: 0,
            context_ranges_due: 0,
        }
    }

    pub fn start_in_child(&mut self) {
        self.bytes = 0;
        self.cards
            .iter_mut()
            .flatten()
            .for_each(|(_, charged)| *charged = 0);
    }
}

fn key(address: usize) -> Option<Key> {
    // Ranges are aligned to far more than 64 KiB, and addresses have 47 bits.
    let handle = (address >> 16).try_into().ok()?;
    address.is_multiple_of(1 << 16).then_some(Key {
        client: CLIENT,
        handle,
    })
}

impl ProcessState {
    /// Notes a context that has been made under `parent`, unless the ranges do not fit its card.
    pub fn add_context(&mut self, parent: Key) -> Result<(), Refused> {
        if let Some(Object { card, .. }) = self.objects.get(parent)
            && !self
                .managed
                .cards
                .iter()
                .flatten()
                .any(|(known, _)| *known == card)
        {
            let charged = self.charge_for_ranges(card, 0)?;
            if let Some(place) = self.managed.cards.iter_mut().find(|place| place.is_none()) {
                *place = Some((card, charged));
            }
        }
        self.managed.context_ranges_due = self.managed.context_ranges_due.saturating_add(1);
        self.note_context(parent);
        Ok(())
    }

    /// Charges a range on every card, or on none.
    pub fn add_range(&mut self, start: usize, bytes: u64) -> Result<(), Refused> {
        if bytes == CONTEXT_RANGE && self.managed.context_ranges_due > 0 {
            self.managed.context_ranges_due -= 1;
            return Ok(());
        }
        if self.managed.cards.iter().all(Option::is_none) || self.pools.exempt_managed_memory() {
            return Ok(());
        }
        let start = start & !0xFFFF;
        self.remove_range(start);
        let role = Role::Managed { bytes };
        let total = self.managed.bytes.checked_add(bytes);
        self.managed.bytes = total
            .filter(|_| key(start).is_some_and(|key| self.add(key, CLIENT, Uuid::default(), role)))
            .ok_or(Refused {
                bytes,
                why: Refusal::NoHostMemory,
            })?;
        self.charge_every_card()
            .inspect_err(|_| self.remove_range(start))
    }

    /// Forgets the range that starts here, if one does.
    pub fn remove_range(&mut self, start: usize) {
        if let Some(Object {
            role: Role::Managed { bytes },
            ..
        }) = key(start).and_then(|key| self.objects.remove(key))
        {
            self.managed.bytes = self.managed.bytes.saturating_sub(bytes);
            let _ = self.charge_every_card();
        }
    }

    fn charge_every_card(&mut self) -> Result<(), Refused> {
        for (index, place) in self.managed.cards.into_iter().enumerate() {
            if let Some((card, before)) = place {
                let charged = self.charge_for_ranges(card, before)?;
                if let Some(place) = self.managed.cards.get_mut(index) {
                    *place = Some((card, charged));
                }
            }
        }
        Ok(())
    }

    /// Brings a card's charge into line with the ranges, and gives the new figure.
    fn charge_for_ranges(&mut self, card: Uuid, before: u64) -> Result<u64, Refused> {
        let due = match (self.managed.bytes, before) {
            (0, 0) => 0,
            (bytes, _) => bytes.saturating_add(BATCH),
        };
        if due > before {
            self.charge(card, due - before).map(drop)?;
        } else {
            self.pools.release(card, before - due);
        }
        Ok(due)
    }
}
