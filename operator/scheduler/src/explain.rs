//! Why a pod does not fit. There is one reason for all of the nodes, because kube-scheduler lists each
//! distinct reason that it is given.

use std::{cmp::Reverse, collections::BTreeSet};

use tranche_core::{
    Bytes, Share,
    unschedulable::{Diagnosis, Unschedulable},
};

use crate::{
    cache::{node_info::NodeIndex, store::Nomination},
    elastic::{self, Bound},
    quota::QuotaHeadroom,
    search::{Occupancy, Search, Spot},
};

/// `nomination` is the one that the pod is to have from now on.
pub fn diagnose(
    search: &Search,
    nodes: &[NodeIndex],
    nomination: Option<&Nomination>,
) -> Diagnosis {
    if let Some(nomination) = nomination
        && nomination.is_after_eviction()
    {
        return Diagnosis::from(Unschedulable::WaitingForEvictions {
            demand: search.pod.demand(),
            node: search.snapshot.nodes()[nomination.node].name.clone(),
        });
    }
    let reason = quota_shortage(search, nodes)
        .or_else(|| node_shortage(search, nodes))
        .unwrap_or_else(|| card_shortage(&search.without_quotas(), nodes));
    Diagnosis {
        reason,
        is_nominated: nomination.is_some(),
    }
}

/// Blames a quota if the pod would fit without any, or if no amount of room on cards would help.
pub fn quota_shortage(search: &Search, nodes: &[NodeIndex]) -> Option<Unschedulable> {
    let first = search.quotas.first()?;
    let mut unbounded = search.without_quotas();
    let spot = match smallest_booking(&unbounded, nodes) {
        Some(spot) => spot,
        None if search
            .with_occupancy(Occupancy::Empty)
            .first(nodes)
            .is_some() =>
        {
            return None;
        }
        None => {
            unbounded.occupancy = Occupancy::Empty;
            smallest_booking(&unbounded, nodes)?
        }
    };
    let refuses_alone = |quota: &&QuotaHeadroom| {
        let alone = unbounded.with_quotas(vec![(*quota).clone()]);
        alone.fit(spot.node).is_none()
    };
    let counts_spot = |quota: &&QuotaHeadroom| quota.masks[spot.node] & spot.fit.cards() != 0;
    let mut counting = search.quotas.iter().filter(counts_spot);
    if let Some(refusal) = counting.find_map(|quota| quota.refusal_of_compute(search.pod.compute)) {
        return Some(refusal);
    }
    let refusing = search.quotas.iter().filter(refuses_alone);
    let tightest = refusing.min_by_key(|quota| quota.room(Bytes::ZERO));
    let blamed = tightest.unwrap_or(first);
    let needed = spot.fit.booked;
    if search.is_elastic && allows_booking(blamed, search, &spot) {
        return Some(blamed.refusal_of_limits(spot.fit.limits));
    }
    Some(match blamed.quota.spec.max_per_pod {
        Some(max) if needed <= blamed.left() => Unschedulable::PodMaximumExceeded {
            needed,
            quota: blamed.quota.name(),
            max,
        },
        _ => Unschedulable::QuotaExceeded {
            needed,
            quota: blamed.balance(),
        },
    })
}

/// Whether a quota allows what a pod would book, whatever its limits.
fn allows_booking(quota: &QuotaHeadroom, search: &Search, spot: &Spot) -> bool {
    let node = &search.snapshot.nodes()[spot.node];
    let mut parts = spot.fit.pools.iter().flatten();
    spot.fit.booked <= quota.room(Bytes::ZERO)
        && parts.all(|(card, size)| *size <= quota.max_on_card(node.cards[*card].capacity))
}

/// Why a pod that is elastic or has a compute annotation does not fit, if some card has room for it.
fn node_shortage(search: &Search, nodes: &[NodeIndex]) -> Option<Unschedulable> {
    if !search.is_elastic && search.pod.compute.is_none() {
        return None;
    }
    let mut relaxed = search.without_quotas();
    let bounds = [Bound::HostMemory, Bound::Oversubscription, Bound::Agent];
    let (bound, spot) = bounds.into_iter().find_map(|bound| {
        relaxed.ignored_bound = Some(bound);
        Some((bound, relaxed.first(nodes)?))
    })?;
    let demand = search.pod.demand();
    let node = search.snapshot.node(spot.node);
    Some(match bound {
        Bound::HostMemory => Unschedulable::InsufficientHostMemory {
            needed: search.pod.host_memory.with_parked(spot.fit.limits),
            free: Bytes::mib(elastic::free_host_memory(node, &[]).whole_mib()),
            node: node.name.clone(),
        },
        Bound::Oversubscription => Unschedulable::CardsOversubscribed {
            demand,
            most: search.snapshot.cache.settings().max_oversubscription,
        },
        Bound::Agent if search.is_elastic && !node.report.serves_elastic_pods => {
            Unschedulable::NoElasticNode { demand }
        }
        Bound::Agent => Unschedulable::NoComputeNode { demand },
    })
}

/// Where the pod would book least. A fraction comes to less on a smaller card.
fn smallest_booking(search: &Search, nodes: &[NodeIndex]) -> Option<Spot> {
    let mut requests = search.pod.requests.iter();
    if requests.all(|request| {
        matches!(
            (request.share, request.limit()),
            (Share::Amount(_), Share::Amount(_))
        )
    }) {
        return search.first(nodes);
    }
    let card_types = &search.snapshot.nodes().card_types;
    let capacities: BTreeSet<_> = card_types.capacities().collect();
    capacities.into_iter().find_map(|most| {
        let mut narrowed = search.clone();
        let entries = narrowed
            .accepted_types
            .iter_mut()
            .zip(card_types.by_index());
        for (is_accepted, card_type) in entries {
            *is_accepted &= card_type.is_some_and(|card_type| card_type.capacity <= most);
        }
        narrowed.first(nodes)
    })
}

fn card_shortage(search: &Search, nodes: &[NodeIndex]) -> Unschedulable {
    let pod = search.pod;
    let all_nodes = search.snapshot.nodes();
    let demand = pod.demand();
    let Some(closest) = closest_card(search, nodes) else {
        return missing_cards(search, nodes);
    };
    let Closest { free, capacity, .. } = closest;

    let mut requests = pod.requests.iter();
    if requests.all(|request| request.limit_on(Bytes::ZERO) <= free) {
        if let Some(spot) = search
            .with_occupancy(Occupancy::IgnoringSlices)
            .first(nodes)
        {
            let node = &all_nodes[spot.node];
            let claimed = node
                .free_claimed_slices(&[])
                .filter(|_| pod.claimed_slices > 0);
            return Unschedulable::InsufficientSlices {
                needed: pod.slices.max(pod.claimed_slices),
                free: claimed.unwrap_or(node.free_slices()),
                node: node.name.clone(),
            };
        }
        if let [request] = pod.requests.as_slice()
            && request.size_on(capacity).is_some()
            && request.limit_on(capacity) <= free
        {
            return Unschedulable::AntiAffinity { demand };
        }
    }
    match largest_card_if_too_small(search) {
        Some(largest) => Unschedulable::CardsTooSmall { demand, largest },
        None => Unschedulable::InsufficientGpuMemory {
            demand,
            most_free: free,
            capacity,
            node: all_nodes[closest.node].name.clone(),
        },
    }
}

/// The fullest of the cards that a pod would take on a node.
#[derive(Clone, Copy)]
struct Closest {
    node: NodeIndex,
    free: Bytes,
    capacity: Bytes,
}

/// That of the node where it has most free. None if no node has enough cards that the pod accepts.
fn closest_card(search: &Search, nodes: &[NodeIndex]) -> Option<Closest> {
    let mut accepted = Vec::new();
    let on_each_node = nodes.iter().filter_map(|&index| {
        let node = search.snapshot.node(index);
        if !node.is_schedulable() {
            return None;
        }
        let cards = (0..node.cards.len()).filter(|card| search.accepts(&node, *card));
        accepted.clear();
        accepted.extend(cards.map(|card| Closest {
            node: index,
            free: node.free(card),
            capacity: node.cards[card].capacity,
        }));
        accepted.sort_by_key(|card| card.free.whole_mib());
        let position = accepted.len().checked_sub(search.pod.card_count())?;
        accepted.get(position).copied()
    });
    on_each_node.min_by_key(|card| Reverse(card.free.whole_mib()))
}

/// Why no node has enough cards that the pod accepts.
fn missing_cards(search: &Search, nodes: &[NodeIndex]) -> Unschedulable {
    let demand = search.pod.demand();
    let nodes = nodes.iter().map(|index| &search.snapshot.nodes()[*index]);
    let most_accepted = nodes
        .filter(|node| node.is_schedulable() && !node.cards.is_empty())
        .map(|node| {
            (0..node.cards.len())
                .filter(|card| search.accepts(node, *card))
                .count()
        })
        .max();
    match most_accepted {
        None => Unschedulable::NoCardsAvailable { demand },
        Some(0) => Unschedulable::NoMatchingCards { demand },
        Some(most) => Unschedulable::TooFewCards { demand, most },
    }
}

/// The largest card that the pod accepts, if one of its pools is larger. Cards that are away count, and
/// so do nodes that kube-scheduler has passed over: both may be usable later.
fn largest_card_if_too_small(search: &Search) -> Option<Bytes> {
    let selector = &search.pod.selector;
    let requests = search.pod.requests.iter();
    let size = requests
        .map(|request| request.limit_on(Bytes::ZERO))
        .max()?;
    let reports = search
        .snapshot
        .nodes()
        .all()
        .iter()
        .map(|node| &node.report);
    let mut largest = Bytes::ZERO;
    for card in reports.flat_map(|report| report.cards.iter().chain(&report.away)) {
        if card.capacity > largest
            && selector.accepts_model(&card.model)
            && selector.accepts_uuid(&card.uuid)
        {
            largest = card.capacity;
        }
        if largest >= size {
            return None;
        }
    }
    Some(largest)
}
