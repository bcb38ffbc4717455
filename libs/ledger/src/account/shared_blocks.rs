//! The records of blocks that other processes can hold.
//!
//! Each step leaves the pool charged enough wherever a process is killed. What is then charged twice
//! is put right before the next refusal or query.

use core::sync::atomic::Ordering::SeqCst;

use super::{
    scan::{Scan, Usage, starting_at},
    slot::OwnSlot,
};
use crate::{
    error::Error,
    layout::{BlockRecord, Ledger, NO_CREATOR, SLOTS},
    limit::MAX_CARDS,
    reference_lock::{Probe, ReferenceLock, ReferenceLocks},
};

/// A bounded scan stops testing once it has found this many blocks held without their creators.
pub const MAX_BLOCKS_TESTED: usize = 64;

/// A ledger's records, as the owner of one slot changes them.
#[derive(Clone, Copy)]
pub struct SharedBlocks<'a> {
    slot: &'a OwnSlot,
}

impl<'a> SharedBlocks<'a> {
    pub fn new(slot: &'a OwnSlot) -> Self {
        Self { slot }
    }

    /// Moves a charge out of the slot, into a record.
    pub fn create(
        self,
        card_index: usize,
        bytes: u64,
        locks: ReferenceLocks,
        probe: Probe,
    ) -> Result<(), Error> {
        self.slot.file.excluding_older_guards(|| {
            if !self.fill_vacant_record(card_index, bytes, locks)? {
                self.scan(card_index, probe, Scan::Full)?;
                if !self.fill_vacant_record(card_index, bytes, locks)? {
                    return Err(Error::Full);
                }
            }
            self.update_totals()
        })
    }

    /// Others leave a record alone while its creator lives, so this takes no lock.
    pub fn replace_locks(self, before: ReferenceLocks, after: ReferenceLocks) {
        if let Some((_, record)) = self.find_own(before) {
            record.set_locks(after);
        }
    }

    pub fn is_own(self, locks: ReferenceLocks) -> bool {
        self.find_own(locks).is_some()
    }

    /// Ends this process's hold on a block that it created.
    pub fn release_own(self, locks: ReferenceLocks, probe: Probe) -> Result<(), Error> {
        let Some((index, record)) = self.find_own(locks) else {
            return Ok(());
        };
        record.creator.store(NO_CREATOR, SeqCst);
        if record.may_be_referenced(probe) {
            return Ok(());
        }
        self.vacate(index, record, probe)?;
        self.update_totals()
    }

    /// Clears the record with these locks, unless its block is still held.
    pub fn remove_if_unheld(self, locks: ReferenceLocks, probe: Probe) -> Result<(), Error> {
        if let Some((index, record)) = self.find(locks) {
            self.vacate(index, record, probe)?;
            self.update_totals()?;
        }
        Ok(())
    }

    pub fn any_has_lock(self, lock: ReferenceLock) -> bool {
        self.ledger()
            .filled_records()
            .any(|(_, record)| record.has_lock(lock))
    }

    /// Whether a record has these locks, and is not being cleared.
    pub fn is_recorded(self, locks: ReferenceLocks) -> Result<bool, Error> {
        let Some((index, record)) = self.find(locks) else {
            return Ok(false);
        };
        let confirm = || Ok((!record.is_vacant() && record.locks() == locks).then_some(()));
        let confirmed = self
            .slot
            .file
            .try_changing(Ledger::record_byte(index), confirm)?;
        Ok(confirmed.is_some())
    }

    /// Adds up the blocks that are held, and clears the records of the others.
    pub fn scan(self, card_index: usize, probe: Probe, scan: Scan) -> Result<Usage, Error> {
        let ledger = self.ledger();
        let mut usage = Usage::default();
        let mut orphans_held = 0;
        // Each creator is tested once, however many blocks it has.
        let mut tested_creators = [None; SLOTS];
        for (index, record) in starting_at(ledger.used_records(), &ledger.record_cursor) {
            if record.is_vacant() {
                continue;
            }
            let creator = record.creator.load(SeqCst) as usize;
            let creator_holds = match tested_creators.get_mut(creator) {
                None => false,
                Some(Some(known)) => *known,
                Some(unknown) => {
                    usage.holders += 1;
                    *unknown.insert(self.slot.may_hold_memory(creator, probe)?)
                }
            };
            if !creator_holds && (scan == Scan::Full || orphans_held < MAX_BLOCKS_TESTED) {
                if !record.may_be_referenced(probe) {
                    self.vacate(index, record, probe)?;
                    continue;
                }
                orphans_held += 1;
                if orphans_held == MAX_BLOCKS_TESTED {
                    ledger.record_cursor.store(index as u64 + 1, SeqCst);
                }
            }
            usage.bytes = usage.bytes.saturating_add(record.bytes_on(card_index));
        }
        usage.holders += orphans_held;
        self.update_totals()?;
        Ok(usage)
    }

    /// Says whether there was a vacant record.
    fn fill_vacant_record(
        self,
        card_index: usize,
        bytes: u64,
        locks: ReferenceLocks,
    ) -> Result<bool, Error> {
        let ledger = self.ledger();
        let total = ledger.shared_totals.get(card_index).ok_or(Error::Damaged)?;
        for (index, record) in ledger.records.iter().enumerate() {
            if !record.is_vacant() {
                continue;
            }
            let fill = || {
                if !record.is_vacant() {
                    return Ok(None);
                }
                total.fetch_add(bytes, SeqCst);
                ledger.records_used.fetch_max(index as u64 + 1, SeqCst);
                record
                    .card_index
                    .store(card_index.try_into().unwrap_or(0), SeqCst);
                record.creator.store(self.creator_id(), SeqCst);
                record.set_locks(locks);
                record.bytes.store(bytes, SeqCst);
                self.slot.subtract(card_index, bytes);
                Ok(Some(()))
            };
            let filled = self
                .slot
                .file
                .try_changing(Ledger::record_byte(index), fill)?;
            if filled.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Clears the record of a block that nobody holds. It tests again under the lock, because the
    /// record may have been filled anew by then.
    fn vacate(self, index: usize, record: &BlockRecord, probe: Probe) -> Result<(), Error> {
        self.slot
            .file
            .try_changing(Ledger::record_byte(index), || {
                let creator = record.creator.load(SeqCst) as usize;
                let creator_holds = creator < SLOTS && self.slot.may_hold_memory(creator, probe)?;
                if !creator_holds && !record.may_be_referenced(probe) {
                    record.bytes.store(0, SeqCst);
                }
                Ok(Some(()))
            })?;
        Ok(())
    }

    /// Brings the header's totals into line with the records. It looks again after each correction,
    /// in case that has overwritten a later one.
    fn update_totals(self) -> Result<(), Error> {
        const MAX_TRIES: usize = 8;
        let file = &self.slot.file;
        let totals = &self.ledger().shared_totals;
        for _ in 0..MAX_TRIES {
            let mut sums = [0u64; MAX_CARDS];
            for (_, record) in self.ledger().filled_records() {
                if let Some(sum) = sums.get_mut(record.card_index.load(SeqCst) as usize) {
                    *sum = sum.saturating_add(record.bytes.load(SeqCst));
                }
            }
            if totals.iter().map(|total| total.load(SeqCst)).eq(sums) {
                break;
            }
            if !file.is_excluding_older_guards() {
                return file.excluding_older_guards(|| self.update_totals());
            }
            for (total, sum) in totals.iter().zip(sums) {
                total.store(sum, SeqCst);
            }
        }
        Ok(())
    }

    fn find(self, locks: ReferenceLocks) -> Option<(usize, &'a BlockRecord)> {
        self.ledger()
            .filled_records()
            .find(|(_, record)| record.locks() == locks)
    }

    fn find_own(self, locks: ReferenceLocks) -> Option<(usize, &'a BlockRecord)> {
        self.ledger().filled_records().find(|(_, record)| {
            record.creator.load(SeqCst) == self.creator_id() && record.locks() == locks
        })
    }

    fn creator_id(self) -> u32 {
        self.slot.index.try_into().unwrap_or(NO_CREATOR)
    }

    fn ledger(self) -> &'a Ledger {
        self.slot.ledger()
    }
}
