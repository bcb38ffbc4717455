//! The heap, and its blocks on the pages that are mapped now. Nothing here maps or unmaps a page.

use std::{mem, ops::Range, sync::Arc, thread, time::Duration};

use rustc_hash::FxHashMap;

use crate::{
    error::Error,
    free_lists::{FreeListId, FreeLists},
    label::Label,
    remap_budget::RemapBudget,
    size_classes::SizeClass,
    sizes::{ALIGNMENT, LARGE_BLOCK},
    span::{Region, SpanId},
    span_table::{Coalesce, SpanTable},
    stream_cache::{CacheId, Evicted, StreamCaches},
    upstream::{Blocking, Upstream},
    usage::Usage,
};

/// How long to sleep between two polls of fences that have not passed.
const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// Fences are polled whenever one part in this many of the heap has been freed across streams.
const CROSS_STREAM_DIVISOR: u64 = 32;

/// How long to wait for streams to finish with what they have freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timeout {
    /// At most this long.
    After(Duration),
    /// As long as it takes.
    Never,
}

impl Timeout {
    /// Not at all.
    pub const IMMEDIATE: Self = Self::After(Duration::ZERO);
}

/// What is known of a live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockInfo {
    /// Its size in bytes.
    pub size: u64,
    /// The size of the pages that it lies on.
    pub page_size: u64,
    /// The free list that it was allocated for.
    pub home: FreeListId,
    /// What it is known by.
    pub label: Label,
}

#[derive(Clone, Copy)]
struct Block {
    span: SpanId,
    /// The free list that it was allocated for.
    home: FreeListId,
    /// Whether it has an entry in `Heap::stream_uses`.
    has_stream_uses: bool,
    cache: Option<CacheId>,
    /// What it is counted under. While it belongs to a cache, that has its real label.
    label: Label,
}

/// A stream-ordered heap over one range of addresses.
pub struct Heap<U: Upstream> {
    pub(crate) free_lists: FreeLists<U>,
    /// The live blocks, by address.
    blocks: FxHashMap<u64, Block>,
    /// By a block's address, the lists that it must wait for besides the one that it is freed to.
    pub(crate) stream_uses: FxHashMap<u64, Vec<FreeListId>>,
    /// The bytes that have been freed across streams since fences were last polled.
    cross_stream_bytes: u64,
    pub(crate) remap_budget: RemapBudget,
    /// Its figures and limits. A block that is idle in a stream's cache counts as live here.
    pub usage: Usage,
    /// Its caches of small blocks, which can be used without a lock on the heap.
    pub caches: Arc<StreamCaches>,
    /// Where its pages and fences come from.
    pub upstream: U,
}

impl<U: Upstream> Heap<U> {
    /// A heap over a range of addresses. `any_stream` stands for every stream of the card.
    ///
    /// Both `start` and half of `size` must be multiples of the coarse page.
    pub fn new(mut upstream: U, start: u64, size: u64, any_stream: U::Stream) -> Self {
        let mut heap = Self {
            free_lists: FreeLists::new(SpanTable::new(start, size)),
            blocks: FxHashMap::default(),
            stream_uses: FxHashMap::default(),
            cross_stream_bytes: 0,
            remap_budget: RemapBudget::new(upstream.now()),
            usage: Usage::default(),
            caches: StreamCaches::new(start).into(),
            upstream,
        };
        heap.open_list(any_stream);
        heap
    }

    /// Opens a free list for a stream.
    pub fn open_list(&mut self, stream: U::Stream) -> FreeListId {
        self.free_lists.open(&mut self.upstream, stream)
    }

    /// Opens a free list for a graph, whose work can run again and again until `end` passes. The
    /// list then closes by itself.
    pub fn open_graph_list(&mut self, end: U::Fence) -> FreeListId {
        self.free_lists.open_for_graph(&mut self.upstream, end)
    }

    /// Closes an open free list whose stream cannot be asked for fences any more. Without a last
    /// fence, its memory waits for every stream instead.
    pub fn close_list(&mut self, list: FreeListId, last_fence: Option<U::Fence>) {
        let caches = Arc::clone(&self.caches);
        caches.vacate(Some(list), |evicted| self.take_from_cache(evicted));
        self.free_lists.close(&mut self.upstream, list, last_fence);
    }

    /// Whether a free list is still open.
    pub fn is_open(&self, list: FreeListId) -> bool {
        self.free_lists.is_open(list)
    }

    /// The stream of a free list that is open.
    pub fn stream(&self, list: FreeListId) -> Option<&U::Stream> {
        self.free_lists.stream(list)
    }

    /// Frees a block behind the work of an open list's stream, or else of the stream that it was
    /// allocated for. Returns its size and its label.
    #[inline]
    pub fn free(
        &mut self,
        address: u64,
        list: Option<FreeListId>,
    ) -> Result<(u64, Label), U::Error> {
        let Some(block) = self.blocks.remove(&address) else {
            return Err(Error::NotABlock(address).into());
        };
        let label = match block.cache.map(|cache| self.caches.remove(cache, address)) {
            None => block.label,
            Some(Ok(label)) => label,
            Some(Err(error)) => {
                self.blocks.insert(address, block);
                return Err(error.into());
            }
        };
        let list = list.unwrap_or(block.home);
        let size = self.free_to_list(address, block, list);
        if block.has_stream_uses || block.home == FreeListId::ANY_STREAM || list != block.home {
            self.note_cross_stream_free(size);
        }
        Ok((size, label))
    }

    /// Keeps a block, once it is freed, from being reused before this list's stream is done too.
    pub fn record_stream(&mut self, address: u64, list: FreeListId) -> Result<(), U::Error> {
        self.uncache(address)?.has_stream_uses = true;
        let uses = self.stream_uses.entry(address).or_default();
        if !uses.contains(&list) {
            uses.push(list);
        }
        Ok(())
    }

    /// Makes sure that a live block will be freed by [`Self::free`], and not to a cache.
    pub fn remove_from_cache(&mut self, address: u64) -> Result<(), U::Error> {
        self.uncache(address)?;
        Ok(())
    }

    /// The same for every block, so that no cache serves anything until a block is added to one.
    pub fn vacate_caches(&mut self) {
        let caches = Arc::clone(&self.caches);
        caches.vacate(None, |evicted| self.take_from_cache(evicted));
    }

    /// Describes the live block that starts at this address.
    pub fn block_info(&self, address: u64) -> Option<BlockInfo> {
        self.describe(address, self.blocks.get(&address)?)
    }

    /// The size of the pages that are, or would be, mapped at an address of the heap.
    pub fn page_size_at(&self, address: u64) -> u64 {
        self.free_lists.spans.region_of(address).page_size()
    }

    /// Every live block with its address, in no order.
    pub fn live_blocks(&self) -> impl Iterator<Item = (u64, BlockInfo)> {
        self.blocks
            .iter()
            .filter_map(|(&address, block)| Some((address, self.describe(address, block)?)))
    }

    /// The addresses of the live block that has this one. Unless that is its start, this has to
    /// look through all the blocks.
    pub fn block_around(&self, address: u64) -> Option<Range<u64>> {
        let range_of =
            |(&start, block): (&u64, &Block)| start..start + self.free_lists.spans[block.span].size;
        let exact = self.blocks.get_key_value(&address);
        let mut ranges = exact.into_iter().chain(&self.blocks).map(range_of);
        let range = ranges.find(|range| range.contains(&address))?;
        self.block_info(range.start).map(|_| range)
    }

    /// Adds a block to the cache with this key, and returns whether one could be had. The block
    /// must have just been allocated, with the size of a [`SizeClass`].
    pub fn add_to_cache(&mut self, address: u64, key: u64) -> bool {
        let Some(block) = self.blocks.get_mut(&address) else {
            return false;
        };
        let size = self.free_lists.spans[block.span].size;
        block.cache = SizeClass::of(size).and_then(|class| {
            self.caches
                .insert(key, block.home, address, class, block.label.holder)
        });
        if block.cache.is_some() {
            let label = mem::take(&mut block.label);
            self.usage.relabel(size, label, block.label);
        }
        block.cache.is_some()
    }

    /// Puts a fence behind everything that has been freed so far.
    pub fn fence_all(&mut self) {
        self.flush_caches();
        let _entered = self.upstream.enter();
        self.free_lists
            .fence_all(&mut self.upstream, self.usage.held);
    }

    /// Makes reusable what is behind a fence that has passed, and places no new fence.
    pub fn poll_fences(&mut self) {
        self.free_lists.poll_all(&mut self.upstream);
    }

    /// Makes room in the tables that grow with the number of blocks, for one more.
    #[inline]
    pub(crate) fn reserve_entries(&mut self) -> Result<(), Error> {
        self.blocks.try_reserve(1)?;
        Ok(self.free_lists.spans.reserve()?)
    }

    /// A free span of at least this size that a list's stream can use at once.
    #[inline]
    pub(crate) fn find_span(&self, list: FreeListId, size: u64) -> Option<SpanId> {
        let owners = self.free_lists.usable_by(list);
        let find_in = |region| {
            let [first, second, third] = owners;
            let find = |owner| self.free_lists.spans.find(owner, region, size);
            find(first).or_else(|| find(second)).or_else(|| find(third))
        };
        if size >= LARGE_BLOCK
            && let Some(span) = find_in(Region::Coarse)
        {
            return Some(span);
        }
        find_in(Region::Fine)
    }

    /// Cuts a live block out of a free span that is large enough, and returns its address.
    #[inline]
    pub(crate) fn cut_block(
        &mut self,
        mut span: SpanId,
        list: FreeListId,
        size: u64,
        alignment: u64,
        label: Label,
    ) -> u64 {
        let spans = &mut self.free_lists.spans;
        if alignment == ALIGNMENT {
            spans.take(span, size);
        } else {
            let start = spans[span].start.next_multiple_of(alignment);
            span = spans.take_part(span, start, size);
        }
        let address = spans[span].start;
        // A graph uses its blocks each time it runs, whichever stream frees them.
        let has_stream_uses = self.free_lists.is_graph(list);
        if has_stream_uses {
            self.stream_uses.insert(address, vec![list]);
        }
        let block = Block {
            span,
            home: list,
            has_stream_uses,
            cache: None,
            label,
        };
        self.blocks.insert(address, block);
        self.usage.record_alloc(size, label);
        address
    }

    /// Frees every block that is idle in a cache, each to its own stream's list.
    pub(crate) fn flush_caches(&mut self) {
        let caches = Arc::clone(&self.caches);
        caches.flush(|evicted| self.take_from_cache(evicted));
    }

    /// Makes reusable what the streams have finished with, and fences the rest, apart from what
    /// the list `except` holds. It does not wait for a fence to pass.
    pub(crate) fn collect_finished(&mut self, except: Option<FreeListId>) {
        loop {
            let progress = self.free_lists.poll_and_fence(
                &mut self.upstream,
                self.usage.held,
                except,
                Blocking::Forbidden,
            );
            if !progress.deferred_free_moved {
                return;
            }
        }
    }

    /// Waits for the streams to finish with all that has been freed, and makes it reusable. Returns
    /// whether some stream has yet to finish.
    pub(crate) fn wait_for_streams(&mut self, timeout: Timeout) -> bool {
        self.flush_caches();
        let blocking = match timeout {
            Timeout::After(_) => Blocking::Forbidden,
            Timeout::Never => Blocking::Allowed,
        };
        let start = self.upstream.now();
        loop {
            let held = self.usage.held;
            let progress = self
                .free_lists
                .poll_and_fence(&mut self.upstream, held, None, blocking);
            if progress.deferred_free_moved {
                continue;
            }
            if let Timeout::After(duration) = timeout
                && progress.fence_pending
                && self.upstream.now() - start < duration
            {
                thread::sleep(POLL_INTERVAL);
            } else {
                return progress.fence_pending;
            }
        }
    }

    fn describe(&self, address: u64, block: &Block) -> Option<BlockInfo> {
        let span = &self.free_lists.spans[block.span];
        Some(BlockInfo {
            size: span.size,
            page_size: span.region.page_size(),
            home: block.home,
            label: match block.cache {
                Some(cache) => self.caches.label_if_live(cache, address)?,
                None => block.label,
            },
        })
    }

    fn uncache(&mut self, address: u64) -> Result<&mut Block, Error> {
        let not_a_block = Error::NotABlock(address);
        if let Some(cache) = self.blocks.get(&address).ok_or(not_a_block)?.cache {
            let label = self.caches.remove(cache, address)?;
            self.take_from_cache(Evicted::InUse(address, label));
        }
        self.blocks.get_mut(&address).ok_or(not_a_block)
    }

    fn take_from_cache(&mut self, evicted: Evicted) {
        match evicted {
            Evicted::Idle(address) => {
                if let Some(block) = self.blocks.remove(&address) {
                    self.free_to_list(address, block, block.home);
                }
            }
            Evicted::InUse(address, label) => {
                if let Some(block) = self.blocks.get_mut(&address) {
                    let size = self.free_lists.spans[block.span].size;
                    self.usage.relabel(size, block.label, label);
                    block.label = label;
                    block.cache = None;
                }
            }
        }
    }

    /// Frees a block that has been removed from `blocks`, and returns its size.
    #[inline]
    fn free_to_list(&mut self, address: u64, block: Block, list: FreeListId) -> u64 {
        let size = self.free_lists.spans[block.span].size;
        self.usage.record_free(size, block.label);
        if !block.has_stream_uses
            && let Some(owner) = self.free_lists.unfenced_owner(list)
        {
            let spans = &mut self.free_lists.spans;
            spans.give(block.span, owner, Coalesce::AlsoReusable);
        } else {
            self.free_slow(address, block, list);
        }
        size
    }

    #[cold]
    fn free_slow(&mut self, address: u64, block: Block, list: FreeListId) {
        let stream_uses = self.stream_uses.remove(&address).unwrap_or_default();
        self.free_lists
            .free_slow(block.span, list, block.home, stream_uses);
    }

    /// Memory that another stream frees will be wanted again by the stream that allocated it. If
    /// its fence were placed only then, the heap would have to grow each time instead.
    #[cold]
    fn note_cross_stream_free(&mut self, size: u64) {
        self.cross_stream_bytes += size;
        if self.cross_stream_bytes > self.usage.held / CROSS_STREAM_DIVISOR
            && let Ok(_entered) = self.upstream.enter()
        {
            self.cross_stream_bytes = 0;
            self.collect_finished(None);
        }
    }
}
