//! A stream-ordered pool over pages that can be mapped at any address. It knows nothing of CUDA.
//!
//! A freed block goes to the *lane* of its stream, which can reuse it at once. It becomes *clean*,
//! for any stream to take, only behind a fence; and fences are placed only when memory is
//! passing between streams. This file takes and frees. `shelves` stands before it for small blocks, `lanes` has
//! the fences, and `pages` grows and shrinks.

mod allowance;
mod bins;
mod heap;
mod lanes;
mod pages;
mod shelves;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
pub use tranche_heap::{ALIGNMENT, COARSE_PAGE, FINE_PAGE};

use self::{
    allowance::Allowance,
    heap::{Heap, Id, Owner, Region},
    lanes::Slot,
};
pub use self::{
    lanes::{Lane, Patience},
    shelves::{Locked, Shelves, shelf_size},
};
use crate::{
    error::{Error, Result},
    usage::Usage,
};

/// Smaller blocks never lie on coarse pages, which they would pin.
const LARGE: u64 = 2 * COARSE_PAGE;

/// What a pool needs of a card.
pub trait Upstream {
    /// What a lane's work runs on.
    type Stream;
    /// A point in a stream's work.
    type Fence;
    /// What must be held around the calls below.
    type Entered;

    fn enter(&mut self) -> Result<Self::Entered>;
    /// Maps new pages over a range. If it fails, none is left mapped.
    fn map(&mut self, start: u64, size: u64, page: u64) -> Result<()>;
    /// Gives back pages that no work uses any more.
    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<()>;
    /// The bytes that can still be mapped.
    fn available(&mut self) -> Result<u64>;
    /// Has other processes give up idle memory, and fails unless this much is then available.
    fn demand(&mut self, bytes: u64) -> Result<()>;
    /// A fence behind all of a stream's work so far, if one can be placed now.
    fn fence(&mut self, stream: &Self::Stream, may_block: bool) -> Option<Self::Fence>;
    /// Whether the work before a fence is done. With `wait`, it is unless that may never happen.
    fn has_passed(&mut self, fence: &Self::Fence, wait: bool) -> bool;
    /// The time since any fixed moment.
    fn now(&mut self) -> Duration;
}

#[derive(Clone, Copy)]
struct Block {
    span: Id,
    /// The lane that it was taken for.
    home: Lane,
    /// Whether it is in `Pool::visits`.
    travelled: bool,
    shelf: Option<u8>,
}

pub struct Pool<S: Upstream> {
    heap: Heap,
    /// The live blocks, by address.
    blocks: FxHashMap<u64, Block>,
    /// The lanes that a block must wait for, besides the one that it is freed to.
    visits: FxHashMap<u64, Vec<Lane>>,
    slots: Vec<Slot<S>>,
    /// The bytes that have been freed away from home since fences were last looked at.
    in_transit: u64,
    allowance: Allowance,
    /// What lies idle on a shelf counts as live here.
    pub usage: Usage,
    pub shelves: Arc<Shelves>,
    pub upstream: S,
}

impl<S: Upstream> Pool<S> {
    /// A pool over a range of addresses. `anywhere` stands for every stream of the card.
    pub fn new(mut upstream: S, start: u64, size: u64, anywhere: S::Stream) -> Self {
        let mut pool = Self {
            heap: Heap::new(start, size),
            blocks: FxHashMap::default(),
            visits: FxHashMap::default(),
            slots: Vec::new(),
            in_transit: 0,
            allowance: Allowance::new(upstream.now()),
            usage: Usage::default(),
            shelves: Shelves::new(start).into(),
            upstream,
        };
        pool.open(anywhere);
        pool
    }

    /// Takes a block for an open lane. `size` and `alignment` are multiples of [`ALIGNMENT`]. Only
    /// with `insist` are other processes asked for memory.
    #[inline]
    pub fn alloc(&mut self, lane: Lane, size: u64, alignment: u64, insist: bool) -> Result<u64> {
        self.usage.admit(size).or_else(|_| {
            self.clear_shelves();
            self.usage.admit(size)
        })?;
        let padded = size + alignment - ALIGNMENT;
        let mut span = match self.find(lane, padded) {
            Some(span) => span,
            None => self.make_room(lane, padded, insist)?,
        };
        if alignment == ALIGNMENT {
            self.heap.take(span, size);
        } else {
            let start = self.heap[span].start.next_multiple_of(alignment);
            span = self.heap.take_part(span, start, size);
        }
        let address = self.heap[span].start;
        let travelled = self.slot(lane).is_final;
        if travelled {
            self.visits.insert(address, vec![lane]);
        }
        self.blocks.insert(
            address,
            Block {
                span,
                home: lane,
                travelled,
                shelf: None,
            },
        );
        self.usage.took(size);
        Ok(address)
    }

    /// Frees a block behind the work of an open lane, or else of the lane that took it. Gives its
    /// size.
    #[inline]
    pub fn free(&mut self, address: u64, lane: Option<Lane>) -> Result<u64> {
        let block = self
            .blocks
            .remove(&address)
            .ok_or(Error::NotABlock(address))?;
        if let Some(Err(error)) = block.shelf.map(|shelf| self.unshelve(address, shelf)) {
            self.blocks.insert(address, block);
            return Err(error);
        }
        let size = self.give_back(address, block, lane);
        if block.travelled
            || block.home == Lane::ANYWHERE
            || lane.is_some_and(|it| it != block.home)
        {
            self.note_transit(size);
        }
        Ok(size)
    }

    #[inline]
    fn give_back(&mut self, address: u64, block: Block, lane: Option<Lane>) -> u64 {
        let size = self.heap[block.span].size;
        self.usage.gave_back(size);
        let slot = self.slot(lane.unwrap_or(block.home));
        if block.travelled || slot.is_final || !slot.is_open_as(lane.unwrap_or(block.home)) {
            self.free_with_care(address, block, lane);
        } else {
            self.heap.give(block.span, slot.open, true);
        }
        size
    }

    /// Keeps a block, once it is freed, from being reused before this lane's work is done too.
    pub fn record_use(&mut self, address: u64, lane: Lane) -> Result<()> {
        let block = *self.blocks.get(&address).ok_or(Error::NotABlock(address))?;
        block
            .shelf
            .map(|shelf| self.unshelve(address, shelf))
            .transpose()?;
        self.blocks.insert(
            address,
            Block {
                travelled: true,
                shelf: None,
                ..block
            },
        );
        let visits = self.visits.entry(address).or_default();
        if !visits.contains(&lane) {
            visits.push(lane);
        }
        Ok(())
    }

    /// The size of the live block that starts here, that of its pages, and the lane that took it.
    pub fn describe(&self, address: u64) -> Option<(u64, u64, Lane)> {
        let Block {
            span, home, shelf, ..
        } = *self.blocks.get(&address)?;
        let is_live = !shelf.is_some_and(|shelf| self.lies_idle(address, shelf));
        is_live.then(|| (self.heap[span].size, self.heap[span].region.page(), home))
    }

    #[inline]
    fn find(&self, lane: Lane, size: u64) -> Option<Id> {
        let owners = self.usable_by(lane);
        let within = |region| {
            owners
                .iter()
                .find_map(|owner| self.heap.find(*owner, region, size))
        };
        if size >= LARGE
            && let Some(span) = within(Region::Coarse)
        {
            return Some(span);
        }
        within(Region::Fine)
    }

    #[inline]
    fn usable_by(&self, lane: Lane) -> [Owner; 3] {
        // What was freed on any stream may still be in use on any stream.
        if lane == Lane::ANYWHERE {
            return [Owner::CLEAN; 3];
        }
        let slot = self.slot(lane);
        [slot.open, slot.sealed(), Owner::CLEAN]
    }
}
