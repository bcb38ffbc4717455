//! The books' part in managed memory. Each range is an object of a client that the driver never makes.

use tranche_ledger::limit::Uuid;

use super::Books;
use crate::{
    MIB,
    objects::Key,
    report::{Refusal, Refused},
};

/// One such client for each card, counting down.
const FIRST_CLIENT: u32 = u32::MAX;
/// The driver takes memory for managed pages 64 MiB at a time, and one batch ahead.
const BATCH: u64 = 128 * MIB;
/// Each context makes one range of this size for itself, which its overhead covers.
const CONTEXT_RANGE: u64 = 2 * MIB;
/// No range starts this low, so its name is free for the batch.
const BATCH_ADDRESS: usize = 0;

fn key(client: u32, address: usize) -> Key {
    // Ranges are aligned to far more than 64 KiB, and addresses have 47 bits.
    Key { client, handle: (address >> 16).try_into().unwrap_or(1) }
}

impl Books {
    /// Notes that a context is being made under `parent`.
    pub fn note_context(&mut self, parent: Key) {
        self.context_ranges_due = self.context_ranges_due.saturating_add(1);
        let card = self.objects.get(parent).map(|object| object.card);
        if let Some(place) =
            self.context_cards.iter_mut().find(|place| place.is_none() || **place == card)
        {
            *place = card;
        }
    }

    /// Charges a range in full on every card that its pages could move to, or on none.
    pub fn add_range(&mut self, start: usize, bytes: u64) -> Result<(), Refused> {
        if bytes == CONTEXT_RANGE && self.context_ranges_due > 0 {
            self.context_ranges_due -= 1;
            return Ok(());
        }
        if self.context_cards().next().is_none() || self.pools.exempt_managed_memory() {
            return Ok(());
        }
        let added = self.context_cards().try_for_each(|(client, card)| {
            self.add_charged(key(client, start), card, bytes)?;
            match self.objects.get(key(client, BATCH_ADDRESS)) {
                Some(_) => Ok(()),
                None => self.add_charged(key(client, BATCH_ADDRESS), card, BATCH),
            }
        });
        added.inspect_err(|_| self.remove_range(start))
    }

    /// Forgets the range that starts here, if one does.
    pub fn remove_range(&mut self, start: usize) {
        for (client, _) in
            self.context_cards().filter(|_| start != BATCH_ADDRESS && start.is_multiple_of(1 << 16))
        {
            self.remove(key(client, start), u64::MAX);
        }
    }

    fn context_cards(&self) -> impl Iterator<Item = (u32, Uuid)> + use<> {
        (0..=FIRST_CLIENT).rev().zip(self.context_cards.into_iter().flatten())
    }

    fn add_charged(&mut self, key: Key, card: Uuid, bytes: u64) -> Result<(), Refused> {
        let charge = self.charge(card, bytes)?;
        let kept = self.settle(charge, key, key.client, bytes);
        kept.then_some(()).ok_or(Refused { bytes, why: Refusal::NoHostMemory })
    }
}
