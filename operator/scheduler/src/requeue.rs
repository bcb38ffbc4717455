//! When to have kube-scheduler look at a queued pod again.
//!
//! Each requeue costs several writes, so only as many pods are requeued as fit together.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use crate::{
    cache::{booking::NominationScope, store::Cache},
    decision::{Decision, decide},
    fairness,
    nomination::{nominate, rank},
    preemption::Plan,
    queue::{contenders::Contenders, waiting::Queue},
    search::Search,
    snapshot::Snapshot,
    types::{
        object::{ObjectKey, Seconds, Timestamp},
        pod::PodInfo,
    },
};

/// A pod about which kube-scheduler does not ask for this long after a requeue lacks something other
/// than a card. kube-scheduler will ask by itself when that changes.
const UNANSWERED_TIMEOUT: Seconds = 30;

pub fn pods_to_requeue(
    cache: &mut Cache,
    queue: &mut Queue,
    most: usize,
    time_limit: Duration,
    now: Timestamp,
) -> Vec<ObjectKey> {
    cache.expire(now);
    queue.expire(now);

    let began = Instant::now();
    let revision = cache.revision() + queue.revision();
    let mut due: Vec<_> = queue
        .due_for_review(revision, now)
        .map(|queued| (queued.pod.clone(), queued.reviewed))
        .collect();
    if !cache.quotas().uses_weights() || queue.queued().next().is_none() {
        queue.contenders = Contenders::default();
        due.sort_by_cached_key(|(pod, _)| queue.order(pod));
    } else if !due.is_empty() {
        let turns = fairness::order_queue(cache, queue, now);
        due.sort_by_cached_key(|(pod, _)| turns.get(pod.uid()).copied());
    }
    // Pods are taken from the end.
    due.reverse();

    let mut requeued = Vec::new();
    let mut is_in_queue_order = true;
    while let Some((pod, _)) = due.pop() {
        if review(cache, queue, &pod, revision, now) {
            requeued.push(pod.meta.key.clone());
        }
        if requeued.len() == most || began.elapsed() > time_limit {
            break;
        }
        // The rest of the time is for those passed over longest, so that a long queue is all seen.
        if is_in_queue_order && began.elapsed() > time_limit / 2 {
            is_in_queue_order = false;
            due.sort_by_key(|(_, reviewed)| Reverse(*reviewed));
        }
    }
    requeued
}

/// Brings a pod's nomination up to date, and says whether to requeue the pod.
fn review(
    cache: &mut Cache,
    queue: &mut Queue,
    pod: &PodInfo,
    revision: u64,
    now: Timestamp,
) -> bool {
    let uid = pod.uid();
    let Some(queued) = queue.get(uid) else {
        return false;
    };
    // A pod that the watch has never shown may have been deleted before it was asked about.
    let unseen_since = (!queue.is_pending(uid)).then_some(queued.asked_at);
    if let Some(since) = queued.requeued_at.or(unseen_since)
        && now - since >= UNANSWERED_TIMEOUT
    {
        queue.dequeue(uid);
        cache.clear_nomination(uid);
        return false;
    }

    let nodes = queued.feasible.indices(cache.nodes());
    let current = cache.nomination(uid);
    let snapshot = Snapshot::of(cache).with(queue.expected()).without_pod(uid);
    let search = Search::new(&snapshot, pod);
    let expected = match decide(&search, queue, &nodes, current.as_ref(), now) {
        // Only kube-scheduler knows if the pod can run on a node now, so it is asked before any eviction.
        Decision::Fits(spot) | Decision::Evict(Plan { spot, .. }) => {
            let rank = rank(&search, queue, current.as_ref());
            Some(nominate(
                &search,
                &spot,
                NominationScope::CardsAndQuotas,
                rank,
                now,
            ))
        }
        Decision::Nominate(nomination) => {
            cache.nominate(nomination);
            None
        }
        Decision::Yield => None,
        Decision::Wait => {
            cache.clear_nomination(uid);
            None
        }
    };
    let has_room = expected.is_some();
    queue.record_review(uid, expected, revision, now);
    has_room
}
