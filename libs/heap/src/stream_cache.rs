//! A cache of small blocks for each stream, by size class, like glibc's tcache.
//!
//! A block that a stream frees is kept whole for that stream's next requests, outside the heap's
//! lock. To the heap, all of a cache's blocks are live, whether the program has them or they are
//! idle. A cache may be locked while the heap is, but not the other way round.

use std::{
    array, mem,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::{bins::size_class, error::Error, free_lists::FreeListId, sizes::ALIGNMENT};

const MAX_CACHED_SIZE: u64 = 1 << 20;
/// Each doubling of size has 8 classes, so each is at most an eighth larger than the last.
const CLASS_BITS: u32 = 3;
const CLASS_COUNT: usize = size_class::<CLASS_BITS>(MAX_CACHED_SIZE) + 1;
/// A cache keeps this many idle blocks of one class, plus a 64th of the number of all its blocks.
const BASE_DEPTH: usize = 32;
/// How many classes can serve a request: its own, and the next ones up.
const CLASSES_TRIED: usize = 3;
/// Any further streams have no cache.
const MAX_CACHES: usize = 64;
/// The key of a cache that no stream has.
const VACANT: u64 = 0;

/// The size of the class that serves a request, unless that is too large to be cached.
#[inline]
pub fn cached_size(size: u64) -> Option<u64> {
    let step = (1 << (size | ALIGNMENT << CLASS_BITS).ilog2()) >> CLASS_BITS;
    (size <= MAX_CACHED_SIZE).then(|| (size + step - 1) & !(step - 1))
}

/// A block's distance from the heap's start, in units of [`ALIGNMENT`].
///
/// This and [`Entry`] are kept small because, with many blocks live, a free mostly waits for its
/// entry to be loaded from main memory.
type Offset = u32;

/// Which of the caches a block belongs to.
#[derive(Clone, Copy)]
pub struct CacheId(u8);

#[derive(Clone, Copy)]
struct Entry {
    /// The block's size, in units of [`ALIGNMENT`].
    units: u16,
    is_idle: bool,
}

impl Entry {
    #[inline]
    fn size(self) -> u64 {
        u64::from(self.units) * ALIGNMENT
    }
}

/// It is aligned so that two threads' caches share no processor cache line.
#[derive(Default)]
#[repr(align(128))]
struct Cache {
    /// The free list of its stream.
    list: Option<FreeListId>,
    entries: FxHashMap<Offset, Entry>,
    /// The idle blocks, by size class.
    idle: Vec<Vec<Offset>>,
    idle_bytes: u64,
}

impl Cache {
    fn is_idle(&self, offset: Offset) -> bool {
        self.entries.get(&offset).is_some_and(|entry| entry.is_idle)
    }
}

/// A block that its cache has let go of.
pub enum Evicted {
    /// The program has freed the block at this address, so the heap must now do so.
    Idle(u64),
    /// The program still has the block at this address.
    InUse(u64),
}

/// The caches of one heap. Each is found by a key: any number but zero that means just one stream.
pub struct StreamCaches {
    /// Each key is written only under the lock of its cache.
    keys: [AtomicU64; MAX_CACHES],
    caches: [Mutex<Cache>; MAX_CACHES],
    /// How many caches have ever been in use.
    high_water: AtomicUsize,
    heap_start: u64,
}

impl StreamCaches {
    pub(crate) fn new(heap_start: u64) -> Self {
        Self {
            keys: [const { AtomicU64::new(VACANT) }; MAX_CACHES],
            caches: array::from_fn(|_| Mutex::default()),
            high_water: AtomicUsize::new(0),
            heap_start,
        }
    }

    /// Locks the cache with this key, if there is one.
    #[inline]
    pub fn lock(&self, key: u64) -> Option<LockedCache<'_>> {
        let index = self.index_of(key)?;
        let cache = self.caches[index].lock();
        // The cache may have passed to another stream before it was locked.
        (self.keys[index].load(Relaxed) == key).then_some(LockedCache { cache, all: self })
    }

    /// The sum of the idle blocks in every cache.
    pub fn idle_bytes(&self) -> u64 {
        self.in_use()
            .map(|index| self.caches[index].lock().idle_bytes)
            .sum()
    }

    /// Adds a block that the program has to the cache with this key, or else to a vacant one.
    pub(crate) fn insert(
        &self,
        key: u64,
        list: FreeListId,
        address: u64,
        size: u64,
    ) -> Option<CacheId> {
        let offset = self.offset_of(address)?;
        let entry = Entry {
            units: (size / ALIGNMENT).try_into().ok()?,
            is_idle: false,
        };
        let index = self.index_of(key).or_else(|| self.index_of(VACANT))?;
        let mut cache = self.caches[index].lock();
        if cache.list.replace(list).is_none() {
            cache.idle.resize(CLASS_COUNT, Vec::new());
            self.keys[index].store(key, Relaxed);
            self.high_water.fetch_max(index + 1, Relaxed);
        }
        cache.entries.insert(offset, entry);
        u8::try_from(index).ok().map(CacheId)
    }

    /// Removes a block from its cache. It fails for an idle one, which the program has freed.
    pub(crate) fn remove(&self, id: CacheId, address: u64) -> Result<(), Error> {
        let mut cache = self.caches[usize::from(id.0)].lock();
        match self.offset_of(address) {
            Some(offset) if !cache.is_idle(offset) => {
                cache.entries.remove(&offset);
                Ok(())
            }
            _ => Err(Error::NotABlock(address)),
        }
    }

    pub(crate) fn is_idle(&self, id: CacheId, address: u64) -> bool {
        let cache = self.caches[usize::from(id.0)].lock();
        self.offset_of(address)
            .is_some_and(|offset| cache.is_idle(offset))
    }

    /// Evicts the idle blocks of every cache.
    pub(crate) fn flush(&self, mut on_evicted: impl FnMut(Evicted)) {
        for index in self.in_use() {
            self.evict_idle(&mut self.caches[index].lock(), &mut on_evicted);
        }
    }

    /// Evicts all the blocks of a free list's caches, and leaves those vacant.
    pub(crate) fn vacate(&self, list: FreeListId, mut on_evicted: impl FnMut(Evicted)) {
        for index in self.in_use() {
            let mut cache = self.caches[index].lock();
            if cache.list == Some(list) {
                self.evict_idle(&mut cache, &mut on_evicted);
                for offset in mem::take(&mut *cache).entries.into_keys() {
                    on_evicted(Evicted::InUse(self.address_of(offset)));
                }
                self.keys[index].store(VACANT, Relaxed);
            }
        }
    }

    fn evict_idle(&self, cache: &mut Cache, on_evicted: &mut impl FnMut(Evicted)) {
        for offset in cache.idle.iter_mut().flat_map(|stack| stack.drain(..)) {
            cache.entries.remove(&offset);
            on_evicted(Evicted::Idle(self.address_of(offset)));
        }
        cache.idle_bytes = 0;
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
    cache: MutexGuard<'a, Cache>,
    all: &'a StreamCaches,
}

impl LockedCache<'_> {
    /// Takes an idle block, and returns its address. `size` must come from [`cached_size`].
    #[inline]
    pub fn alloc(mut self, size: u64) -> Option<u64> {
        let stacks = self.cache.idle.get_mut(size_class::<CLASS_BITS>(size)..)?;
        let offset = stacks.iter_mut().take(CLASSES_TRIED).find_map(Vec::pop)?;
        let entry = self.cache.entries.get_mut(&offset)?;
        entry.is_idle = false;
        self.cache.idle_bytes -= entry.size();
        Some(self.all.address_of(offset))
    }

    /// Makes a block idle. It fails unless that is a live block of this cache, and there is room.
    #[inline]
    pub fn free(mut self, address: u64) -> Option<()> {
        let cache = &mut *self.cache;
        let offset = self.all.offset_of(address)?;
        let max_depth = BASE_DEPTH + cache.entries.len() / 64;
        let entry = cache.entries.get_mut(&offset)?;
        if entry.is_idle {
            return None;
        }
        let stack = cache.idle.get_mut(size_class::<CLASS_BITS>(entry.size()))?;
        if stack.len() >= max_depth {
            return None;
        }
        stack.push(offset);
        entry.is_idle = true;
        cache.idle_bytes += entry.size();
        Some(())
    }
}
