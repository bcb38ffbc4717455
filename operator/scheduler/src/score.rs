//! Choosing among nodes. Every node gets a cheap score by the pod's largest pool, and only one that
//! beats the best so far is worked out in full. For an elastic pod, each node that may have room is.

use tranche_core::{
    Bytes, Policy,
    fit::{self, Mask, PoolRequest},
};

use crate::{
    cache::node_info::NodeIndex,
    search::{Occupancy, Search, Spot},
};

/// The card on which an amount and a fraction are compared, to find a pod's largest pool.
const TYPICAL_CAPACITY: Bytes = Bytes::gib(80);

/// Lower is better. Both parts are ranked by the pod's policy.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    left_on_cards: u64,
    /// It breaks ties, so that packing keeps whole nodes free too.
    free_on_node: u64,
}

impl Score {
    fn new(policy: Policy, left_on_cards: Bytes, free_on_node: Bytes) -> Self {
        Self {
            left_on_cards: policy.rank(left_on_cards),
            free_on_node: policy.rank(Bytes::mib(free_on_node.whole_mib())),
        }
    }
}

impl<'a> Search<'a> {
    /// The policy's choice among these nodes.
    pub fn best(&self, nodes: &[NodeIndex]) -> Option<Spot> {
        self.best_few(nodes, 1).pop()
    }

    /// Its first choices, in order.
    pub fn best_few(&self, nodes: &[NodeIndex], count: usize) -> Vec<Spot> {
        let mut best = Vec::<(Score, Spot)>::new();
        let mut scorer = Scorer::new(self);
        for &node in scorer.worth_trying(nodes) {
            let to_beat = best.get(count - 1).map(|(last, _)| *last);
            if let Some(score) = scorer.score(node, to_beat)
                && let Some(spot) = self.fit(node)
            {
                let position = best.partition_point(|(other, _)| *other <= score);
                best.insert(position, (score, spot));
                best.truncate(count);
            }
        }
        best.into_iter().map(|(_, spot)| spot).collect()
    }

    /// Those of these nodes on which the pod fits, from the policy's first choice to its last.
    pub fn ranked(&self, nodes: &[NodeIndex]) -> Vec<NodeIndex> {
        let scores = self.scores(nodes);
        let mut fitting: Vec<_> = scores
            .filter(|(node, _)| self.fit(*node).is_some())
            .collect();
        fitting.sort_by_key(|(_, score)| *score);
        fitting.into_iter().map(|(node, _)| node).collect()
    }

    pub fn first(&self, nodes: &[NodeIndex]) -> Option<Spot> {
        self.scores(nodes).find_map(|(node, _)| self.fit(node))
    }

    /// Each of these nodes that may have room. The pod fits on none of the others.
    pub fn scores(&self, nodes: &[NodeIndex]) -> impl Iterator<Item = (NodeIndex, Score)> {
        let mut scorer = Scorer::new(self);
        scorer
            .worth_trying(nodes)
            .iter()
            .filter_map(move |&node| Some((node, scorer.score(node, None)?)))
    }
}

/// What a pod's largest pool comes to on one type of card.
struct PoolOnType<'a> {
    /// What must be free for it.
    size_mib: u64,
    /// The cards of each quota that has no room for it, by node index.
    barred: Vec<&'a [Mask]>,
}

impl<'a> PoolOnType<'a> {
    /// None if no card of this capacity will do.
    fn new(search: &Search<'a>, request: &PoolRequest, capacity: Bytes) -> Option<Self> {
        let size = request.size_on(capacity)?;
        let room = Some(request.limit_on(capacity)).filter(|room| *room <= capacity)?;
        let mut barred = Vec::new();
        for quota in &search.quotas {
            // Where every card counts, all that the pod books does.
            let charge = if quota.counts_every_card() {
                search.pod.least_booking(Bytes::ZERO).max(size)
            } else {
                size
            };
            if charge > quota.room(Bytes::ZERO) || size > quota.max_on_card(capacity) {
                if quota.counts_every_card() {
                    return None;
                }
                barred.push(quota.masks);
            }
        }
        Some(Self {
            size_mib: room.whole_mib(),
            barred,
        })
    }
}

/// A card that may have room for the pool.
struct Opening {
    free_mib: u64,
    left_mib: u64,
}

/// It works in whole MiB, rounded down, so it can only rule a node out.
struct Scorer<'s, 'a> {
    search: &'s Search<'a>,
    by_type: Vec<Option<PoolOnType<'a>>>,
    least_mib: u64,
    /// Kept from node to node, so that scoring allocates nothing.
    openings: Vec<Opening>,
}

impl<'s, 'a> Scorer<'s, 'a> {
    fn new(search: &'s Search<'a>) -> Self {
        let requests = search.pod.requests.iter();
        let largest = requests.max_by_key(|request| request.limit_on(TYPICAL_CAPACITY));
        let card_types = search.snapshot.nodes().card_types.by_index();
        let by_type = card_types
            .zip(&search.accepted_types)
            .map(|(card_type, is_accepted)| {
                let card_type = card_type.filter(|_| *is_accepted)?;
                PoolOnType::new(search, largest?, card_type.capacity)
            });
        Self {
            search,
            by_type: by_type.collect(),
            least_mib: search.pod.least_booking(Bytes::ZERO).whole_mib(),
            openings: Vec::new(),
        }
    }

    /// None of them, if no type of card will do.
    fn worth_trying<'n>(&self, nodes: &'n [NodeIndex]) -> &'n [NodeIndex] {
        let fits_some_type = self.by_type.iter().any(Option::is_some);
        if fits_some_type { nodes } else { &[] }
    }

    /// None also if it is not better than `to_beat`.
    fn score(&mut self, index: NodeIndex, to_beat: Option<Score>) -> Option<Score> {
        let is_better = |score: &Score| to_beat.is_none_or(|to_beat| *score < to_beat);
        self.best_possible(index).filter(is_better)?;
        self.work_out(index).filter(is_better)
    }

    /// A score that the node's is no better than, from its outline alone.
    fn best_possible(&self, index: NodeIndex) -> Option<Score> {
        let Search {
            snapshot, policy, ..
        } = self.search;
        let Some(outline) = snapshot.nodes().outline(index) else {
            return Some(Score::default());
        };
        let pool = self.by_type[outline.card_type].as_ref()?;
        if self.search.occupancy == Occupancy::Empty {
            return Some(Score::default());
        }
        let size = u32::try_from(pool.size_mib).ok()?;
        let most_left = outline.free_mib.into_iter().max()?.checked_sub(size)?;
        if self.search.is_elastic || snapshot.node(index).has_nominations() {
            return Some(Score::default());
        }
        let left = match policy {
            // A card with no room wraps round to more than any other.
            Policy::Pack => outline
                .free_mib
                .map(|free| free.wrapping_sub(size))
                .into_iter()
                .min()?,
            Policy::Spread => most_left,
        };
        let left = Bytes::mib(left.into()).times(self.search.pod.card_count());
        Some(Score::new(*policy, left, outline.free_on_node))
    }

    fn work_out(&mut self, index: NodeIndex) -> Option<Score> {
        let search = self.search;
        let node = search.snapshot.node(index);
        if !node.is_schedulable() || !search.has_slices(&node, &[]) {
            return None;
        }
        let allowed = search.allowed_on(index);
        let mut free_on_node = Bytes::ZERO;
        self.openings.clear();
        for (card, info) in node.cards.iter().enumerate() {
            let free = match search.occupancy {
                Occupancy::Empty => info.capacity,
                Occupancy::Actual | Occupancy::IgnoringSlices => node.free(card),
            };
            free_on_node += free;
            let free_mib = free.whole_mib();
            if let Some(pool) = &self.by_type[info.card_type]
                && pool.size_mib <= free_mib
                && (search.is_elastic
                    || pool.size_mib + search.kept_for_bursts(&node, card).whole_mib() <= free_mib)
                && fit::has(allowed, card)
                && search.accepts(&node, card)
                && !pool.barred.iter().any(|masks| fit::has(masks[index], card))
            {
                let left_mib = free_mib - pool.size_mib;
                self.openings.push(Opening { free_mib, left_mib });
            }
        }

        let wanted = search.pod.card_count();
        if self.openings.len() < wanted || free_on_node.whole_mib() < self.least_mib {
            return None;
        }
        if search.is_elastic {
            return Some(Score {
                left_on_cards: search.fit(index)?.fit.rank,
                ..Score::new(search.policy, Bytes::ZERO, free_on_node)
            });
        }
        self.openings.sort_by_key(|opening| opening.free_mib);
        let chosen = match search.policy {
            Policy::Pack => &self.openings[..wanted],
            Policy::Spread => &self.openings[self.openings.len() - wanted..],
        };
        let left_mib = chosen.iter().map(|opening| opening.left_mib).sum();
        Some(Score::new(
            search.policy,
            Bytes::mib(left_mib),
            free_on_node,
        ))
    }
}
