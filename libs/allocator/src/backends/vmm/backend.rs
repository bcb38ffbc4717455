//! Keeps one of the heap's free lists for each of CUDA's streams.

use std::{ffi::c_int, ops::Range, os::fd::OwnedFd, sync::Arc, time::Instant};

use rustc_hash::FxHashMap;
use tranche_heap::{BlockInfo, COARSE_PAGE, FreeListId, Heap, Timeout, Upstream, Usage};

use super::{
    fast_path::{FastPath, cache_key_for_id},
    upstream::{Stream, VmmUpstream},
};
use crate::{
    backends::interface::{AllocRequest, BackendControl, LastFence},
    cuda::{
        Context, Fence, get,
        vmm::{PageProperties, Reservation},
    },
    error::{Error, Result, Status},
    streams::{self, ANY, Capture, LEGACY, WATCHED},
};

/// Addresses cost nothing, and holes between live blocks use them up.
const PREFERRED_RESERVATION: u64 = 1 << 40;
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
    unwatched: FxHashMap<StreamKey, FreeListId>,
    /// The length at which `unwatched` is next pruned.
    prune_at: usize,
}

impl VmmBackend {
    pub fn start(device: c_int, context: Context) -> Result<Self> {
        let properties = PageProperties::for_device(device)?;
        let reservation = reserve_addresses(device)?;
        let Reservation { start, size, .. } = reservation;
        let upstream = VmmUpstream {
            device,
            context,
            properties,
            reservation,
            started_at: Instant::now(),
        };
        let any_stream = Stream {
            context,
            handle: None,
        };
        Ok(Self {
            heap: Heap::new(upstream, start, size, any_stream),
            watched: FxHashMap::default(),
            unwatched: FxHashMap::default(),
            prune_at: MIN_UNWATCHED_LISTS,
        })
    }

    pub fn fast_path(&self) -> FastPath {
        FastPath {
            caches: Arc::clone(&self.heap.caches),
            primary_context: self.heap.upstream.context,
        }
    }

    pub fn addresses(&self) -> Range<u64> {
        let Reservation { start, size, .. } = self.heap.upstream.reservation;
        start..start + size
    }

    #[inline]
    pub fn alloc(&mut self, request: AllocRequest) -> Result<u64> {
        let list = self.free_list(request.stream)?;
        let address = self
            .heap
            .alloc(list, request.size, request.alignment, request.reclaim)?;
        if request.is_cached
            && let Some(key) = self.cache_key(request.stream, list)
        {
            self.heap.add_to_cache(address, key);
        }
        Ok(address)
    }

    #[inline]
    pub fn free(&mut self, address: u64, stream: Option<usize>) -> Result<u64> {
        let stream = match stream {
            None if streams::is_any_capturing() => self.home_stream(address),
            given => given,
        };
        let list = stream.map(|stream| self.free_list(stream)).transpose()?;
        self.heap.free(address, list)
    }

    pub fn block_info(&self, address: u64) -> Result<BlockInfo> {
        self.heap
            .block_info(address)
            .ok_or(Error::NotABlock(address))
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

    #[inline]
    fn free_list(&mut self, stream: usize) -> Result<FreeListId> {
        let key = if let Some(capture) = streams::capture_of(stream)? {
            return self.graph_list(capture, stream);
        } else if stream <= LEGACY {
            StreamKey::Legacy(Context::current())
        } else if let Some(list) = self.watched.get(&stream) {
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

fn reserve_addresses(device: c_int) -> Result<Reservation> {
    // SAFETY: it takes only a place for its result.
    let card_size = unsafe { get!(cuDeviceTotalMem_v2(device)) }? as u64;
    let min_size = (4 * card_size).next_multiple_of(2 * COARSE_PAGE);
    Reservation::new(PREFERRED_RESERVATION.max(2 * min_size), device)
        .or_else(|_| Reservation::new(min_size, device))
        .map_err(|_| {
            Status::Unsupported.with_message(
                "the process may not reserve enough virtual addresses; check `ulimit -v`",
            )
        })
}

impl BackendControl for VmmBackend {
    fn usage(&mut self) -> &mut Usage {
        &mut self.heap.usage
    }

    fn record_stream(&mut self, address: u64, stream: usize) -> Result<()> {
        let list = self.free_list(stream)?;
        self.heap.record_stream(address, list)
    }

    fn is_for_one_stream(&self, address: u64) -> Result<bool> {
        Ok(self.block_info(address)?.home != FreeListId::ANY_STREAM)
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
