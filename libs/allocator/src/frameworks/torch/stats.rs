//! Counts the blocks that skip PyTorch's cache, so that its statistics can include them.

use parking_lot::{Mutex, MutexGuard};

use super::library::{DeviceStats, Stat};
use crate::config::MAX_DEVICES;

/// PyTorch counts a block up to this size as small.
const MAX_SMALL_SIZE: u64 = 1 << 20;

/// The places in one of PyTorch's arrays of statistics, as in its `StatType`.
pub const ALL: usize = 0;
const SMALL: usize = 1;
const LARGE: usize = 2;

/// The number and the bytes of one device's direct blocks: all, small and large.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    blocks: [Stat; 3],
    bytes: [Stat; 3],
}

/// A device has none until its first direct block.
static COUNTERS: [Mutex<Option<Counters>>; MAX_DEVICES] = [const { Mutex::new(None) }; MAX_DEVICES];

impl Counters {
    pub fn of_device(device: i8) -> Option<Self> {
        *lock(device.into())?
    }

    /// Adds these to the figures of PyTorch's own cache.
    pub fn add_to(&self, stats: &mut DeviceStats) {
        let pairs = [
            (&mut stats.allocation, self.blocks),
            (&mut stats.active, self.blocks),
            (&mut stats.allocated_bytes, self.bytes),
            (&mut stats.active_bytes, self.bytes),
            (&mut stats.requested_bytes, self.bytes),
        ];
        for (theirs, ours) in pairs {
            for (theirs, ours) in theirs.iter_mut().zip(ours) {
                theirs.current += ours.current;
                theirs.peak += ours.peak;
                theirs.allocated += ours.allocated;
                theirs.freed += ours.freed;
            }
        }
    }
}

pub fn count_alloc(device: i32, size: u64) {
    count(device, size, |stat, amount| {
        stat.current += amount;
        stat.peak = stat.peak.max(stat.current);
        stat.allocated += amount;
    });
}

pub fn count_free(device: i32, size: u64) {
    count(device, size, |stat, amount| {
        stat.current -= amount;
        stat.freed += amount;
    });
}

pub fn reset_peaks(device: i8) {
    change_all(device, |stat| stat.peak = stat.current);
}

pub fn reset_totals(device: i8) {
    change_all(device, |stat| {
        stat.allocated = 0;
        stat.freed = 0;
    });
}

fn lock(device: i32) -> Option<MutexGuard<'static, Option<Counters>>> {
    Some(COUNTERS.get(usize::try_from(device).ok()?)?.lock())
}

fn count(device: i32, size: u64, change: impl Fn(&mut Stat, i64)) {
    let Some(mut counters) = lock(device) else {
        return;
    };
    let Counters { blocks, bytes } = counters.get_or_insert_default();
    let by_size = if size <= MAX_SMALL_SIZE { SMALL } else { LARGE };
    for place in [ALL, by_size] {
        change(&mut blocks[place], 1);
        change(&mut bytes[place], size.cast_signed());
    }
}

fn change_all(device: i8, change: fn(&mut Stat)) {
    if let Some(mut counters) = lock(device.into())
        && let Some(Counters { blocks, bytes }) = &mut *counters
    {
        blocks.iter_mut().chain(bytes).for_each(change);
    }
}
