//! A cache of small blocks for each stream, by size class, like glibc's tcache.
//!
//! A block that a stream frees is kept whole for that stream's next requests, outside the heap's
//! lock. To the heap, all of a cache's blocks are live, whether the program has them or they are
//! idle. A cache may be locked while the heap is, but not the other way round.

use std::{
    mem,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use spin::{
    Yield,
    mutex::{SpinMutex, SpinMutexGuard},
};

use crate::{
    cache::{Cache, Offset},
    error::Error,
    free_lists::FreeListId,
    label::Label,
    size_classes::SizeClass,
    sizes::ALIGNMENT,
};

/// Any further streams have no cache.
const MAX_CACHES: usize = 64;
/// The key of a cache that no stream has.
const VACANT: u64 = 0;

/// Which of the caches a block belongs to.
#[derive(Clone, Copy)]
pub struct CacheId(u8);

/// It is aligned so that two threads' caches share no processor cache line.
#[derive(Default)]
#[repr(align(128))]
struct Slot {
    /// The free list of its stream.
    list: Option<FreeListId>,
    cache: Cache,
}

/// A block that its cache has let go of.
pub enum Evicted {
    /// The program has freed the block at this address, so the heap must now do so.
    Idle(u64),
    /// The program still has the block at this address.
    InUse(u64, Label),
}

/// The caches of one heap. Each is found by a key: any number but zero that means just one stream.
pub struct StreamCaches {
    /// Each key is written only under the lock of its cache.
    keys: [AtomicU64; MAX_CACHES],
    /// Unlocking a spin lock is a plain store, which halves the cost where threads rarely meet.
    slots: Box<[SpinMutex<Slot, Yield>]>,
    /// How many caches have ever been in use.
    high_water: AtomicUsize,
    heap_start: u64,
}

impl StreamCaches {
    pub(crate) fn new(heap_start: u64) -> Self {
        Self {
            keys: [const { AtomicU64::new(VACANT) }; MAX_CACHES],
            slots: (0..MAX_CACHES).map(|_| SpinMutex::default()).collect(),
            high_water: AtomicUsize::new(0),
            heap_start,
        }
    }

    /// Locks the cache with this key, if there is one.
    #[inline]
    pub fn lock(&self, key: u64) -> Option<LockedCache<'_>> {
        let index = self.index_of(key)?;
        let slot = self.slots.get(index)?.lock();
        // The cache may have passed to another stream before it was locked.
        (self.keys[index].load(Relaxed) == key).then_some(LockedCache { slot, all: self })
    }

    /// The sum of the idle blocks in every cache.
    pub fn idle_bytes(&self) -> u64 {
        self.in_use()
            .map(|index| self.slots[index].lock().cache.idle_bytes())
            .sum()
    }

    /// Adds a block that the program has to the cache with this key, or else to a vacant one.
    pub(crate) fn insert(
        &self,
        key: u64,
        list: FreeListId,
        address: u64,
        class: SizeClass,
        holder: u8,
    ) -> Option<CacheId> {
        let offset = self.offset_of(address)?;
        let index = self.index_of(key).or_else(|| self.index_of(VACANT))?;
        let mut slot = self.slots[index].lock();
        slot.cache.insert(offset, class, holder)?;
        if slot.list.replace(list).is_none() {
            self.keys[index].store(key, Relaxed);
            self.high_water.fetch_max(index + 1, Relaxed);
        }
        u8::try_from(index).ok().map(CacheId)
    }

    /// Removes a block from its cache. It fails for an idle one, which the program has freed.
    pub(crate) fn remove(&self, id: CacheId, address: u64) -> Result<Label, Error> {
        let mut slot = self.slots[usize::from(id.0)].lock();
        self.offset_of(address)
            .and_then(|offset| slot.cache.remove(offset))
            .ok_or(Error::NotABlock(address))
    }

    pub(crate) fn label_if_live(&self, id: CacheId, address: u64) -> Option<Label> {
        let slot = self.slots[usize::from(id.0)].lock();
        slot.cache.label_if_live(self.offset_of(address)?)
    }

    /// Evicts the idle blocks of every cache.
    pub(crate) fn flush(&self, mut on_evicted: impl FnMut(Evicted)) {
        for index in self.in_use() {
            self.evict_idle(&mut self.slots[index].lock(), &mut on_evicted);
        }
    }

    /// Evicts all the blocks of a free list's caches, or else of all, and leaves those vacant.
    pub(crate) fn vacate(&self, list: Option<FreeListId>, mut on_evicted: impl FnMut(Evicted)) {
        for index in self.in_use() {
            let mut slot = self.slots[index].lock();
            if list.is_none() || slot.list == list {
                self.evict_idle(&mut slot, &mut on_evicted);
                slot.list = None;
                for (offset, label) in mem::take(&mut slot.cache).into_blocks() {
                    on_evicted(Evicted::InUse(self.address_of(offset), label));
                }
                self.keys[index].store(VACANT, Relaxed);
            }
        }
    }

    fn evict_idle(&self, slot: &mut Slot, on_evicted: &mut impl FnMut(Evicted)) {
        let evict = |offset| on_evicted(Evicted::Idle(self.address_of(offset)));
        slot.cache.remove_idle(evict);
    }

    #[inline]
    fn index_of(&self, key: u64) -> Option<usize> {
        // One more than has ever been used is searched, so that a vacant cache can be found.
        let mut keys = self.keys.iter().take(self.high_water.load(Relaxed) + 1);
        keys.position(|other| other.load(Relaxed) == key)
    }

    #[inline]
    fn offset_of(&self, address: u64) -> Option<Offset> {
        let distance = address
            .checked_sub(self.heap_start)
            .filter(|distance| distance.is_multiple_of(ALIGNMENT))?;
        (distance / ALIGNMENT).try_into().ok()
    }

    #[inline]
    fn address_of(&self, offset: Offset) -> u64 {
        self.heap_start + u64::from(offset) * ALIGNMENT
    }

    fn in_use(&self) -> impl Iterator<Item = usize> {
        (0..self.high_water.load(Relaxed)).filter(|index| self.keys[*index].load(Relaxed) != VACANT)
    }
}

/// One stream's cache, locked for one allocation or one free.
pub struct LockedCache<'a> {
    slot: SpinMutexGuard<'a, Slot, Yield>,
    all: &'a StreamCaches,
}

impl LockedCache<'_> {
    /// Takes an idle block of this class or a slightly larger one, and returns its address.
    #[inline]
    pub fn alloc(mut self, class: SizeClass, holder: u8) -> Option<u64> {
        let offset = self.slot.cache.alloc(class, holder)?;
        Some(self.all.address_of(offset))
    }

    /// Makes a block idle. It fails unless that is a live block of this cache, and there is room.
    #[inline]
    pub fn free(mut self, address: u64) -> Option<()> {
        self.slot.cache.free(self.all.offset_of(address)?)
    }
}
