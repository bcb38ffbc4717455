//! Keeps one of the heap's free lists for each of CUDA's streams.

use std::{ffi::c_int, ops::Range, os::fd::OwnedFd, sync::Arc, time::Instant};

use rustc_hash::FxHashMap;
use tranche_heap::{BlockInfo, FreeListId, Heap, Label, Timeout, Upstream, Usage};

use super::{
    addresses,
    fast_path::{FastPath, cache_key_for_id},
    shares::Shares,
    upstream::{Stream, VmmUpstream},
};
use crate::{
    backends::interface::{AllocRequest, BackendControl, LastFence},
    cuda::{
        Context, Fence,
        vmm::{PageProperties, Reservation},
    },
    error::{Error, Result},
    streams::{self, ANY, Capture, LEGACY, WATCHED},
};

/// At least this many free lists of unwatched streams are kept, though their streams may be gone.
const MIN_UNWATCHED_LISTS: usize = 128;

/// What tells apart the streams whose handles do not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum StreamKey {
    /// The legacy stream, as seen from a context or from none.
    Legacy(Option<Context>),
    Id(u64),
    Capturing {
        capture: u64,
        stream: usize,
    },
}

pub struct VmmBackend {
    heap: Heap<VmmUpstream>,
    /// The free lists of watched streams, by handle.
    watched: FxHashMap<usize, FreeListId>,
    /// The entry of `watched` that was last used.
    last_watched: Option<(usize, FreeListId)>,
    unwatched: FxHashMap<StreamKey, FreeListId>,
    /// The length at which `unwatched` is next pruned.
    prune_at: usize,
    shares: Shares,
}

impl VmmBackend {
    pub fn start(device: c_int, context: Context) -> Result<Self> {
        let properties = PageProperties::for_device(device)?;
        let reservation = addresses::reserve(device)?;
        let Reservation { start, size, .. } = reservation;
        let upstream = VmmUpstream {
            device,
            context,
            properties,
            reservation: Arc::new(reservation),
            started_at: Instant::now(),
        };
        let any_stream = Stream {
            context,
            handle: None,
        };
        Ok(Self {
            heap: Heap::new(upstream, start, size, any_stream),
            watched: FxHashMap::default(),
            last_watched: None,
            unwatched: FxHashMap::default(),
            prune_at: MIN_UNWATCHED_LISTS,
            shares: Shares::default(),
        })
    }

    pub fn fast_path(&self) -> FastPath {
        FastPath {
            caches: Arc::clone(&self.heap.caches),
            primary_context: self.heap.upstream.context,
        }
    }

    pub fn addresses(&self) -> Range<u64> {
        let Reservation { start, size, .. } = *self.heap.upstream.reservation;
        start..start + size
    }

    pub fn reservation(&self) -> Arc<Reservation> {
        Arc::clone(&self.heap.upstream.reservation)
    }

    /// The addresses of the small pages, on which all small blocks lie.
    pub fn fine_addresses(&self) -> Range<u64> {
        let Range { start, end } = self.addresses();
        start..start.midpoint(end)
    }

    #[inline]
    pub fn alloc(&mut self, request: AllocRequest) -> Result<u64> {
        let list = self.free_list(request.stream)?;
        let address = self.heap.alloc(list, request.block)?;
        // What is in a cache does not count against its holder's limit.
        let holder = usize::from(request.block.label.holder);
        if request.is_cached
            && self.heap.usage.limit_by_holder[holder] == u64::MAX
            && let Some(key) = self.cache_key(request.stream, list)
        {
            self.heap.add_to_cache(address, key);
        }
        Ok(address)
    }

    #[inline]
    pub fn free(&mut self, address: u64, stream: Option<usize>) -> Result<(u64, Label)> {
        let stream = match stream {
            None if streams::is_any_capturing() => self.home_stream(address),
            given => given,
        };
        let list = stream.map(|stream| self.free_list(stream)).transpose()?;
        self.shares.note_free(address);
        self.heap.free(address, list)
    }

    pub fn block_info(&self, address: u64) -> Result<BlockInfo> {
        self.heap
            .block_info(address)
            .ok_or(Error::NotABlock(address))
    }

    pub fn block_around(&self, address: u64) -> Result<Range<u64>> {
        let block = self.heap.block_around(address);
        block.ok_or(Error::NotABlock(address))
    }

    /// Notes that a range is shared for a live block's sake, and returns the range's serial number.
    pub fn share(&mut self, block: u64, range: Range<u64>) -> Result<u64> {
        self.heap.remove_from_cache(block)?;
        Ok(self.shares.add(block, range))
    }

    pub fn page_size_at(&self, address: u64) -> u64 {
        self.heap.page_size_at(address)
    }

    pub fn serial_of(&self, shared: &Range<u64>) -> Option<u64> {
        self.shares.serial_of(shared)
    }

    pub fn export_page(&self, address: u64) -> Result<OwnedFd> {
        self.heap.upstream.reservation.export_page(address)
    }

    /// The key by which [`FastPath`] will look for a stream's cache, if it will.
    fn cache_key(&self, stream: usize, list: FreeListId) -> Option<u64> {
        if stream == ANY {
            return None;
        }
        let Stream { context, handle } = *self.heap.stream(list)?;
        match handle {
            Some(LEGACY) if context != self.heap.upstream.context => None,
            Some(handle) => Some(handle as u64),
            None => streams::id_of(stream).ok().map(cache_key_for_id),
        }
    }

    /// The stream that a block was allocated for, if that could have started capturing since.
    #[cold]
    fn home_stream(&self, address: u64) -> Option<usize> {
        let home = self.heap.block_info(address)?.home;
        let handle = self.heap.stream(home)?.handle?;
        (handle > LEGACY).then_some(handle)
    }

    #[inline(always)]
    fn free_list(&mut self, stream: usize) -> Result<FreeListId> {
        match self.last_watched {
            Some((last, list)) if last == stream && !streams::may_be_capturing(stream) => Ok(list),
            _ => self.find_list(stream),
        }
    }

    fn find_list(&mut self, stream: usize) -> Result<FreeListId> {
        let key = if let Some(capture) = streams::capture_of(stream)? {
            return self.graph_list(capture, stream);
        } else if stream <= LEGACY {
            StreamKey::Legacy(Context::current())
        } else if let Some(list) = self.watched.get(&stream) {
            self.last_watched = Some((stream, *list));
            return Ok(*list);
        } else if stream == ANY {
            return Ok(FreeListId::ANY_STREAM);
        } else {
            StreamKey::Id(streams::id_of(stream)?)
        };
        match self.unwatched.get(&key) {
            Some(list) => Ok(*list),
            None => self.open_list(key, stream),
        }
    }

    #[cold]
    fn open_list(&mut self, key: StreamKey, stream: usize) -> Result<FreeListId> {
        if let Some(&context) = WATCHED.lock().get(&stream) {
            let list = self.heap.open_list(Stream {
                context,
                handle: Some(stream),
            });
            self.watched.insert(stream, list);
            return Ok(list);
        }
        self.prune_unwatched();
        let device = self.heap.upstream.device;
        let primary = self.heap.upstream.context;
        let list = match key {
            StreamKey::Legacy(Some(context))
                if context == primary || context.device()? == device =>
            {
                self.heap.open_list(Stream {
                    context,
                    handle: Some(LEGACY),
                })
            }
            // With no context on this card, the legacy stream is taken to be the primary context's.
            StreamKey::Legacy(_) => {
                let primary_key = StreamKey::Legacy(Some(primary));
                match self.unwatched.get(&primary_key) {
                    Some(list) => *list,
                    None => self.open_list(primary_key, stream)?,
                }
            }
            _ => self.heap.open_list(Stream {
                context: streams::context_of(stream)?,
                handle: None,
            }),
        };
        self.unwatched.insert(key, list);
        Ok(list)
    }

    /// The free list that a stream has for as long as it is part of one capture.
    #[cold]
    fn graph_list(&mut self, capture: Capture, stream: usize) -> Result<FreeListId> {
        let key = StreamKey::Capturing {
            capture: capture.id,
            stream: streams::unique_handle(stream),
        };
        if let Some(list) = self.unwatched.get(&key) {
            return Ok(*list);
        }
        self.prune_unwatched();
        let end = Fence::behind_graph(capture.graph)?;
        let list = self.heap.open_graph_list(end);
        self.unwatched.insert(key, list);
        Ok(list)
    }

    /// Nothing says when an unwatched stream is gone, so from time to time all are taken to be.
    fn prune_unwatched(&mut self) {
        if self.unwatched.len() < self.prune_at {
            return;
        }
        self.unwatched.retain(|key, list| {
            if let StreamKey::Id(_) = key {
                self.heap.close_list(*list, None);
            }
            self.heap.is_open(*list)
        });
        self.prune_at = 2 * self.unwatched.len() + MIN_UNWATCHED_LISTS;
    }
}

impl BackendControl for VmmBackend {
    fn usage(&mut self) -> &mut Usage {
        &mut self.heap.usage
    }

    fn record_stream(&mut self, address: u64, stream: usize) -> Result<()> {
        let list = self.free_list(stream)?;
        self.heap.record_stream(address, list)
    }

    fn describe(&self, address: u64) -> Result<(u64, Label)> {
        let block = self.block_info(address)?;
        Ok((block.size, block.label))
    }

    fn each_block(&self, visit: &mut dyn FnMut(u64, u64, Label)) {
        for (address, block) in self.heap.live_blocks() {
            visit(address, block.size, block.label);
        }
    }

    fn vacate_caches(&mut self) {
        self.heap.vacate_caches();
    }

    fn trim(&mut self, timeout: Timeout) -> Result<bool> {
        self.heap.trim(timeout)
    }

    fn defragment(&mut self) -> Result<()> {
        self.heap.defragment()
    }

    fn enable_peer_access(&mut self, peer: c_int) -> Result<()> {
        self.heap.upstream.reservation.enable_peer_access(peer)
    }

    fn before_capture(&mut self) {
        self.heap.fence_all();
    }

    fn forget_stream(&mut self, stream: usize, last_fence: LastFence) {
        self.last_watched = None;
        let Some(list) = self.watched.remove(&stream) else {
            return;
        };
        let fence = match (last_fence, self.heap.stream(list)) {
            (LastFence::Possible, Some(open)) => Fence::behind_stream(open.context, stream).ok(),
            _ => None,
        };
        let _entered = self.heap.upstream.enter();
        self.heap.close_list(list, fence);
    }

    fn forget_context(&mut self, context: Context) {
        let _entered = context.enter();
        self.last_watched = None;
        let heap = &mut self.heap;
        // Closes a list if its stream is in that context, and says whether the list is still open.
        let mut survives = |list: FreeListId| {
            if heap
                .stream(list)
                .is_some_and(|stream| stream.context == context)
            {
                heap.close_list(list, Some(Fence::Passed));
            }
            heap.is_open(list)
        };
        self.watched.retain(|_, list| survives(*list));
        self.unwatched
            .retain(|key, list| survives(*list) && *key != StreamKey::Legacy(Some(context)));
        // The fences that are left in that context have passed, and must go before it does.
        self.heap.poll_fences();
    }
}
