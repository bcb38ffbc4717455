//! Choosing cards of one node for each pool of a pod.

use std::{iter::Sum, ops::RangeInclusive};

use crate::{bytes::Bytes, elastic::Elastic, policy::Policy, share::Share, slices};

/// Steps after which the search for an arrangement settles for the best so far. A pod with four
/// pools on eight cards is still searched in full.
const MAX_SEARCH_STEPS: u32 = 5_000;

/// One card, as the search sees it.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// The whole card, less what the driver and the administrator reserve.
    pub capacity: Bytes,
    /// What can still be booked.
    pub free: Bytes,
    /// The most that an elastic pod's limits may come to here.
    pub free_for_limits: Bytes,
    /// What the pods that are here can be expected to want. It can pass the capacity.
    pub demand: Bytes,
}

impl Card {
    /// One with no elastic pod on it.
    pub fn new(capacity: Bytes, free: Bytes) -> Self {
        Self {
            capacity,
            free,
            free_for_limits: free,
            demand: capacity - free,
        }
    }

    /// The demand with this much more, in millionths of the capacity.
    fn crowding(&self, added: Bytes) -> u64 {
        (self.demand + added).whole_mib() * 1_000_000 / self.capacity.whole_mib().max(1)
    }
}

/// Some of a node's cards, a bit for each.
pub type Mask = u64;

/// The most that a pod may book of some cards together.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    /// The cards that count.
    pub cards: Mask,
    /// The amount.
    pub room: Bytes,
    /// The same for the limits of an elastic pod.
    pub room_for_limits: Bytes,
}

/// What one pool asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolRequest {
    /// Its size on each card.
    pub share: Share,
    /// Set if it may hold more than that.
    pub elastic: Option<Elastic>,
    /// How many distinct cards.
    pub cards: usize,
    /// How many containers draw on it.
    pub containers: u64,
    /// The stages of its pod's life in which it can hold memory. Each init container is a stage,
    /// and the running pod is the last.
    pub stages: RangeInclusive<usize>,
}

impl PoolRequest {
    /// The pool's size on a card of this capacity, unless it would be too small there.
    pub fn size_on(&self, capacity: Bytes) -> Option<Bytes> {
        let least = slices::size(self.containers);
        let size = self.share.of(capacity);
        let has_no_share = self.elastic.is_some() && self.share == Share::NONE;
        (size >= least || (has_no_share && self.limit_on(capacity) >= least)).then_some(size)
    }

    /// The most that the pool may hold on each card, as it was written.
    pub fn limit(&self) -> Share {
        self.elastic.map_or(self.share, |elastic| elastic.limit)
    }

    /// The most that the pool may hold on a card of this capacity. It is never below the share.
    pub fn limit_on(&self, capacity: Bytes) -> Bytes {
        self.limit().of(capacity).max(self.share.of(capacity))
    }
}

/// An arrangement of a pod's pools on a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fit {
    /// For each pool, the index of each of its cards and its size there.
    pub pools: Vec<Vec<(usize, Bytes)>>,
    /// What the pod books, over all cards.
    pub booked: Bytes,
    /// What an elastic pod's limits come to, over all cards. It is zero for any other pod.
    pub limits: Bytes,
    /// Where it stands among the policy's choices. The lowest is the best.
    pub rank: u64,
}

impl Fit {
    /// The cards that it uses.
    pub fn cards(&self) -> Mask {
        self.pools
            .iter()
            .flatten()
            .fold(0, |cards, (card, _)| cards | 1 << card)
    }

    /// The sum of its pools on one card, as if none took turns.
    pub fn on(&self, card: usize) -> Bytes {
        let there = self
            .pools
            .iter()
            .flatten()
            .filter(|(index, _)| *index == card);
        there.map(|(_, size)| *size).sum()
    }
}

/// The most that some pools hold at once. Those that take turns count as their largest.
pub fn peak<'a>(pools: impl Iterator<Item = (&'a RangeInclusive<usize>, Bytes)> + Clone) -> Bytes {
    let held_at = |stage| {
        pools
            .clone()
            .filter(move |(stages, _)| stages.contains(stage))
            .map(|(_, size)| size)
            .sum()
    };
    pools
        .clone()
        .map(|(stages, _)| held_at(stages.start()))
        .max()
        .unwrap_or_default()
}

/// Whether a card is among some.
pub fn has(cards: Mask, card: usize) -> bool {
    card < Mask::BITS as usize && cards >> card & 1 == 1
}

/// Whether a pod with these pools is elastic.
pub fn is_elastic(requests: &[PoolRequest]) -> bool {
    requests.iter().any(|request| request.elastic.is_some())
}

/// The policy's choice among the arrangements that overbook no card and no quota's headroom.
///
/// An elastic pod also needs room for its limits, and to it a card is as full as its demand is high.
pub fn best(
    cards: &[Card],
    requests: &[PoolRequest],
    headrooms: &[Headroom],
    policy: Policy,
) -> Option<Fit> {
    let mut search = FitSearch {
        cards,
        requests,
        headrooms,
        policy,
        chosen: vec![Vec::new(); requests.len()],
        is_elastic: is_elastic(requests),
        loads: vec![Load::default(); cards.len()],
        best: None,
        steps_left: MAX_SEARCH_STEPS,
    };
    search.place(0);
    search.best
}

/// What a pod takes of one card, or of several.
#[derive(Clone, Copy, Default, PartialEq)]
struct Load {
    booked: Bytes,
    /// Zero unless the pod is elastic.
    limits: Bytes,
}

impl<'a> Sum<&'a Self> for Load {
    fn sum<I: Iterator<Item = &'a Self>>(loads: I) -> Self {
        loads.fold(Self::default(), |sum, load| Self {
            booked: sum.booked + load.booked,
            limits: sum.limits + load.limits,
        })
    }
}

struct FitSearch<'a> {
    cards: &'a [Card],
    requests: &'a [PoolRequest],
    headrooms: &'a [Headroom],
    policy: Policy,
    chosen: Vec<Vec<(usize, Bytes)>>,
    is_elastic: bool,
    /// What `chosen` takes of each card.
    loads: Vec<Load>,
    best: Option<Fit>,
    steps_left: u32,
}

impl FitSearch<'_> {
    /// Finds cards for this pool and those after it.
    fn place(&mut self, pool: usize) {
        let Some(request) = self.requests.get(pool) else {
            return self.record_if_best();
        };
        let option = |(index, card): (usize, &Card)| {
            let size = request.size_on(card.capacity)?;
            let load = self.load(index, request, size);
            let fits = load.booked <= card.free && load.limits <= card.free_for_limits;
            fits.then_some((index, size, load))
        };
        let mut options: Vec<_> = self.cards.iter().enumerate().filter_map(option).collect();
        options
            .sort_by_key(|(index, _, load)| self.rank([(&self.cards[*index], load)].into_iter()));
        self.pick(pool, &options);
    }

    /// Tries each of `options`, which are a card with the pool's size and the pod's load there, as
    /// the pool's next card.
    fn pick(&mut self, pool: usize, options: &[(usize, Bytes, Load)]) {
        let missing = self.requests[pool].cards - self.chosen[pool].len();
        if missing == 0 {
            return self.place(pool + 1);
        }
        for (at, &(card, size, load)) in options.iter().enumerate() {
            if self.steps_left == 0 || options.len() - at < missing {
                return;
            }
            self.steps_left -= 1;
            let before = std::mem::replace(&mut self.loads[card], load);
            if self.headrooms.iter().all(|headroom| {
                let total = self.total(headroom.cards);
                total.booked <= headroom.room && total.limits <= headroom.room_for_limits
            }) {
                self.chosen[pool].push((card, size));
                self.pick(pool, &options[at + 1..]);
                self.chosen[pool].pop();
            }
            self.loads[card] = before;
        }
    }

    /// Where the policy puts the choice of these cards, with these loads.
    fn rank<'c>(&self, used: impl Iterator<Item = (&'c Card, &'c Load)>) -> u64 {
        if self.is_elastic {
            let crowding = used.map(|(card, load)| card.crowding(load.limits)).sum();
            !self.policy.rank(Bytes(crowding))
        } else {
            self.policy
                .rank(used.map(|(card, load)| card.free - load.booked).sum())
        }
    }

    fn record_if_best(&mut self) {
        let cards = self.cards.iter().zip(&self.loads);
        let rank = self.rank(cards.filter(|(_, load)| **load != Load::default()));
        if self.best.as_ref().is_none_or(|best| rank < best.rank) {
            let Load { booked, limits } = self.loads.iter().sum();
            self.best = Some(Fit {
                pools: self.chosen.clone(),
                booked,
                limits,
                rank,
            });
        }
        // Cards are tried best first, and only packing several pools gains by looking further.
        if self.requests.len() == 1 || self.policy == Policy::Spread {
            self.steps_left = 0;
        }
    }

    fn total(&self, cards: Mask) -> Load {
        let loads = self.loads.iter().enumerate();
        loads
            .filter(|(card, _)| has(cards, *card))
            .map(|(_, load)| load)
            .sum()
    }

    /// The pod's load on a card, if one more pool were put there.
    fn load(&self, card: usize, added: &PoolRequest, size: Bytes) -> Load {
        let capacity = self.cards[card].capacity;
        let limit = |request: &PoolRequest| {
            if self.is_elastic {
                request.limit_on(capacity)
            } else {
                Bytes::ZERO
            }
        };
        if self.loads[card] == Load::default() {
            return Load {
                booked: size,
                limits: limit(added),
            };
        }
        let chosen = self.chosen.iter().zip(self.requests);
        let there = chosen
            .filter_map(|(cards, request)| {
                let (_, size) = cards.iter().find(|(index, _)| *index == card)?;
                Some((request, *size))
            })
            .chain([(added, size)]);
        let mut load = Load {
            booked: peak(there.clone().map(|(request, size)| (&request.stages, size))),
            limits: Bytes::ZERO,
        };
        if self.is_elastic {
            load.limits = peak(there.map(|(request, _)| (&request.stages, limit(request))));
        }
        load
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const ANY: Bytes = Bytes::MAX;

    fn tightest(cards: &[Card], requests: &[PoolRequest], room: Bytes) -> Option<Fit> {
        best(
            cards,
            requests,
            &[Headroom {
                cards: Mask::MAX,
                room,
                room_for_limits: ANY,
            }],
            Policy::Pack,
        )
    }

    fn indices(fit: Option<Fit>) -> Vec<usize> {
        fit.unwrap()
            .pools
            .concat()
            .iter()
            .map(|(card, _)| *card)
            .collect()
    }

    fn card(capacity: u64, free: u64) -> Card {
        Card::new(Bytes::gib(capacity), Bytes::gib(free))
    }

    fn request(share: &str, stages: RangeInclusive<usize>) -> PoolRequest {
        PoolRequest {
            share: share.parse().unwrap(),
            elastic: None,
            cards: 1,
            containers: 1,
            stages,
        }
    }

    #[test]
    fn a_share_is_never_split_across_cards() {
        assert_eq!(
            tightest(
                &[card(24, 10), card(24, 10)],
                &[request("16Gi", 0..=0)],
                ANY
            ),
            None
        );
    }

    #[test]
    fn the_fullest_card_with_room_wins() {
        let cards = [card(24, 24), card(24, 3), card(24, 5)];
        let fit = tightest(&cards, &[request("4Gi", 0..=0)], ANY).unwrap();
        assert_eq!(fit.pools, [[(2, Bytes::gib(4))]]);
    }

    #[test]
    fn a_fraction_is_of_the_whole_card_and_charged_in_bytes() {
        let cards = [card(80, 21), card(24, 24)];
        let quarter = [request("25%", 0..=0)];
        assert_eq!(
            tightest(&cards, &quarter, ANY).unwrap().pools,
            [[(0, Bytes::gib(20))]]
        );
        assert_eq!(
            tightest(&cards, &quarter, Bytes::gib(19)).unwrap().pools,
            [[(1, Bytes::gib(6))]]
        );
    }

    #[test]
    fn a_card_on_which_a_fraction_is_under_a_slice_is_passed_over() {
        let fit = tightest(&[card(24, 24), card(80, 80)], &[request("1%", 0..=0)], ANY).unwrap();
        assert_eq!(fit.pools, [[(1, Bytes::mib(819))]]);
    }

    #[test]
    fn pools_that_take_turns_count_as_their_largest() {
        let requests = [
            request("10Gi", 0..=0),
            request("10Gi", 1..=1),
            request("10Gi", 2..=2),
        ];
        let fit = tightest(&[card(16, 16), card(16, 16)], &requests, ANY).unwrap();
        assert_eq!((fit.booked, fit.cards()), (Bytes::gib(10), 0b01));
    }

    #[test]
    fn an_arrangement_that_greed_would_miss_is_found() {
        let requests = [
            request("4Gi", 0..=0),
            request("6Gi", 0..=0),
            request("4Gi", 0..=0),
        ];
        assert_eq!(
            indices(tightest(&[card(24, 6), card(24, 8)], &requests, ANY)),
            [1, 0, 1]
        );
    }

    #[test]
    fn several_cards_are_distinct_and_follow_the_policy() {
        let cards = [card(24, 24), card(24, 3), card(24, 5), card(24, 9)];
        let on = |count| {
            [PoolRequest {
                cards: count,
                ..request("4Gi", 0..=0)
            }]
        };
        assert_eq!(indices(best(&cards, &on(2), &[], Policy::Pack)), [2, 3]);
        assert_eq!(indices(best(&cards, &on(2), &[], Policy::Spread)), [0, 3]);
        assert_eq!(best(&cards, &on(4), &[], Policy::Pack), None);
        assert_eq!(tightest(&cards, &on(2), Bytes::gib(7)), None);
    }

    #[test]
    fn a_headroom_counts_only_its_own_cards() {
        let cards = [card(24, 4), card(24, 5), card(24, 24)];
        let requests = [PoolRequest {
            cards: 2,
            ..request("4Gi", 0..=0)
        }];
        let headroom = Headroom {
            cards: 0b011,
            room: Bytes::gib(6),
            room_for_limits: ANY,
        };
        assert_eq!(
            indices(best(&cards, &requests, &[headroom], Policy::Pack)),
            [0, 2]
        );
    }

    fn elastic(share: &str, limit: &str, stages: RangeInclusive<usize>) -> PoolRequest {
        let limit = limit.parse().unwrap();
        PoolRequest {
            share: Share::parse_elastic(share).unwrap(),
            elastic: Some(Elastic {
                limit,
                park_after: None,
            }),
            ..request("1Gi", stages)
        }
    }

    #[test]
    fn an_elastic_pod_books_its_shares_where_its_limits_fit() {
        let cards = [card(24, 9), card(24, 12)];
        let in_turn = [elastic("0", "10Gi", 0..=0), elastic("1Gi", "50%", 1..=1)];
        let fit = tightest(&cards, &in_turn, ANY).unwrap();
        assert_eq!(
            (fit.cards(), fit.booked, fit.limits),
            (0b10, Bytes::gib(1), Bytes::gib(12))
        );
        let together = [elastic("0", "10Gi", 0..=0), elastic("1Gi", "50%", 0..=0)];
        assert_eq!(tightest(&cards, &together, ANY), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn no_stage_overbooks_a_card_or_the_headroom(
            free in vec(0u64..=24, 1..4),
            pools in vec((1u64..16, 0usize..3, 0usize..3), 1..5),
            headroom in 0u64..60,
        ) {
            let cards: Vec<_> = free.iter().map(|free| card(24, *free)).collect();
            let requests: Vec<_> =
                pools.iter().map(|(gib, a, b)| request(&format!("{gib}Gi"), *a.min(b)..=*a.max(b))).collect();
            let Some(fit) = tightest(&cards, &requests, Bytes::gib(headroom)) else {
                let sum: u64 = pools.iter().map(|pool| pool.0).sum();
                prop_assert!(sum > headroom || free.iter().all(|free| sum > *free));
                return Ok(());
            };
            let mut booked = Bytes::ZERO;
            for (index, card) in cards.iter().enumerate() {
                let held = |stage| -> Bytes {
                    let pools = fit.pools.iter().zip(&requests);
                    pools.filter(|(pool, request)| pool[0].0 == index && request.stages.contains(&stage))
                        .map(|(pool, _)| pool[0].1).sum()
                };
                let most = (0..3).map(held).max().unwrap();
                prop_assert!(most <= card.free);
                booked += most;
            }
            prop_assert_eq!(booked, fit.booked);
            prop_assert!(booked <= Bytes::gib(headroom));
        }
    }
}
