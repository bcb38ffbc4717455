//! Counts the blocks that skip PyTorch's cache, so that its statistics can include them.
//!
//! A peak is that of the sum of both kinds of block. The cache's part can rise only in a call that
//! passes through us, so its figures are read then, and otherwise only if a peak may be near.

use parking_lot::{Mutex, MutexGuard};
use tranche_heap::Usage;

use super::{
    device_stats::{ALL, CacheStats, Field, LARGE, Layout, SMALL, StatArray},
    library::{Library, RawStats},
};
use crate::{config::MAX_DEVICES, holder::Holder};

/// PyTorch counts a block up to this size as small.
const MAX_SMALL_SIZE: u64 = 1 << 20;

/// What is counted: blocks, their bytes, and the bytes that were asked for.
const COUNTED: [Field; 3] = [
    Field::Allocation,
    Field::AllocatedBytes,
    Field::RequestedBytes,
];

/// One direct block.
#[derive(Clone, Copy)]
pub struct Block {
    pub device: i8,
    pub size: u64,
    pub requested: u64,
}

/// One device's figures, in the order of [`COUNTED`].
#[derive(Clone, Copy, Default)]
struct Counters {
    /// Of the direct blocks, but for the peaks, which are of both kinds.
    direct: [StatArray; 3],
    /// What the cache had when it was last read. It has no more than that now.
    cache: [[i64; 3]; 3],
}

static COUNTERS: [Mutex<Option<Counters>>; MAX_DEVICES] = [const { Mutex::new(None) }; MAX_DEVICES];

impl Counters {
    fn raise_peaks(&mut self) {
        let direct = self.direct.as_flattened_mut().iter_mut();
        for (stat, cache) in direct.zip(self.cache.as_flattened()) {
            stat.peak = stat.peak.max(stat.current + cache);
        }
    }

    /// Adds a block, or with a `sign` of -1 takes it away. Returns whether a peak may have risen.
    fn count(&mut self, block: Block, sign: i64) -> bool {
        let by_size = if block.size <= MAX_SMALL_SIZE {
            SMALL
        } else {
            LARGE
        };
        let amounts = [1, block.size.cast_signed(), block.requested.cast_signed()];
        let mut is_near_peak = false;
        for ((stats, cache), amount) in self.direct.iter_mut().zip(self.cache).zip(amounts) {
            for place in [ALL, by_size] {
                let stat = &mut stats[place];
                stat.current += sign * amount;
                if sign > 0 {
                    stat.allocated += amount;
                } else {
                    stat.freed += amount;
                }
                is_near_peak |= stat.current + cache[place] > stat.peak;
            }
        }
        is_near_peak
    }
}

pub fn count_alloc(torch: &Library, layout: Layout, block: Block) {
    let Some(mut slot) = lock(block.device) else {
        return;
    };
    let is_first = slot.is_none();
    let counters = slot.get_or_insert_default();
    if !counters.count(block, 1) {
        return;
    }
    if !is_first && counters.cache[0][ALL] == 0 {
        return counters.raise_peaks();
    }
    drop(slot);
    read_cache(torch, layout, block.device);
}

pub fn count_free(block: Block) {
    change(block.device, |counters| _ = counters.count(block, -1));
}

/// Call this whenever the cache may have grown. It does nothing before a device's first direct block.
pub fn read_cache(torch: &Library, layout: Layout, device: i8) {
    if lock(device).is_none_or(|slot| slot.is_none()) {
        return;
    }
    let mut stats = CacheStats::read(torch, device);
    let cache = COUNTED.map(|field| stats.get(layout, field).map(|stat| stat.current));
    // SAFETY: a layout is only ever given out once it has been tried.
    unsafe { stats.destroy(torch, layout) };
    change(device, |counters| {
        counters.cache = cache;
        counters.raise_peaks();
    });
}

/// Call [`read_cache`] after this.
pub fn reset_peaks(device: i8) {
    change(device, |counters| {
        for stat in counters.direct.as_flattened_mut() {
            stat.peak = 0;
        }
    });
}

pub fn reset_totals(device: i8) {
    change(device, |counters| {
        for stat in counters.direct.as_flattened_mut() {
            stat.allocated = 0;
            stat.freed = 0;
        }
    });
}

/// Adds a device's direct blocks to the figures of PyTorch's own cache.
///
/// # Safety
///
/// `stats` must point to those figures, with this layout.
pub unsafe fn add_to(stats: *mut RawStats, layout: Layout, device: i8, heap: &Usage) {
    let Some([blocks, bytes, requested]) =
        lock(device).and_then(|slot| Some(slot.as_ref()?.direct))
    else {
        return;
    };
    for (field, ours) in [
        (Field::Allocation, blocks),
        (Field::Active, blocks),
        (Field::AllocatedBytes, bytes),
        (Field::ActiveBytes, bytes),
        (Field::RequestedBytes, requested),
    ] {
        // SAFETY: the caller's promise.
        for (theirs, ours) in unsafe { layout.field(stats, field) }.iter_mut().zip(ours) {
            theirs.current += ours.current;
            theirs.peak = theirs.peak.max(ours.peak).max(theirs.current);
            theirs.allocated += ours.allocated;
            theirs.freed += ours.freed;
        }
    }
    // SAFETY: the caller's promise.
    let reserved = unsafe { layout.field(stats, Field::ReservedBytes) };
    add_reserved(reserved, bytes, heap);
}

/// Programs take what is reserved for all that PyTorch has or could have at once. That is its direct
/// blocks, the heap's idle memory, and its cache, which also has segments from `MemPool`s' allocators.
fn add_reserved(reserved: &mut StatArray, direct: StatArray, heap: &Usage) {
    let live_of = |holder: Holder| heap.live_by_holder[holder as usize].cast_signed();
    let not_direct = heap.live.cast_signed() - live_of(Holder::Torch);
    let added = heap.held.cast_signed() - not_direct;
    let peak_added = heap.peak_held.cast_signed() - not_direct;
    let small = direct[SMALL].current;
    for (place, added, peak_added) in [
        (ALL, added, peak_added),
        (SMALL, small, small),
        (LARGE, added - small, peak_added - small),
    ] {
        let stat = &mut reserved[place];
        let peak = stat.current + peak_added.max(added);
        stat.peak = stat.peak.max(peak).max(direct[place].peak);
        stat.current += added;
        stat.allocated += added;
    }
}

fn lock(device: i8) -> Option<MutexGuard<'static, Option<Counters>>> {
    Some(COUNTERS.get(usize::try_from(device).ok()?)?.lock())
}

fn change(device: i8, step: impl FnOnce(&mut Counters)) {
    if let Some(mut slot) = lock(device)
        && let Some(counters) = &mut *slot
    {
        step(counters);
    }
}
