//! Choosing a card of one node for each pool of a pod.

use std::ops::RangeInclusive;

use crate::{Bytes, Share, slices};

/// Steps after which the search for an arrangement settles for the best so far. A pod with four
/// pools on eight cards is still searched in full.
const SEARCH_STEPS: u32 = 5_000;

/// One card, as the books have it.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// The whole card, less what the driver and the administrator reserve.
    pub capacity: Bytes,
    /// What can still be booked.
    pub free: Bytes,
}

/// What one pool asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Need {
    /// Its size.
    pub share: Share,
    /// How many containers draw on it.
    pub containers: u64,
    /// The stages of its pod's life in which it can hold memory. Each init container is a stage,
    /// and the running pod is the last.
    pub stages: RangeInclusive<usize>,
}

impl Need {
    /// The pool's size on a card of this capacity, unless it would be too small there.
    pub fn size_on(&self, capacity: Bytes) -> Option<Bytes> {
        Some(self.share.of(capacity)).filter(|size| *size >= slices::size(self.containers))
    }
}

/// An arrangement of a pod's pools on a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fit {
    /// For each pool, the index of its card and its size there.
    pub pools: Vec<(usize, Bytes)>,
    /// What the pod books, over all cards.
    pub booked: Bytes,
    /// What stays free on the cards that it uses. The less, the tighter the packing.
    pub leftover: Bytes,
}

/// The most that some pools hold at once. Those that take turns count as their largest.
pub fn peak<'a>(pools: impl Iterator<Item = (&'a RangeInclusive<usize>, Bytes)> + Clone) -> Bytes {
    let held_at = |stage| {
        pools.clone().filter(move |(stages, _)| stages.contains(stage)).map(|(_, size)| size).sum()
    };
    pools.clone().map(|(stages, _)| held_at(stages.start())).max().unwrap_or_default()
}

/// The tightest arrangement that overbooks no card and books at most `allowance`.
pub fn tightest(cards: &[Card], needs: &[Need], allowance: Bytes) -> Option<Fit> {
    let mut search =
        Search { cards, needs, allowance, chosen: Vec::new(), best: None, steps: SEARCH_STEPS };
    search.extend(Bytes::ZERO, Bytes::ZERO);
    search.best
}

struct Search<'a> {
    cards: &'a [Card],
    needs: &'a [Need],
    allowance: Bytes,
    chosen: Vec<(usize, Bytes)>,
    best: Option<Fit>,
    steps: u32,
}

impl Search<'_> {
    /// Tries each card for the next pool. `opened` is the room on the cards chosen so far.
    fn extend(&mut self, booked: Bytes, opened: Bytes) {
        let Some(need) = self.needs.get(self.chosen.len()) else {
            let leftover = opened - booked;
            if self.best.as_ref().is_none_or(|best| leftover < best.leftover) {
                self.best = Some(Fit { pools: self.chosen.clone(), booked, leftover });
            }
            return;
        };
        for (index, card) in self.cards.iter().enumerate() {
            let Some(size) = need.size_on(card.capacity).filter(|_| self.steps > 0) else {
                continue;
            };
            self.steps -= 1;
            let before = self.load(index);
            self.chosen.push((index, size));
            let after = self.load(index);
            let booked = booked + after - before;
            if after <= card.free && booked <= self.allowance {
                let first_use = before == Bytes::ZERO;
                self.extend(booked, if first_use { opened + card.free } else { opened });
            }
            self.chosen.pop();
        }
    }

    fn load(&self, card: usize) -> Bytes {
        let pools = self.chosen.iter().zip(self.needs).filter(|((index, _), _)| *index == card);
        peak(pools.map(|((_, size), need)| (&need.stages, *size)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const ANY: Bytes = Bytes(u64::MAX);

    fn card(capacity: u64, free: u64) -> Card {
        Card { capacity: Bytes::gib(capacity), free: Bytes::gib(free) }
    }

    fn need(share: &str, stages: RangeInclusive<usize>) -> Need {
        Need { share: share.parse().unwrap(), containers: 1, stages }
    }

    #[test]
    fn a_pool_never_spans_cards() {
        assert_eq!(tightest(&[card(24, 10), card(24, 10)], &[need("16Gi", 0..=0)], ANY), None);
    }

    #[test]
    fn the_fullest_card_with_room_wins() {
        let cards = [card(24, 24), card(24, 3), card(24, 5)];
        let fit = tightest(&cards, &[need("4Gi", 0..=0)], ANY).unwrap();
        assert_eq!(fit.pools, [(2, Bytes::gib(4))]);
    }

    #[test]
    fn a_fraction_is_of_the_whole_card_and_charged_in_bytes() {
        let cards = [card(80, 21), card(24, 24)];
        let quarter = [need("25%", 0..=0)];
        assert_eq!(tightest(&cards, &quarter, ANY).unwrap().pools, [(0, Bytes::gib(20))]);
        assert_eq!(tightest(&cards, &quarter, Bytes::gib(19)).unwrap().pools, [(1, Bytes::gib(6))]);
    }

    #[test]
    fn a_card_on_which_a_fraction_is_under_a_slice_is_passed_over() {
        let fit = tightest(&[card(24, 24), card(80, 80)], &[need("1%", 0..=0)], ANY).unwrap();
        assert_eq!(fit.pools, [(1, Bytes::mib(819))]);
    }

    #[test]
    fn pools_that_take_turns_count_as_their_largest() {
        let needs = [need("10Gi", 0..=0), need("10Gi", 1..=1), need("10Gi", 2..=2)];
        let fit = tightest(&[card(16, 16), card(16, 16)], &needs, ANY).unwrap();
        assert_eq!((fit.booked, fit.leftover), (Bytes::gib(10), Bytes::gib(6)));
    }

    #[test]
    fn an_arrangement_that_greed_would_miss_is_found() {
        let needs = [need("4Gi", 0..=0), need("6Gi", 0..=0), need("4Gi", 0..=0)];
        let fit = tightest(&[card(24, 6), card(24, 8)], &needs, ANY).unwrap();
        assert_eq!(fit.pools.iter().map(|pool| pool.0).collect::<Vec<_>>(), [1, 0, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn no_stage_overbooks_a_card_or_the_allowance(
            free in vec(0u64..=24, 1..4),
            pools in vec((1u64..16, 0usize..3, 0usize..3), 1..5),
            allowance in 0u64..60,
        ) {
            let cards: Vec<_> = free.iter().map(|free| card(24, *free)).collect();
            let needs: Vec<_> =
                pools.iter().map(|(gib, a, b)| need(&format!("{gib}Gi"), *a.min(b)..=*a.max(b))).collect();
            let Some(fit) = tightest(&cards, &needs, Bytes::gib(allowance)) else {
                let sum: u64 = pools.iter().map(|pool| pool.0).sum();
                prop_assert!(sum > allowance || free.iter().all(|free| sum > *free));
                return Ok(());
            };
            let mut booked = Bytes::ZERO;
            for (index, card) in cards.iter().enumerate() {
                let held = |stage| -> Bytes {
                    let pools = fit.pools.iter().zip(&needs);
                    pools.filter(|(pool, need)| pool.0 == index && need.stages.contains(&stage))
                        .map(|(pool, _)| pool.1).sum()
                };
                let most = (0..3).map(held).max().unwrap();
                prop_assert!(most <= card.free);
                booked += most;
            }
            prop_assert_eq!(booked, fit.booked);
            prop_assert!(booked <= Bytes::gib(allowance));
        }
    }
}
