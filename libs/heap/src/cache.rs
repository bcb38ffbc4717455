//! One stream's cache: its blocks, and a stack of the idle ones for each size class.

use rustc_hash::FxHashMap;

use crate::{
    label::Label,
    size_classes::{CLASS_COUNT, SizeClass},
};

/// A cache keeps this many idle blocks of one class, plus a 64th of the number of all its blocks.
const BASE_DEPTH: usize = 32;
/// How many classes can serve a request: its own, and the next ones up.
const CLASSES_TRIED: usize = 3;

/// A block's distance from the heap's start, in units of the alignment.
///
/// This and [`Entry`] are kept small because, with many blocks live, a free mostly waits for its
/// entry to be loaded from main memory.
pub type Offset = u32;

#[derive(Clone, Copy)]
struct Entry {
    class: SizeClass,
    holder: u8,
    is_idle: bool,
}

impl Entry {
    fn label(self) -> Label {
        Label {
            holder: self.holder,
            padding: 0,
        }
    }
}

pub struct Cache {
    entries: FxHashMap<Offset, Entry>,
    /// By class. The last few are always empty.
    idle: [Vec<Offset>; CLASS_COUNT + CLASSES_TRIED],
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            entries: FxHashMap::default(),
            idle: [const { Vec::new() }; _],
        }
    }
}

impl Cache {
    /// Takes an idle block for a holder.
    #[inline]
    pub fn alloc(&mut self, class: SizeClass, holder: u8) -> Option<Offset> {
        let stacks: &mut [Vec<Offset>; CLASSES_TRIED] =
            self.idle.get_mut(class.0.into()..)?.first_chunk_mut()?;
        // The processor cannot predict which class has a block, so this does not branch on that.
        let [first_is_empty, second_is_empty, _] = stacks.each_ref().map(Vec::is_empty);
        let skipped = usize::from(first_is_empty) + usize::from(first_is_empty & second_is_empty);
        let offset = stacks[skipped].pop()?;
        let entry = self.entries.get_mut(&offset)?;
        entry.is_idle = false;
        entry.holder = holder;
        Some(offset)
    }

    /// Makes a block idle. It fails unless that is a live block of this cache, and there is room.
    #[inline]
    pub fn free(&mut self, offset: Offset) -> Option<()> {
        let max_depth = BASE_DEPTH + self.entries.len() / 64;
        let entry = self.entries.get_mut(&offset)?;
        let stack = self.idle.get_mut(usize::from(entry.class.0))?;
        if entry.is_idle || stack.len() >= max_depth {
            return None;
        }
        stack.try_reserve(1).ok()?;
        stack.push(offset);
        entry.is_idle = true;
        Some(())
    }

    /// Adds a block that the program has. It fails if there is no host memory for that.
    pub fn insert(&mut self, offset: Offset, class: SizeClass, holder: u8) -> Option<()> {
        self.entries.try_reserve(1).ok()?;
        let entry = Entry {
            class,
            holder,
            is_idle: false,
        };
        self.entries.insert(offset, entry);
        Some(())
    }

    pub fn label_if_live(&self, offset: Offset) -> Option<Label> {
        let entry = self.entries.get(&offset)?;
        (!entry.is_idle).then(|| entry.label())
    }

    /// Removes a block that the program has.
    pub fn remove(&mut self, offset: Offset) -> Option<Label> {
        let label = self.label_if_live(offset)?;
        self.entries.remove(&offset);
        Some(label)
    }

    /// Removes every idle block.
    pub fn remove_idle(&mut self, mut on_removed: impl FnMut(Offset)) {
        for offset in self.idle.iter_mut().flat_map(|stack| stack.drain(..)) {
            self.entries.remove(&offset);
            on_removed(offset);
        }
    }

    /// Its blocks, none of which may be idle.
    pub fn into_blocks(self) -> impl Iterator<Item = (Offset, Label)> {
        let blocks = self.entries.into_iter();
        blocks.map(|(offset, entry)| (offset, entry.label()))
    }

    pub fn idle_bytes(&self) -> u64 {
        let classes = (0..).map(SizeClass).zip(&self.idle[..CLASS_COUNT]);
        classes
            .map(|(class, stack)| class.size() * stack.len() as u64)
            .sum()
    }
}
