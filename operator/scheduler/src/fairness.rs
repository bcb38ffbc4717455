//! Leaving free memory to the waiting pods of teams that stand ahead of a pod's own.
//!
//! kube-scheduler asks about pods in an order of its own, so the pod that is asked about first is not
//! the one whose turn it is. Before a pod takes room on a node, the pods whose turn comes earlier are
//! imagined there. Those pods fit, so they are about to be requeued, and nothing stays idle for long.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tranche_core::Bytes;

use crate::{
    cache::{
        booking::NominationScope,
        node_info::NodeIndex,
        store::{Cache, Nomination},
        teams::{Team, TeamId},
    },
    nomination::{nominate, rank_in_queue, without_outranked},
    queue::{contenders::Contenders, turns::Standing, waiting::Queue},
    search::{Search, Spot},
    types::{
        object::{PodUid, Timestamp},
        pod::PodInfo,
    },
};

/// How many nodes a pod tries before it waits.
const MAX_NODES: usize = 4;
/// How many of the pods that may fit on a node are considered, in the order of their turns.
const MAX_CONTENDERS: usize = 128;
/// How many pods are tried on one node.
const MAX_PODS_TRIED: usize = 64;

/// A waiting pod of a team that stands ahead.
struct Rival<'a> {
    pod: &'a PodInfo,
    team: Team<'a>,
    standing: Standing,
}

/// Brings the queue's contenders and waiting teams up to date, and numbers the queued pods by turn.
///
/// Pods of equal priority are ordered as if each got its room: the team that then stood first would be next.
pub fn order_queue(cache: &Cache, queue: &mut Queue, now: Timestamp) -> FxHashMap<PodUid, usize> {
    let smallest_card = cache.nodes().card_types.smallest_capacity();
    let mut pods: Vec<_> = queue.queued().collect();
    pods.sort_by_cached_key(|queued| queue.order(&queued.pod));

    let mut given = FxHashMap::<TeamId, (Team, Bytes)>::default();
    let mut ranked = Vec::new();
    for queued in &pods {
        let pod = &*queued.pod;
        let team = cache.team(&pod.meta.key.namespace);
        let (_, given) = given.entry(team.id).or_insert((team, Bytes::ZERO));
        ranked.push((
            Reverse(pod.meta.priority),
            queue.turns.standing(&team, *given),
            *queued,
        ));
        *given += pod.least_booking(smallest_card);
    }
    ranked.sort_by_key(|(priority, standing, _)| (*priority, *standing));

    let mut contenders = Contenders::default();
    let mut turns = FxHashMap::default();
    for (_, _, queued) in ranked {
        turns.insert(queued.pod.uid().to_owned(), turns.len());
        if !lacks_quota(cache, &queued.pod) {
            contenders.push(&queued.pod, &queued.feasible, smallest_card);
        }
    }
    let teams = given.values().map(|(team, _)| team);
    let waiting = teams.map(|team| (team.id.label(), queue.turns.standing(team, Bytes::ZERO)));
    let waiting = waiting.collect();
    queue.turns.record_waiting(waiting, now);
    queue.contenders = contenders;
    turns
}

/// Where a pod fits.
pub enum Room {
    At(Spot),
    /// Only in what is due to other teams.
    DueToOthers,
}

/// The best place that leaves other teams what is due to them. None if the pod fits nowhere.
pub fn find_room(
    search: &Search,
    queue: &Queue,
    nodes: &[NodeIndex],
    now: Timestamp,
) -> Option<Room> {
    let cache = search.snapshot.cache;
    if !cache.quotas().uses_weights()
        || queue.queued().next().is_none()
        || search.may_be_guaranteed()
    {
        return search.best(nodes).map(Room::At);
    }
    let spots = search.best_few(nodes, MAX_NODES);
    if spots.is_empty() {
        return None;
    }
    let team = cache.team(&search.pod.meta.key.namespace);
    let own = queue.turns.standing(&team, Bytes::ZERO);
    let fair = spots.into_iter().find_map(|spot| {
        let rivals = rivals(search, queue, spot.node, own, now);
        fit_after(search, queue, &rivals, spot, own, now)
    });
    Some(fair.map_or(Room::DueToOthers, Room::At))
}

/// The pods ahead of the search's own that may fit on a node, those of the first team first.
fn rivals<'a>(
    search: &Search<'a>,
    queue: &'a Queue,
    index: NodeIndex,
    own: Standing,
    now: Timestamp,
) -> Vec<Rival<'a>> {
    let cache = search.snapshot.cache;
    let rival = |pod: &'a PodInfo| {
        let team = cache.team(&pod.meta.key.namespace);
        let standing = queue.turns.standing(&team, Bytes::ZERO);
        let is_ahead = standing < own && pod.meta.priority >= search.pod.meta.priority;
        (is_ahead && !queue.get(pod.uid())?.is_unanswered(now)).then_some(Rival {
            pod,
            team,
            standing,
        })
    };
    let contenders = queue.contenders.for_node(index, cache.nodes());
    let mut rivals: Vec<_> = contenders.take(MAX_CONTENDERS).filter_map(rival).collect();
    rivals.sort_by_key(|rival| rival.standing);
    rivals
}

/// A quick test, which leaves out quotas for some cards.
fn lacks_quota(cache: &Cache, pod: &PodInfo) -> bool {
    let least = pod.least_booking(Bytes::ZERO).max(Bytes(1));
    cache.quotas().covering(&pod.meta).any(|quota| {
        quota.spec.cards.selects_all() && quota.usage.booked + least > quota.limit(cache.nodes())
    })
}

/// The pod's place on the node of `found`, once each rival team has had enough there to draw level.
fn fit_after(
    search: &Search,
    queue: &Queue,
    rivals: &[Rival],
    mut found: Spot,
    own: Standing,
    now: Timestamp,
) -> Option<Spot> {
    if rivals.is_empty() {
        return Some(found);
    }
    let before = without_outranked(search, queue, None);
    let mut imagined = Vec::<Nomination>::new();
    let mut given = FxHashMap::<TeamId, Bytes>::default();
    let mut tried = 0;
    for Rival { pod, team, .. } in rivals {
        let given = given.entry(team.id).or_default();
        if queue.turns.standing(team, *given) >= own {
            continue;
        }
        if tried == MAX_PODS_TRIED {
            break;
        }
        tried += 1;
        let snapshot = before.clone().with(imagined.iter()).without_pod(pod.uid());
        let theirs = Search::new(&snapshot, pod);
        let Some(spot) = theirs.fit(found.node) else {
            continue;
        };
        *given += spot.fit.booked;
        let rank = rank_in_queue(&theirs, queue);
        let nomination = nominate(&theirs, &spot, NominationScope::CardsAndQuotas, rank, now);
        imagined.push(nomination);

        let snapshot = before.clone().with(imagined.iter());
        found = Search::new(&snapshot, search.pod).fit(found.node)?;
    }
    Some(found)
}
