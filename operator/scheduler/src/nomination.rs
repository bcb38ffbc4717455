//! Ranking a waiting pod against others, and describing the room that is kept for it.
//!
//! A pod is nominated while others are evicted for it, or while later pods starve it.

use std::cmp::Reverse;

use tranche_core::Bytes;

use crate::{
    cache::{
        booking::{Booking, NominationScope, PodState, Rank, Seniority},
        store::{Cache, Nomination},
    },
    queue::{turns::Standing, waiting::Queue},
    search::{Search, Spot},
    snapshot::Snapshot,
    types::{assignment::Requested, object::Timestamp, pod::PodMeta},
};

/// The rank of a pod for which others are leaving.
pub fn rank_after_eviction(search: &Search) -> Rank {
    Rank {
        is_guaranteed: search.may_be_guaranteed(),
        priority: search.pod.meta.priority,
        seniority: Seniority::AfterEviction,
    }
}

/// The rank of a pod that only waits.
pub fn rank_in_queue(search: &Search, queue: &Queue) -> Rank {
    Rank {
        seniority: Seniority::Queued(Reverse(queue.position(search.pod))),
        ..rank_after_eviction(search)
    }
}

/// The rank of a pod that has this nomination.
pub fn rank(search: &Search, queue: &Queue, current: Option<&Nomination>) -> Rank {
    if current.is_some_and(Nomination::is_after_eviction) {
        rank_after_eviction(search)
    } else {
        rank_in_queue(search, queue)
    }
}

/// The search's snapshot without the nominations that its pod outranks.
pub fn without_outranked<'a>(
    search: &Search<'a>,
    queue: &Queue,
    current: Option<&Nomination>,
) -> Snapshot<'a> {
    let cache = search.snapshot.cache;
    let own = precedence(cache, queue, rank(search, queue, current), &search.pod.meta);
    search
        .snapshot
        .without_ranks(|rank, pod| precedence(cache, queue, rank, pod) < own)
}

/// A rank, with the standing of the pod's team ahead of the pod's age. A standing changes with every
/// booking, so a nomination does not store it.
fn precedence(cache: &Cache, queue: &Queue, rank: Rank, pod: &PodMeta) -> impl Ord + use<> {
    let mut standing = Standing::default();
    if cache.quotas().uses_weights() && !rank.is_after_eviction() {
        let team = cache.team(&pod.key.namespace);
        standing = queue.turns.standing(&team, Bytes::ZERO);
    }
    (
        rank.is_guaranteed,
        rank.priority,
        Reverse(standing),
        rank.seniority,
    )
}

pub fn nominate(
    search: &Search,
    spot: &Spot,
    scope: NominationScope,
    rank: Rank,
    now: Timestamp,
) -> Nomination {
    let pod = search.pod;
    // With slices, a nomination that overlaps the pods of one card would keep others off the next.
    let requested = Requested {
        slices: 0,
        claimed_slices: 0,
        ..pod.requested(&spot.assignment(search.snapshot, pod))
    };
    let state = PodState::Nominated { rank, scope };
    Nomination {
        node: spot.node,
        booking: Booking::new(pod.meta.clone(), requested, state, now),
    }
}
