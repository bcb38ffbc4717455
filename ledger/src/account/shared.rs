//! The records of blocks that other processes can hold.
//!
//! Each step leaves the pool charged enough wherever a process is killed. What is then charged twice
//! is put right before the next refusal or query.

use core::{
    ffi::CStr,
    sync::atomic::Ordering::{Relaxed, Release},
};

use super::{Account, Error};
use crate::{
    MAX_CARDS,
    beacon::{Beacon, Beacons, Lookout},
    layout::{NO_MAKER, SLOTS, Shared, slot_offset},
    sys::{Lock, Locking},
};

impl Account {
    /// Moves a charge out of this account, into a record that can outlive it.
    pub fn share(
        &mut self,
        path: &CStr,
        column: usize,
        bytes: u64,
        beacons: Beacons,
        lookout: Lookout,
    ) -> Result<(), Error> {
        self.keep_open(path)?;
        self.exclusively(|account| {
            let ledger = account.ledger();
            let vacant =
                || (1..).zip(&ledger.shared).find(|(_, record)| record.bytes.load(Relaxed) == 0);
            if vacant().is_none() {
                account.clear_dead_blocks(lookout)?;
            }
            let (count, record) = vacant().ok_or(Error::Crowded)?;
            ledger.shared_total.get(column).ok_or(Error::Damaged)?.fetch_add(bytes, Relaxed);
            ledger.shared_seen.fetch_max(count, Relaxed);
            record.column.store(column.try_into().unwrap_or(0), Relaxed);
            record.maker.store(account.maker(), Relaxed);
            record.set_beacons(beacons);
            record.bytes.store(bytes, Release);
            Ok(())
        })?;
        self.release(column, bytes);
        Ok(())
    }

    /// Gives one of this account's shared blocks a further beacon. Others leave its record alone
    /// while its maker lives, so this takes no lock.
    pub fn add_beacon(&mut self, before: Beacons, after: Beacons) {
        if let Some(record) = self.own_record(before) {
            record.set_beacons(after);
        }
    }

    /// Lets go of a shared block. It stays charged for as long as others hold it.
    pub fn let_go(&mut self, path: &CStr, beacons: Beacons, lookout: Lookout) -> Result<(), Error> {
        self.keep_open(path)?;
        self.exclusively(|account| {
            let Some(record) = account.own_record(beacons) else { return Ok(()) };
            record.maker.store(NO_MAKER, Relaxed);
            if !record.may_be_held(lookout) {
                let bytes = record.bytes.swap(0, Relaxed);
                if let Some(total) =
                    account.ledger().shared_total.get(record.column.load(Relaxed) as usize)
                {
                    total.store(total.load(Relaxed).saturating_sub(bytes), Release);
                }
            }
            Ok(())
        })
    }

    pub(super) fn orphan_blocks_of(&self, slot: usize) {
        let records = self
            .ledger()
            .shared_blocks()
            .filter(|record| record.maker.load(Relaxed) as usize == slot);
        records.for_each(|record| record.maker.store(NO_MAKER, Relaxed));
    }

    pub(super) fn clear_dead_blocks(&self, lookout: Lookout) -> Result<(), Error> {
        let mut totals = [0u64; MAX_CARDS];
        let mut alive = [None; SLOTS];
        for record in self.ledger().shared_blocks() {
            let maker = record.maker.load(Relaxed) as usize;
            let maker_holds = match alive.get_mut(maker) {
                None => false,
                Some(_) if maker == self.slot => true,
                Some(Some(known)) => *known,
                Some(unknown) => *unknown.insert(self.fd.lock(
                    Locking::Test,
                    Lock::Write,
                    slot_offset(maker) as u64,
                )?),
            };
            if !maker_holds && !record.may_be_held(lookout) {
                record.bytes.store(0, Relaxed);
            } else if let Some(total) = totals.get_mut(record.column.load(Relaxed) as usize) {
                *total = total.saturating_add(record.bytes.load(Relaxed));
            }
        }
        self.ledger()
            .shared_total
            .iter()
            .zip(totals)
            .for_each(|(total, sum)| total.store(sum, Release));
        Ok(())
    }

    fn maker(&self) -> u32 {
        self.slot.try_into().unwrap_or(NO_MAKER)
    }

    fn own_record(&self, beacons: Beacons) -> Option<&Shared> {
        self.ledger().shared_blocks().find(|record| {
            record.maker.load(Relaxed) == self.maker() && record.beacons() == beacons
        })
    }
}

impl Shared {
    fn beacons(&self) -> Beacons {
        let [exported, by_handle] = &self.beacons;
        Beacons {
            exported: Beacon(exported.load(Relaxed)),
            by_handle: Beacon(by_handle.load(Relaxed)),
        }
    }

    fn set_beacons(&self, beacons: Beacons) {
        let [exported, by_handle] = &self.beacons;
        exported.store(beacons.exported.0, Relaxed);
        by_handle.store(beacons.by_handle.0, Relaxed);
    }

    fn may_be_held(&self, lookout: Lookout) -> bool {
        let Beacons { exported, by_handle } = self.beacons();
        lookout.may_be_lit(exported) || lookout.may_be_lit(by_handle)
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
            let lookout = Lookout { fd, device: Some(fd.stat().unwrap().0) };
            let mut accounts = [(); 2].map(|()| Account::open(&path).unwrap());
            // For each block: its beacons, whether its maker holds it, and who else does.
            let mut blocks = [(Beacons::NONE, false, None::<Fd>); 8];
            for (serial, (step, i)) in (0..).zip(steps) {
                let (maker, (beacons, made, holder)) = (&mut accounts[i % 2], &mut blocks[i]);
                match step {
                    0 | 1 if !*made && holder.is_none() => {
                        *beacons = Beacons { exported: Beacon::exported(0, serial), ..Beacons::NONE };
                        maker.charge(&path, 1, 1 << i, u64::MAX, lookout).unwrap();
                        maker.share(&path, 1, 1 << i, *beacons, lookout).unwrap();
                        beacons.exported.light(*holder.insert(Fd::open(&device, true).unwrap()), 0);
                        *made = true;
                    }
                    2 if std::mem::take(made) => maker.let_go(&path, *beacons, lookout).unwrap(),
                    3 => _ = holder.take().map(Fd::close),
                    4 => {
                        *maker = Account::open(&path).unwrap();
                        blocks.iter_mut().skip(i % 2).step_by(2).for_each(|block| block.1 = false);
                    }
                    _ => {}
                }
                let held = (0..8).filter(|i| blocks[*i].1 || blocks[*i].2.is_some()).map(|i| 1 << i).sum();
                prop_assert_eq!(accounts[0].used(&path, 1, lookout), Ok(held));
            }
            blocks.iter().filter_map(|block| block.2).chain([fd]).for_each(Fd::close);
        }
    }
}
