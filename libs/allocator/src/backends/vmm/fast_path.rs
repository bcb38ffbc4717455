//! The way to a stream's shelf, which needs no lock on the pool.

use std::sync::Arc;

use crate::{
    cuda::Context,
    pool::{Locked, Shelves},
    streams::{self, ANY, LEGACY},
};

pub struct FastPath {
    pub shelves: Arc<Shelves>,
    pub primary: Context,
}

/// No handle has its top bit set.
pub fn key_of_id(id: u64) -> u64 {
    id | 1 << 63
}

impl FastPath {
    #[inline]
    pub fn take(&self, size: u64, stream: usize) -> Option<u64> {
        self.shelf(stream)?.take(size)
    }

    #[inline]
    pub fn put(&self, address: u64, stream: usize) -> Option<()> {
        self.shelf(stream)?.put(address)
    }

    pub fn idle_bytes(&self) -> u64 {
        self.shelves.idle_bytes()
    }

    #[inline]
    fn shelf(&self, stream: usize) -> Option<Locked<'_>> {
        if stream <= LEGACY {
            let in_primary = Context::current().is_none_or(|context| context == self.primary);
            return in_primary.then(|| self.shelves.of(LEGACY as u64))?;
        }
        if stream == ANY || streams::may_be_capturing(stream) {
            return None;
        }
        self.shelves
            .of(stream as u64)
            .or_else(|| self.shelves.of(key_of_id(streams::id_of(stream).ok()?)))
    }
}
