use std::{
    ffi::CString,
    fs,
    os::unix::ffi::OsStrExt,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tempfile::NamedTempFile;
use tranche_sys::{self as sys, Access, Fd};

use super::{
    charges::{Account, Import, SCAN_BACKOFF_MS},
    liveness::SlotByte,
    shared_blocks::MAX_BLOCKS_TESTED,
    slot::MAX_SLOTS_TESTED,
};
use crate::{
    error::Error,
    layout::{MUTEX_BYTE, PEAK_STEP, SIGNATURE, SIZE},
    reader::{self, GpuUsage},
    reference_lock::{Probe, ReferenceLock, ReferenceLocks},
};

fn file_of(start: &[u8], size: usize) -> (NamedTempFile, CString) {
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
    std::mem::replace(&mut first.slot.file.fd, Fd(1)).close();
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
fn statistics_outlive_processes_and_a_peak_leaves_out_dead_ones() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let [mut first, mut second] = [(); 2].map(|()| Account::open(&path).unwrap());
    first
        .charge(&path, 1, 3 * PEAK_STEP, u64::MAX, Probe::NONE)
        .unwrap();
    first.record_refusal(1, 7, 9);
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
        let mut account = Account::open(&path).unwrap();
        let mut wins = 0;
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
fn a_charge_that_lands_between_a_count_and_its_commit_is_counted() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let [slow, quick] = [(); 2].map(|()| Account::open(&path).unwrap());
    let count_then_be_overtaken = || {
        let used = slow.slot.ledger().upper_bound(0);
        assert_eq!(quick.try_charge_without_scan(0, 60, 100), used == 0);
        Ok(used)
    };
    assert_eq!(
        slow.add_in_sequence(0, 60, 100, count_then_be_overtaken),
        Err(Error::OverLimit { used: 60 })
    );
    assert_eq!(quick.slot.ledger().upper_bound(0), 60);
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
        Ok(Some(Account::open(&path)?.slot.index))
    };
    assert_eq!(
        stopped
            .slot
            .file
            .try_changing(SlotByte::Changing.of(0), meanwhile),
        Ok(Some(3))
    );
}

#[test]
fn a_guard_of_release_0_1_is_waited_for_and_counted() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let [older, mut newer] = [(); 2].map(|()| Account::open(&path).unwrap());
    // It has taken its lock, and has found that 60 fit.
    older.slot.file.try_lock(MUTEX_BYTE).unwrap();
    thread::scope(|threads| {
        let charge = threads.spawn(|| newer.charge(&path, 0, 60, 100, Probe::NONE));
        while older.slot.ledger().charge_sequence.load(SeqCst) == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        older.slot.figure(0).unwrap().fetch_add(60, SeqCst);
        older.slot.file.unlock(MUTEX_BYTE).unwrap();
        assert_eq!(charge.join().unwrap(), Err(Error::OverLimit { used: 60 }));
    });
}

#[test]
fn a_slot_that_only_a_child_keeps_locked_counts_while_the_driver_is_open() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let (_device, device) = file_of(b"", 0);
    let (_other_device, other_device) = file_of(b"", 0);
    let [driver, ours, elsewhere] =
        [&device, &device, &other_device].map(|path| Fd::open(path, Access::ReadWrite).unwrap());
    let [mut parent, mut other] = [(); 2].map(|()| Account::open(&path).unwrap());
    parent.track_driver_fd(&path, driver).unwrap();
    parent.charge(&path, 0, 60, 100, Probe::NONE).unwrap();
    // This is all of the account that a child does not inherit.
    parent.slot.liveness = None;
    assert_eq!(other.used(&path, 0, Probe::through(ours)), Ok(60));
    driver.close();
    assert_eq!(other.used(&path, 0, Probe::through(elsewhere)), Ok(60));
    assert_eq!(other.used(&path, 0, Probe::through(ours)), Ok(0));
    assert_eq!(reader::read(&path).unwrap()[0].held, 0);
}

#[test]
fn with_many_processes_queries_back_off_but_a_charge_is_exact() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let mut accounts: Vec<_> = (0..100).map(|_| Account::open(&path).unwrap()).collect();
    for account in &mut accounts {
        account.charge(&path, 0, 1, 100, Probe::NONE).unwrap();
    }
    let mut last = accounts.pop().unwrap();
    assert_eq!(last.used(&path, 0, Probe::NONE), Ok(100));
    assert!(last.backoff_since.is_some());
    accounts.pop();
    assert_eq!(last.charge(&path, 0, 1, 100, Probe::NONE), Ok(()));
    accounts.pop();
    sys::sleep_ms(SCAN_BACKOFF_MS + 1);
    assert_eq!(last.used(&path, 0, Probe::NONE), Ok(99));
}

#[test]
fn a_query_tests_only_so_many_slots_and_the_next_carries_on() {
    const PROCESSES: u64 = MAX_SLOTS_TESTED as u64 + 2;
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let mut accounts: Vec<_> = (0..PROCESSES)
        .map(|_| Account::open(&path).unwrap())
        .collect();
    assert!(
        accounts
            .iter()
            .all(|account| account.try_charge_without_scan(0, 1, PROCESSES))
    );
    accounts.pop();
    assert_eq!(
        [0, 1].map(|who| accounts[who].used(&path, 0, Probe::NONE)),
        [Ok(PROCESSES), Ok(PROCESSES - 1)]
    );
}

#[test]
fn a_query_tests_few_locks_and_the_next_carries_on() {
    const BLOCKS: u64 = 3 * MAX_BLOCKS_TESTED as u64;
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let (_device, device) = file_of(b"", 0);
    let mut creator = Account::open(&path).unwrap();
    let holder = Fd::open(&device, Access::ReadWrite).unwrap();
    let probe = Probe::through(holder);
    let lock = |block| ReferenceLock::exported(0, block + 1);
    for block in 0..BLOCKS {
        let locks = ReferenceLocks {
            exported: lock(block),
            ..ReferenceLocks::NONE
        };
        creator.charge(&path, 0, 1, BLOCKS, probe).unwrap();
        creator.share(&path, 0, 1, locks, probe).unwrap();
        locks.exported.hold(holder, 0);
        creator.release_shared(&path, locks, probe).unwrap();
    }
    lock(BLOCKS - 1).release(holder, 0);
    creator.slot.ledger().record_cursor.store(0, SeqCst);
    let queries = [(); 3].map(|()| Account::open(&path).unwrap().used(&path, 0, probe).unwrap());
    assert_eq!(queries, [BLOCKS, BLOCKS, BLOCKS - 1]);
    lock(BLOCKS - 2).release(holder, 0);
    assert_eq!(creator.charge(&path, 0, 2, BLOCKS, probe), Ok(()));
}

#[test]
fn another_pools_block_is_charged_once_until_its_last_importer_goes() {
    let (_file, path) = file_of(SIGNATURE, SIZE);
    let (_device, device) = file_of(b"", 0);
    let [first, second] = [(); 2].map(|()| Fd::open(&device, Access::ReadWrite).unwrap());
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
        for (step, who, card_index, bytes) in steps {
            let used: u64 = held.iter().map(|slot| slot[card_index]).sum();
            match step {
                0 => {
                    accounts[who] = Account::open(&path).unwrap();
                    held[who] = [0; 2];
                }
                1 => {
                    let bytes = bytes.min(held[who][card_index]);
                    accounts[who].release(card_index, bytes);
                    held[who][card_index] -= bytes;
                }
                2 => prop_assert_eq!(accounts[who].used(&path, card_index, Probe::NONE), Ok(used)),
                _ => {
                    let expected = if used + bytes <= 100 { Ok(()) } else { Err(Error::OverLimit { used }) };
                    prop_assert_eq!(accounts[who].charge(&path, card_index, bytes, 100, Probe::NONE), expected);
                    held[who][card_index] += expected.map_or(0, |()| bytes);
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn a_block_is_charged_once_until_its_last_holder_goes(steps in vec((0u8..5, 0usize..8), 1..50)) {
        let (_file, path) = file_of(SIGNATURE, SIZE);
        let (_device, device) = file_of(b"", 0);
        let fd = Fd::open(&device, Access::ReadWrite).unwrap();
        let probe = Probe::through(fd);
        let mut accounts = [(); 2].map(|()| Account::open(&path).unwrap());
        // For each block: its locks, whether its creator holds it, and who else does.
        let mut blocks = [(ReferenceLocks::NONE, false, None::<Fd>); 8];
        for (serial, (step, i)) in (0..).zip(steps) {
            let creator = &mut accounts[i % 2];
            let (locks, made, holder) = &mut blocks[i];
            match step {
                0 | 1 if !*made && holder.is_none() => {
                    *locks = ReferenceLocks { exported: ReferenceLock::exported(0, serial), ..ReferenceLocks::NONE };
                    creator.charge(&path, 1, 1 << i, u64::MAX, probe).unwrap();
                    creator.share(&path, 1, 1 << i, *locks, probe).unwrap();
                    locks.exported.hold(*holder.insert(Fd::open(&device, Access::ReadWrite).unwrap()), 0);
                    *made = true;
                }
                2 if std::mem::take(made) => creator.release_shared(&path, *locks, probe).unwrap(),
                3 => _ = holder.take().map(Fd::close),
                4 => {
                    *creator = Account::open(&path).unwrap();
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
