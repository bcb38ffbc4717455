//! What the heap holds for a training run, however slow the driver and however far behind the card.

use std::time::Duration;

use super::model::{BASE, GIB, MIB};
use crate::{ALIGNMENT, Blocking, Error, Heap, Request, Upstream};

/// A card on which only time is modelled.
struct TimedCard {
    now: Duration,
    /// How long it takes to map or unmap one page.
    per_page: Duration,
    /// How far the card's work is behind the program.
    lag: Duration,
}

impl Upstream for TimedCard {
    type Stream = ();
    /// The moment at which it passes.
    type Fence = Duration;
    type Entered = ();
    type Error = Error;

    fn enter(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn map(&mut self, _: u64, size: u64, page: u64) -> Result<(), Error> {
        self.now += self.per_page * u32::try_from(size / page).unwrap();
        Ok(())
    }

    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<(), Error> {
        self.map(start, size, page)
    }

    fn available(&mut self) -> Result<u64, Error> {
        Ok(80 * GIB)
    }

    fn reclaim(&mut self, _: u64) -> Result<(), Error> {
        Ok(())
    }

    fn fence(&mut self, (): &(), _: Blocking) -> Option<Duration> {
        Some(self.now + self.lag)
    }

    fn has_passed(&mut self, fence: &Duration, blocking: Blocking) -> bool {
        self.now = match blocking {
            Blocking::Allowed => self.now.max(*fence),
            Blocking::Forbidden => self.now + self.lag / 8,
        };
        self.now >= *fence
    }

    fn now(&mut self) -> Duration {
        self.now
    }
}

/// Peak held over peak live, in thousandths, for tensors shaped like GPT-2's.
fn train(seed: u64, per_page: Duration, lag: Duration) -> u64 {
    const LAYER: [u64; 8] = [3072, 1536, 4608, 1536, 3072, 6144, 12_288, 6144];
    const LOGITS: u64 = 50_257 * 4;
    let card = TimedCard {
        now: Duration::ZERO,
        per_page,
        lag,
    };
    let mut heap = Heap::new(card, BASE, BASE, ());
    let list = heap.open_list(());
    let alloc = |heap: &mut Heap<TimedCard>, size: u64| {
        heap.upstream.now += Duration::from_micros(200);
        let size = size.next_multiple_of(ALIGNMENT);
        heap.alloc(list, Request::new(size)).unwrap()
    };
    // The weights and the optimiser's state, which are never freed.
    for _ in 0..200 {
        alloc(&mut heap, 9 * MIB);
    }
    for step in 0..70 {
        let random = (seed * 70 + step + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 24;
        let tokens = (2 + random % 7) * (64 + random / 7 % 961);
        let bytes_per_token = LAYER
            .repeat(12)
            .into_iter()
            .chain([LOGITS / 2, LOGITS, LOGITS]);
        let activations: Vec<_> = bytes_per_token
            .map(|bytes| (alloc(&mut heap, bytes * tokens), bytes))
            .collect();
        for (activation, bytes) in activations.into_iter().rev() {
            let gradient = alloc(&mut heap, bytes * tokens);
            heap.free(activation, None).unwrap();
            heap.free(gradient, None).unwrap();
        }
    }
    1000 * heap.usage.peak_held / heap.usage.peak_live
}

#[test]
fn batches_of_changing_shape_waste_little() {
    for (per_page_micros, lag_millis) in [(45, 0), (45, 20), (150, 10), (300, 30)] {
        let per_page = Duration::from_micros(per_page_micros);
        let lag = Duration::from_millis(lag_millis);
        let ratios: Vec<_> = (0..12).map(|seed| train(seed, per_page, lag)).collect();
        assert!(
            ratios.iter().all(|ratio| *ratio <= 1020),
            "{per_page:?} {lag:?}: {ratios:?}"
        );
    }
}
