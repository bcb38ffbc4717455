use std::{ffi::CString, fs, os::unix::ffi::OsStrExt, thread, time::Duration};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tempfile::NamedTempFile;

use super::*;
use crate::{
    Import,
    layout::slot_offset,
    reader::{self, GpuUsage},
    reference_lock::{ReferenceLock, ReferenceLocks},
};

pub fn file_of(start: &[u8], size: usize) -> (NamedTempFile, CString) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, start).unwrap();
    file.as_file().set_len(size as u64).unwrap();
    let path = CString::new(file.path().as_os_str().as_bytes()).unwrap();
    (file, path)
}

#[test]
fn a_short_or_foreign_file_is_refused() {
    for (start, size) in [(SIGNATURE, SIZE - 1), (b"tranche-ledger 2", SIZE)] {
        let (_file, path) = file_of(start, size);
        assert_eq!(Account::open(&path).err(), Some(Error::Damaged));
    }
}

#[test]
fn a_charge_outlives_its_descriptor() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let mut first = Account::open(&path).unwrap();
    first.charge(&path, 0, 60, 100, Probe::NONE).unwrap();
    std::mem::replace(&mut first.fd, Fd(1)).close();
    assert_eq!(
        Account::open(&path).unwrap().used(&path, 0, Probe::NONE),
        Ok(60)
    );
    assert_eq!(
        first.charge(&path, 0, 41, 100, Probe::NONE),
        Err(Error::OverLimit { used: 60 })
    );
}

#[test]
fn the_history_outlives_processes_and_the_dead_are_no_part_of_a_peak() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let [mut first, mut second] = [(); 2].map(|()| Account::open(&path).unwrap());
    first
        .charge(&path, 1, 3 * PEAK_STEP, u64::MAX, Probe::NONE)
        .unwrap();
    first.note_refusal(1, 7, 9);
    drop(first);
    second
        .charge(&path, 1, 3 * PEAK_STEP + 1, u64::MAX, Probe::NONE)
        .unwrap();
    second.release(1, 3 * PEAK_STEP);
    let expected = GpuUsage {
        held: 1,
        peak: 4 * PEAK_STEP,
        refusals: 1,
        last_asked: 7,
        last_held: 9,
    };
    assert_eq!(
        reader::read(&path).unwrap()[..2],
        [GpuUsage::default(), expected]
    );
}

#[test]
fn racing_charges_never_pass_the_limit() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let granted = AtomicU64::new(0);
    let race = |bytes| {
        let (mut account, mut wins) = (Account::open(&path).unwrap(), 0);
        while wins < 3000 {
            if account.charge(&path, 0, bytes, 100, Probe::NONE).is_ok() {
                assert!(granted.fetch_add(bytes, SeqCst) + bytes <= 100);
                granted.fetch_sub(bytes, SeqCst);
                account.release(0, bytes);
                wins += 1;
            }
        }
    };
    thread::scope(|threads| _ = [60, 60, 30].map(|bytes| threads.spawn(move || race(bytes))));
}

#[test]
fn a_charge_that_lands_between_a_count_and_its_turn_is_counted() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let [slow, quick] = [(); 2].map(|()| Account::open(&path).unwrap());
    let count_then_be_overtaken = || {
        let used = slow.sum(0);
        assert_eq!(quick.charge_if_plainly_fits(0, 60, 100), used == 0);
        Ok(used)
    };
    assert_eq!(
        slow.add_in_turn(0, 60, 100, count_then_be_overtaken),
        Err(Error::OverLimit { used: 60 })
    );
    assert_eq!(quick.sum(0), 60);
}

#[test]
fn a_process_that_stops_while_it_clears_a_dead_slot_holds_up_nobody() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let [mut dead, stopped, mut other] = [(); 3].map(|()| Account::open(&path).unwrap());
    dead.charge(&path, 0, 100, 100, Probe::NONE).unwrap();
    drop(dead);
    let meanwhile = || {
        assert_eq!(other.used(&path, 0, Probe::NONE), Ok(0));
        assert_eq!(other.charge(&path, 0, 100, 100, Probe::NONE), Ok(()));
        Ok(Some(Account::open(&path)?.slot))
    };
    assert_eq!(
        stopped.try_changing(slot_offset(0) as u64 + slots::CHANGING, meanwhile),
        Ok(Some(3))
    );
}

#[test]
fn a_guard_of_release_0_1_is_waited_for_and_counted() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let [older, mut newer] = [(); 2].map(|()| Account::open(&path).unwrap());
    let lock = |kind| {
        older
            .fd
            .lock(Locking::TryAsDescription, kind, MUTEX_BYTE)
            .unwrap()
    };
    // It has taken its lock, and has found that 60 fit.
    lock(Lock::Write);
    thread::scope(|threads| {
        let charge = threads.spawn(|| newer.charge(&path, 0, 60, 100, Probe::NONE));
        while older.ledger().turn.load(SeqCst) == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        older.own(0).unwrap().fetch_add(60, SeqCst);
        lock(Lock::Unlock);
        assert_eq!(charge.join().unwrap(), Err(Error::OverLimit { used: 60 }));
    });
}

#[test]
fn a_slot_that_only_a_child_keeps_locked_counts_while_the_driver_is_open() {
    let ((_file, path), (_device, device)) = (file_of(SIGNATURE, SIZE), file_of(b"", 0));
    let (_other_device, other_device) = file_of(b"", 0);
    let [driver, ours, elsewhere] =
        [&device, &device, &other_device].map(|path| Fd::open(path, true).unwrap());
    let [mut parent, mut other] = [(); 2].map(|()| Account::open(&path).unwrap());
    parent.track_driver_fd(&path, driver).unwrap();
    parent.charge(&path, 0, 60, 100, Probe::NONE).unwrap();
    // This is all of the account that a child does not inherit.
    parent.tethers = None;
    assert_eq!(other.used(&path, 0, Probe::through(ours)), Ok(60));
    driver.close();
    assert_eq!(other.used(&path, 0, Probe::through(elsewhere)), Ok(60));
    assert_eq!(other.used(&path, 0, Probe::through(ours)), Ok(0));
    assert_eq!(reader::read(&path).unwrap()[0].held, 0);
}

#[test]
fn in_a_crowd_a_query_rests_but_a_charge_is_exact() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let mut crowd: Vec<_> = (0..100).map(|_| Account::open(&path).unwrap()).collect();
    crowd
        .iter_mut()
        .for_each(|account| account.charge(&path, 0, 1, 100, Probe::NONE).unwrap());
    let mut last = crowd.pop().unwrap();
    assert_eq!(last.used(&path, 0, Probe::NONE), Ok(100));
    assert!(last.resting_since.is_some());
    crowd.pop();
    assert_eq!(last.charge(&path, 0, 1, 100, Probe::NONE), Ok(()));
    crowd.pop();
    sys::sleep(REST + 1);
    assert_eq!(last.used(&path, 0, Probe::NONE), Ok(99));
}

#[test]
fn a_query_tests_only_so_many_slots_and_the_next_carries_on() {
    const CROWD: u64 = MOST_SLOTS as u64 + 2;
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let mut crowd: Vec<_> = (0..CROWD).map(|_| Account::open(&path).unwrap()).collect();
    assert!(
        crowd
            .iter()
            .all(|account| account.charge_if_plainly_fits(0, 1, CROWD))
    );
    crowd.pop();
    assert_eq!(
        [0, 1].map(|who| crowd[who].used(&path, 0, Probe::NONE)),
        [Ok(CROWD), Ok(CROWD - 1)]
    );
}

#[test]
fn a_query_tests_few_beacons_and_the_next_carries_on() {
    const BLOCKS: u64 = 3 * MOST_BEACONS as u64;
    let ((_file, path), (_device, device)) = (file_of(SIGNATURE, SIZE), file_of(b"", 0));
    let (mut maker, holder) = (
        Account::open(&path).unwrap(),
        Fd::open(&device, true).unwrap(),
    );
    let (probe, beacon) = (Probe::through(holder), |block| {
        ReferenceLock::exported(0, block + 1)
    });
    for block in 0..BLOCKS {
        let beacons = ReferenceLocks {
            exported: beacon(block),
            ..ReferenceLocks::NONE
        };
        maker.charge(&path, 0, 1, BLOCKS, probe).unwrap();
        maker.share(&path, 0, 1, beacons, probe).unwrap();
        beacons.exported.hold(holder, 0);
        maker.release_shared(&path, beacons, probe).unwrap();
    }
    beacon(BLOCKS - 1).release(holder, 0);
    maker.ledger().next_block.store(0, SeqCst);
    let queries = [(); 3].map(|()| Account::open(&path).unwrap().used(&path, 0, probe).unwrap());
    assert_eq!(queries, [BLOCKS, BLOCKS, BLOCKS - 1]);
    beacon(BLOCKS - 2).release(holder, 0);
    assert_eq!(maker.charge(&path, 0, 2, BLOCKS, probe), Ok(()));
}

#[test]
fn another_pools_block_is_charged_once_until_its_last_importer_goes() {
    let ((_file, path), (_device, device)) = (file_of(SIGNATURE, SIZE), file_of(b"", 0));
    let [first, second] = [(); 2].map(|()| Fd::open(&device, true).unwrap());
    let probe = Probe::through(first);
    let import = |holder| Import {
        origin: ReferenceLock::exported(0, 1),
        bytes: 60,
        holder,
        holder_id: 0,
    };
    let [mut one, mut two] = [(); 2].map(|()| Account::open(&path).unwrap());
    assert_eq!(
        one.import(&path, 0, import(first), 59, probe),
        Err(Error::OverLimit { used: 0 })
    );
    assert_eq!(one.import(&path, 0, import(first), 100, probe), Ok(()));
    assert_eq!(two.import(&path, 0, import(second), 100, probe), Ok(()));
    one.end_import(&path, import(first), probe).unwrap();
    assert_eq!(
        (
            one.used(&path, 0, probe),
            reader::read(&path).unwrap()[0].held
        ),
        (Ok(60), 60)
    );
    two.end_import(&path, import(second), probe).unwrap();
    assert_eq!(
        (
            reader::read(&path).unwrap()[0].held,
            one.used(&path, 0, probe)
        ),
        (0, Ok(0))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn the_ledger_agrees_with_a_model(steps in vec((0u8..5, 0usize..4, 0usize..2, 0u64..70), 1..60)) {
        let (_file, path) = file_of(SIGNATURE, SIZE);
        let mut accounts: Vec<_> = (0..4).map(|_| Account::open(&path).unwrap()).collect();
        let mut held = [[0u64; 2]; 4];
        for (step, who, column, bytes) in steps {
            let used: u64 = held.iter().map(|slot| slot[column]).sum();
            match step {
                0 => {
                    accounts[who] = Account::open(&path).unwrap();
                    held[who] = [0; 2];
                }
                1 => {
                    let bytes = bytes.min(held[who][column]);
                    accounts[who].release(column, bytes);
                    held[who][column] -= bytes;
                }
                2 => prop_assert_eq!(accounts[who].used(&path, column, Probe::NONE), Ok(used)),
                _ => {
                    let expected = if used + bytes <= 100 { Ok(()) } else { Err(Error::OverLimit { used }) };
                    prop_assert_eq!(accounts[who].charge(&path, column, bytes, 100, Probe::NONE), expected);
                    held[who][column] += expected.map_or(0, |()| bytes);
                }
            }
        }
    }
}
