//! The three sizes of a pool on a card.

use crate::bytes::Bytes;

/// What one pool has of one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    /// What the pool is guaranteed.
    pub request: Bytes,
    /// The most that it may hold. Only an elastic pool's is more than its request.
    pub limit: Bytes,
    /// What is kept from other pods. It is never below the request. After a shrink it
    /// stays above the request until the node has seen the memory freed.
    pub booked: Bytes,
}

impl Resources {
    /// Those of a new pool with this share and limit.
    pub fn new(share: Bytes, limit: Bytes) -> Self {
        Self {
            request: share,
            limit,
            booked: share,
        }
    }

    /// Changes the sizes. Growth is booked at once, while a shrink frees nothing yet.
    pub fn resize(&mut self, share: Bytes, limit: Bytes) {
        self.request = share;
        self.limit = limit;
        self.booked = self.booked.max(share);
    }

    /// Whether memory from before a shrink is still booked.
    pub fn is_shrinking(&self) -> bool {
        self.booked > self.request
    }

    /// Frees what is booked beyond both the request and what the pool was seen to use.
    pub fn release_unused(&mut self, used: Bytes) {
        self.booked = self.booked.min(used).max(self.request);
    }
}
