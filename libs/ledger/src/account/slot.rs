//! The slot that this process owns, and the scan of all slots.

use core::{
    ffi::CStr,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use tranche_sys::Fd;

use super::{
    liveness::{LivenessLocks, SlotByte, owner_may_hold_memory},
    scan::{Scan, Usage, starting_at},
};
use crate::{
    error::Error,
    file::LedgerFile,
    layout::{Ledger, SLOTS},
    reference_lock::Probe,
};

/// A bounded scan stops testing once it has found this many owners alive.
pub const MAX_SLOTS_TESTED: usize = 256;

/// An open ledger, in which this process owns one slot.
pub struct OwnSlot {
    pub file: LedgerFile,
    pub index: usize,
    pub liveness: Option<LivenessLocks>,
}

impl OwnSlot {
    /// Takes the first free slot in the ledger at `path`.
    pub fn claim(path: &CStr) -> Result<Self, Error> {
        let file = LedgerFile::open(path)?;
        let index = file.excluding_older_guards(|| claim_free_slot(&file))?;
        let liveness = LivenessLocks::new(path, file.id(), index);
        Ok(Self {
            file,
            index,
            liveness,
        })
    }

    pub fn ledger(&self) -> &Ledger {
        self.file.ledger()
    }

    /// What this process holds on a card. No other process writes it.
    pub fn figure(&self, card_index: usize) -> Option<&AtomicU64> {
        self.ledger().slots.get(self.index)?.get(card_index)
    }

    pub fn subtract(&self, card_index: usize, bytes: u64) {
        if let Some(figure) = self.figure(card_index) {
            figure.store(figure.load(SeqCst).saturating_sub(bytes), SeqCst);
        }
    }

    pub fn track_driver_fd(&mut self, driver: Fd) -> Result<(), Error> {
        match &mut self.liveness {
            Some(liveness) => liveness.track_driver_fd(&self.file, driver),
            None => Ok(()),
        }
    }

    /// Whether the driver may still keep the memory of a slot's owner, which may be this process.
    pub fn may_hold_memory(&self, slot: usize, probe: Probe) -> Result<bool, Error> {
        Ok(slot == self.index || owner_may_hold_memory(&self.file, slot, probe)?)
    }

    /// Adds up the slots of living owners, and clears those of dead ones.
    pub fn scan_slots(&self, card_index: usize, probe: Probe, scan: Scan) -> Result<Usage, Error> {
        let ledger = self.ledger();
        let mut usage = Usage::default();
        for (slot, figures) in starting_at(ledger.used_slots(), &ledger.slot_cursor) {
            let bytes = figures
                .get(card_index)
                .map_or(0, |figure| figure.load(SeqCst));
            if bytes == 0 {
                continue;
            }
            let is_tested = scan == Scan::Full || usage.holders < MAX_SLOTS_TESTED;
            if is_tested && !self.may_hold_memory(slot, probe)? {
                self.clear_if_dead(slot, probe)?;
                continue;
            }
            usage.bytes = usage.bytes.saturating_add(bytes);
            usage.holders += 1;
            if usage.holders == MAX_SLOTS_TESTED {
                ledger.slot_cursor.store(slot as u64 + 1, SeqCst);
            }
        }
        Ok(usage)
    }

    /// Tests again under the lock, because the slot may have a new owner by then.
    fn clear_if_dead(&self, slot: usize, probe: Probe) -> Result<(), Error> {
        self.file.try_changing(SlotByte::Changing.of(slot), || {
            if !self.may_hold_memory(slot, probe)? {
                self.ledger().clear_slot(slot);
            }
            Ok(Some(()))
        })?;
        Ok(())
    }
}

fn claim_free_slot(file: &LedgerFile) -> Result<usize, Error> {
    for slot in 0..SLOTS {
        let owned = SlotByte::Owned.of(slot);
        if file.is_locked(owned)? {
            continue;
        }
        let claim = || {
            if file.is_locked(owned)? {
                return Ok(None);
            }
            // This comes first, so that the last owner's figures never look alive.
            file.ledger().clear_slot(slot);
            file.try_lock(owned)?;
            file.ledger().slots_used.fetch_max(slot as u64 + 1, SeqCst);
            Ok(Some(slot))
        };
        if let Some(slot) = file.try_changing(SlotByte::Changing.of(slot), claim)? {
            return Ok(slot);
        }
    }
    Err(Error::Full)
}
