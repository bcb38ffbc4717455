//! Choosing among the places in which a pod fits. Nothing here makes a pod wait.
//!
//! A pod first keeps off the cards of pods in the latency class, then leaves elastic pods enough to reach
//! their limits, then keeps off cards that others need, then away from its fellow replicas, and only then
//! follows its policy.

use std::collections::{BTreeMap, BTreeSet};

use tranche_core::{
    Bytes, Policy,
    fit::{self, Mask},
};

use crate::{
    cache::node_info::NodeIndex,
    queue::waiting::Queue,
    search::{Neighbours, Search, Spot, Without},
    types::{object::Timestamp, pod::PodInfo},
};

/// How many places a pod passes over for the sake of others.
const MAX_PLACES_PASSED_OVER: usize = 4;
/// How many kinds of waiting pod are considered for each place.
const MAX_WAITING_KINDS: usize = 32;
/// How many nodes that already have a replica are compared.
const MAX_NODES: usize = 64;

/// The place that a pod should take on these nodes, given the one that its policy has found.
pub fn preferred(
    search: &Search,
    queue: &Queue,
    nodes: &[NodeIndex],
    found: Spot,
    now: Timestamp,
) -> Spot {
    let first = match replicas_by_node(search) {
        Some(_) => best_for_replica(search, nodes).unwrap_or(found),
        None => found,
    };
    let (search, first) = away_from_neighbours(search, nodes, first);
    let search = &search;
    if puts_a_limit_out_of_reach(search, &first) {
        let mut search = search.clone();
        search.keeps_limits_reachable = true;
        if let Some(spot) = best_for_replica(&search, nodes) {
            return clear_of_others(&search, queue, nodes, spot, now);
        }
    }
    clear_of_others(search, queue, nodes, first, now)
}

/// Every pod keeps off the cards of pods in the latency class. One that has a compute annotation, and is
/// spread, keeps off those of all that have one. The search that is given back goes on doing so.
fn away_from_neighbours<'a>(
    search: &Search<'a>,
    nodes: &[NodeIndex],
    first: Spot,
) -> (Search<'a>, Spot) {
    let mut search = search.clone();
    let is_spread = search.pod.compute.is_some() && search.policy == Policy::Spread;
    let strictest = is_spread.then_some(Neighbours::WithCompute);
    for neighbours in strictest.into_iter().chain([Neighbours::InLatencyClass]) {
        search.avoided_neighbours = neighbours;
        if neighbours.cards(&search.snapshot.nodes()[first.node]) & first.fit.cards() == 0 {
            return (search, first);
        }
        if let Some(spot) = best_for_replica(&search, nodes) {
            return (search, spot);
        }
    }
    search.avoided_neighbours = Neighbours::None;
    (search, first)
}

fn puts_a_limit_out_of_reach(search: &Search, spot: &Spot) -> bool {
    let node = search.snapshot.node(spot.node);
    node.has_elastic_pods()
        && spot.fit.pools.iter().flatten().any(|&(card, _)| {
            let booked = spot.fit.on(card);
            booked > Bytes::ZERO && node.bursts(card).largest > node.free(card) - booked
        })
}

/// A place whose cards no other pod needs, or failing that, the `first`.
fn clear_of_others(
    search: &Search,
    queue: &Queue,
    nodes: &[NodeIndex],
    first: Spot,
    now: Timestamp,
) -> Spot {
    let needed = cards_needed_by_others(search, queue, &first, now);
    if needed == 0 {
        return first;
    }
    let mut search = search.clone();
    search.keeps_limits_reachable |= !puts_a_limit_out_of_reach(&search, &first);
    search.avoided_cards.push((first.node, needed));
    for _ in 0..MAX_PLACES_PASSED_OVER {
        let Some(next) = best_for_replica(&search, nodes) else {
            break;
        };
        match cards_needed_by_others(&search, queue, &next, now) {
            0 => return next,
            needed => search.avoided_cards.push((next.node, needed)),
        }
    }
    first
}

/// How many of the pod's fellow replicas each node has, if any has one.
fn replicas_by_node<'a>(search: &Search<'a>) -> Option<&'a BTreeMap<NodeIndex, usize>> {
    let owner = search.pod.meta.replica_of.as_ref()?;
    search.snapshot.cache.indexes().replicas.get(owner)
}

/// The policy's choice among the nodes that have none of the pod's fellow replicas. Failing that, the
/// cards that have fewest, on the node that has fewest.
fn best_for_replica(search: &Search, nodes: &[NodeIndex]) -> Option<Spot> {
    let Some(replicas) = replicas_by_node(search) else {
        return search.best(nodes);
    };
    let (mut with_replicas, others): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| replicas.contains_key(node));
    if let Some(spot) = search.best(&others) {
        return Some(spot);
    }
    with_replicas.sort_by_key(|node| replicas[node]);
    let (_, spot) = search
        .scores(&with_replicas)
        .filter_map(|(node, _)| beside_fewest_replicas(search, node))
        .take(MAX_NODES)
        .min_by_key(|(on_card, spot)| (*on_card, replicas[&spot.node], spot.fit.rank))?;
    Some(spot)
}

/// The most of its fellow replicas that the pod must share a card with on a node, and its place there.
fn beside_fewest_replicas(search: &Search, index: NodeIndex) -> Option<(usize, Spot)> {
    let node = &search.snapshot.nodes()[index];
    let owner = search.pod.meta.replica_of.as_ref();
    let fellows = node.bookings().filter(|pod| pod.replica_of() == owner);
    let mut counts = vec![0; node.cards.len()];
    for (card, _) in fellows.flat_map(|pod| node.parts(pod)) {
        counts[card] += 1;
    }
    let levels: BTreeSet<usize> = counts.iter().copied().collect();
    levels.into_iter().find_map(|most| {
        let within = (0..counts.len()).filter(|card| counts[*card] <= most);
        let cards = within.fold(0, |cards, card| cards | 1 << card);
        Some((most, search.on_cards(cards).fit(index)?))
    })
}

/// The cards of a place that a deleted pod may still be using, or else all of them if they would keep
/// out a waiting pod.
fn cards_needed_by_others(search: &Search, queue: &Queue, spot: &Spot, now: Timestamp) -> Mask {
    let node = &search.snapshot.nodes()[spot.node];
    let deleted = node.force_deleted.iter();
    let in_use = deleted.fold(0, |cards, pod| cards | node.cards_of(pod));
    match in_use & spot.fit.cards() {
        0 if keeps_out_a_waiting_pod(search, queue, spot, now) => spot.fit.cards(),
        cards => cards,
    }
}

/// Whether a waiting pod fits on the node once those that are leaving have left, but not beside this one.
fn keeps_out_a_waiting_pod(search: &Search, queue: &Queue, spot: &Spot, now: Timestamp) -> bool {
    if queue.queued().next().is_none() {
        return false;
    }
    let snapshot = search.snapshot;
    let node = snapshot.node(spot.node);
    let leaving: Vec<_> = node.bookings().filter(|pod| pod.is_leaving(now)).collect();
    let without = Without::Everywhere(&leaving);
    // Each of the pod's cards, with what will be free on it.
    let contested: Vec<_> = (0..node.cards.len())
        .filter(|card| fit::has(spot.fit.cards(), *card))
        .map(|card| {
            let uuid = node.uuid(card);
            let freed: Bytes = leaving.iter().map(|pod| pod.requested.on(uuid)).sum();
            (card, node.cards[card].capacity - (node.taken(card) - freed))
        })
        .collect();
    let may_compete = |other: &PodInfo| {
        contested.iter().any(|&(card, free)| {
            let capacity = node.cards[card].capacity;
            let mut requests = other.requests.iter();
            requests.any(|request| request.share.of(capacity) <= free)
                && other.least_booking(capacity) > free - spot.fit.on(card)
        })
    };
    let is_kept_out = |other: &PodInfo| {
        let search = Search::new(snapshot, other);
        let Some(theirs) = search.fit_without(spot.node, without) else {
            return false;
        };
        let collides =
            |&(card, free): &(usize, Bytes)| theirs.fit.on(card) + spot.fit.on(card) > free;
        let on_other_cards = search.on_cards(!spot.fit.cards());
        contested.iter().any(collides) && on_other_cards.fit_without(spot.node, without).is_none()
    };

    let mut kinds_tried = Vec::new();
    for queued in queue.queued() {
        let other = &*queued.pod;
        let kind = (&other.meta.key.namespace, &other.requests);
        if !queued.feasible.contains(spot.node, snapshot.nodes())
            || !may_compete(other)
            || other.uid() == search.pod.uid()
            || kinds_tried.contains(&kind)
        {
            continue;
        }
        if is_kept_out(other) {
            return true;
        }
        kinds_tried.push(kind);
        if kinds_tried.len() == MAX_WAITING_KINDS {
            break;
        }
    }
    false
}
