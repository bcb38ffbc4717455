//! Reading a ledger from outside its pool.
//!
//! The pool's processes can write anything there, cut the file short, or hold its locks for ever.
//! So this maps nothing, waits for nothing, and reads a bounded amount.

use core::{ffi::CStr, mem::offset_of};

use crate::{
    MAX_CARDS,
    layout::{Ledger, SIGNATURE, SLOTS, slot_offset},
    sys::{Fd, Lock, Locking},
};

/// What a pool says that it holds in each column, unless its ledger is missing or damaged. Shared
/// blocks that nobody holds any more may still be counted.
pub fn held(path: &CStr) -> Option<[u64; MAX_CARDS]> {
    let fd = Fd::open(path, false).ok()?;
    let held = read(fd);
    fd.close();
    held
}

fn read(fd: Fd) -> Option<[u64; MAX_CARDS]> {
    if fd.read_at(0, &mut [0; SIGNATURE.len()]).ok()? != SIGNATURE {
        return None;
    }
    let [seen, ..] = words(fd, offset_of!(Ledger, slots_seen))?;
    let mut sums = words(fd, offset_of!(Ledger, shared_total))?;
    for offset in (0..SLOTS).zip(0..seen).map(|(slot, _)| slot_offset(slot)) {
        if fd.lock(Locking::Test, Lock::Write, offset as u64).ok()? {
            sums.iter_mut()
                .zip(words(fd, offset)?)
                .for_each(|(sum, bytes)| *sum = sum.saturating_add(bytes));
        }
    }
    Some(sums)
}

fn words(fd: Fd, offset: usize) -> Option<[u64; MAX_CARDS]> {
    let mut words = [[0; 8]; MAX_CARDS];
    let length = fd.read_at(offset, words.as_flattened_mut()).ok()?.len();
    (length == size_of_val(&words)).then(|| words.map(u64::from_le_bytes))
}
