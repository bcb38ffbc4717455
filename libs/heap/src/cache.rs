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
/// An entry's place in [`Cache::entries`].
type Index = u32;
const NO_ENTRY: Index = Index::MAX;

#[derive(Clone, Copy)]
struct Entry {
    offset: Offset,
    /// The next in its stack, while it is idle.
    next: Index,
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

#[derive(Clone, Copy)]
struct Stack {
    top: Index,
    depth: u32,
}

pub struct Cache {
    by_offset: FxHashMap<Offset, Index>,
    entries: Vec<Entry>,
    /// The entries that are not in use.
    spare: Vec<Index>,
    /// By class. The last few are always empty.
    idle: [Stack; CLASS_COUNT + CLASSES_TRIED],
}

impl Default for Cache {
    fn default() -> Self {
        let empty = Stack {
            top: NO_ENTRY,
            depth: 0,
        };
        Self {
            by_offset: FxHashMap::default(),
            entries: Vec::new(),
            spare: Vec::new(),
            idle: [empty; _],
        }
    }
}

impl Cache {
    /// Takes an idle block for a holder.
    #[inline]
    pub fn alloc(&mut self, class: SizeClass, holder: u8) -> Option<Offset> {
        let stacks: &mut [Stack; CLASSES_TRIED] =
            self.idle.get_mut(class.0.into()..)?.first_chunk_mut()?;
        // The processor cannot predict which class has a block, so this does not branch on that.
        let [first_is_empty, second_is_empty, _] = stacks.map(|stack| stack.top == NO_ENTRY);
        let skipped = usize::from(first_is_empty) + usize::from(first_is_empty & second_is_empty);
        let stack = &mut stacks[skipped];
        let entry = self.entries.get_mut(stack.top as usize)?;
        stack.top = entry.next;
        stack.depth -= 1;
        entry.is_idle = false;
        entry.holder = holder;
        Some(entry.offset)
    }

    /// Makes a block idle. It fails unless that is a live block of this cache, and there is room.
    #[inline]
    pub fn free(&mut self, offset: Offset) -> Option<()> {
        let index = *self.by_offset.get(&offset)?;
        let entry = self.entries.get_mut(index as usize)?;
        let stack = self.idle.get_mut(usize::from(entry.class.0))?;
        if entry.is_idle || stack.depth as usize >= BASE_DEPTH + self.by_offset.len() / 64 {
            return None;
        }
        entry.is_idle = true;
        entry.next = stack.top;
        stack.top = index;
        stack.depth += 1;
        Some(())
    }

    /// Adds a block that the program has. It fails if there is no host memory for that.
    pub fn insert(&mut self, offset: Offset, class: SizeClass, holder: u8) -> Option<()> {
        self.by_offset.try_reserve(1).ok()?;
        let entry = Entry {
            offset,
            next: NO_ENTRY,
            class,
            holder,
            is_idle: false,
        };
        let index = match self.spare.pop() {
            Some(index) => index,
            None => self.add_entry(entry)?,
        };
        self.entries[index as usize] = entry;
        self.by_offset.insert(offset, index);
        Some(())
    }

    pub fn label_if_live(&self, offset: Offset) -> Option<Label> {
        let entry = self.entries[*self.by_offset.get(&offset)? as usize];
        (!entry.is_idle).then(|| entry.label())
    }

    /// Removes a block that the program has.
    pub fn remove(&mut self, offset: Offset) -> Option<Label> {
        let label = self.label_if_live(offset)?;
        self.spare.extend(self.by_offset.remove(&offset));
        Some(label)
    }

    /// Removes every idle block.
    pub fn remove_idle(&mut self, mut on_removed: impl FnMut(Offset)) {
        for stack in &mut self.idle {
            while let Some(entry) = self.entries.get(stack.top as usize) {
                self.spare.extend(self.by_offset.remove(&entry.offset));
                on_removed(entry.offset);
                stack.top = entry.next;
            }
            stack.depth = 0;
        }
    }

    /// Its blocks, none of which may be idle.
    pub fn into_blocks(self) -> impl Iterator<Item = (Offset, Label)> {
        let entries = self.entries;
        let blocks = self.by_offset.into_iter();
        blocks.map(move |(offset, index)| (offset, entries[index as usize].label()))
    }

    pub fn idle_bytes(&self) -> u64 {
        let classes = (0..).map(SizeClass).zip(&self.idle[..CLASS_COUNT]);
        classes
            .map(|(class, stack)| class.size() * u64::from(stack.depth))
            .sum()
    }

    fn add_entry(&mut self, entry: Entry) -> Option<Index> {
        let index = Index::try_from(self.entries.len()).ok()?;
        self.entries.try_reserve(1).ok()?;
        self.spare.try_reserve(self.entries.capacity()).ok()?;
        self.entries.push(entry);
        Some(index)
    }
}
