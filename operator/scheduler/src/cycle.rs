//! One pod's scheduling cycle and binding cycle: deciding where it goes, and then booking that.

use std::sync::Arc;

use tranche_core::{
    fit::Mask,
    unschedulable::{Diagnosis, Unschedulable},
};

use crate::{
    cache::{
        booking::{Booking, NominationScope, PodState},
        node_info::NodeIndex,
        store::Cache,
    },
    decision::{Decision, decide},
    explain::diagnose,
    nomination::{nominate, rank_after_eviction, without_outranked},
    preemption::{self, Eviction},
    preferences::preferred,
    queue::{feasible::FeasibleNodes, waiting::Queue},
    search::{Search, Spot},
    snapshot::Snapshot,
    types::{
        assignment::Assignment,
        object::{PodUid, Seconds, Timestamp},
        pod::PodInfo,
    },
};

/// How long room is kept between kube-scheduler's question and its bind. A later bind chooses again.
const RESERVATION_TIMEOUT: Seconds = 5;
/// How much longer it is kept for another scheduler, whose bind is seen only once it has landed.
const OTHER_SCHEDULERS_DELAY: Seconds = 10;
/// How long a pod that could not be evicted is left alone.
const EVICTION_BACKOFF: Seconds = 30;

/// Which of the nodes that have room are offered to kube-scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Candidates {
    /// Only the best.
    Best,
    /// The best and then the others in order, for a pod that has preferences of its own.
    All,
}

/// Why a pod must wait, and what must be done about it.
#[derive(Debug)]
pub struct FilterFailure {
    /// For its events.
    pub diagnosis: Diagnosis,
    /// The pods to evict now, to make room for it.
    pub eviction: Option<Eviction>,
}

/// The pods to evict from one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeVictims {
    /// The node's name.
    pub node: String,
    /// The pods.
    pub victims: Vec<PodUid>,
}

pub fn filter(
    cache: &mut Cache,
    queue: &mut Queue,
    pod: &Arc<PodInfo>,
    node_names: &[impl AsRef<str>],
    candidates: Candidates,
    now: Timestamp,
) -> Result<Vec<String>, Box<FilterFailure>> {
    let failure = |diagnosis, eviction| {
        Box::new(FilterFailure {
            diagnosis,
            eviction,
        })
    };
    let uid = pod.uid();
    check_placeable(cache, queue, pod).map_err(|reason| failure(reason.into(), None))?;
    if cache.take_reservation(uid).is_some() {
        cache.note_release();
    }
    queue.record_question(uid);

    let nodes = cache.nodes().indices_of(node_names);
    let current = cache.nomination(uid);
    let snapshot = Snapshot::of(cache).without_pod(uid);
    let search = Search::new(&snapshot, pod);
    let mut eviction = None;
    let mut is_decided = true;
    let decision = decide(&search, queue, &nodes, current.as_ref(), now);
    let is_yielding = matches!(decision, Decision::Yield);
    let nomination = match decision {
        Decision::Fits(found) => {
            let best = preferred(&search, queue, &nodes, found, now);
            let offered = offered_nodes(&search, &nodes, best.node, candidates);
            let assignment = best.assignment(&snapshot, pod);
            let state = reserved(pod, now);
            book(cache, queue, pod, best.node, &assignment, state, now);
            return Ok(offered);
        }
        Decision::Evict(plan) if queue.is_pending(uid) => {
            eviction = Some(Eviction {
                preemptor: pod.meta.key.clone(),
                victims: plan.victims,
            });
            let scope = NominationScope::CardsAndQuotas;
            Some(nominate(
                &search,
                &plan.spot,
                scope,
                rank_after_eviction(&search),
                now,
            ))
        }
        // The pod may have been deleted already. If not, it is requeued once the watch shows it.
        Decision::Evict(_) => {
            is_decided = false;
            None
        }
        Decision::Nominate(nomination) => Some(nomination),
        Decision::Yield => current,
        Decision::Wait => None,
    };
    let diagnosis = if is_yielding {
        let demand = pod.demand();
        Unschedulable::WaitingForOtherTeams { demand }.into()
    } else {
        diagnose(&search, &nodes, nomination.as_ref())
    };

    if let Some(eviction) = &eviction {
        for (victim, _) in &eviction.victims {
            cache.mark_for_eviction(&victim.uid, now);
        }
    }
    match nomination {
        Some(nomination) => cache.nominate(nomination),
        None => cache.clear_nomination(uid),
    }
    let feasible = FeasibleNodes::new(&nodes, cache.nodes());
    let reviewed = is_decided.then(|| cache.revision() + queue.revision());
    let diagnosis = queue.enqueue(pod, feasible, diagnosis, reviewed, now);
    Err(failure(diagnosis, eviction))
}

fn offered_nodes(
    search: &Search,
    nodes: &[NodeIndex],
    best: NodeIndex,
    candidates: Candidates,
) -> Vec<String> {
    let mut offered = vec![best];
    if candidates == Candidates::All {
        let fitting = search.ranked(nodes).into_iter();
        offered.extend(fitting.filter(|node| *node != best));
    }
    let name = |node: NodeIndex| search.snapshot.nodes()[node].name.clone();
    offered.into_iter().map(name).collect()
}

pub fn begin_bind(
    cache: &mut Cache,
    queue: &mut Queue,
    pod: &PodInfo,
    node_name: &str,
    now: Timestamp,
) -> Result<Assignment, Unschedulable> {
    check_placeable(cache, queue, pod)?;
    let reservation = cache.take_reservation(pod.uid());
    cache.clear_nomination(pod.uid());
    let node = cache.nodes().index_of(node_name);
    let mut reserved_cards = None;
    match reservation {
        Some((reserved_node, cards)) if Some(reserved_node) == node => reserved_cards = Some(cards),
        Some(_) => cache.note_release(),
        None => {}
    }

    let snapshot = Snapshot::of(cache);
    let search = Search::new(&snapshot, pod);
    let spot = node.and_then(|node| spot_for_bind(&search, queue, node, reserved_cards, now));
    let Some(spot) = spot else {
        let diagnosis = diagnose(&search, node.as_slice(), None);
        cache.note_release();
        return Err(diagnosis.reason);
    };
    let assignment = spot.assignment(&snapshot, pod);
    book(
        cache,
        queue,
        pod,
        spot.node,
        &assignment,
        PodState::Binding,
        now,
    );
    Ok(assignment)
}

pub fn reserve_again(cache: &mut Cache, pod: &Arc<PodInfo>, now: Timestamp) {
    cache.undo_bind(pod.uid(), reserved(pod, now));
}

/// Reserves room on a node that another scheduler has chosen. The pod is not queued, and evicts nobody.
pub fn reserve_on(
    cache: &mut Cache,
    queue: &mut Queue,
    pod: &Arc<PodInfo>,
    node: &str,
    now: Timestamp,
) -> Result<(), Unschedulable> {
    begin_bind(cache, queue, pod, node, now)?;
    cache.undo_bind(pod.uid(), reserved(pod, now + OTHER_SCHEDULERS_DELAY));
    Ok(())
}

fn reserved(pod: &Arc<PodInfo>, now: Timestamp) -> PodState {
    PodState::Reserved {
        until: now + RESERVATION_TIMEOUT,
        pod: pod.clone(),
    }
}

/// The cards that were reserved on the node, if the pod still fits on them. Otherwise the best.
fn spot_for_bind(
    search: &Search,
    queue: &Queue,
    node: NodeIndex,
    reserved_cards: Option<Mask>,
    now: Timestamp,
) -> Option<Spot> {
    let pod = search.pod;
    if let Some(cards) = reserved_cards {
        // A reservation has been weighed against the nominations already.
        let spot = search.on_cards(cards).fit(node).or_else(|| {
            let snapshot = search.snapshot.without_ranks(|_, _| true);
            Search::new(&snapshot, pod).on_cards(cards).fit(node)
        });
        if spot.is_some() {
            return spot;
        }
    }
    let found = search.fit(node).or_else(|| {
        let snapshot = without_outranked(search, queue, None);
        Search::new(&snapshot, pod).fit(node)
    })?;
    Some(preferred(search, queue, &[node], found, now))
}

/// Refuses a pod that has got further than a reservation, and one that could not take its placement.
fn check_placeable(
    cache: &mut Cache,
    queue: &mut Queue,
    pod: &PodInfo,
) -> Result<(), Unschedulable> {
    let is_past_reservation = matches!(
        cache.state(pod.uid()),
        Some(PodState::Binding | PodState::Assumed { .. } | PodState::Bound { .. })
    );
    if let Some(defect) = &pod.defect {
        queue.dequeue(pod.uid());
        if !is_past_reservation {
            cache.release(pod.uid());
        }
        return Err(defect.clone());
    }
    if is_past_reservation {
        return Err(Unschedulable::AlreadyBinding);
    }
    Ok(())
}

fn book(
    cache: &mut Cache,
    queue: &mut Queue,
    pod: &PodInfo,
    node: NodeIndex,
    assignment: &Assignment,
    state: PodState,
    now: Timestamp,
) {
    let requested = pod.requested(assignment);
    if cache.quotas().uses_weights() && queue.get(pod.uid()).is_some() {
        let team = cache.team(&pod.meta.key.namespace);
        queue.turns.record(&team, requested.total());
    }
    cache.book(node, Booking::new(pod.meta.clone(), requested, state, now));
    queue.dequeue(pod.uid());
}

pub fn complete_victims(
    cache: &Cache,
    queue: &Queue,
    pod: &PodInfo,
    proposals: Vec<NodeVictims>,
    now: Timestamp,
) -> Vec<NodeVictims> {
    let current = cache.nomination(pod.uid());
    let snapshot = Snapshot::of(cache).without_pod(pod.uid());
    let snapshot = without_outranked(&Search::new(&snapshot, pod), queue, current.as_ref());
    let search = Search::new(&snapshot, pod);
    let complete = |mut proposal: NodeVictims| {
        let node = cache.nodes().index_of(&proposal.node)?;
        let plan = preemption::plan_after(&search, &[node], &proposal.victims, now)?;
        let more = plan.victims.into_iter().map(|(victim, _)| victim.uid);
        proposal.victims.extend(more);
        Some(proposal)
    };
    proposals.into_iter().filter_map(complete).collect()
}

pub fn eviction_failed(
    cache: &mut Cache,
    eviction: &Eviction,
    evicted: usize,
    refused: Option<usize>,
    now: Timestamp,
) {
    for (index, (victim, _)) in eviction.victims.iter().enumerate().skip(evicted) {
        let backoff_until = if Some(index) == refused {
            now + EVICTION_BACKOFF
        } else {
            0
        };
        cache.unmark_for_eviction(&victim.uid, backoff_until);
    }
    cache.clear_nomination(&eviction.preemptor.uid);
    cache.note_release();
}
