//! What can be done for a pod: place it, evict for it, keep room for it, or have it wait.

use crate::{
    cache::{booking::NominationScope, node_info::NodeIndex, store::Nomination},
    fairness::{Room, find_room},
    nomination::{nominate, rank_after_eviction, rank_in_queue, without_outranked},
    preemption::{self, Plan},
    queue::waiting::Queue,
    search::{Search, Spot},
    starvation,
    types::object::Timestamp,
};

pub enum Decision {
    Fits(Spot),
    /// The plan has victims.
    Evict(Plan),
    Nominate(Nomination),
    /// It fits, but it is other teams' turn.
    Yield,
    Wait,
}

/// `current` is the pod's own nomination, which the search's snapshot must leave out.
pub fn decide(
    search: &Search,
    queue: &Queue,
    nodes: &[NodeIndex],
    current: Option<&Nomination>,
    now: Timestamp,
) -> Decision {
    let has_evicted = current.is_some_and(Nomination::is_after_eviction);
    let place = |search: &Search| {
        if has_evicted {
            return search.best(nodes).map(Decision::Fits);
        }
        find_room(search, queue, nodes, now).map(|room| match room {
            Room::At(spot) => Decision::Fits(spot),
            Room::DueToOthers => Decision::Yield,
        })
    };
    if let Some(decision) = place(search) {
        return decision;
    }
    let current_if_feasible = current.filter(|current| nodes.contains(&current.node));
    if let Some(current) = current_if_feasible
        && current.is_after_eviction()
        && let Some(spot) = fit_on_nominated_cards(search, current)
    {
        return Decision::Fits(spot);
    }

    // The rank is taken with every nomination in place, since that is how others will weigh the pod.
    let queue_rank = rank_in_queue(search, queue);
    let snapshot = without_outranked(search, queue, current);
    let outranks_some = snapshot.nomination_count() < search.snapshot.nomination_count();
    let search = Search::new(&snapshot, search.pod);
    if outranks_some && let Some(decision) = place(&search) {
        return decision;
    }

    // The node on which it already waits comes first, so that it is not moved without need.
    let mut nodes = nodes.to_vec();
    if let Some(current) = current_if_feasible {
        nodes.sort_by_key(|node| *node != current.node);
    }
    let plan = preemption::plan(&search, &nodes, now).or_else(|| {
        let waited = now - queue.get(search.pod.uid())?.queued_at;
        preemption::plan_over_budgets(&search, &nodes, waited, now)
    });
    match plan {
        Some(plan) if plan.victims.is_empty() => {
            let rank = if has_evicted || search.may_be_guaranteed() {
                rank_after_eviction(&search)
            } else {
                queue_rank
            };
            let scope = NominationScope::CardsAndQuotas;
            Decision::Nominate(nominate(&search, &plan.spot, scope, rank, now))
        }
        Some(plan) => Decision::Evict(plan),
        None => {
            if let Some(since) = starvation::waiting_since(&search, queue)
                && let Some((spot, scope)) =
                    starvation::plan(&search, &nodes, current_if_feasible, since, now)
            {
                Decision::Nominate(nominate(&search, &spot, scope, queue_rank, now))
            } else {
                Decision::Wait
            }
        }
    }
}

/// The pod's place on the cards that are kept for it. Its equals have made their plans around that
/// nomination, so the pod need not wait until their victims have left too.
fn fit_on_nominated_cards(search: &Search, current: &Nomination) -> Option<Spot> {
    let (own, _) = current.booking.nomination()?;
    let cards = search.snapshot.nodes()[current.node].cards_of(&current.booking);
    let snapshot = search.snapshot.without_ranks(|theirs, _| theirs <= own);
    Search::new(&snapshot, search.pod)
        .on_cards(cards)
        .fit(current.node)
}
