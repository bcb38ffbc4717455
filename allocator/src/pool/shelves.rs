//! Small blocks that a stream has freed, kept whole for its next requests, outside the pool's lock.
//!
//! To the heap, a shelf's blocks are all live, whether the program has them or they lie on the
//! shelf. A shelf may be locked while the pool is, but not the other way round.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::{ALIGNMENT, Lane, Pool, Supplier, bins::class_among};
use crate::error::{Error, Result};

const LARGEST: u64 = 1 << 20;
/// Each doubling of size has 8 classes, so each is at most an eighth larger than the last.
const STEPS: u32 = 3;
const CLASSES: usize = class_among::<STEPS>(LARGEST) + 1;
/// The most blocks of one class on a shelf.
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

#[derive(Clone, Copy)]
struct Entry {
    size: u32,
    lies_idle: bool,
}

/// Aligned, so that two threads' shelves share no cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shelf {
    lane: Option<Lane>,
    /// By address.
    entries: FxHashMap<u64, Entry>,
    /// The addresses that lie idle, by class.
    stacks: Vec<Vec<u64>>,
    idle_bytes: u64,
}

/// Each stream's shelf is found by a key, which is any number but zero that means just that stream.
pub struct Shelves {
    /// Each is written only under its shelf's lock.
    keys: [AtomicU64; SHELVES],
    shelves: [Mutex<Shelf>; SHELVES],
    /// How many have ever been in use.
    seen: AtomicUsize,
}

impl Default for Shelves {
    fn default() -> Self {
        let shelves = std::array::from_fn(|_| Mutex::default());
        Self {
            keys: [const { AtomicU64::new(VACANT) }; SHELVES],
            shelves,
            seen: AtomicUsize::new(0),
        }
    }
}

impl Shelves {
    #[inline]
    pub fn of(&self, key: u64) -> Option<Locked<'_>> {
        let index = self.index_of(key)?;
        let shelf = self.shelves[index].lock();
        (self.keys[index].load(Relaxed) == key).then_some(Locked(shelf))
    }

    pub fn idle_bytes(&self) -> u64 {
        self.in_use().map(|index| self.shelves[index].lock().idle_bytes).sum()
    }

    #[inline]
    fn index_of(&self, key: u64) -> Option<usize> {
        // One more, so that a vacant one is found.
        let mut keys = self.keys.iter().take(self.seen.load(Relaxed) + 1);
        keys.position(|other| other.load(Relaxed) == key)
    }

    fn in_use(&self) -> impl Iterator<Item = usize> {
        (0..self.seen.load(Relaxed)).filter(|index| self.keys[*index].load(Relaxed) != VACANT)
    }
}

pub struct Locked<'a>(MutexGuard<'a, Shelf>);

impl Locked<'_> {
    /// `size` is a [`shelf_size`].
    #[inline]
    pub fn take(mut self, size: u64) -> Option<u64> {
        let stacks = self.0.stacks.get_mut(class_among::<STEPS>(size)..)?;
        let address = stacks.iter_mut().take(REACH).find_map(Vec::pop)?;
        let entry = self.0.entries.get_mut(&address)?;
        entry.lies_idle = false;
        self.0.idle_bytes -= u64::from(entry.size);
        Some(address)
    }

    /// Fails unless it is a live block of this shelf, and there is room for it.
    #[inline]
    pub fn put(mut self, address: u64) -> Option<()> {
        let Shelf { entries, stacks, idle_bytes, .. } = &mut *self.0;
        let entry = entries.get_mut(&address).filter(|entry| !entry.lies_idle)?;
        let stack = stacks.get_mut(class_among::<STEPS>(entry.size.into()))?;
        (stack.len() < DEPTH).then(|| {
            stack.push(address);
            entry.lies_idle = true;
            *idle_bytes += u64::from(entry.size);
        })
    }
}

impl<S: Supplier> Pool<S> {
    /// Makes a block that has just been taken, at a [`shelf_size`], one of its lane's shelf.
    pub fn shelve(&mut self, address: u64, key: u64) {
        let Some(block) = self.blocks.get_mut(&address) else { return };
        let Ok(size) = self.heap[block.span].size.try_into() else { return };
        let Some(index) = self.shelves.index_of(key).or_else(|| self.shelves.index_of(VACANT))
        else {
            return;
        };
        let mut shelf = self.shelves.shelves[index].lock();
        if shelf.lane.replace(block.home).is_none() {
            shelf.stacks.resize(CLASSES, Vec::new());
            self.shelves.keys[index].store(key, Relaxed);
            self.shelves.seen.fetch_max(index + 1, Relaxed);
        }
        shelf.entries.insert(address, Entry { size, lies_idle: false });
        block.shelf = u8::try_from(index).ok();
    }

    /// Takes a block off its shelf's books, unless it lies idle there.
    pub(super) fn unshelve(&self, address: u64, index: u8) -> Result<()> {
        let entries = &mut self.shelves.shelves[usize::from(index)].lock().entries;
        match entries.remove(&address) {
            Some(entry @ Entry { lies_idle: true, .. }) => {
                entries.insert(address, entry);
                Err(Error::NotABlock(address))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn lies_idle(&self, address: u64, index: u8) -> bool {
        let shelf = self.shelves.shelves[usize::from(index)].lock();
        shelf.entries.get(&address).is_some_and(|entry| entry.lies_idle)
    }

    /// Frees, each to its lane, all the blocks that lie idle.
    pub fn clear_shelves(&mut self) {
        let shelves = self.shelves.clone();
        shelves.in_use().for_each(|index| self.clear(&mut shelves.shelves[index].lock()));
    }

    /// Leaves a lane with no shelf.
    pub(super) fn vacate_shelf(&mut self, lane: Lane) {
        let shelves = self.shelves.clone();
        for index in shelves.in_use() {
            let mut shelf = shelves.shelves[index].lock();
            if shelf.lane == Some(lane) {
                self.clear(&mut shelf);
                for address in std::mem::take(&mut *shelf).entries.keys() {
                    self.blocks.entry(*address).and_modify(|block| block.shelf = None);
                }
                shelves.keys[index].store(VACANT, Relaxed);
            }
        }
    }

    fn clear(&mut self, shelf: &mut Shelf) {
        for address in shelf.stacks.iter_mut().flat_map(|stack| stack.drain(..)) {
            shelf.entries.remove(&address);
            if let Some(block) = self.blocks.remove(&address) {
                self.give_back(address, block, None);
            }
        }
        shelf.idle_bytes = 0;
    }
}
