//! The records of blocks that other processes can hold.
//!
//! Each step leaves the pool charged enough wherever a process is killed. What is then charged twice
//! is put right before the next refusal or query.

use core::{ffi::CStr, sync::atomic::Ordering::SeqCst};

use super::{Account, Count, Effort, Error, MOST_BEACONS, going_round};
use crate::{
    MAX_CARDS,
    layout::{NO_MAKER, SLOTS, Shared, record_offset},
    reference_lock::{Probe, ReferenceLock, ReferenceLocks},
    sys::Fd,
};

/// One process's hold on a block that another has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Import {
    /// The beacon by which the block's maker knows it.
    pub origin: ReferenceLock,
    /// The block's size.
    pub bytes: u64,
    /// The descriptor of the control device through which it is held.
    pub holder: Fd,
    /// What tells this hold from the others of that descriptor.
    pub holder_id: u64,
}

impl Account {
    /// Moves a charge out of this account, into a record that can outlive it.
    pub fn share(
        &mut self,
        path: &CStr,
        column: usize,
        bytes: u64,
        beacons: ReferenceLocks,
        probe: Probe,
    ) -> Result<(), Error> {
        self.keep_open(path)?;
        self.excluding_older_guards(|| {
            if !self.move_to_record(column, bytes, beacons)? {
                self.count_blocks(column, probe, Effort::Full)?;
                if !self.move_to_record(column, bytes, beacons)? {
                    return Err(Error::Full);
                }
            }
            self.restate_totals()
        })
    }

    /// Gives one of this account's shared blocks a further beacon. Others leave its record alone
    /// while its maker lives, so this takes no lock.
    pub fn add_beacon(&mut self, before: ReferenceLocks, after: ReferenceLocks) {
        if let Some((_, record)) = self.own_record(before) {
            record.set_beacons(after);
        }
    }

    /// Lets go of a shared block. It stays charged for as long as others hold it.
    pub fn release_shared(
        &mut self,
        path: &CStr,
        beacons: ReferenceLocks,
        probe: Probe,
    ) -> Result<(), Error> {
        self.keep_open(path)?;
        let Some((index, record)) = self.own_record(beacons) else {
            return Ok(());
        };
        record.maker.store(NO_MAKER, SeqCst);
        if record.may_be_held(probe) {
            return Ok(());
        }
        self.vacate(index, record, probe)?;
        self.restate_totals()
    }

    /// Charges for a block that was made outside the pool: once, however many of the pool's
    /// processes hold it. Whatever the result, [`Self::end_import`] must follow.
    pub fn import(
        &mut self,
        path: &CStr,
        column: usize,
        import: Import,
        limit: u64,
        probe: Probe,
    ) -> Result<(), Error> {
        self.keep_open(path)?;
        if self
            .ledger()
            .shared_blocks()
            .any(|(_, record)| record.has(import.origin))
        {
            return Ok(());
        }
        let beacons = self.beacons_of(import);
        if beacons.by_handle.hold(import.holder, import.holder_id) && self.keeps(beacons)? {
            // The block may have had no holder a moment ago, when another process counted.
            return self.charge(path, column, 0, limit, probe);
        }
        self.charge(path, column, import.bytes, limit, probe)?;
        let shared = self.share(path, column, import.bytes, beacons, probe);
        shared.inspect_err(|_| self.release(column, import.bytes))
    }

    /// Undoes [`Self::import`].
    pub fn end_import(&mut self, path: &CStr, import: Import, probe: Probe) -> Result<(), Error> {
        let beacons = self.beacons_of(import);
        beacons.by_handle.release(import.holder, import.holder_id);
        self.keep_open(path)?;
        if self.own_record(beacons).is_some() {
            return self.release_shared(path, beacons, probe);
        }
        let mut records = self.ledger().shared_blocks();
        if let Some((index, record)) = records.find(|(_, record)| record.beacons() == beacons) {
            self.vacate(index, record, probe)?;
            self.restate_totals()?;
        }
        Ok(())
    }

    pub(super) fn orphan_blocks_of(&self, slot: usize) {
        let maker = slot.try_into().unwrap_or(NO_MAKER);
        for (_, record) in self.ledger().shared_blocks() {
            let _ = record
                .maker
                .compare_exchange(maker, NO_MAKER, SeqCst, SeqCst);
        }
    }

    pub(super) fn sum_of_blocks(&self, column: usize) -> u64 {
        let blocks = self
            .ledger()
            .records()
            .iter()
            .map(|record| record.bytes_on(column));
        blocks.fold(0, u64::saturating_add)
    }

    /// It takes the blocks that it does not test to be held.
    pub(super) fn count_blocks(
        &self,
        column: usize,
        probe: Probe,
        effort: Effort,
    ) -> Result<Count, Error> {
        let (ledger, mut count, mut lit) = (self.ledger(), Count::default(), 0);
        let mut makers = [None; SLOTS];
        for (index, record) in going_round(ledger.records(), &ledger.next_block) {
            if record.bytes.load(SeqCst) == 0 {
                continue;
            }
            let maker = record.maker.load(SeqCst) as usize;
            let maker_holds = match makers.get_mut(maker) {
                None => false,
                Some(Some(known)) => *known,
                Some(unknown) => {
                    count.holders += 1;
                    *unknown.insert(self.holds_memory(maker, probe)?)
                }
            };
            if !maker_holds && (effort == Effort::Full || lit < MOST_BEACONS) {
                if !record.may_be_held(probe) {
                    self.vacate(index, record, probe)?;
                    continue;
                }
                lit += 1;
                if lit == MOST_BEACONS {
                    ledger.next_block.store(index as u64 + 1, SeqCst);
                }
            }
            count.bytes = count.bytes.saturating_add(record.bytes_on(column));
        }
        count.holders += lit;
        self.restate_totals()?;
        Ok(count)
    }

    fn move_to_record(
        &self,
        column: usize,
        bytes: u64,
        beacons: ReferenceLocks,
    ) -> Result<bool, Error> {
        let ledger = self.ledger();
        let total = ledger.shared_total.get(column).ok_or(Error::Damaged)?;
        for (index, record) in ledger.shared.iter().enumerate() {
            let is_vacant = || record.bytes.load(SeqCst) == 0;
            let fill = || {
                total.fetch_add(bytes, SeqCst);
                ledger.shared_seen.fetch_max(index as u64 + 1, SeqCst);
                record.column.store(column.try_into().unwrap_or(0), SeqCst);
                record.maker.store(self.maker(), SeqCst);
                record.set_beacons(beacons);
                record.bytes.store(bytes, SeqCst);
                self.release(column, bytes);
            };
            if is_vacant()
                && self
                    .try_changing(record_offset(index), || Ok(is_vacant().then(fill)))?
                    .is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Clears the record of a block that nobody holds. It may have been filled anew meanwhile.
    fn vacate(&self, index: usize, record: &Shared, probe: Probe) -> Result<(), Error> {
        let clear = || {
            let maker = record.maker.load(SeqCst) as usize;
            let is_held =
                (maker < SLOTS && self.holds_memory(maker, probe)?) || record.may_be_held(probe);
            Ok((!is_held).then(|| record.bytes.store(0, SeqCst)))
        };
        self.try_changing(record_offset(index), clear).map(drop)
    }

    /// Whether a record has these beacons, and is not being cleared.
    fn keeps(&self, beacons: ReferenceLocks) -> Result<bool, Error> {
        let matches =
            |record: &Shared| record.bytes.load(SeqCst) != 0 && record.beacons() == beacons;
        let found = self
            .ledger()
            .shared_blocks()
            .find(|(_, record)| matches(record));
        let Some((index, record)) = found else {
            return Ok(false);
        };
        let kept = self.try_changing(record_offset(index), || Ok(matches(record).then_some(())));
        Ok(kept?.is_some())
    }

    /// Brings the header's totals into line with the records. It looks again after each correction,
    /// in case that has overwritten a later one.
    fn restate_totals(&self) -> Result<(), Error> {
        const MOST_TRIES: usize = 8;
        let stated = &self.ledger().shared_total;
        for _ in 0..MOST_TRIES {
            let mut totals = [0u64; MAX_CARDS];
            for (_, record) in self.ledger().shared_blocks() {
                if let Some(total) = totals.get_mut(record.column.load(SeqCst) as usize) {
                    *total = total.saturating_add(record.bytes.load(SeqCst));
                }
            }
            if stated.iter().map(|total| total.load(SeqCst)).eq(totals) {
                break;
            }
            if !self.excludes_older.get() {
                return self.excluding_older_guards(|| self.restate_totals());
            }
            stated
                .iter()
                .zip(totals)
                .for_each(|(total, sum)| total.store(sum, SeqCst));
        }
        Ok(())
    }

    /// The beacons of the record that this pool keeps for another's block.
    fn beacons_of(&self, import: Import) -> ReferenceLocks {
        let name = import.origin.0 ^ import.bytes.rotate_left(24);
        ReferenceLocks {
            by_handle: ReferenceLock::private(self.file, name),
            ..ReferenceLocks::NONE
        }
    }

    fn maker(&self) -> u32 {
        self.slot.try_into().unwrap_or(NO_MAKER)
    }

    fn own_record(&self, beacons: ReferenceLocks) -> Option<(usize, &Shared)> {
        self.ledger().shared_blocks().find(|(_, record)| {
            record.maker.load(SeqCst) == self.maker() && record.beacons() == beacons
        })
    }
}

impl Shared {
    fn bytes_on(&self, column: usize) -> u64 {
        let bytes = self.bytes.load(SeqCst);
        if self.column.load(SeqCst) as usize == column {
            bytes
        } else {
            0
        }
    }

    fn beacons(&self) -> ReferenceLocks {
        let [exported, by_handle] = self
            .beacons
            .each_ref()
            .map(|word| ReferenceLock(word.load(SeqCst)));
        ReferenceLocks {
            exported,
            by_handle,
        }
    }

    fn has(&self, beacon: ReferenceLock) -> bool {
        self.beacons
            .iter()
            .any(|word| word.load(SeqCst) == beacon.0)
    }

    fn set_beacons(&self, beacons: ReferenceLocks) {
        let [exported, by_handle] = &self.beacons;
        exported.store(beacons.exported.0, SeqCst);
        by_handle.store(beacons.by_handle.0, SeqCst);
    }

    fn may_be_held(&self, probe: Probe) -> bool {
        let ReferenceLocks {
            exported,
            by_handle,
        } = self.beacons();
        probe.may_be_held(exported) || probe.may_be_held(by_handle)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::{super::tests::file_of, *};
    use crate::{
        layout::{SIGNATURE, SIZE},
        sys::Fd,
    };

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn a_block_is_charged_once_until_its_last_holder_goes(steps in vec((0u8..5, 0usize..8), 1..50)) {
            let ((_ledger, path), (_device, device)) = (file_of(SIGNATURE, SIZE), file_of(b"", 0));
            let fd = Fd::open(&device, true).unwrap();
            let probe = Probe { fd, device: Some(fd.stat().unwrap().0) };
            let mut accounts = [(); 2].map(|()| Account::open(&path).unwrap());
            // For each block: its beacons, whether its maker holds it, and who else does.
            let mut blocks = [(ReferenceLocks::NONE, false, None::<Fd>); 8];
            for (serial, (step, i)) in (0..).zip(steps) {
                let (maker, (beacons, made, holder)) = (&mut accounts[i % 2], &mut blocks[i]);
                match step {
                    0 | 1 if !*made && holder.is_none() => {
                        *beacons = ReferenceLocks { exported: ReferenceLock::exported(0, serial), ..ReferenceLocks::NONE };
                        maker.charge(&path, 1, 1 << i, u64::MAX, probe).unwrap();
                        maker.share(&path, 1, 1 << i, *beacons, probe).unwrap();
                        beacons.exported.hold(*holder.insert(Fd::open(&device, true).unwrap()), 0);
                        *made = true;
                    }
                    2 if std::mem::take(made) => maker.release_shared(&path, *beacons, probe).unwrap(),
                    3 => _ = holder.take().map(Fd::close),
                    4 => {
                        *maker = Account::open(&path).unwrap();
                        blocks.iter_mut().skip(i % 2).step_by(2).for_each(|block| block.1 = false);
                    }
                    _ => {}
                }
                let held = (0..8).filter(|i| blocks[*i].1 || blocks[*i].2.is_some()).map(|i| 1 << i).sum();
                prop_assert_eq!(accounts[0].used(&path, 1, probe), Ok(held));
            }
            blocks.iter().filter_map(|block| block.2).chain([fd]).for_each(Fd::close);
        }
    }
}
