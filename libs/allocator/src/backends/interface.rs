//! What every backend takes and does.

use std::ffi::c_int;

use tranche_heap::{Label, Request, Timeout, Usage};

use crate::{cuda::Context, error::Result};

/// A request for a block on a stream.
#[derive(Clone, Copy)]
pub struct AllocRequest {
    pub block: Request,
    pub stream: usize,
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
    /// The size and the label of the live block that starts at this address.
    fn describe(&self, address: u64) -> Result<(u64, Label)>;
    /// Visits the address, the size and the label of each live block.
    fn each_block(&self, visit: &mut dyn FnMut(u64, u64, Label));
    /// Has every block that is live now be freed through the backend.
    fn vacate_caches(&mut self) {}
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
