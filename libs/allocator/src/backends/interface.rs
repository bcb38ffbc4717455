//! What every backend takes and does.

use std::ffi::c_int;

use tranche_heap::{Reclaim, Timeout, Usage};

use crate::{cuda::Context, error::Result};

/// A request for a block. Its size and alignment are multiples of 256.
#[derive(Clone, Copy)]
pub struct AllocRequest {
    pub size: u64,
    pub alignment: u64,
    pub stream: usize,
    pub reclaim: Reclaim,
    /// Whether the block is to belong to its stream's cache. Its size is then a cached size.
    pub is_cached: bool,
}

/// Whether one last fence can be placed on a stream that is going away.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LastFence {
    Possible,
    /// The stream is gone already, or is capturing.
    Impossible,
}

/// What every backend does besides allocating and freeing, which are not called through a trait
/// object so that they can be inlined.
pub trait BackendControl {
    fn usage(&mut self) -> &mut Usage;
    /// Keeps a block, once it is freed, from reuse until another stream has caught up too.
    fn record_stream(&mut self, address: u64, stream: usize) -> Result<()>;
    /// Whether a live block was allocated for one stream, and not for any.
    fn is_for_one_stream(&self, address: u64) -> Result<bool>;
    /// Gives back idle memory. Returns whether more will be idle once some work is done.
    fn trim(&mut self, timeout: Timeout) -> Result<bool>;
    fn defragment(&mut self) -> Result<()>;
    fn enable_peer_access(&mut self, peer: c_int) -> Result<()>;
    /// Called before a capture begins, while none is under way.
    fn before_capture(&mut self) {}
    /// Called when a watched handle will soon mean another stream, or none.
    fn forget_stream(&mut self, stream: usize, last_fence: LastFence);
    /// Called when a context is about to be destroyed, and its work is done.
    fn forget_context(&mut self, context: Context);
}
