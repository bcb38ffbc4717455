//! What the pool holds for a training run, however slow the driver and however far behind the card.

use super::*;

/// A card on which only time is modelled.
struct Timed {
    now: Duration,
    per_page: Duration,
    lag: Duration,
}

impl Upstream for Timed {
    type Stream = ();
    type Fence = Duration;
    type Entered = ();

    fn enter(&mut self) -> Result<()> {
        Ok(())
    }

    fn map(&mut self, _: u64, size: u64, page: u64) -> Result<()> {
        self.now += self.per_page * u32::try_from(size / page).unwrap();
        Ok(())
    }

    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        self.map(start, size, page)
    }

    fn available(&mut self) -> Result<u64> {
        Ok(80 * GIB)
    }

    fn demand(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn fence(&mut self, (): &(), _: bool) -> Option<Duration> {
        Some(self.now + self.lag)
    }

    fn has_passed(&mut self, fence: &Duration, wait: bool) -> bool {
        self.now = if wait {
            self.now.max(*fence)
        } else {
            self.now + self.lag / 8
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
    let mut pool = Pool::new(
        Timed {
            now: Duration::ZERO,
            per_page,
            lag,
        },
        BASE,
        BASE,
        (),
    );
    let lane = pool.open(());
    let take = |pool: &mut Pool<Timed>, size: u64| {
        pool.upstream.now += Duration::from_micros(200);
        pool.alloc(lane, size.next_multiple_of(ALIGNMENT), ALIGNMENT, true)
            .unwrap()
    };
    (0..200).for_each(|_| _ = take(&mut pool, 9 * MIB));
    for step in 0..70 {
        let random = (seed * 70 + step + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 24;
        let tokens = (2 + random % 7) * (64 + random / 7 % 961);
        let sizes = LAYER
            .repeat(12)
            .into_iter()
            .chain([LOGITS / 2, LOGITS, LOGITS]);
        let saved: Vec<_> = sizes
            .map(|size| (take(&mut pool, size * tokens), size))
            .collect();
        for (block, size) in saved.into_iter().rev() {
            let gradient = take(&mut pool, size * tokens);
            [block, gradient]
                .into_iter()
                .for_each(|block| _ = pool.free(block, None).unwrap());
        }
    }
    1000 * pool.usage.peak_held / pool.usage.peak_live
}

#[test]
fn batches_of_changing_shape_waste_little() {
    for (per_page, lag) in [(45, 0), (45, 20), (150, 10), (300, 30)] {
        let (per_page, lag) = (Duration::from_micros(per_page), Duration::from_millis(lag));
        let ratios: Vec<_> = (0..12).map(|seed| train(seed, per_page, lag)).collect();
        assert!(
            ratios.iter().all(|ratio| *ratio < 1075),
            "{per_page:?} {lag:?}: {ratios:?}"
        );
    }
}
