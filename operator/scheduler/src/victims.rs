//! Choosing the fewest and least important pods whose eviction makes room.

use std::cmp::Reverse;

use tranche_core::Bytes;

use crate::types::object::Timestamp;

/// A pod that might be evicted.
#[derive(Clone, Copy, Debug)]
pub struct Victim {
    /// Its Kubernetes priority.
    pub priority: i32,
    /// What it has booked.
    pub size: Bytes,
    /// When it was placed.
    pub placed_at: Timestamp,
}

/// The harm that some evictions do. Earlier fields count for more, and less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    highest_priority: i32,
    count: usize,
    /// Each counted from the lowest that there is, so that one more pod never costs less.
    priorities: u64,
    size: Bytes,
    /// The pod that has run longest has the most work to lose.
    oldest: Reverse<Timestamp>,
}

impl Cost {
    /// Of evicting nobody.
    pub const NOTHING: Self = Self {
        highest_priority: i32::MIN,
        count: 0,
        priorities: 0,
        size: Bytes::ZERO,
        oldest: Reverse(i64::MAX),
    };

    fn with(self, pod: Victim) -> Self {
        Self {
            highest_priority: self.highest_priority.max(pod.priority),
            count: self.count + 1,
            priorities: self.priorities + u64::from(pod.priority.abs_diff(i32::MIN)),
            size: self.size + pod.size,
            oldest: self.oldest.max(Reverse(pod.placed_at)),
        }
    }
}

/// What evicting a set of pods would come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is not allowed, and nor is any set that contains it.
    Forbidden,
    /// It does not make room.
    TooLittle,
    /// It does.
    Enough,
}

/// The cheapest set of candidates that is enough, by their indices, if it costs less than `to_beat`.
///
/// At most `steps` sets are evaluated, and they are counted off. The first tried are the largest pods of
/// the lowest priority, so a search that is cut short still ends well.
pub fn cheapest(
    candidates: &[Victim],
    to_beat: Option<Cost>,
    steps: &mut u32,
    evaluate: impl FnMut(&[usize]) -> Outcome,
) -> Option<(Vec<usize>, Cost)> {
    let mut order: Vec<_> = (0..candidates.len()).collect();
    order.sort_by_key(|index| {
        (
            candidates[*index].priority,
            Reverse(candidates[*index].size),
        )
    });
    let mut search = VictimSearch {
        candidates,
        evaluate,
        steps,
        set: Vec::new(),
        to_beat,
        best: None,
    };
    search.extend(&order, Cost::NOTHING);
    search.best.zip(search.to_beat)
}

struct VictimSearch<'a, E> {
    candidates: &'a [Victim],
    evaluate: E,
    steps: &'a mut u32,
    set: Vec<usize>,
    to_beat: Option<Cost>,
    best: Option<Vec<usize>>,
}

impl<E: FnMut(&[usize]) -> Outcome> VictimSearch<'_, E> {
    fn extend(&mut self, rest: &[usize], cost: Cost) {
        for (at, index) in rest.iter().enumerate() {
            let cost = cost.with(self.candidates[*index]);
            if *self.steps == 0 || self.to_beat.is_some_and(|best| cost >= best) {
                continue;
            }
            *self.steps -= 1;
            self.set.push(*index);
            match (self.evaluate)(&self.set) {
                Outcome::Forbidden => {}
                Outcome::TooLittle => self.extend(&rest[at + 1..], cost),
                Outcome::Enough => self.keep(),
            }
            self.set.pop();
        }
    }

    /// Takes the set as the best so far, less any pod that it can do without.
    fn keep(&mut self) {
        let mut set = self.set.clone();
        for at in (0..set.len().saturating_sub(1)).rev() {
            let spared = set.remove(at);
            if (self.evaluate)(&set) != Outcome::Enough {
                set.insert(at, spared);
            }
        }
        let each = set.iter().map(|index| self.candidates[*index]);
        self.to_beat = Some(each.fold(Cost::NOTHING, Cost::with));
        self.best = Some(set);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    /// Pods are a priority and a size. Between `least` and `most` must be freed.
    fn choose(pods: &[(i32, u64)], least: u64, most: u64, mut steps: u32) -> Option<Vec<usize>> {
        let each = pods.iter().map(|&(priority, size)| Victim {
            priority,
            size: Bytes(size),
            placed_at: 0,
        });
        let evaluate = |set: &[usize]| match set.iter().map(|index| pods[*index].1).sum::<u64>() {
            freed if freed > most => Outcome::Forbidden,
            freed if freed < least => Outcome::TooLittle,
            _ => Outcome::Enough,
        };
        cheapest(&each.collect::<Vec<_>>(), None, &mut steps, evaluate).map(|(set, _)| set)
    }

    #[test]
    fn importance_counts_first_then_number_then_size() {
        assert_eq!(
            choose(&[(5, 20), (1, 10), (1, 10)], 20, 99, 99).unwrap(),
            [1, 2]
        );
        assert_eq!(
            choose(&[(1, 10), (1, 10), (1, 40), (1, 20)], 20, 99, 99).unwrap(),
            [3]
        );
    }

    #[test]
    fn a_set_that_greed_would_miss_is_found() {
        assert_eq!(
            choose(&[(0, 6), (0, 5), (0, 5)], 10, 10, 99).unwrap(),
            [1, 2]
        );
    }

    #[test]
    fn a_search_that_is_cut_short_evicts_nobody_in_vain() {
        assert_eq!(choose(&[(0, 1), (0, 1), (1, 20)], 20, 99, 3).unwrap(), [2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn no_other_set_is_better(pods in vec((0..3, 1u64..9), 0..8), least in 1u64..30, slack in 0u64..9) {
            let harm = |set: &[usize]| (set.iter().map(|i| pods[*i].0).max(), set.len());
            let sets = (0..1u32 << pods.len()).map(|bits| (0..pods.len()).filter(|i| bits >> i & 1 == 1).collect::<Vec<_>>());
            let best = sets.filter(|set| (least..=least + slack).contains(&set.iter().map(|i| pods[*i].1).sum())).map(|set| harm(&set)).min();
            prop_assert_eq!(choose(&pods, least, least + slack, 999).map(|set| harm(&set)), best);
        }
    }
}
