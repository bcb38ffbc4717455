//! A pod can write anything into its ledger. Neither the agent's reader nor an account may crash on
//! it, and the same goes for a damaged limit or grant.

#![no_main]

use std::{
    ffi::CString,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    sync::LazyLock,
};

use tempfile::NamedTempFile;
use tranche_ledger::{
    Account, ELASTIC_SIZE, demand,
    grant::Grant,
    layout::{SIGNATURE, SIZE},
    limit::Limit,
    reader,
    reference_lock::{Probe, ReferenceLock, ReferenceLocks},
};

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new_in("/dev/shm").unwrap());

/// Where the header's figures, the statistics, the slots, the shared records and the members start.
const PARTS: [u64; 7] = [0, 16, 2216, 4096, 135_168, 659_456, 663_552];

/// A part, a word within it, and what to write there.
type Write<'a> = (u8, u8, &'a [u8]);

libfuzzer_sys::fuzz_target!(|input: (&[u8], Option<u32>, Vec<Write<'_>>)| {
    let (limit, cut, writes) = input;
    if let Some(grant) = Grant::parse(limit) {
        assert_eq!(Grant::parse(grant.to_string().as_bytes()), Some(grant));
    }
    if let Some(limit) = Limit::parse(limit) {
        assert_eq!(Limit::parse(limit.to_string().as_bytes()), Some(limit));
    }

    let file = FILE.as_file();
    let path = CString::new(FILE.path().as_os_str().as_bytes()).unwrap();
    file.set_len(0)
        .and_then(|()| file.set_len(ELASTIC_SIZE as u64))
        .unwrap();
    file.write_all_at(SIGNATURE, 0).unwrap();
    let mut account = Account::open(&path).unwrap();
    for (part, word, bytes) in writes {
        file.write_all_at(
            bytes,
            PARTS[usize::from(part) % PARTS.len()] + 8 * u64::from(word),
        )
        .unwrap();
    }
    if account.charge(&path, 0, 10, 100, Probe::NONE).is_ok() {
        let locks = ReferenceLocks {
            by_handle: ReferenceLock::by_handle(1, 2),
            ..ReferenceLocks::NONE
        };
        let _ = account.share(&path, 0, 10, locks, Probe::NONE);
        account.release_shared(&path, locks, Probe::NONE).unwrap();
    }
    let _ = demand::read(&path, 0);
    // Once the pool has put its figures right, the reader agrees with it.
    let seen_from_outside = reader::read(&path);
    let used = account.used(&path, 0, Probe::NONE).unwrap();
    assert!(seen_from_outside.is_none() || reader::read(&path).unwrap()[0].held == used);

    drop(account);
    file.set_len(cut.map_or(SIZE as u64, |cut| u64::from(cut) % SIZE as u64))
        .unwrap();
    assert_eq!(
        Account::open(&path).is_ok(),
        cut.is_none() && seen_from_outside.is_some()
    );
    let _ = (reader::read(&path), demand::read(&path, 0));
});
