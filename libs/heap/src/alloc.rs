//! Allocating a block: from a free span if there is one, and otherwise from new pages.

use crate::{
    free_lists::FreeListId, heap::Heap, label::Label, pages::Reclaim, sizes::ALIGNMENT,
    upstream::Upstream,
};

/// A request for a block.
#[derive(Clone, Copy)]
pub struct Request {
    /// A multiple of [`ALIGNMENT`].
    pub size: u64,
    /// A multiple of [`ALIGNMENT`].
    pub alignment: u64,
    /// What the block is to be known by.
    pub label: Label,
    /// Whether other processes may be asked for their idle memory.
    pub reclaim: Reclaim,
}

impl Request {
    /// A request with the usual alignment and no label, that stays within this process.
    #[inline]
    pub fn new(size: u64) -> Self {
        Self {
            size,
            alignment: ALIGNMENT,
            label: Label::default(),
            reclaim: Reclaim::Forbidden,
        }
    }
}

impl<U: Upstream> Heap<U> {
    /// Allocates a block for the stream of an open free list, and returns its address.
    #[inline]
    pub fn alloc(&mut self, list: FreeListId, request: Request) -> Result<u64, U::Error> {
        let Request {
            size,
            alignment,
            label,
            reclaim,
        } = request;
        if self.usage.check_limit(size, label).is_err() {
            // Idle blocks in the caches count against the limit until they are flushed.
            self.flush_caches();
            self.usage.check_limit(size, label)?;
        }
        self.reserve_entries()?;
        let padded_size = size + alignment - ALIGNMENT;
        let span = match self.find_span(list, padded_size) {
            Some(span) => span,
            None => self.make_room(list, padded_size, reclaim)?,
        };
        Ok(self.cut_block(span, list, size, alignment, label))
    }
}
