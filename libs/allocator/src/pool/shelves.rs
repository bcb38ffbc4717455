//! Small blocks that a stream has freed, kept whole for its next requests, outside the pool's lock.
//!
//! To the heap, a shelf's blocks are all live, whether the program has them or they lie on the
//! shelf. A shelf may be locked while the pool is, but not the other way round.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::{ALIGNMENT, Lane, Pool, Upstream, bins::class_among};
use crate::error::{Error, Result};

const LARGEST: u64 = 1 << 20;
/// Each doubling of size has 8 classes, so each is at most an eighth larger than the last.
const STEPS: u32 = 3;
const CLASSES: usize = class_among::<STEPS>(LARGEST) + 1;
/// The most idle blocks of one class on a shelf: this many, and a 64th of all its blocks.
const DEPTH: usize = 32;
/// How many classes can serve a request: its own, and the next ones up.
const REACH: usize = 3;
/// Any further streams do without.
const SHELVES: usize = 64;
const VACANT: u64 = 0;

/// The size of the class that serves a request, unless that is too large for a shelf.
#[inline]
pub fn shelf_size(size: u64) -> Option<u64> {
    let step = (1 << (size | ALIGNMENT << STEPS).ilog2()) >> STEPS;
    (size <= LARGEST).then(|| (size + step - 1) & !(step - 1))
}

/// A block's distance from the pool's start, and its size, count in units of [`ALIGNMENT`]. They are
/// kept short because, with many blocks live, a free waits mostly for its entry to reach the cache.
type Place = u32;

#[derive(Clone, Copy)]
struct Entry {
    units: u16,
    lies_idle: bool,
}

impl Entry {
    #[inline]
    fn size(self) -> u64 {
        u64::from(self.units) * ALIGNMENT
    }
}

/// Aligned, so that two threads' shelves share no cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shelf {
    lane: Option<Lane>,
    entries: FxHashMap<Place, Entry>,
    /// The blocks that lie idle, by class.
    stacks: Vec<Vec<Place>>,
    idle_bytes: u64,
}

/// Each stream's shelf is found by a key, which is any number but zero that means just that stream.
pub struct Shelves {
    /// Each is written only under its shelf's lock.
    keys: [AtomicU64; SHELVES],
    shelves: [Mutex<Shelf>; SHELVES],
    /// How many have ever been in use.
    seen: AtomicUsize,
    /// The pool's first address.
    start: u64,
}

impl Shelves {
    pub fn new(start: u64) -> Self {
        let shelves = std::array::from_fn(|_| Mutex::default());
        Self {
            keys: [const { AtomicU64::new(VACANT) }; SHELVES],
            shelves,
            seen: AtomicUsize::new(0),
            start,
        }
    }

    #[inline]
    pub fn of(&self, key: u64) -> Option<Locked<'_>> {
        let index = self.index_of(key)?;
        let shelf = self.shelves[index].lock();
        (self.keys[index].load(Relaxed) == key).then_some(Locked(shelf, self))
    }

    pub fn idle_bytes(&self) -> u64 {
        self.in_use()
            .map(|index| self.shelves[index].lock().idle_bytes)
            .sum()
    }

    #[inline]
    fn index_of(&self, key: u64) -> Option<usize> {
        // One more, so that a vacant one is found.
        let mut keys = self.keys.iter().take(self.seen.load(Relaxed) + 1);
        keys.position(|other| other.load(Relaxed) == key)
    }

    #[inline]
    fn place_of(&self, address: u64) -> Option<Place> {
        let distance = address
            .checked_sub(self.start)
            .filter(|it| it.is_multiple_of(ALIGNMENT))?;
        (distance / ALIGNMENT).try_into().ok()
    }

    #[inline]
    fn address_of(&self, place: Place) -> u64 {
        self.start + u64::from(place) * ALIGNMENT
    }

    fn in_use(&self) -> impl Iterator<Item = usize> {
        (0..self.seen.load(Relaxed)).filter(|index| self.keys[*index].load(Relaxed) != VACANT)
    }
}

pub struct Locked<'a>(MutexGuard<'a, Shelf>, &'a Shelves);

impl Locked<'_> {
    /// `size` is a [`shelf_size`].
    #[inline]
    pub fn take(mut self, size: u64) -> Option<u64> {
        let stacks = self.0.stacks.get_mut(class_among::<STEPS>(size)..)?;
        let place = stacks.iter_mut().take(REACH).find_map(Vec::pop)?;
        let entry = self.0.entries.get_mut(&place)?;
        entry.lies_idle = false;
        self.0.idle_bytes -= entry.size();
        Some(self.1.address_of(place))
    }

    /// Fails unless it is a live block of this shelf, and there is room for it.
    #[inline]
    pub fn put(mut self, address: u64) -> Option<()> {
        let Shelf {
            entries,
            stacks,
            idle_bytes,
            ..
        } = &mut *self.0;
        let (place, depth) = (self.1.place_of(address)?, DEPTH + entries.len() / 64);
        let entry = entries.get_mut(&place).filter(|entry| !entry.lies_idle)?;
        let stack = stacks.get_mut(class_among::<STEPS>(entry.size()))?;
        (stack.len() < depth).then(|| {
            stack.push(place);
            entry.lies_idle = true;
            *idle_bytes += entry.size();
        })
    }
}

impl<S: Upstream> Pool<S> {
    /// Makes a block that has just been taken, at a [`shelf_size`], one of its lane's shelf, if
    /// there is one to be had.
    pub fn shelve(&mut self, address: u64, key: u64) -> Option<()> {
        let (block, place) = (
            self.blocks.get_mut(&address)?,
            self.shelves.place_of(address)?,
        );
        let units = (self.heap[block.span].size / ALIGNMENT).try_into().ok()?;
        let index = self
            .shelves
            .index_of(key)
            .or_else(|| self.shelves.index_of(VACANT))?;
        let mut shelf = self.shelves.shelves[index].lock();
        if shelf.lane.replace(block.home).is_none() {
            shelf.stacks.resize(CLASSES, Vec::new());
            self.shelves.keys[index].store(key, Relaxed);
            self.shelves.seen.fetch_max(index + 1, Relaxed);
        }
        shelf.entries.insert(
            place,
            Entry {
                units,
                lies_idle: false,
            },
        );
        block.shelf = u8::try_from(index).ok();
        Some(())
    }

    /// Takes a block off its shelf's books, unless it lies idle there.
    pub(super) fn unshelve(&self, address: u64, index: u8) -> Result<()> {
        let entries = &mut self.shelves.shelves[usize::from(index)].lock().entries;
        let place = self
            .shelves
            .place_of(address)
            .filter(|place| !is_idle(entries, *place));
        place
            .map(|place| _ = entries.remove(&place))
            .ok_or(Error::NotABlock(address))
    }

    pub(super) fn lies_idle(&self, address: u64, index: u8) -> bool {
        let shelf = self.shelves.shelves[usize::from(index)].lock();
        self.shelves
            .place_of(address)
            .is_some_and(|place| is_idle(&shelf.entries, place))
    }

    /// Frees, each to its lane, all the blocks that lie idle.
    pub fn clear_shelves(&mut self) {
        let shelves = self.shelves.clone();
        shelves
            .in_use()
            .for_each(|index| self.clear(&mut shelves.shelves[index].lock()));
    }

    /// Leaves a lane with no shelf.
    pub(super) fn vacate_shelf(&mut self, lane: Lane) {
        let shelves = self.shelves.clone();
        for index in shelves.in_use() {
            let mut shelf = shelves.shelves[index].lock();
            if shelf.lane == Some(lane) {
                self.clear(&mut shelf);
                for place in std::mem::take(&mut *shelf).entries.into_keys() {
                    self.blocks
                        .entry(shelves.address_of(place))
                        .and_modify(|block| block.shelf = None);
                }
                shelves.keys[index].store(VACANT, Relaxed);
            }
        }
    }

    fn clear(&mut self, shelf: &mut Shelf) {
        for place in shelf.stacks.iter_mut().flat_map(|stack| stack.drain(..)) {
            shelf.entries.remove(&place);
            let address = self.shelves.address_of(place);
            if let Some(block) = self.blocks.remove(&address) {
                self.give_back(address, block, None);
            }
        }
        shelf.idle_bytes = 0;
    }
}

fn is_idle(entries: &FxHashMap<Place, Entry>, place: Place) -> bool {
    entries.get(&place).is_some_and(|entry| entry.lies_idle)
}
