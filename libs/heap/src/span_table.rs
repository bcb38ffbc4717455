//! The heap's addresses, cut into spans. Every step here takes constant time, except listing.
//! The steps of an allocation are always inlined, which the speed benchmark showed to help.
//!
//! Each address is in exactly one span. A span is either taken, or in the bins of its [`Owner`].

use std::{
    collections::TryReserveError,
    iter,
    ops::{Index, IndexMut},
};

use crate::{
    bins::{Bins, bin_of},
    sizes::COARSE_PAGE,
    span::{Owner, Region, Span, SpanId},
};

/// Which neighbours a span is joined to when it is given to an owner.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coalesce {
    SameOwner,
    /// Reusable neighbours too, unless that would keep much memory from the other streams.
    AlsoReusable,
}

pub struct SpanTable {
    spans: Vec<Span>,
    /// The entries of `spans` that are not in use.
    spare: Vec<SpanId>,
    /// By owner, and then by region.
    bins: Vec<[Bins; 2]>,
    /// Where the coarse region starts.
    middle: u64,
}

impl Index<SpanId> for SpanTable {
    type Output = Span;

    #[inline]
    fn index(&self, id: SpanId) -> &Span {
        &self.spans[id.0 as usize]
    }
}

impl IndexMut<SpanId> for SpanTable {
    #[inline]
    fn index_mut(&mut self, id: SpanId) -> &mut Span {
        &mut self.spans[id.0 as usize]
    }
}

impl SpanTable {
    /// Both `start` and half of `size` must be multiples of the coarse page.
    pub fn new(start: u64, size: u64) -> Self {
        let sentinel = Span {
            start: 0,
            size: 0,
            before: SpanId::NONE,
            after: SpanId::NONE,
            previous: SpanId::NONE,
            next: SpanId::NONE,
            owner: Owner::TAKEN,
            region: Region::Fine,
            class: 0,
        };
        let mut table = Self {
            spans: vec![sentinel],
            spare: Vec::new(),
            bins: Vec::new(),
            middle: start + size / 2,
        };
        table.add_owners(Owner::FIRST_FREE_LIST);
        for (region, start) in Region::BOTH.into_iter().zip([start, table.middle]) {
            let id = table.insert(Span {
                start,
                size: size / 2,
                region,
                ..sentinel
            });
            table.link(id, Owner::UNMAPPED);
        }
        table
    }

    pub fn region_of(&self, address: u64) -> Region {
        Region::BOTH[usize::from(address >= self.middle)]
    }

    pub fn add_owners(&mut self, count: u32) {
        self.bins.extend((0..count).map(|_| [Bins::EMPTY; 2]));
    }

    /// Gives back the host memory of an owner that has no spans.
    pub fn release_bins(&mut self, owner: Owner) {
        debug_assert!(!self.has_any(owner));
        self.bins[owner.0 as usize] = [Bins::EMPTY; 2];
    }

    /// Makes room for the spans of one more block, and for freeing every span.
    #[inline]
    pub fn reserve(&mut self) -> Result<(), TryReserveError> {
        const SPANS_PER_BLOCK: usize = 4;
        self.spans.try_reserve(SPANS_PER_BLOCK)?;
        let not_spare = self.spans.capacity() - self.spare.len();
        self.spare.try_reserve(not_spare)
    }

    /// A span of at least this size, and nearly the smallest.
    #[inline(always)]
    pub fn find(&self, owner: Owner, region: Region, size: u64) -> Option<SpanId> {
        let bins = self.bins(owner, region);
        let class = bin_of(size);
        // Only some spans of the size's own class fit. Programs repeat their sizes, so its first
        // span is worth a look.
        let same_class = bins.head(class);
        if self[same_class].size >= size {
            return Some(same_class);
        }
        bins.first_from(class + 1).map(|class| bins.head(class))
    }

    /// An owner's spans from the class of `size` up, lowest class first.
    pub fn list(&self, owner: Owner, region: Region, size: u64) -> impl Iterator<Item = SpanId> {
        let bins = self.bins(owner, region);
        let classes = iter::successors(bins.first_from(bin_of(size)), |class| {
            bins.first_from(class + 1)
        });
        classes.flat_map(move |class| {
            iter::successors(Some(bins.head(class)), |id| Some(self[*id].next))
                .take_while(|id| *id != SpanId::NONE)
        })
    }

    pub fn has_any(&self, owner: Owner) -> bool {
        Region::BOTH
            .iter()
            .any(|region| !self.bins(owner, *region).is_empty())
    }

    /// Takes the first `size` bytes of a free span, and leaves the rest with its owner.
    #[inline(always)]
    pub fn take(&mut self, id: SpanId, size: u64) {
        let owner = self[id].owner;
        self.unlink(id);
        if self[id].size > size {
            let rest = self.split(id, size);
            self.link(rest, owner);
        }
    }

    /// Takes any part of a free span.
    pub fn take_part(&mut self, mut id: SpanId, start: u64, size: u64) -> SpanId {
        let whole = self[id];
        if start > whole.start {
            self.unlink(id);
            let rest = self.split(id, start - whole.start);
            self.link(id, whole.owner);
            self.link(rest, whole.owner);
            id = rest;
        }
        self.take(id, size);
        id
    }

    /// Gives a taken span to an owner, and returns the span that it has become part of.
    #[inline(always)]
    pub fn give(&mut self, mut id: SpanId, owner: Owner, coalesce: Coalesce) -> SpanId {
        let Span {
            before,
            after,
            size,
            ..
        } = self[id];
        let joins = |neighbour: &Span| {
            neighbour.owner == owner
                || (neighbour.owner == Owner::REUSABLE
                    && coalesce == Coalesce::AlsoReusable
                    && neighbour.size <= size.max(COARSE_PAGE))
        };
        if joins(&self[after]) {
            self.unlink(after);
            self.join(id, after);
        }
        if joins(&self[before]) {
            self.unlink(before);
            self.join(before, id);
            id = before;
        }
        self.link(id, owner);
        id
    }

    /// Gives all of one owner's spans to another.
    pub fn transfer(&mut self, from: Owner, to: Owner) {
        for region in Region::BOTH {
            while let Some(id) = self.find(from, region, 1) {
                self.unlink(id);
                self.give(id, to, Coalesce::SameOwner);
            }
        }
    }

    /// Joins two taken neighbours into the first.
    #[inline]
    fn join(&mut self, first: SpanId, second: SpanId) {
        let Span { size, after, .. } = self[second];
        self[first].size += size;
        self[first].after = after;
        self[after].before = first;
        self.spare.push(second);
    }

    /// Cuts a taken span down to `size`, and returns the rest.
    #[inline]
    fn split(&mut self, id: SpanId, size: u64) -> SpanId {
        let whole = self[id];
        let rest = self.insert(Span {
            start: whole.start + size,
            size: whole.size - size,
            before: id,
            ..whole
        });
        self[whole.after].before = rest;
        self[id].size = size;
        self[id].after = rest;
        rest
    }

    #[inline]
    fn insert(&mut self, span: Span) -> SpanId {
        let id = self.spare.pop().unwrap_or_else(|| {
            self.spans.push(span);
            SpanId(u32::try_from(self.spans.len() - 1).expect("fewer spans than the card has KiB"))
        });
        self[id] = span;
        id
    }

    #[inline]
    fn bins(&self, owner: Owner, region: Region) -> &Bins {
        &self.bins[owner.0 as usize][region as usize]
    }

    /// Puts a taken span at the head of its bin.
    #[inline(always)]
    fn link(&mut self, id: SpanId, owner: Owner) {
        let Span { size, region, .. } = self[id];
        let bins = &mut self.bins[owner.0 as usize][region as usize];
        let class = bin_of(size);
        let next = bins.head(class);
        bins.set_head(class, id);
        self[next].previous = id;
        let span = &mut self[id];
        span.owner = owner;
        span.previous = SpanId::NONE;
        span.next = next;
        span.class = class.try_into().unwrap_or(u16::MAX);
    }

    /// Takes a span out of its bin.
    #[inline(always)]
    fn unlink(&mut self, id: SpanId) {
        let Span {
            class,
            previous,
            next,
            owner,
            region,
            ..
        } = self[id];
        self[id].owner = Owner::TAKEN;
        self[next].previous = previous;
        self[previous].next = next;
        if previous == SpanId::NONE {
            self.bins[owner.0 as usize][region as usize].set_head(class.into(), next);
        }
    }
}
