//! The pool's addresses, cut into spans. Every step here takes constant time, except listing.
//!
//! Each address is in exactly one span. A span is either taken, or in the bins of its [`Owner`].

use std::{
    iter,
    ops::{Index, IndexMut},
};

use super::{
    COARSE_PAGE, FINE_PAGE,
    bins::{Bins, class_of},
};

/// A span's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Id(u32);

impl Id {
    /// A span that is always taken, and stands at both ends of every list.
    pub const NONE: Self = Self(0);
}

/// Who may use a span next. Lanes have the numbers from [`Owner::LANES`] up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(pub u32);

impl Owner {
    /// Nobody: it is in use.
    pub const TAKEN: Self = Self(u32::MAX);
    /// Nobody: no page is mapped there.
    pub const HOLE: Self = Self(0);
    /// Every stream.
    pub const CLEAN: Self = Self(1);
    pub const LANES: u32 = 2;
}

/// The halves of the address range, which differ in the size of their pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    Fine,
    Coarse,
}

impl Region {
    pub const BOTH: [Self; 2] = [Self::Fine, Self::Coarse];

    pub fn page(self) -> u64 {
        match self {
            Self::Fine => FINE_PAGE,
            Self::Coarse => COARSE_PAGE,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: u64,
    pub size: u64,
    /// Its neighbours by address.
    pub before: Id,
    pub after: Id,
    /// Its neighbours in its bin.
    previous: Id,
    next: Id,
    pub owner: Owner,
    pub region: Region,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.start + self.size
    }

    /// The start and size of the pages that lie wholly within it.
    pub fn whole_pages(&self) -> (u64, u64) {
        let page = self.region.page();
        let start = self.start.next_multiple_of(page);
        (start, (self.end() / page * page).saturating_sub(start))
    }
}

pub struct Heap {
    spans: Vec<Span>,
    spare: Vec<Id>,
    /// By owner and region.
    bins: Vec<[Bins; 2]>,
}

impl Index<Id> for Heap {
    type Output = Span;

    #[inline]
    fn index(&self, id: Id) -> &Span {
        &self.spans[id.0 as usize]
    }
}

impl IndexMut<Id> for Heap {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Span {
        &mut self.spans[id.0 as usize]
    }
}

impl Heap {
    /// Both `start` and half of `size` are multiples of the coarse page.
    pub fn new(start: u64, size: u64) -> Self {
        let none = Span {
            start: 0,
            size: 0,
            before: Id::NONE,
            after: Id::NONE,
            previous: Id::NONE,
            next: Id::NONE,
            owner: Owner::TAKEN,
            region: Region::Fine,
        };
        let mut heap = Self {
            spans: vec![none],
            spare: Vec::new(),
            bins: Vec::new(),
        };
        heap.add_owners(Owner::LANES);
        for (region, start) in Region::BOTH.into_iter().zip([start, start + size / 2]) {
            let id = heap.make(Span {
                start,
                size: size / 2,
                region,
                ..none
            });
            heap.file(id, Owner::HOLE);
        }
        heap
    }

    pub fn add_owners(&mut self, count: u32) {
        self.bins.extend((0..count).map(|_| [Bins::EMPTY; 2]));
    }

    /// A span of at least this size, and nearly the smallest.
    #[inline]
    pub fn find(&self, owner: Owner, region: Region, size: u64) -> Option<Id> {
        let (bins, class) = (self.bins(owner, region), class_of(size));
        // Programs repeat their sizes, so the class that holds only some that fit is worth a look.
        let same = bins.head(class);
        if self[same].size >= size {
            return Some(same);
        }
        bins.first_from(class + 1).map(|class| bins.head(class))
    }

    /// An owner's spans from the class of `size` up, smallest first.
    pub fn list(&self, owner: Owner, region: Region, size: u64) -> impl Iterator<Item = Id> {
        let bins = self.bins(owner, region);
        let classes = iter::successors(bins.first_from(class_of(size)), |class| {
            bins.first_from(class + 1)
        });
        classes.flat_map(move |class| {
            iter::successors(Some(bins.head(class)), |id| Some(self[*id].next))
                .take_while(|id| *id != Id::NONE)
        })
    }

    pub fn has_any(&self, owner: Owner) -> bool {
        Region::BOTH
            .iter()
            .any(|region| !self.bins(owner, *region).is_empty())
    }

    /// Takes the first `size` bytes of a free span, and leaves the rest with its owner.
    #[inline]
    pub fn take(&mut self, id: Id, size: u64) {
        let owner = self[id].owner;
        self.unfile(id);
        if self[id].size > size {
            let rest = self.split(id, size);
            self.file(rest, owner);
        }
    }

    /// Takes any part of a free span.
    pub fn take_part(&mut self, mut id: Id, start: u64, size: u64) -> Id {
        let Span {
            owner,
            start: first,
            ..
        } = self[id];
        if start > first {
            self.unfile(id);
            let rest = self.split(id, start - first);
            self.file(id, owner);
            self.file(rest, owner);
            id = rest;
        }
        self.take(id, size);
        id
    }

    /// Gives a taken span to an owner, and joins it to that owner's on either side. If `greedy`, it
    /// also swallows clean neighbours, unless that would keep much from the other streams.
    #[inline]
    pub fn give(&mut self, mut id: Id, owner: Owner, greedy: bool) -> Id {
        let Span {
            before,
            after,
            size,
            ..
        } = self[id];
        let joins = |span: &Span| {
            span.owner == owner
                || (span.owner == Owner::CLEAN && greedy && span.size <= size.max(COARSE_PAGE))
        };
        if joins(&self[after]) {
            self.unfile(after);
            self.join(id, after);
        }
        if joins(&self[before]) {
            self.unfile(before);
            self.join(before, id);
            id = before;
        }
        self.file(id, owner);
        id
    }

    /// Gives all of one owner's spans to another.
    pub fn transfer(&mut self, from: Owner, to: Owner) {
        for region in Region::BOTH {
            while let Some(id) = self.find(from, region, 1) {
                self.unfile(id);
                self.give(id, to, false);
            }
        }
    }

    /// Joins two taken neighbours into the first.
    #[inline]
    pub fn join(&mut self, first: Id, second: Id) {
        let Span { size, after, .. } = self[second];
        self[first].size += size;
        self[first].after = after;
        self[after].before = first;
        self.spare.push(second);
    }

    #[inline]
    fn split(&mut self, id: Id, size: u64) -> Id {
        let span = self[id];
        let rest = self.make(Span {
            start: span.start + size,
            size: span.size - size,
            before: id,
            ..span
        });
        self[span.after].before = rest;
        (self[id].size, self[id].after) = (size, rest);
        rest
    }

    #[inline]
    fn make(&mut self, span: Span) -> Id {
        let id = self.spare.pop().unwrap_or_else(|| {
            self.spans.push(span);
            Id(u32::try_from(self.spans.len() - 1).expect("fewer spans than the card has KiB"))
        });
        self[id] = span;
        id
    }

    #[inline]
    fn bins(&self, owner: Owner, region: Region) -> &Bins {
        &self.bins[owner.0 as usize][region as usize]
    }

    #[inline]
    fn file(&mut self, id: Id, owner: Owner) {
        let Span { size, region, .. } = self[id];
        let (bins, class) = (
            &mut self.bins[owner.0 as usize][region as usize],
            class_of(size),
        );
        let next = bins.head(class);
        bins.set_head(class, id);
        self[next].previous = id;
        let span = &mut self[id];
        (span.owner, span.previous, span.next) = (owner, Id::NONE, next);
    }

    #[inline]
    fn unfile(&mut self, id: Id) {
        let Span {
            size,
            previous,
            next,
            owner,
            region,
            ..
        } = self[id];
        self[id].owner = Owner::TAKEN;
        self[next].previous = previous;
        self[previous].next = next;
        if previous == Id::NONE {
            self.bins[owner.0 as usize][region as usize].set_head(class_of(size), next);
        }
    }
}
