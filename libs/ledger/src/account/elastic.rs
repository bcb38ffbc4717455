//! What an account in an elastic pool can do besides.

use core::{ffi::CStr, sync::atomic::Ordering::SeqCst};

use tranche_sys as sys;

use super::{charges::Account, liveness::SlotByte};
use crate::{
    error::Error,
    layout::SIZE,
    members::{ELASTIC_SIZE, Member, Members},
    reference_lock::Probe,
};

impl Account {
    /// Takes this account's entry among the pool's members. Call it once.
    pub fn join(&self) -> Result<Member, Error> {
        let fd = self.slot.file.fd;
        if fd.stat()?.size < ELASTIC_SIZE as u64 {
            return Err(Error::Damaged);
        }
        let start = sys::map_shared(fd, ELASTIC_SIZE)?;
        // SAFETY: the members lie within the mapping, at a page's start, and it is never unmapped.
        // They hold only atomics, for which any bits are valid.
        let members = unsafe { start.add(SIZE).cast::<Members>().as_ref() };
        Member::new(members, self.slot.index).ok_or(Error::Damaged)
    }

    /// What this process has charged on a card, apart from shared blocks.
    pub fn own_charge(&self, card_index: usize) -> u64 {
        let figure = self.slot.figure(card_index);
        figure.map_or(0, |figure| figure.load(SeqCst))
    }

    /// What the pool's living processes have moved from a card to host memory.
    pub fn parked(&self, member: Member, card_index: usize) -> u64 {
        let slots = self.ledger().used_slots().iter().zip(member.entries());
        let mut total = 0u64;
        for (slot, (figures, entry)) in slots.enumerate() {
            if let Some((held, parked)) = figures.get(card_index).zip(entry.parked.get(card_index))
                && let away @ 1.. = parked.load(SeqCst).saturating_sub(held.load(SeqCst))
                && self.slot.file.is_locked(SlotByte::Alive.of(slot)) != Ok(false)
            {
                total = total.saturating_add(away);
            }
        }
        total
    }

    /// Whether the pool holds memory that is shared between processes.
    pub fn has_shared_blocks(&mut self, path: &CStr, probe: Probe) -> bool {
        let first = self.ledger().filled_records().next();
        let Some(card_index) = first.map(|(_, record)| record.card_index.load(SeqCst)) else {
            return false;
        };
        // This clears away the blocks that nobody holds any more.
        let _ = self.used(path, card_index as usize, probe);
        self.ledger().filled_records().next().is_some()
    }
}
