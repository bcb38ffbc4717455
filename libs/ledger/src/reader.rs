//! Reading a ledger from outside its pool.
//!
//! The pool's processes can write anything there, cut the file short, or hold its locks for ever.
//! So this maps nothing, waits for nothing, and reads a bounded amount.

use core::{ffi::CStr, mem::offset_of};

use crate::{
    MAX_CARDS,
    layout::{History, Ledger, SIGNATURE, SLOTS, Slot, slot_offset},
    sys::{self, Fd, Lock, Locking},
};

/// Testing a lock takes longer the more locks a file has. After this many milliseconds of that, the
/// remaining slots are taken to be alive.
const EFFORT: u64 = 20;

/// What a pool says of itself on one card, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuUsage {
    /// Shared blocks that nobody holds any more may still be counted.
    pub held: u64,
    /// The most that it has held.
    pub peak: u64,
    /// How many requests have been refused for the limit.
    pub refusals: u64,
    /// The size of the last of those.
    pub last_asked: u64,
    /// What the pool held then.
    pub last_held: u64,
}

/// Each column of a ledger, unless it is missing or damaged.
pub fn read(path: &CStr) -> Option<[GpuUsage; MAX_CARDS]> {
    let fd = Fd::open(path, false).ok()?;
    let columns = read_open(fd);
    fd.close();
    columns
}

fn read_open(fd: Fd) -> Option<[GpuUsage; MAX_CARDS]> {
    let mut header = [0; offset_of!(Ledger, slots)];
    let header = fd
        .read_at(0, &mut header)
        .ok()
        .filter(|it| it.starts_with(SIGNATURE))?;
    let mut columns = [GpuUsage::default(); MAX_CARDS];
    for (at, column) in columns.iter_mut().enumerate() {
        let [held] = words(header, offset_of!(Ledger, shared_total) + 8 * at)?;
        let [peak, refusals, last_asked, last_held] = words(
            header,
            offset_of!(Ledger, history) + size_of::<History>() * at,
        )?;
        *column = GpuUsage {
            held,
            peak,
            refusals,
            last_asked,
            last_held,
        };
    }
    let ([seen], began) = (
        words(header, offset_of!(Ledger, slots_seen))?,
        sys::milliseconds(),
    );
    for offset in (0..SLOTS).zip(0..seen).map(|(slot, _)| slot_offset(slot)) {
        let slot: [_; MAX_CARDS] = words(fd.read_at(offset, &mut [0; size_of::<Slot>()]).ok()?, 0)?;
        if slot != [0; MAX_CARDS]
            && (sys::milliseconds().wrapping_sub(began) > EFFORT
                || fd.lock(Locking::Test, Lock::Write, offset as u64).ok()?)
        {
            for (column, bytes) in columns.iter_mut().zip(slot) {
                column.held = column.held.saturating_add(bytes);
            }
        }
    }
    Some(columns)
}

fn words<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u64; N]> {
    Some(
        bytes
            .get(offset..)?
            .as_chunks()
            .0
            .first_chunk()?
            .map(u64::from_le_bytes),
    )
}
