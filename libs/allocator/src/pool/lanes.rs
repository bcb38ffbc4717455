//! How freed memory passes from one stream to the others.
//!
//! A lane has two owners in the heap. Blocks are freed to the *open* one. Placing a fence swaps the
//! two, so that the *sealed* one holds just what was freed before the fence, and turns clean when
//! the fence has passed. The lane's own stream can take from both at any time.

use std::{mem, thread, time::Duration};

use super::{
    Block, Pool, Upstream,
    heap::{Id, Owner, Region},
};

/// How long to sleep between two looks at fences that have not passed.
const PAUSE: Duration = Duration::from_micros(50);

/// Fences are looked at whenever one part in this many of the pool has been freed away from home.
const TRANSIT: u64 = 32;

/// The memory of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    slot: u32,
    /// Tells it from others that have had the slot.
    generation: u32,
}

impl Lane {
    /// For blocks that may be used on any stream.
    pub const ANYWHERE: Self = Self {
        slot: 0,
        generation: 0,
    };
}

/// How long to wait for streams to finish with what they have freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    AtMost(Duration),
    Endless,
}

/// A freed block that must wait for several lanes, one after another.
struct Traveller {
    span: Id,
    stops: Vec<Lane>,
}

pub struct Slot<S: Upstream> {
    generation: u32,
    /// None once the lane is closed.
    stream: Option<S::Stream>,
    pub open: Owner,
    /// The fence that the sealed half waits for.
    fence: Option<S::Fence>,
    /// Whether the fence stands behind all the work that the lane will ever have.
    pub is_final: bool,
    open_travellers: Vec<Traveller>,
    sealed_travellers: Vec<Traveller>,
}

impl<S: Upstream> Slot<S> {
    #[inline]
    pub fn sealed(&self) -> Owner {
        Owner(self.open.0 ^ 1)
    }

    #[inline]
    pub fn is_open_as(&self, lane: Lane) -> bool {
        self.generation == lane.generation
    }

    fn is_vacant(&self) -> bool {
        self.stream.is_none() && self.fence.is_none()
    }
}

impl<S: Upstream> Pool<S> {
    pub fn open(&mut self, stream: S::Stream) -> Lane {
        let lane = self.vacant_lane();
        self.slot_mut(lane).stream = Some(stream);
        lane
    }

    /// A lane for work that can run again and again until `end` passes, as a graph's does. It
    /// closes by itself then.
    pub fn open_until(&mut self, end: S::Fence) -> Lane {
        let lane = self.vacant_lane();
        let slot = self.slot_mut(lane);
        (slot.fence, slot.is_final) = (Some(end), true);
        lane
    }

    /// Closes an open lane whose stream cannot be asked for fences any more.
    pub fn close(&mut self, lane: Lane, last: Option<S::Fence>) {
        self.vacate_shelf(lane);
        let slot = self.slot_mut(lane);
        (slot.stream, slot.generation) = (None, slot.generation.wrapping_add(1));
        let (index, halves) = (lane.slot as usize, [slot.open, slot.sealed()]);
        match last {
            Some(fence) => self.seal(index, fence),
            None => {
                slot.fence = None;
                let mut travellers = mem::take(&mut slot.open_travellers);
                travellers.append(&mut slot.sealed_travellers);
                let anywhere = self.slot_mut(Lane::ANYWHERE);
                anywhere.open_travellers.append(&mut travellers);
                let heir = anywhere.open;
                halves
                    .into_iter()
                    .for_each(|half| self.heap.transfer(half, heir));
            }
        }
        self.look_at(index, false);
    }

    pub fn is_open(&self, lane: Lane) -> bool {
        self.slot(lane).is_open_as(lane)
    }

    /// The stream of a lane that is open.
    pub fn stream(&self, lane: Lane) -> Option<&S::Stream> {
        self.slot(lane)
            .stream
            .as_ref()
            .filter(|_| self.is_open(lane))
    }

    /// Puts a fence behind everything that has been freed so far.
    pub fn fence_all(&mut self) {
        self.clear_shelves();
        let _entered = self.upstream.enter();
        (0..self.slots.len()).for_each(|index| self.place_fence(index, false));
    }

    /// Cleans what is behind a fence that has passed, and places no new one.
    pub fn look_at_all(&mut self) {
        (0..self.slots.len()).for_each(|index| _ = self.look_at(index, false));
    }

    /// Cleans what the streams have finished with. Says whether some work is still awaited.
    pub(super) fn settle(&mut self, patience: Patience) -> bool {
        self.clear_shelves();
        let start = self.upstream.now();
        loop {
            let (moved, waiting) = self.sweep(None, patience == Patience::Endless);
            match patience {
                _ if moved => {}
                Patience::AtMost(time) if waiting && self.upstream.now() - start < time => {
                    thread::sleep(PAUSE);
                }
                _ => return waiting,
            }
        }
    }

    /// Fences each lane but one, and looks at every fence. Says whether a traveller moved on to
    /// another lane, and whether a stream's fence has yet to pass.
    pub(super) fn sweep(&mut self, except: Option<Lane>, wait: bool) -> (bool, bool) {
        let (mut moved, mut waiting) = (false, false);
        for index in 0..self.slots.len() {
            moved |= self.look_at(index, wait);
            let slot = &self.slots[index];
            // Moving a fence that has not passed could put it off for ever.
            if slot.fence.is_none()
                && (except.is_none_or(|lane| lane.slot as usize != index)
                    || !slot.open_travellers.is_empty())
            {
                self.place_fence(index, wait);
                moved |= self.look_at(index, wait);
            }
            let slot = &self.slots[index];
            waiting |= slot.fence.is_some() && !slot.is_final;
        }
        (moved, waiting)
    }

    /// Memory that is freed away from home will be wanted there again. If its fence were left until
    /// then, the pool would have to grow each time instead.
    #[cold]
    pub(super) fn note_transit(&mut self, size: u64) {
        self.in_transit += size;
        if self.in_transit > self.usage.held / TRANSIT
            && let Ok(_entered) = self.upstream.enter()
        {
            self.in_transit = 0;
            while self.sweep(None, false).0 {}
        }
    }

    #[cold]
    pub(super) fn free_with_care(&mut self, address: u64, block: Block, lane: Option<Lane>) {
        let lane = lane.unwrap_or(block.home);
        let mut stops = self.visits.remove(&address).unwrap_or_default();
        stops.retain(|stop| *stop != lane);
        let slot = self.slot(lane);
        let replays = slot.is_open_as(lane) && slot.is_final;
        // A graph's next run would read what this one has written over, unless it made the block.
        if replays && block.home != lane {
            stops.push(Lane::ANYWHERE);
        }
        if stops.is_empty() && slot.is_open_as(lane) {
            let owner = if replays { slot.sealed() } else { slot.open };
            self.heap.give(block.span, owner, !replays);
        } else {
            stops.push(lane);
            self.send_on(Traveller {
                span: block.span,
                stops,
            });
        }
    }

    #[inline]
    pub(super) fn slot(&self, lane: Lane) -> &Slot<S> {
        &self.slots[lane.slot as usize]
    }

    fn slot_mut(&mut self, lane: Lane) -> &mut Slot<S> {
        &mut self.slots[lane.slot as usize]
    }

    fn vacant_lane(&mut self) -> Lane {
        let vacant = self.slots.iter().position(Slot::is_vacant).or_else(|| {
            // Otherwise a program that never needs to grow would gather closed lanes.
            let is_closed = |slot: &Slot<S>| slot.stream.is_none();
            let _entered = self
                .slots
                .iter()
                .any(is_closed)
                .then(|| self.upstream.enter())?;
            (0..self.slots.len()).find(|index| {
                is_closed(&self.slots[*index]) && {
                    self.look_at(*index, false);
                    self.slots[*index].is_vacant()
                }
            })
        });
        let index = vacant.unwrap_or(self.slots.len());
        let slot = u32::try_from(index).expect("fewer streams than that");
        if vacant.is_none() {
            self.heap.add_owners(2);
            self.slots.push(Slot {
                generation: 0,
                stream: None,
                open: Owner(Owner::LANES + 2 * slot),
                fence: None,
                is_final: false,
                open_travellers: Vec::new(),
                sealed_travellers: Vec::new(),
            });
        }
        Lane {
            slot,
            generation: self.slots[index].generation,
        }
    }

    fn place_fence(&mut self, index: usize, may_block: bool) {
        let slot = &self.slots[index];
        let Some(stream) = &slot.stream else { return };
        if !self.heap.has_any(slot.open) && slot.open_travellers.is_empty() {
            return;
        }
        // Where a fence means waiting, that is better than letting much of the pool lie idle.
        let much = self.usage.held / 8;
        let may_block = may_block
            || Region::BOTH
                .iter()
                .any(|region| self.heap.find(slot.open, *region, much).is_some());
        if let Some(fence) = self.upstream.fence(stream, may_block) {
            self.seal(index, fence);
        }
    }

    fn seal(&mut self, index: usize, fence: S::Fence) {
        let slot = &mut self.slots[index];
        self.heap.transfer(slot.sealed(), slot.open);
        (slot.open, slot.fence) = (slot.sealed(), Some(fence));
        slot.sealed_travellers.append(&mut slot.open_travellers);
    }

    /// Cleans the sealed half if its fence has passed. Says whether it had travellers.
    fn look_at(&mut self, index: usize, wait: bool) -> bool {
        let slot = &mut self.slots[index];
        if slot
            .fence
            .take_if(|fence| self.upstream.has_passed(fence, wait))
            .is_none()
        {
            return false;
        }
        if mem::take(&mut slot.is_final) {
            slot.generation = slot.generation.wrapping_add(1);
        }
        self.heap.transfer(slot.sealed(), Owner::CLEAN);
        let travellers = mem::take(&mut slot.sealed_travellers);
        let moved = !travellers.is_empty();
        travellers
            .into_iter()
            .for_each(|traveller| self.send_on(traveller));
        moved
    }

    fn send_on(&mut self, mut traveller: Traveller) {
        let Some(stop) = traveller.stops.pop() else {
            self.heap.give(traveller.span, Owner::CLEAN, false);
            return;
        };
        let slot = self.slot_mut(if self.is_open(stop) {
            stop
        } else {
            Lane::ANYWHERE
        });
        match slot.is_final {
            true => slot.sealed_travellers.push(traveller),
            false => slot.open_travellers.push(traveller),
        }
    }
}
