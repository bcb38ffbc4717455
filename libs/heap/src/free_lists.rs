//! One free list for each stream, and how freed memory passes from it to the other streams.
//!
//! A free list has two owners in the span table. Blocks are freed to the *unfenced* one. Placing a
//! fence swaps the two, so that the *pending* one holds just what was freed before the fence. That
//! becomes reusable when the fence has passed. The list's own stream can take from both at any time.

use std::mem;

use crate::{
    span::{Owner, Region, SpanId},
    span_table::{Coalesce, SpanTable},
    upstream::{Blocking, Upstream},
};

/// A fence may block if its list has a span of one part in this many of all that is held.
const BLOCKING_FENCE_DIVISOR: u64 = 8;

/// Names the free list of one stream, or of one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeListId {
    index: u32,
    /// Tells it from closed lists that had the same index.
    generation: u32,
}

impl FreeListId {
    /// The list for blocks that may be used on any stream.
    pub const ANY_STREAM: Self = Self {
        index: 0,
        generation: 0,
    };
}

/// A freed block that must wait for several streams, one after another.
struct DeferredFree {
    span: SpanId,
    /// The lists whose fences it has yet to wait for.
    pending_streams: Vec<FreeListId>,
}

/// What one pass over every list found.
#[derive(Default)]
pub struct Progress {
    /// A deferred free has moved on, so another pass may achieve more.
    pub deferred_free_moved: bool,
    /// A stream's fence has yet to pass.
    pub fence_pending: bool,
}

struct FreeList<U: Upstream> {
    generation: u32,
    /// None once the list is closed, and for a graph's list.
    stream: Option<U::Stream>,
    unfenced: Owner,
    /// The fence that the pending owner waits for.
    fence: Option<U::Fence>,
    /// Whether it is a graph's. Its one fence then stands behind all the work that it will ever have.
    is_graph: bool,
    unfenced_frees: Vec<DeferredFree>,
    pending_frees: Vec<DeferredFree>,
}

impl<U: Upstream> FreeList<U> {
    /// A list's two owners differ only in their lowest bit.
    #[inline]
    fn pending(&self) -> Owner {
        Owner(self.unfenced.0 ^ 1)
    }

    #[inline]
    fn is_open_as(&self, id: FreeListId) -> bool {
        self.generation == id.generation
    }

    fn is_vacant(&self) -> bool {
        self.stream.is_none() && self.fence.is_none()
    }
}

pub struct FreeLists<U: Upstream> {
    pub spans: SpanTable,
    lists: Vec<FreeList<U>>,
    /// The indices of the lists that are open, or still wait for their last fence.
    active: Vec<usize>,
    /// The indices of the others.
    vacant: Vec<usize>,
}

impl<U: Upstream> FreeLists<U> {
    /// The first list to be opened is [`FreeListId::ANY_STREAM`].
    pub fn new(spans: SpanTable) -> Self {
        Self {
            spans,
            lists: Vec::new(),
            active: Vec::new(),
            vacant: Vec::new(),
        }
    }

    pub fn open(&mut self, upstream: &mut U, stream: U::Stream) -> FreeListId {
        let id = self.vacant_list(upstream);
        self.list_mut(id).stream = Some(stream);
        id
    }

    pub fn open_for_graph(&mut self, upstream: &mut U, end: U::Fence) -> FreeListId {
        let id = self.vacant_list(upstream);
        let list = self.list_mut(id);
        list.fence = Some(end);
        list.is_graph = true;
        id
    }

    /// Without a last fence, the list's memory waits for every stream instead.
    pub fn close(&mut self, upstream: &mut U, id: FreeListId, last_fence: Option<U::Fence>) {
        let index = id.index as usize;
        let list = &mut self.lists[index];
        list.stream = None;
        list.generation = list.generation.wrapping_add(1);
        if let Some(fence) = last_fence {
            self.set_fence(index, fence);
        } else {
            list.fence = None;
            let owners = [list.unfenced, list.pending()];
            let mut deferred = mem::take(&mut list.unfenced_frees);
            deferred.append(&mut list.pending_frees);
            let any_stream = self.list_mut(FreeListId::ANY_STREAM);
            any_stream.unfenced_frees.append(&mut deferred);
            let new_owner = any_stream.unfenced;
            for owner in owners {
                self.spans.transfer(owner, new_owner);
            }
        }
        self.poll_closed(upstream);
    }

    #[cfg(test)]
    pub fn active_count(&self) -> usize {
        self.active.len()
    }

    pub fn is_open(&self, id: FreeListId) -> bool {
        self.list(id).is_open_as(id)
    }

    #[inline]
    pub fn is_graph(&self, id: FreeListId) -> bool {
        self.list(id).is_graph
    }

    pub fn stream(&self, id: FreeListId) -> Option<&U::Stream> {
        self.list(id).stream.as_ref().filter(|_| self.is_open(id))
    }

    /// The owners whose spans a list's stream can take at once.
    #[inline]
    pub fn usable_by(&self, id: FreeListId) -> [Owner; 3] {
        // What was freed for any stream may still be in use on any stream.
        if id == FreeListId::ANY_STREAM {
            return [Owner::REUSABLE; 3];
        }
        let list = self.list(id);
        [list.unfenced, list.pending(), Owner::REUSABLE]
    }

    /// The owner that a block can simply be given to: the unfenced one, if this is the open list
    /// of a stream. Otherwise the block needs [`Self::free_slow`].
    #[inline]
    pub fn unfenced_owner(&self, id: FreeListId) -> Option<Owner> {
        let list = self.list(id);
        (!list.is_graph && list.is_open_as(id)).then_some(list.unfenced)
    }

    /// Frees a span to the list `id`, which may be a graph's or closed. `home` is the list that it
    /// was allocated for, and `stream_uses` are those of the other streams that it must wait for.
    pub fn free_slow(
        &mut self,
        span: SpanId,
        id: FreeListId,
        home: FreeListId,
        stream_uses: Vec<FreeListId>,
    ) {
        let mut pending_streams = stream_uses;
        pending_streams.retain(|other| *other != id);
        let list = self.list(id);
        let is_open = list.is_open_as(id);
        let is_open_graph = is_open && list.is_graph;
        // A graph's next run would read what this run has overwritten, unless it made the block.
        if is_open_graph && home != id {
            pending_streams.push(FreeListId::ANY_STREAM);
        }
        if !is_open || !pending_streams.is_empty() {
            pending_streams.push(id);
            self.advance(DeferredFree {
                span,
                pending_streams,
            });
        } else if is_open_graph {
            self.spans.give(span, list.pending(), Coalesce::SameOwner);
        } else {
            self.spans.give(span, list.unfenced, Coalesce::AlsoReusable);
        }
    }

    /// Puts a fence behind everything that has been freed so far. `held` is the heap's size.
    pub fn fence_all(&mut self, upstream: &mut U, held: u64) {
        for position in 0..self.active.len() {
            self.place_fence(upstream, held, self.active[position], Blocking::Forbidden);
        }
    }

    /// Makes reusable what is behind a fence that has passed, and places no new fence.
    pub fn poll_all(&mut self, upstream: &mut U) {
        for position in 0..self.active.len() {
            self.poll(upstream, self.active[position], Blocking::Forbidden);
        }
        self.retire_vacant();
    }

    /// Polls every fence, and places one on each list that has none. The list `except` gets one
    /// only for the sake of its deferred frees. `held` is the heap's size.
    pub fn poll_and_fence(
        &mut self,
        upstream: &mut U,
        held: u64,
        except: Option<FreeListId>,
        blocking: Blocking,
    ) -> Progress {
        let mut progress = Progress::default();
        for position in 0..self.active.len() {
            let index = self.active[position];
            progress.deferred_free_moved |= self.poll(upstream, index, blocking);
            let list = &self.lists[index];
            let is_excepted = except.is_some_and(|id| id.index as usize == index);
            // Replacing a fence that has not passed could put off the reuse for ever.
            if list.fence.is_none() && (!is_excepted || !list.unfenced_frees.is_empty()) {
                self.place_fence(upstream, held, index, blocking);
                progress.deferred_free_moved |= self.poll(upstream, index, blocking);
            }
            let list = &self.lists[index];
            progress.fence_pending |= list.fence.is_some() && !list.is_graph;
        }
        self.retire_vacant();
        progress
    }

    #[inline]
    fn list(&self, id: FreeListId) -> &FreeList<U> {
        &self.lists[id.index as usize]
    }

    fn list_mut(&mut self, id: FreeListId) -> &mut FreeList<U> {
        &mut self.lists[id.index as usize]
    }

    fn vacant_list(&mut self, upstream: &mut U) -> FreeListId {
        // Without this, a program that never needs to grow would gather closed lists.
        if self.vacant.is_empty() && !self.lists.is_empty() {
            self.poll_closed(upstream);
        }
        let position = self.vacant.pop().unwrap_or(self.lists.len());
        let index = u32::try_from(position).expect("fewer than 2^32 streams");
        if position == self.lists.len() {
            self.spans.add_owners(2);
            self.lists.push(FreeList {
                generation: 0,
                stream: None,
                unfenced: Owner(Owner::FIRST_FREE_LIST + 2 * index),
                fence: None,
                is_graph: false,
                unfenced_frees: Vec::new(),
                pending_frees: Vec::new(),
            });
        }
        self.active.push(position);
        FreeListId {
            index,
            generation: self.lists[position].generation,
        }
    }

    /// Polls the lists that only wait for their last fence, and retires those that are done.
    fn poll_closed(&mut self, upstream: &mut U) {
        let _entered = upstream.enter();
        for position in 0..self.active.len() {
            let index = self.active[position];
            if self.lists[index].stream.is_none() {
                self.poll(upstream, index, Blocking::Forbidden);
            }
        }
        self.retire_vacant();
    }

    /// A list that is done with costs no more time, and little memory, until it is opened again.
    fn retire_vacant(&mut self) {
        self.active.retain(|&index| {
            let list = &self.lists[index];
            if list.is_vacant() {
                self.spans.release_bins(list.unfenced);
                self.spans.release_bins(list.pending());
                self.vacant.push(index);
            }
            !list.is_vacant()
        });
    }

    fn place_fence(&mut self, upstream: &mut U, held: u64, index: usize, mut blocking: Blocking) {
        let list = &self.lists[index];
        let Some(stream) = &list.stream else { return };
        if !self.spans.has_any(list.unfenced) && list.unfenced_frees.is_empty() {
            return;
        }
        // Where a fence means waiting, that is better than leaving much of the heap idle.
        let large = held / BLOCKING_FENCE_DIVISOR;
        let has_large_span = |region| self.spans.find(list.unfenced, region, large).is_some();
        if Region::BOTH.into_iter().any(has_large_span) {
            blocking = Blocking::Allowed;
        }
        if let Some(fence) = upstream.fence(stream, blocking) {
            self.set_fence(index, fence);
        }
    }

    /// Makes all of a list's memory pending behind a new fence.
    fn set_fence(&mut self, index: usize, fence: U::Fence) {
        let list = &mut self.lists[index];
        self.spans.transfer(list.pending(), list.unfenced);
        list.unfenced = list.pending();
        list.fence = Some(fence);
        list.pending_frees.append(&mut list.unfenced_frees);
    }

    /// Makes a list's pending memory reusable if its fence has passed. Returns whether that moved a
    /// deferred free on.
    fn poll(&mut self, upstream: &mut U, index: usize, blocking: Blocking) -> bool {
        let list = &mut self.lists[index];
        let has_passed = |fence: &mut U::Fence| upstream.has_passed(fence, blocking);
        if list.fence.take_if(has_passed).is_none() {
            return false;
        }
        // The graph is gone, so its list closes.
        if mem::take(&mut list.is_graph) {
            list.generation = list.generation.wrapping_add(1);
        }
        self.spans.transfer(list.pending(), Owner::REUSABLE);
        let deferred_frees = mem::take(&mut list.pending_frees);
        let moved = !deferred_frees.is_empty();
        for deferred in deferred_frees {
            self.advance(deferred);
        }
        moved
    }

    /// Queues a deferred free on the next list that it must wait for, or else completes it.
    fn advance(&mut self, mut deferred: DeferredFree) {
        let Some(mut next) = deferred.pending_streams.pop() else {
            self.spans
                .give(deferred.span, Owner::REUSABLE, Coalesce::SameOwner);
            return;
        };
        if !self.is_open(next) {
            next = FreeListId::ANY_STREAM;
        }
        let list = self.list_mut(next);
        if list.is_graph {
            list.pending_frees.push(deferred);
        } else {
            list.unfenced_frees.push(deferred);
        }
    }
}
