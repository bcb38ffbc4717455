//! The pool against a model of streams and pages.

mod cases;
mod waste;

use std::{cell::Cell, collections::BTreeMap, ops::Range};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const BASE: u64 = 1 << 40;

/// A stream or a graph. Its work is numbered, and done in order.
#[derive(Clone, Copy, Default)]
struct Queue {
    given: u64,
    done: u64,
}

/// Work that touches some memory.
struct Touch {
    range: Range<u64>,
    queue: usize,
    number: u64,
}

#[derive(Default)]
struct Model {
    capacity: u64,
    /// Each page's size, by its address.
    pages: BTreeMap<u64, u64>,
    live: BTreeMap<u64, u64>,
    queues: Vec<Queue>,
    graphs: Vec<usize>,
    touches: Vec<Touch>,
    /// As while a graph is being captured.
    no_fences: bool,
    fences_placed: u64,
    clock: Cell<u64>,
}

impl Model {
    fn held(&self) -> u64 {
        self.pages.values().sum()
    }

    /// The queues that have yet to finish with some of a range.
    fn users(&self, range: &Range<u64>) -> Vec<usize> {
        let pending = self
            .touches
            .iter()
            .filter(|it| self.queues[it.queue].done < it.number);
        let overlapping =
            pending.filter(|it| it.range.start < range.end && range.start < it.range.end);
        overlapping.map(|touch| touch.queue).collect()
    }

    fn is_live(&self, range: &Range<u64>) -> bool {
        self.live
            .range(..range.end)
            .next_back()
            .is_some_and(|(at, size)| at + size > range.start)
    }

    fn touch(&mut self, address: u64, queue: usize) {
        self.queues[queue].given += 1;
        let (range, number) = (
            address..address + self.live[&address],
            self.queues[queue].given,
        );
        self.touches.push(Touch {
            range,
            queue,
            number,
        });
    }

    fn finish(&mut self, queue: usize, number: u64) {
        let Queue { given, done } = &mut self.queues[queue];
        *done = number.min(*given).max(*done);
    }
}

impl Upstream for Model {
    /// None is every stream.
    type Stream = Option<usize>;
    /// For each queue, the work that must be done. A graph's is never, until it is taken off the list.
    type Fence = Vec<(usize, u64)>;
    type Entered = ();

    fn enter(&mut self) -> Result<()> {
        Ok(())
    }

    fn map(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        self.demand(size)?;
        assert!(start.is_multiple_of(page) && size.is_multiple_of(page));
        for address in (0..size / page).map(|index| start + index * page) {
            assert_eq!(self.pages.insert(address, page), None);
        }
        Ok(())
    }

    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        assert!(!self.is_live(&(start..start + size)));
        assert_eq!(
            self.users(&(start..start + size)),
            [],
            "unmapped while in use"
        );
        for address in (0..size / page).map(|index| start + index * page) {
            assert_eq!(self.pages.remove(&address), Some(page));
        }
        Ok(())
    }

    fn available(&mut self) -> Result<u64> {
        Ok(self.capacity - self.held())
    }

    fn demand(&mut self, bytes: u64) -> Result<()> {
        (bytes <= self.available()?)
            .then_some(())
            .ok_or(Error::OutOfMemory)
    }

    fn fence(&mut self, stream: &Option<usize>, _: bool) -> Option<Self::Fence> {
        self.fences_placed += 1;
        let chosen = |queue: &usize| stream.map_or(!self.graphs.contains(queue), |it| it == *queue);
        let queues = (0..self.queues.len()).filter(chosen);
        (!self.no_fences).then(|| {
            queues
                .map(|queue| (queue, self.queues[queue].given))
                .collect()
        })
    }

    fn has_passed(&mut self, fence: &Self::Fence, wait: bool) -> bool {
        fence.iter().all(|&(queue, number)| {
            if self.graphs.contains(&queue) {
                return false;
            }
            self.finish(queue, if wait { number } else { 0 });
            self.queues[queue].done >= number.min(self.queues[queue].given)
        })
    }

    fn now(&mut self) -> Duration {
        Duration::from_millis(self.clock.replace(self.clock.get() + 40))
    }
}

/// A pool, used as a careful program would.
struct Program {
    pool: Pool<Model>,
    /// The streams and graphs that exist, with their queues.
    lanes: Vec<(Lane, usize)>,
    /// Each live block's home queue, unless it is for any.
    homes: BTreeMap<u64, Option<usize>>,
}

impl Program {
    fn new(capacity: u64) -> Self {
        let model = Model {
            capacity,
            ..Model::default()
        };
        Self {
            pool: Pool::new(model, BASE, BASE, None),
            lanes: Vec::new(),
            homes: BTreeMap::new(),
        }
    }

    fn model(&mut self) -> &mut Model {
        &mut self.pool.upstream
    }

    fn open(&mut self, graph: bool) -> (Lane, usize) {
        let queue = self.model().queues.len();
        self.model().queues.push(Queue::default());
        self.model().graphs.extend(graph.then_some(queue));
        let lane = match graph {
            true => self.pool.open_until(vec![(queue, u64::MAX)]),
            false => self.pool.open(Some(queue)),
        };
        self.lanes.push((lane, queue));
        (lane, queue)
    }

    fn close(&mut self, index: usize, with_fence: bool) {
        let (lane, queue) = self.lanes.remove(index);
        if self.model().graphs.contains(&queue) {
            self.model().graphs.retain(|graph| *graph != queue);
            self.model().finish(queue, u64::MAX);
        } else {
            let last = vec![(queue, self.model().queues[queue].given)];
            self.pool.close(lane, with_fence.then_some(last));
        }
    }

    fn alloc(&mut self, on: Option<(Lane, usize)>, size: u64, alignment: u64) -> Option<u64> {
        let (lane, queue) = on.unzip();
        // Odd multiples of the alignment are left to take the other way.
        let key = queue
            .filter(|it| !self.model().graphs.contains(it))
            .map(|it| it as u64 + 1);
        let shelved = key
            .zip(shelf_size(size))
            .filter(|_| alignment == ALIGNMENT && size.is_multiple_of(512));
        let size = shelved.map_or(size, |(_, rounded)| rounded);
        let address = match shelved.and_then(|(key, _)| self.pool.shelves.of(key)?.take(size)) {
            Some(address) => address,
            None => {
                let address =
                    match self
                        .pool
                        .alloc(lane.unwrap_or(Lane::ANYWHERE), size, alignment, true)
                    {
                        Err(Error::OutOfMemory) => return None,
                        result => result.unwrap(),
                    };
                shelved.inspect(|(key, _)| self.pool.shelve(address, *key).unwrap());
                address
            }
        };
        let (given, ..) = self.pool.describe(address).unwrap();
        assert!(given == size || (shelved.is_some() && (size..=3 * size).contains(&given)));
        let size = given;
        let (model, range) = (self.model(), address..address + size);
        assert!(address.is_multiple_of(alignment) && !model.is_live(&range));
        assert!(
            model.users(&range).iter().all(|user| Some(*user) == queue),
            "reused early"
        );
        let first = *model.pages.range(..=address).next_back().unwrap().0;
        let mapped: u64 = model
            .pages
            .range(first..range.end)
            .map(|(_, size)| size)
            .sum();
        assert!(first + mapped >= range.end, "not all mapped");
        model.live.insert(address, size);
        queue.inspect(|queue| model.touch(address, *queue));
        self.homes.insert(address, queue);
        Some(address)
    }

    /// On its home stream, or on any.
    fn free(&mut self, address: u64) {
        let size = self.model().live.remove(&address).unwrap();
        let key = self
            .homes
            .remove(&address)
            .unwrap()
            .map(|queue| queue as u64 + 1);
        let put = |pool: &Pool<Model>| pool.shelves.of(key?)?.put(address);
        if put(&self.pool).is_none() {
            assert_eq!(self.pool.free(address, None), Ok(size));
        }
        assert_eq!((put(&self.pool), self.pool.describe(address)), (None, None));
        assert_eq!(
            self.pool.free(address, None),
            Err(Error::NotABlock(address))
        );
    }

    /// On another lane, which a stream has first waited for the block's home.
    fn hand_over_and_free(&mut self, address: u64, (lane, queue): (Lane, usize)) {
        let graphs = self.model().graphs.clone();
        if let Some(home) =
            self.homes[&address].filter(|it| !graphs.contains(it) && !graphs.contains(&queue))
        {
            self.model().finish(home, u64::MAX);
        }
        self.model().touch(address, queue);
        self.model().live.remove(&address);
        self.homes.remove(&address);
        self.pool.free(address, Some(lane)).unwrap();
    }

    fn check_books(&mut self) {
        let Usage {
            live, held, limit, ..
        } = self.pool.usage;
        let live = live - self.pool.shelves.idle_bytes();
        assert_eq!(
            (live, held),
            (self.model().live.values().sum(), self.model().held())
        );
        assert!(live <= limit && held <= limit.saturating_add(FINE_PAGE - 1));
    }

    /// With nothing live and no graph, all can be had in one block, and then all is given back.
    fn check_nothing_is_lost(&mut self) {
        self.model().no_fences = false;
        self.homes
            .clone()
            .into_keys()
            .for_each(|address| self.free(address));
        (0..self.lanes.len()).for_each(|_| self.close(0, true));
        let most = self.pool.usage.limit.min(self.model().capacity);
        let all = self.alloc(None, most, ALIGNMENT).expect("the full maximum");
        self.free(all);
        self.pool.shrink(Patience::Endless).unwrap();
        assert_eq!((self.model().held(), self.pool.visits.len()), (0, 0));
        let holes = Region::BOTH.map(|region| self.pool.heap.list(Owner::HOLE, region, 0).count());
        assert_eq!(holes, [1, 1]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 1500, ..ProptestConfig::default() })]

    #[test]
    fn blocks_never_overlap_none_is_reused_early_and_the_books_balance(
        limit in prop_oneof![Just(u64::MAX), (1u64..1 << 21).prop_map(|it| it * ALIGNMENT)],
        steps in vec((0u8..24, any::<usize>(), any::<usize>(), 0u32..20, any::<u64>()), 1..250),
    ) {
        let mut program = Program::new(GIB);
        program.pool.usage.limit = limit;
        for (step, which_lane, which_block, scale, random) in steps {
            let index = which_lane.checked_rem(program.lanes.len());
            let lane = index.map(|index| program.lanes[index]);
            let block = which_block.checked_rem(program.homes.len()).and_then(|it| program.homes.keys().copied().nth(it));
            let size = (1 + random % (1 << scale)) * ALIGNMENT;
            match (step, lane, block) {
                (0..=6, ..) => _ = program.alloc(lane, size, ALIGNMENT),
                (7, ..) => _ = program.alloc(lane, size, ALIGNMENT << (which_block % 15)),
                (8, ..) => _ = program.alloc(None, size, ALIGNMENT),
                (9..=12, _, Some(block)) => program.free(block),
                (13, Some(lane), Some(block)) if program.homes[&block].is_some() => program.hand_over_and_free(block, lane),
                (14, Some((lane, queue)), Some(block)) => {
                    // A block for any stream needs no word of its use, except to a graph.
                    if program.homes[&block].is_some() || program.model().graphs.contains(&queue) {
                        program.pool.record_use(block, lane).unwrap();
                    }
                    program.model().touch(block, queue);
                }
                (15 | 16, Some((_, queue)), _) if !program.model().graphs.contains(&queue) => program.model().finish(queue, random % 64),
                (17, Some(_), _) => program.close(index.unwrap(), random % 2 == 0),
                (18, ..) => _ = program.pool.shrink([Patience::Endless, Patience::AtMost(Duration::ZERO)][which_block % 2]).unwrap(),
                (19, ..) if scale < 5 => program.pool.defragment().unwrap(),
                (20, ..) => {
                    program.pool.fence_all();
                    program.model().no_fences = scale < 5;
                }
                _ if program.lanes.len() < 5 => _ = program.open(step == 21),
                _ => {}
            }
            program.check_books();
        }
        program.check_nothing_is_lost();
    }
}
