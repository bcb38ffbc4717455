//! Keeping room for a pod that would fit but for those that have overtaken it.
//!
//! They are the pods placed in the last three quarters of its wait. Short ones drain away under the
//! nomination. One that stays drops out of that span in time, and the nomination then ends or moves,
//! rather than keep a card idle for ever.

use std::time::Duration;

use tranche_core::{Bytes, fit::Mask, starvation};

use crate::{
    cache::{booking::NominationScope, node_info::NodeIndex, store::Nomination},
    queue::waiting::Queue,
    search::{Search, Spot, Without},
    types::object::Timestamp,
};

/// The most nominations beside which another is made against starvation.
const MAX_NOMINATIONS: usize = 256;
/// How many nodes are compared.
const MAX_NODES: usize = 64;

/// When a queued pod's wait began. For a team that is owed the room, that is when the team's began:
/// its large pods may each get the room of an earlier one in good time, while it never gains any.
pub fn waiting_since(search: &Search, queue: &Queue) -> Option<Timestamp> {
    let (cache, pod) = (search.snapshot.cache, search.pod);
    let queued_at = queue.get(pod.uid())?.queued_at;
    let team = cache.team(&pod.meta.key.namespace);
    let smallest_card = cache.nodes().card_types.smallest_capacity();
    let size = pod.least_booking(smallest_card);
    let owed_since = queue.turns.owed_since(&team, size);
    Some(owed_since.map_or(queued_at, |since| since.min(queued_at)))
}

/// The room to keep for a pod that has been queued since `queued_at`, if it is being starved. Its
/// `current` nomination stays where it is while that can still help.
pub fn plan(
    search: &Search,
    nodes: &[NodeIndex],
    current: Option<&Nomination>,
    queued_at: Timestamp,
    now: Timestamp,
) -> Option<(Spot, NominationScope)> {
    let waited = Duration::from_secs((now - queued_at).try_into().ok()?);
    let is_at_maximum = search.snapshot.nomination_count() >= MAX_NOMINATIONS;
    if current.is_none() && is_at_maximum {
        return None;
    }
    let overtaken_after = queued_at + starvation::overtaken_after(waited)?.as_secs().cast_signed();

    let mut search = search.clone();
    let mut is_overtaken_in_quota = false;
    for headroom in &mut search.quotas {
        let overtaking = headroom.quota.usage.booked_after(overtaken_after);
        headroom.taken -= overtaking;
        is_overtaken_in_quota |= overtaking > Bytes::ZERO;
    }
    if is_overtaken_in_quota && let Some(spot) = search.best(nodes) {
        return Some((spot, NominationScope::QuotasOnly));
    }

    let kept = current.and_then(|current| {
        let cards = search.snapshot.nodes()[current.node].cards_of(&current.booking);
        nearest_to_free(&search, current.node, overtaken_after, || vec![cards])
    });
    let (_, spot) = kept.or_else(|| {
        let on_each_node = nodes.iter().filter_map(|&node| {
            nearest_to_free(&search, node, overtaken_after, || search.card_sets(node))
        });
        on_each_node
            .take(MAX_NODES)
            .min_by_key(|(missing, _)| *missing)
    })?;
    Some((spot, NominationScope::CardsAndQuotas))
}

/// Where on a node the pod would fit without those that overtook it, and how much is missing there now.
/// Of the sets of cards, the one that misses least is taken.
fn nearest_to_free(
    search: &Search,
    index: NodeIndex,
    overtaken_after: Timestamp,
    card_sets: impl FnOnce() -> Vec<Mask>,
) -> Option<(Bytes, Spot)> {
    let node = search.snapshot.node(index);
    let overtakers: Vec<_> = node
        .bookings()
        .filter(|pod| pod.placed_at > overtaken_after)
        .collect();
    if overtakers.is_empty() {
        return None;
    }
    let spots = card_sets().into_iter().filter_map(|cards| {
        let search = search.on_cards(cards);
        let spot = search.fit_without(index, Without::OnCards(&overtakers))?;
        let parts = spot.fit.pools.iter().flatten();
        let missing: Bytes = parts.map(|(card, size)| *size - node.free(*card)).sum();
        Some((missing, spot))
    });
    spots.min_by_key(|(missing, _)| *missing)
}
