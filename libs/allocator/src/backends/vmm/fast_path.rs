//! The way to a stream's cache of small blocks, which needs no lock on the heap.

use std::sync::Arc;

use tranche_heap::{LockedCache, SizeClass, StreamCaches};

use crate::{
    cuda::Context,
    holder::Holder,
    streams::{self, ANY, LEGACY},
};

pub struct FastPath {
    pub caches: Arc<StreamCaches>,
    pub primary_context: Context,
}

/// The cache key of an unwatched stream. A watched one's is its handle, which never has the top bit.
pub fn cache_key_for_id(stream_id: u64) -> u64 {
    stream_id | 1 << 63
}

impl FastPath {
    #[inline]
    pub fn alloc(&self, class: SizeClass, stream: usize, holder: Holder) -> Option<u64> {
        self.cache(stream)?.alloc(class, holder as u8)
    }

    #[inline]
    pub fn free(&self, address: u64, stream: usize) -> Option<()> {
        self.cache(stream)?.free(address)
    }

    pub fn idle_bytes(&self) -> u64 {
        self.caches.idle_bytes()
    }

    #[inline(always)]
    fn cache(&self, stream: usize) -> Option<LockedCache<'_>> {
        // A watched stream needs no call to the driver. No key is `ANY`.
        if stream > LEGACY
            && streams::is_none_capturing()
            && let Some(cache) = self.caches.lock(stream as u64)
        {
            return Some(cache);
        }
        self.ask_driver_for_cache(stream)
    }

    #[inline(never)]
    fn ask_driver_for_cache(&self, stream: usize) -> Option<LockedCache<'_>> {
        if stream <= LEGACY {
            // Each context has a legacy stream of its own, and only the primary one's has a cache.
            if Context::current().is_some_and(|context| context != self.primary_context) {
                return None;
            }
            return self.caches.lock(LEGACY as u64);
        }
        if stream == ANY || streams::may_be_capturing(stream) {
            return None;
        }
        self.caches.lock(stream as u64).or_else(|| {
            let stream_id = streams::id_of(stream).ok()?;
            self.caches.lock(cache_key_for_id(stream_id))
        })
    }
}
