//! An upstream that models streams and pages, and checks that no page is unmapped while in use.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use crate::{Blocking, Error, Upstream};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// Both the first address of a heap under test, and the size of its range.
pub const BASE: u64 = 1 << 40;

/// A stream or a graph. Its work is numbered, and done in order.
#[derive(Clone, Copy, Default)]
pub struct Queue {
    pub submitted: u64,
    pub done: u64,
}

/// A piece of work that reads or writes some memory.
struct Access {
    range: Range<u64>,
    queue: usize,
    number: u64,
}

#[derive(Default)]
pub struct Model {
    pub capacity: u64,
    /// Each page's size, by its address.
    pub pages: BTreeMap<u64, u64>,
    /// Each live block's size, by its address.
    pub live: BTreeMap<u64, u64>,
    pub queues: Vec<Queue>,
    /// The queues that are graphs, and still exist.
    pub graphs: Vec<usize>,
    accesses: Vec<Access>,
    /// Whether it places no fences, as while a graph is being captured.
    pub refuses_fences: bool,
    pub fences_placed: u64,
    clock: Duration,
}

impl Model {
    pub fn new(capacity: u64) -> Self {
        Self {
            capacity,
            ..Self::default()
        }
    }

    pub fn held(&self) -> u64 {
        self.pages.values().sum()
    }

    pub fn is_graph(&self, queue: usize) -> bool {
        self.graphs.contains(&queue)
    }

    /// The queues that have yet to finish with some of a range.
    pub fn users(&self, range: &Range<u64>) -> Vec<usize> {
        self.accesses
            .iter()
            .filter(|access| self.queues[access.queue].done < access.number)
            .filter(|access| access.range.start < range.end && range.start < access.range.end)
            .map(|access| access.queue)
            .collect()
    }

    pub fn overlaps_live_block(&self, range: &Range<u64>) -> bool {
        let last_before_end = self.live.range(..range.end).next_back();
        last_before_end.is_some_and(|(address, size)| address + size > range.start)
    }

    pub fn is_mapped(&self, range: &Range<u64>) -> bool {
        let (&first_page, _) = self.pages.range(..=range.start).next_back().unwrap();
        let pages = self.pages.range(first_page..range.end);
        first_page + pages.map(|(_, size)| size).sum::<u64>() >= range.end
    }

    /// Gives a queue work that uses a live block.
    pub fn access(&mut self, address: u64, queue: usize) {
        self.queues[queue].submitted += 1;
        self.accesses.push(Access {
            range: address..address + self.live[&address],
            queue,
            number: self.queues[queue].submitted,
        });
    }

    /// Completes a queue's work up to this number.
    pub fn finish(&mut self, queue: usize, number: u64) {
        let Queue { submitted, done } = &mut self.queues[queue];
        *done = number.min(*submitted).max(*done);
    }
}

impl Upstream for Model {
    /// A queue, or None for every stream.
    type Stream = Option<usize>;
    /// For each queue, the work that must be done. A graph's is not done while the graph exists.
    type Fence = Vec<(usize, u64)>;
    type Entered = ();
    type Error = Error;

    fn enter(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn map(&mut self, start: u64, size: u64, page: u64) -> Result<(), Error> {
        self.reclaim(size)?;
        assert!(start.is_multiple_of(page) && size.is_multiple_of(page));
        for address in (0..size / page).map(|index| start + index * page) {
            assert_eq!(self.pages.insert(address, page), None);
        }
        Ok(())
    }

    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<(), Error> {
        let range = start..start + size;
        assert!(!self.overlaps_live_block(&range));
        assert_eq!(self.users(&range), [], "unmapped while in use");
        for address in (0..size / page).map(|index| start + index * page) {
            assert_eq!(self.pages.remove(&address), Some(page));
        }
        Ok(())
    }

    fn available(&mut self) -> Result<u64, Error> {
        Ok(self.capacity - self.held())
    }

    fn reclaim(&mut self, bytes: u64) -> Result<(), Error> {
        if bytes > self.available()? {
            return Err(Error::OutOfMemory);
        }
        Ok(())
    }

    fn fence(&mut self, stream: &Option<usize>, _: Blocking) -> Option<Self::Fence> {
        self.fences_placed += 1;
        if self.refuses_fences {
            return None;
        }
        let queues = (0..self.queues.len()).filter(|queue| match stream {
            Some(only) => only == queue,
            None => !self.is_graph(*queue),
        });
        let fence = queues.map(|queue| (queue, self.queues[queue].submitted));
        Some(fence.collect())
    }

    fn has_passed(&mut self, fence: &Self::Fence, blocking: Blocking) -> bool {
        fence.iter().all(|&(queue, number)| {
            if self.is_graph(queue) {
                return false;
            }
            if blocking == Blocking::Allowed {
                self.finish(queue, number);
            }
            self.queues[queue].done >= number.min(self.queues[queue].submitted)
        })
    }

    fn now(&mut self) -> Duration {
        let now = self.clock;
        self.clock += Duration::from_millis(40);
        now
    }
}
