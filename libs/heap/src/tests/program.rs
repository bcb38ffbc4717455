//! A program that uses a heap correctly, and checks each answer against the model.

use std::collections::BTreeMap;

use super::model::{BASE, Model, Queue};
use crate::{
    ALIGNMENT, Error, FINE_PAGE, FreeListId, Heap, Label, Reclaim, Request, SizeClass, Timeout,
    Usage,
    span::{Owner, Region},
};

/// A stream or a graph, as the heap and the model each know it.
#[derive(Clone, Copy)]
pub struct Stream {
    pub list: FreeListId,
    pub queue: usize,
}

/// Whether a stream can be fenced one last time as it is closed.
#[derive(Clone, Copy)]
pub enum LastFence {
    Placed,
    Missing,
}

pub struct Program {
    pub heap: Heap<Model>,
    /// The streams and graphs that exist.
    pub streams: Vec<Stream>,
    /// The queue that each live block was allocated for, unless it is for any stream.
    pub homes: BTreeMap<u64, Option<usize>>,
    /// The holder of each block that has been allocated, by its address.
    holders: BTreeMap<u64, u8>,
    next_holder: u8,
}

fn cache_key(queue: usize) -> u64 {
    queue as u64 + 1
}

impl Program {
    pub fn new(capacity: u64) -> Self {
        Self {
            heap: Heap::new(Model::new(capacity), BASE, BASE, None),
            streams: Vec::new(),
            homes: BTreeMap::new(),
            holders: BTreeMap::new(),
            next_holder: 0,
        }
    }

    pub fn model(&mut self) -> &mut Model {
        &mut self.heap.upstream
    }

    pub fn open_stream(&mut self) -> Stream {
        let queue = self.add_queue();
        let list = self.heap.open_list(Some(queue));
        self.streams.push(Stream { list, queue });
        Stream { list, queue }
    }

    pub fn open_graph(&mut self) {
        let queue = self.add_queue();
        self.model().graphs.push(queue);
        let list = self.heap.open_graph_list(vec![(queue, u64::MAX)]);
        self.streams.push(Stream { list, queue });
    }

    pub fn close(&mut self, index: usize, last_fence: LastFence) {
        let Stream { list, queue } = self.streams.remove(index);
        if self.model().is_graph(queue) {
            self.model().graphs.retain(|graph| *graph != queue);
            self.model().finish(queue, u64::MAX);
            return;
        }
        let fence = match last_fence {
            LastFence::Placed => Some(vec![(queue, self.model().queues[queue].submitted)]),
            LastFence::Missing => None,
        };
        self.heap.close_list(list, fence);
    }

    /// Allocates for a stream, or else for any. Returns None if the heap is out of memory.
    pub fn alloc(&mut self, stream: Option<Stream>, size: u64, alignment: u64) -> Option<u64> {
        let list = stream.map_or(FreeListId::ANY_STREAM, |stream| stream.list);
        let queue = stream.map(|stream| stream.queue);
        // Odd multiples of the alignment skip the cache, so that small blocks take both paths.
        let address = if let Some(queue) = queue
            && !self.model().is_graph(queue)
            && alignment == ALIGNMENT
            && size.is_multiple_of(2 * ALIGNMENT)
            && let Some(class) = SizeClass::of(size)
        {
            let address = self.alloc_cached(list, cache_key(queue), class)?;
            let size = class.size();
            assert!((size..=3 * size).contains(&self.size_of(address)));
            address
        } else {
            let address = self.alloc_uncached(list, size, alignment)?;
            assert_eq!(self.size_of(address), size);
            address
        };

        let size = self.size_of(address);
        let range = address..address + size;
        let model = self.model();
        assert!(address.is_multiple_of(alignment) && !model.overlaps_live_block(&range));
        assert!(
            model.users(&range).iter().all(|user| Some(*user) == queue),
            "reused early"
        );
        assert!(model.is_mapped(&range), "not all mapped");
        model.live.insert(address, size);
        if let Some(queue) = queue {
            model.access(address, queue);
        }
        self.homes.insert(address, queue);
        self.holders.insert(address, self.next_holder);
        self.next_holder = (self.next_holder + 1) % 5;
        Some(address)
    }

    /// Frees a block on the stream that it was allocated for, and checks that it is gone.
    pub fn free(&mut self, address: u64) {
        let size = self.model().live.remove(&address).unwrap();
        let label = self.heap.block_info(address).unwrap().label;
        let key = self.homes.remove(&address).unwrap().map(cache_key);
        let free_to_cache = |heap: &Heap<Model>| heap.caches.lock(key?)?.free(address);
        if free_to_cache(&self.heap).is_none() {
            assert_eq!(self.heap.free(address, None), Ok((size, label)));
        }
        assert_eq!(free_to_cache(&self.heap), None);
        assert_eq!(self.heap.block_info(address), None);
        assert_eq!(
            self.heap.free(address, None),
            Err(Error::NotABlock(address))
        );
    }

    /// Uses and frees a block on another stream, which first waits for the block's own stream.
    pub fn free_on(&mut self, address: u64, stream: Stream) {
        if let Some(home) = self.homes[&address]
            && !self.model().is_graph(home)
            && !self.model().is_graph(stream.queue)
        {
            self.model().finish(home, u64::MAX);
        }
        self.model().access(address, stream.queue);
        self.model().live.remove(&address);
        self.homes.remove(&address);
        self.heap.free(address, Some(stream.list)).unwrap();
    }

    /// The heap's figures equal the model's, and are within the limit.
    pub fn check_usage(&mut self) {
        let Usage {
            live, held, limit, ..
        } = self.heap.usage;
        let live = live - self.heap.caches.idle_bytes();
        assert_eq!(live, self.model().live.values().sum());
        assert_eq!(held, self.model().held());
        let by_holder = self.heap.usage.live_by_holder;
        assert_eq!(by_holder.iter().sum::<u64>(), self.heap.usage.live);
        assert_eq!(self.heap.live_blocks().count(), self.homes.len());
        for (address, block) in self.heap.live_blocks() {
            assert_eq!(block.label.holder, self.holders[&address]);
        }
        assert!(live <= limit && held <= limit.saturating_add(FINE_PAGE - 1));
    }

    /// With nothing live and no graph, all can be had in one block, and then all is given back.
    pub fn check_nothing_is_lost(&mut self) {
        self.model().refuses_fences = false;
        for address in self.homes.clone().into_keys() {
            self.free(address);
        }
        while !self.streams.is_empty() {
            self.close(0, LastFence::Placed);
        }
        let most = self.heap.usage.limit.min(self.model().capacity);
        let all = self.alloc(None, most, ALIGNMENT).expect("the full maximum");
        self.free(all);
        self.heap.trim(Timeout::Never).unwrap();
        assert_eq!(self.model().held(), 0);
        assert!(self.heap.stream_uses.is_empty());
        let spans = &self.heap.free_lists.spans;
        let holes = Region::BOTH.map(|region| spans.list(Owner::UNMAPPED, region, 0).count());
        assert_eq!(holes, [1, 1]);
    }

    fn add_queue(&mut self) -> usize {
        self.model().queues.push(Queue::default());
        self.model().queues.len() - 1
    }

    fn size_of(&self, address: u64) -> u64 {
        self.heap.block_info(address).unwrap().size
    }

    fn alloc_cached(&mut self, list: FreeListId, key: u64, class: SizeClass) -> Option<u64> {
        let cache = self.heap.caches.lock(key);
        if let Some(address) = cache.and_then(|cache| cache.alloc(class, self.next_holder)) {
            return Some(address);
        }
        let address = self.alloc_uncached(list, class.size(), ALIGNMENT)?;
        assert!(self.heap.add_to_cache(address, key));
        Some(address)
    }

    fn alloc_uncached(&mut self, list: FreeListId, size: u64, alignment: u64) -> Option<u64> {
        let request = Request {
            size,
            alignment,
            label: Label {
                holder: self.next_holder,
                padding: 0,
            },
            reclaim: Reclaim::Allowed,
        };
        match self.heap.alloc(list, request) {
            Err(Error::OutOfMemory) => None,
            result => Some(result.unwrap()),
        }
    }
}
