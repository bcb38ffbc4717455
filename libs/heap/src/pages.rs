//! Mapping and unmapping the heap's pages: growing, trimming and defragmenting.
//!
//! No block ever moves. To *remap* is to unmap idle pages wherever they lie, and to map new ones
//! side by side where a block needs them.

use crate::{
    error::{Error, is_out_of_memory},
    free_lists::FreeListId,
    heap::{Heap, Timeout},
    remap_budget::Growth,
    sizes::{COARSE_PAGE, FINE_PAGE, LARGE_BLOCK},
    span::{Owner, Region, SpanId},
    span_table::Coalesce,
    upstream::Upstream,
};

/// The heap would rather remap than hold more than its peak of live bytes, plus one part in this
/// many of that peak or else [`SLACK`].
const WASTE_DIVISOR: u64 = 54;
const SLACK: u64 = 4 * COARSE_PAGE;
/// It flushes the caches before it grows if more than one part in this many of it is idle in them.
const CACHED_DIVISOR: u64 = 4;
/// It would also rather remap than take this last part of the card, of which CUDA needs a little.
const DRIVER_MARGIN: u64 = 256 << 20;
/// A block this large is worth coarse pages even near a limit: fine ones would be slow to unmap.
const HUGE_BLOCK: u64 = 2 << 30;
/// How many of the smallest holes are compared for a mapping, and how many of the block's size.
const CANDIDATE_HOLES: usize = 64;

/// Whether an allocation may have other processes give up their idle memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reclaim {
    /// It fails instead.
    Forbidden,
    /// It does so as a last resort.
    Allowed,
}

/// Where to map pages for a block.
struct Mapping {
    hole: SpanId,
    /// The bytes to map at the start of the hole.
    size: u64,
    /// A free span just before the hole, in which the block is to start.
    head: Option<SpanId>,
}

impl<U: Upstream> Heap<U> {
    /// Unmaps every page that is wholly idle. Returns whether some stream has yet to finish with
    /// what it has freed.
    pub fn trim(&mut self, timeout: Timeout) -> Result<bool, U::Error> {
        if self.usage.held == 0 {
            return Ok(false);
        }
        let _entered = self.upstream.enter()?;
        let is_pending = self.wait_for_streams(timeout);
        self.unmap_idle(u64::MAX)?;
        Ok(is_pending)
    }

    /// Gathers the idle pages into one span that suits a block of any size.
    pub fn defragment(&mut self) -> Result<(), U::Error> {
        let _entered = self.upstream.enter()?;
        self.wait_for_streams(Timeout::Never);
        let unmapped = self.unmap_idle(u64::MAX)?;
        let size = unmapped.min(self.max_growth()?) / FINE_PAGE * FINE_PAGE;
        if size == 0 {
            return Ok(());
        }
        let spans = &self.free_lists.spans;
        let Some(hole) = spans.find(Owner::UNMAPPED, Region::Fine, size) else {
            return Ok(());
        };
        let mapped = self.map(Mapping {
            hole,
            size,
            head: None,
        });
        // Another process has taken the memory meanwhile, which it could have asked for anyway.
        if is_out_of_memory(&mapped) {
            return Ok(());
        }
        mapped.map(drop)
    }

    /// Finds a span of at least this size that a list's stream can use, at whatever cost.
    #[cold]
    pub(crate) fn make_room(
        &mut self,
        list: FreeListId,
        size: u64,
        reclaim: Reclaim,
    ) -> Result<SpanId, U::Error> {
        let _entered = self.upstream.enter()?;
        if self.caches.idle_bytes() > self.usage.held / CACHED_DIVISOR + SLACK {
            self.flush_caches();
        }
        // The list needs a fence of its own only if it cannot reuse what it has freed.
        let reuses_its_own = list != FreeListId::ANY_STREAM;
        self.collect_finished(reuses_its_own.then_some(list));
        if let Some(span) = self.find_span(list, size) {
            return Ok(span);
        }
        let grown = self.grow_without_blocking(list, size);
        if is_out_of_memory(&grown) {
            return self.grow_under_pressure(list, size, reclaim);
        }
        grown
    }

    /// Grows, or remaps if growing would be wasteful and the remap budget allows it.
    fn grow_without_blocking(&mut self, list: FreeListId, size: u64) -> Result<SpanId, U::Error> {
        let available = self.upstream.available()?;
        let held = self.usage.held;
        let peak_live = self.usage.all_time_peak_live().max(self.usage.live + size);
        let max_growth = self.usage.max_growth(available);
        // Growing by more than this is allowed, but remapping is preferred.
        let soft_max_growth = (peak_live + (peak_live / WASTE_DIVISOR).max(SLACK))
            .saturating_sub(held)
            .min(max_growth)
            .min(available.saturating_sub(DRIVER_MARGIN));

        // Coarse pages are harder to free, so the last half of the way to a limit has few. Remapped
        // pages become fine ones, which every block can use, so that they are not remapped back.
        let suits_coarse_pages = size >= LARGE_BLOCK
            && (size >= HUGE_BLOCK || held + size < max_growth.saturating_sub(size))
            && self.plan(list, Region::Coarse, size)?.size <= soft_max_growth;
        let region = if suits_coarse_pages {
            Region::Coarse
        } else {
            Region::Fine
        };

        // Small blocks would otherwise stop for a page every few calls while the heap fills.
        let batch = (held / WASTE_DIVISOR).min(soft_max_growth) / FINE_PAGE * FINE_PAGE;
        if size <= FINE_PAGE / 2 && batch > FINE_PAGE {
            return self.map(self.plan(list, region, batch)?);
        }

        let growth = Growth {
            size: self.plan(list, region, size)?.size,
            held,
            peak_live,
        };
        let start = self.upstream.now();
        if growth.size <= soft_max_growth {
            return self.remap(list, region, size, u64::MAX);
        }
        let Some(permit) = self.remap_budget.permit(start, growth) else {
            return self.remap(list, region, size, u64::MAX);
        };
        let timed_out = self.wait_for_streams(Timeout::After(permit.timeout));
        let span = match self.find_span(list, size) {
            Some(span) => Ok(span),
            None => self.remap(list, region, size, soft_max_growth),
        };
        let end = self.upstream.now();
        if timed_out {
            self.remap_budget.note_timeout(&permit, end);
        }
        self.remap_budget.charge(permit, end);
        span
    }

    /// Waits for every stream and remaps, and then turns to other processes if that is allowed.
    fn grow_under_pressure(
        &mut self,
        list: FreeListId,
        size: u64,
        reclaim: Reclaim,
    ) -> Result<SpanId, U::Error> {
        // A stream that is waited for may itself be waiting for this thread, so that comes last.
        for timeout in [Timeout::IMMEDIATE, Timeout::Never] {
            self.wait_for_streams(timeout);
            if let Some(span) = self.search_reusable(size) {
                return Ok(span);
            }
            let max_growth = self.max_growth()?;
            let remapped = self.remap(list, Region::Fine, size, max_growth);
            if !is_out_of_memory(&remapped) {
                return remapped;
            }
        }
        self.unmap_idle(u64::MAX)?;
        let fine = self.plan(list, Region::Fine, size)?;
        if reclaim == Reclaim::Forbidden || fine.size > self.usage.max_growth(u64::MAX) {
            return Err(Error::OutOfMemory.into());
        }
        let needed = (fine.size + self.usage.headroom).next_multiple_of(FINE_PAGE);
        self.upstream.reclaim(needed)?;
        let coarse = self.plan(list, Region::Coarse, size)?;
        let suits_coarse_pages =
            size >= HUGE_BLOCK && coarse.size <= self.max_growth()?.min(fine.size + COARSE_PAGE);
        self.map(if suits_coarse_pages { coarse } else { fine })
    }

    /// Maps pages for a block, and first unmaps idle ones to keep within `target_growth` if it can.
    fn remap(
        &mut self,
        list: FreeListId,
        region: Region,
        size: u64,
        target_growth: u64,
    ) -> Result<SpanId, U::Error> {
        let mut mapping = self.plan(list, region, size)?;
        if mapping.size > target_growth {
            self.unmap_idle_except(mapping.head, mapping.size - target_growth)?;
            mapping = self.plan(list, region, size)?;
        }
        if mapping.size > self.max_growth()? {
            return Err(Error::OutOfMemory.into());
        }
        self.map(mapping)
    }

    /// Looks through the reusable spans that [`Self::find_span`] passes over to save time.
    fn search_reusable(&self, size: u64) -> Option<SpanId> {
        let regions: &[Region] = if size >= LARGE_BLOCK {
            &Region::BOTH
        } else {
            &[Region::Fine]
        };
        let spans = &self.free_lists.spans;
        regions
            .iter()
            .flat_map(|region| spans.list(Owner::REUSABLE, *region, size))
            .find(|span| spans[*span].size >= size)
    }

    fn max_growth(&mut self) -> Result<u64, U::Error> {
        Ok(self.usage.max_growth(self.upstream.available()?))
    }

    /// Chooses, among a few holes, the one in which a block needs the least mapping.
    fn plan(&self, list: FreeListId, region: Region, size: u64) -> Result<Mapping, Error> {
        let spans = &self.free_lists.spans;
        let usable_owners = self.free_lists.usable_by(list);
        let mapping_in = |hole: SpanId| {
            let before = spans[hole].before;
            let head = usable_owners
                .contains(&spans[before].owner)
                .then_some(before);
            let missing = size.saturating_sub(head.map_or(0, |head| spans[head].size));
            let size = missing.max(1).next_multiple_of(region.page_size());
            (size <= spans[hole].size).then_some(Mapping { hole, size, head })
        };
        let holes_from = |min_size| {
            spans
                .list(Owner::UNMAPPED, region, min_size)
                .take(CANDIDATE_HOLES)
        };
        let whole_pages = size.next_multiple_of(region.page_size());
        let sure_to_fit = spans.find(Owner::UNMAPPED, region, whole_pages);
        let candidates = holes_from(0).chain(holes_from(size)).chain(sure_to_fit);
        candidates
            .filter_map(mapping_in)
            .min_by_key(|mapping| mapping.size)
            .ok_or(Error::OutOfMemory)
    }

    /// Maps new pages, and returns the free span that they have become part of.
    fn map(&mut self, Mapping { hole, size, head }: Mapping) -> Result<SpanId, U::Error> {
        let spans = &mut self.free_lists.spans;
        let page_size = spans[hole].region.page_size();
        self.upstream.map(spans[hole].start, size, page_size)?;
        self.usage.set_held(self.usage.held + size);
        spans.take(hole, size);
        let owner = head.map_or(Owner::REUSABLE, |head| spans[head].owner);
        Ok(spans.give(hole, owner, Coalesce::SameOwner))
    }

    /// Like [`Self::unmap_idle`], but it spares the head of a mapping, whose pages are already in
    /// the right place.
    fn unmap_idle_except(&mut self, head: Option<SpanId>, wanted: u64) -> Result<u64, U::Error> {
        let Some(head) = head else {
            return self.unmap_idle(wanted);
        };
        let span = self.free_lists.spans[head];
        self.free_lists.spans.take(head, span.size);
        let unmapped = self.unmap_idle(wanted);
        let spans = &mut self.free_lists.spans;
        spans.give(head, span.owner, Coalesce::SameOwner);
        unmapped
    }

    /// Unmaps about this many bytes of reusable pages, from the smallest spans, and returns how many.
    fn unmap_idle(&mut self, wanted: u64) -> Result<u64, U::Error> {
        let spans = &mut self.free_lists.spans;
        let mut candidates: Vec<_> = Region::BOTH
            .into_iter()
            .flat_map(|region| spans.list(Owner::REUSABLE, region, region.page_size()))
            .collect();
        candidates.sort_by_key(|id| spans[*id].size);
        let mut unmapped = 0;
        for id in candidates {
            let page_size = spans[id].region.page_size();
            let (pages_start, pages_size) = spans[id].whole_pages();
            let size = pages_size
                .min(wanted.saturating_sub(unmapped))
                .next_multiple_of(page_size);
            if size > 0 {
                let start = pages_start + pages_size - size;
                self.upstream.unmap(start, size, page_size)?;
                let pages = spans.take_part(id, start, size);
                spans.give(pages, Owner::UNMAPPED, Coalesce::SameOwner);
                self.usage.set_held(self.usage.held - size);
                unmapped += size;
            }
        }
        Ok(unmapped)
    }
}
