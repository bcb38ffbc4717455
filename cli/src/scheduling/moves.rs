//! Finding a few pods that could restart on other cards, and so leave room for a Pending pod.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_core::Bytes;

use super::{
    capacity::{CardCapacity, NodeCapacity},
    request::PodRequest,
};
use crate::model::objects::controller_of;

/// The most pods that anyone is asked to restart.
const MAX_MOVES: usize = 4;
/// The most cards for which a plan is tried.
const MAX_CARDS_TRIED: usize = 16;

/// The Pending pod would fit on `node` once `pods` had moved.
pub struct MovePlan<'n> {
    pub node: &'n NodeCapacity<'n>,
    pub pods: Vec<&'n Pod>,
}

/// The plan that moves fewest pods.
pub fn plan<'n>(pending: &PodRequest, nodes: &'n [NodeCapacity<'n>]) -> Option<MovePlan<'n>> {
    let mut candidates: Vec<_> = usable_cards(pending, nodes)
        .filter(|(_, card)| pending.size_on(card.capacity()) <= card.capacity())
        .collect();
    candidates.sort_by_key(|(_, card)| pending.size_on(card.capacity()) - card.free());
    candidates.truncate(MAX_CARDS_TRIED);
    let plans = candidates.into_iter().filter_map(|(node, card)| {
        let pods = pods_to_move(pending, node, card, nodes)?;
        Some(MovePlan { node, pods })
    });
    plans.min_by_key(|plan| plan.pods.len())
}

/// The cards that a pod could be placed on if they had room, each with its node.
fn usable_cards<'n>(
    request: &PodRequest,
    nodes: &'n [NodeCapacity<'n>],
) -> impl Iterator<Item = (&'n NodeCapacity<'n>, &'n CardCapacity<'n>)> {
    nodes
        .iter()
        .filter(|node| node.is_schedulable && request.allows_node(node))
        .flat_map(|node| node.cards.iter().map(move |card| (node, card)))
        .filter(|(_, card)| request.accepts_card(card))
}

/// The pods to move off one card.
fn pods_to_move<'n>(
    pending: &PodRequest,
    node: &NodeCapacity,
    card: &CardCapacity<'n>,
    nodes: &'n [NodeCapacity<'n>],
) -> Option<Vec<&'n Pod>> {
    let missing = pending.size_on(card.capacity()) - card.free();
    let mut bookings = card.bookings.clone();
    // First the smallest pod that is enough alone, and after all of those the largest.
    bookings.sort_by_key(|booking| (booking.size < missing, booking.size.0.abs_diff(missing.0)));

    let mut moved_to_card = HashMap::<&str, Bytes>::new();
    let mut moved: Vec<&Pod> = Vec::new();
    for booking in bookings
        .into_iter()
        .filter(|booking| booking.size > Bytes::ZERO)
    {
        let Some(request) = PodRequest::of(booking.pod).filter(is_movable) else {
            continue;
        };
        let has_room = |other: &&CardCapacity| {
            let arriving = moved_to_card.get(&*other.card.uuid).copied();
            let needed = request.size_on(other.capacity()) + arriving.unwrap_or_default();
            let mut neighbours = other.bookings.iter();
            other.card.uuid != card.card.uuid
                && needed <= other.free()
                && !neighbours.any(|neighbour| request.has_anti_affinity(neighbour.pod))
        };
        let mut other_cards = usable_cards(&request, nodes).map(|(_, other)| other);
        let Some(target) = other_cards.find(has_room) else {
            continue;
        };
        *moved_to_card.entry(&target.card.uuid).or_default() += request.size_on(target.capacity());
        moved.push(booking.pod);
        let has_moved = |pod: &Pod| moved.iter().any(|other| other.uid() == pod.uid());
        if pending.fits_without(node, has_moved) {
            return Some(moved);
        }
        if moved.len() == MAX_MOVES {
            break;
        }
    }
    None
}

fn is_movable(request: &PodRequest) -> bool {
    let is_daemon = controller_of(request.pod).is_some_and(|owner| owner.kind == "DaemonSet");
    request.card_count() == 1 && !is_daemon
}
