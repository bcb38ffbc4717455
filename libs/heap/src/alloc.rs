//! Allocating a block: from a free span if there is one, and otherwise from new pages.

use crate::{
    free_lists::FreeListId, heap::Heap, pages::Reclaim, sizes::ALIGNMENT, upstream::Upstream,
};

impl<U: Upstream> Heap<U> {
    /// Allocates a block for the stream of an open free list, and returns its address.
    ///
    /// `size` and `alignment` must be multiples of [`ALIGNMENT`].
    #[inline]
    pub fn alloc(
        &mut self,
        list: FreeListId,
        size: u64,
        alignment: u64,
        reclaim: Reclaim,
    ) -> Result<u64, U::Error> {
        if self.usage.check_limit(size).is_err() {
            // Idle blocks in the caches count against the limit until they are flushed.
            self.flush_caches();
            self.usage.check_limit(size)?;
        }
        let padded_size = size + alignment - ALIGNMENT;
        let span = match self.find_span(list, padded_size) {
            Some(span) => span,
            None => self.make_room(list, padded_size, reclaim)?,
        };
        Ok(self.cut_block(span, list, size, alignment))
    }
}
