//! Growing, shrinking and defragmenting.
//!
//! No block ever moves. Idle pages are unmapped wherever they lie, and new ones are mapped side by
//! side where a block needs them.

use std::time::Duration;

use super::{
    COARSE_PAGE, FINE_PAGE, LARGE, Lane, Patience, Pool, Upstream,
    heap::{Id, Owner, Region},
};
use crate::error::{Error, Result};

/// The pool would rather move idle pages than hold more than its peak of live bytes, and one part
/// in this many, and [`LEEWAY`].
const WASTE: u64 = 32;
const LEEWAY: u64 = 4 * COARSE_PAGE;
/// To grow by more than one part in this many at once is a leap.
const LEAP: u64 = 64;
/// It clears the shelves before it grows, if more than one part in this many lies on them.
const SHELVED: u64 = 4;
/// It would also rather move pages than take the last of the card, where CUDA needs a little.
const COURTESY: u64 = 256 << 20;
/// A block this large is worth coarse pages even near a limit: fine ones would be slow to give back.
const HUGE: u64 = 2 << 30;

/// Where to map pages for a block.
struct Plan {
    hole: Id,
    /// The bytes to map at its start.
    size: u64,
    /// An idle span just before it, in which the block is to start.
    head: Option<Id>,
}

impl<S: Upstream> Pool<S> {
    /// Gives back every page that is wholly idle. Says whether some work is still awaited.
    pub fn shrink(&mut self, patience: Patience) -> Result<bool> {
        if self.usage.held == 0 {
            return Ok(false);
        }
        let _entered = self.upstream.enter()?;
        let waiting = self.settle(patience);
        self.release(u64::MAX)?;
        Ok(waiting)
    }

    /// Gathers the idle pages into one span that suits a block of any size.
    pub fn defragment(&mut self) -> Result<()> {
        let _entered = self.upstream.enter()?;
        self.settle(Patience::Endless);
        let idle = self.release(u64::MAX)?;
        let size = idle.min(self.room()?) / FINE_PAGE * FINE_PAGE;
        let hole = self.heap.find(Owner::HOLE, Region::Fine, size.max(1));
        let Some(hole) = hole.filter(|_| size > 0) else {
            return Ok(());
        };
        match self.grow(Plan {
            hole,
            size,
            head: None,
        }) {
            // Another process has taken the memory meanwhile, as it could have asked to.
            Err(Error::OutOfMemory) => Ok(()),
            grown => grown.map(drop),
        }
    }

    /// Finds a span of at least this size that a lane can use, at whatever cost.
    #[cold]
    pub(super) fn make_room(&mut self, lane: Lane, size: u64, insist: bool) -> Result<Id> {
        let _entered = self.upstream.enter()?;
        if self.shelves.idle_bytes() > self.usage.held / SHELVED + LEEWAY {
            self.clear_shelves();
        }
        // The lane's own fence is needed only where it cannot reuse what it has freed.
        while self
            .sweep(Some(lane).filter(|lane| *lane != Lane::ANYWHERE), false)
            .0
        {}
        if let Some(span) = self.find(lane, size) {
            return Ok(span);
        }
        match self.grow_without_blocking(lane, size) {
            Err(Error::OutOfMemory) => self.grow_under_pressure(lane, size, insist),
            result => result,
        }
    }

    fn grow_without_blocking(&mut self, lane: Lane, size: u64) -> Result<Id> {
        let (available, usage) = (self.upstream.available()?, self.usage);
        let peak = usage.most_ever_live().max(usage.live + size);
        let fair = (peak + peak / WASTE + LEEWAY).saturating_sub(usage.held);
        let room = usage.room(available);
        let comfortable = fair.min(room).min(available.saturating_sub(COURTESY));
        // Coarse pages are harder to free, so the last half of the way to a limit has few. Pages
        // that move become fine ones, which every block can use, so that they do not move back.
        let coarse = size >= LARGE
            && (size >= HUGE || usage.held + size < room.saturating_sub(size))
            && self.plan(lane, Region::Coarse, size)?.size <= comfortable;
        let region = if coarse { Region::Coarse } else { Region::Fine };

        // Small blocks would otherwise stop for a page every few calls while the pool fills.
        let ahead = (usage.held / WASTE).min(comfortable) / FINE_PAGE * FINE_PAGE;
        if size <= FINE_PAGE / 2 && ahead > FINE_PAGE {
            return self.grow(self.plan(lane, region, ahead)?);
        }
        let growth = self.plan(lane, region, size)?.size;
        let (start, is_leap) = (self.upstream.now(), growth > usage.held / LEAP);
        let permit = (growth > comfortable).then(|| self.allowance.permit(start, peak, is_leap));
        let Some(permit) = permit.flatten() else {
            return self.replace(lane, region, size, u64::MAX);
        };
        let timed_out = self.settle(Patience::AtMost(permit.patience));
        let span = self
            .find(lane, size)
            .map_or_else(|| self.replace(lane, region, size, comfortable), Ok);
        self.allowance
            .charge(permit, growth, self.upstream.now(), timed_out);
        span
    }

    fn grow_under_pressure(&mut self, lane: Lane, size: u64, insist: bool) -> Result<Id> {
        // A stream that is waited for may itself be waiting for this thread, so that comes last.
        for patience in [Patience::AtMost(Duration::ZERO), Patience::Endless] {
            self.settle(patience);
            if let Some(span) = self.find_by_search(size) {
                return Ok(span);
            }
            let room = self.room()?;
            match self.replace(lane, Region::Fine, size, room) {
                Err(Error::OutOfMemory) => {}
                result => return result,
            }
        }
        self.release(u64::MAX)?;
        let plan = self.plan(lane, Region::Fine, size)?;
        if !insist || plan.size > self.usage.room(u64::MAX) {
            return Err(Error::OutOfMemory);
        }
        self.upstream
            .demand((plan.size + self.usage.headroom).next_multiple_of(FINE_PAGE))?;
        let coarse = self.plan(lane, Region::Coarse, size)?;
        let suits = size >= HUGE && coarse.size <= self.room()?.min(plan.size + COARSE_PAGE);
        self.grow(if suits { coarse } else { plan })
    }

    /// Maps pages for a block, and first gives back idle ones to keep the growth within `growth`.
    fn replace(&mut self, lane: Lane, region: Region, size: u64, growth: u64) -> Result<Id> {
        let mut plan = self.plan(lane, region, size)?;
        if plan.size > growth {
            // The head is set aside meanwhile: its pages are already in the right place.
            let head = plan.head.map(|head| (head, self.heap[head]));
            head.inspect(|(id, span)| self.heap.take(*id, span.size));
            let released = self.release(plan.size - growth);
            head.inspect(|(id, span)| _ = self.heap.give(*id, span.owner, false));
            released?;
            plan = self.plan(lane, region, size)?;
        }
        if plan.size > self.room()? {
            return Err(Error::OutOfMemory);
        }
        self.grow(plan)
    }

    /// Looks at the clean spans that [`Self::find`] passes over to save time.
    fn find_by_search(&self, size: u64) -> Option<Id> {
        let regions = Region::BOTH
            .into_iter()
            .take(if size >= LARGE { 2 } else { 1 });
        let mut spans = regions.flat_map(|region| self.heap.list(Owner::CLEAN, region, size));
        spans.find(|span| self.heap[*span].size >= size)
    }

    fn room(&mut self) -> Result<u64> {
        Ok(self.usage.room(self.upstream.available()?))
    }

    /// Chooses the hole that takes the least mapping, among a few.
    fn plan(&self, lane: Lane, region: Region, size: u64) -> Result<Plan> {
        const CANDIDATES: usize = 64;
        let plan = |hole: Id| {
            let before = self.heap[hole].before;
            let head = self
                .usable_by(lane)
                .contains(&self.heap[before].owner)
                .then_some(before);
            let lacking = size.saturating_sub(head.map_or(0, |head| self.heap[head].size));
            let size = lacking.max(1).next_multiple_of(region.page());
            (size <= self.heap[hole].size).then_some(Plan { hole, size, head })
        };
        let holes = |least| self.heap.list(Owner::HOLE, region, least).take(CANDIDATES);
        let sure = self
            .heap
            .find(Owner::HOLE, region, size.next_multiple_of(region.page()));
        let plans = holes(0).chain(holes(size)).chain(sure).filter_map(plan);
        plans.min_by_key(|plan| plan.size).ok_or(Error::OutOfMemory)
    }

    fn grow(&mut self, Plan { hole, size, head }: Plan) -> Result<Id> {
        let span = self.heap[hole];
        self.upstream.map(span.start, size, span.region.page())?;
        self.usage.hold(self.usage.held + size);
        self.heap.take(hole, size);
        let owner = head.map_or(Owner::CLEAN, |head| self.heap[head].owner);
        Ok(self.heap.give(hole, owner, false))
    }

    /// Unmaps about this many bytes of clean pages, from the smallest spans, and says how many.
    fn release(&mut self, wanted: u64) -> Result<u64> {
        let listed = |region: Region| self.heap.list(Owner::CLEAN, region, region.page());
        let mut spans: Vec<_> = Region::BOTH.into_iter().flat_map(listed).collect();
        spans.sort_by_key(|span| self.heap[*span].size);
        let mut released = 0;
        for id in spans {
            let (page, (start, whole)) = (self.heap[id].region.page(), self.heap[id].whole_pages());
            let size = whole
                .min(wanted.saturating_sub(released))
                .next_multiple_of(page);
            if size > 0 {
                let start = start + whole - size;
                self.upstream.unmap(start, size, page)?;
                let pages = self.heap.take_part(id, start, size);
                self.heap.give(pages, Owner::HOLE, false);
                self.usage.hold(self.usage.held - size);
                released += size;
            }
        }
        Ok(released)
    }
}
