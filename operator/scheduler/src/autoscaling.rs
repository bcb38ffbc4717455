//! What node autoscalers should see. They run kube-scheduler's own filters and ask no extender, so to
//! them a node is one total of slices and there are no quotas.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
};

use tranche_core::{Bytes, Share};

use crate::{
    cache::{
        node_info::{NodeIndex, NodeInfo},
        nodes::Nodes,
    },
    explain::quota_shortage,
    preemption,
    queue::waiting::Queue,
    search::{Occupancy, Search},
    snapshot::Snapshot,
    types::{
        object::{ObjectKey, Timestamp},
        pod::{Gate, PodInfo},
    },
};

/// The label by which both autoscalers know a kind of node.
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

/// A pod that has only the quota gate left.
#[derive(Debug, PartialEq, Eq)]
pub struct GatedPod {
    /// The pod.
    pub pod: ObjectKey,
    /// Whether its quotas now have room for it.
    pub may_pass: bool,
}

/// A pod that fits no card, though a node has enough slices free.
#[derive(Debug, PartialEq, Eq)]
pub struct FragmentedPod {
    /// The pod.
    pub pod: ObjectKey,
    /// The instance types that it could not use even if they were empty.
    pub useless_types: BTreeSet<String>,
}

/// Pods that are past the gate count as placed, and the rest go through in order of priority and age.
pub fn gated_pods(snapshot: &Snapshot, queue: &Queue, now: Timestamp) -> Vec<GatedPod> {
    let nodes: Vec<_> = (0..snapshot.nodes().all().len()).collect();
    // What the pods that come earlier will take of each quota.
    let mut promised = HashMap::<&ObjectKey, Bytes>::new();
    // The sets of quotas at which an earlier pod waits.
    let mut blocked = HashSet::new();
    let mut gated = Vec::new();
    for (pod, gate) in admission_order(snapshot, queue) {
        let mut search = Search::new(snapshot, pod);
        let quotas: Vec<_> = search
            .quotas
            .iter()
            .map(|headroom| &headroom.quota.key)
            .collect();
        if gate == Gate::Quota {
            for headroom in &mut search.quotas {
                headroom.taken += promised
                    .get(&headroom.quota.key)
                    .copied()
                    .unwrap_or_default();
            }
            let is_blocked = blocked.contains(&quotas);
            let may_pass = !is_blocked
                && (quotas_admit(&search, &nodes)
                    || preemption::plan(&search, &nodes, now).is_some());
            gated.push(GatedPod {
                pod: pod.meta.key.clone(),
                may_pass,
            });
            if is_blocked {
                continue;
            }
            if !may_pass {
                // A pod that its quotas could never take holds up nobody.
                for headroom in &mut search.quotas {
                    headroom.taken = Bytes::ZERO;
                    headroom.limits_taken = Bytes::ZERO;
                }
                if !quotas_admit(&search, &nodes) {
                    continue;
                }
                blocked.insert(quotas.clone());
            }
        }
        for quota in quotas {
            *promised.entry(quota).or_default() += search.least_booking();
        }
    }
    gated
}

/// The pods at the quota gate, and those past it that will draw on the same quotas.
fn admission_order<'a>(snapshot: &Snapshot<'a>, queue: &'a Queue) -> Vec<(&'a PodInfo, Gate)> {
    let cache = snapshot.cache;
    let readable = || {
        let pending = queue.pending();
        pending.filter_map(|pod| Some((pod.info.as_deref()?, pod.gate)))
    };
    let quotas_of = |pod: &'a PodInfo| cache.quotas().covering(&pod.meta).map(|quota| &quota.key);
    let at_gate = readable().filter(|(_, gate)| *gate == Gate::Quota);
    let quotas: HashSet<_> = at_gate.flat_map(|(pod, _)| quotas_of(pod)).collect();
    let mut pods: Vec<_> = readable()
        .filter(|(pod, gate)| match gate {
            Gate::Quota => true,
            Gate::Open => !quotas.is_empty() && quotas_of(pod).any(|quota| quotas.contains(quota)),
            Gate::Other => false,
        })
        .filter(|(pod, _)| cache.booking(pod.uid()).is_none())
        .collect();
    pods.sort_by_key(|(pod, gate)| {
        let is_gated = *gate == Gate::Quota;
        (
            Reverse(pod.meta.priority),
            is_gated,
            pod.created,
            &pod.meta.key.name,
        )
    });
    pods
}

/// Whether the pod's quotas would let it run, if there were room on the cards.
fn quotas_admit(search: &Search, nodes: &[NodeIndex]) -> bool {
    let on_empty_nodes = search.with_occupancy(Occupancy::Empty);
    if on_empty_nodes.first(nodes).is_some() {
        return true;
    }
    if on_empty_nodes.without_quotas().first(nodes).is_some() {
        return false;
    }
    // With no card that could take it, it needs a new node, which would also raise a fraction.
    let size = search.least_booking();
    let limits = search.pod.least_room(Bytes::ZERO);
    let mut counting = search
        .quotas
        .iter()
        .filter(|headroom| headroom.counts_every_card());
    counting.all(|headroom| {
        let grows = matches!(headroom.quota.spec.limit, Some(Share::Fraction(1..)));
        let fits = headroom.taken + size <= headroom.limit
            && (!search.is_elastic || limits <= headroom.room_for_limits(Bytes::ZERO));
        headroom.refusal_of_compute(search.pod.compute).is_none()
            && (fits || (grows && headroom.taken == Bytes::ZERO))
    })
}

/// Up to `most` of the pods that an autoscaler would wrongly think to fit.
pub fn fragmented_pods(snapshot: &Snapshot, queue: &Queue, most: usize) -> Vec<FragmentedPod> {
    let all_nodes = snapshot.nodes();
    let mut waiting: Vec<_> = queue
        .queued()
        .filter(|queued| queued.requeued_at.is_none())
        .collect();
    waiting.sort_by_key(|queued| {
        let pod = &queued.pod;
        (Reverse(pod.meta.priority), pod.created, pod.uid())
    });

    // The autoscaler thinks of each pod as taking slices, and so sees the later ones for what they are.
    let mut free_slices: Vec<_> = all_nodes.all().iter().map(NodeInfo::free_slices).collect();
    let mut most_free = free_slices.iter().copied().max().unwrap_or(0);
    let mut found = Vec::new();
    for queued in waiting {
        let pod = &*queued.pod;
        if found.len() == most {
            break;
        }
        if pod.slices > most_free {
            continue;
        }
        let own = snapshot.cache.nomination(pod.uid());
        if own.as_ref().is_some_and(|own| own.is_after_eviction()) {
            continue;
        }
        let nodes = queued.feasible.indices(all_nodes);
        let Some(node) = nodes.iter().find(|node| free_slices[**node] >= pod.slices) else {
            continue;
        };
        free_slices[*node] -= pod.slices;
        most_free = free_slices.iter().copied().max().unwrap_or(0);

        let mut search = Search::new(snapshot, pod);
        // The pod's own nomination is no reason for its quotas to refuse it.
        if let Some(own) = &own {
            for headroom in &mut search.quotas {
                headroom.taken -= headroom.quota.charge(&all_nodes[own.node], &own.booking);
                headroom.limits_taken -= headroom
                    .quota
                    .charge_for_limits(&all_nodes[own.node], &own.booking);
            }
        }
        if quota_shortage(&search, &nodes).is_none() {
            found.push(FragmentedPod {
                pod: pod.meta.key.clone(),
                useless_types: useless_types(&search),
            });
        }
    }
    found
}

/// The nodes that take pods, but offer nothing that Cluster Autoscaler counts as a GPU.
pub fn seemingly_unready(nodes: &Nodes) -> Vec<String> {
    let is_awaited = |node: &&NodeInfo| {
        let spec = node.spec.as_ref();
        node.is_schedulable() && spec.is_some_and(|spec| spec.autoscaler_awaits_gpu)
    };
    let awaited = nodes.all().iter().filter(is_awaited);
    awaited.map(|node| node.name.clone()).collect()
}

/// One node of each type is tried.
fn useless_types(search: &Search) -> BTreeSet<String> {
    let nodes = search.snapshot.nodes().all().iter().enumerate();
    let node_of_type: HashMap<_, _> = nodes
        .filter(|(_, node)| node.is_schedulable())
        .filter_map(|(index, node)| Some((node.labels()?.get(INSTANCE_TYPE)?, index)))
        .collect();
    let on_empty_nodes = search.with_occupancy(Occupancy::Empty);
    node_of_type
        .into_iter()
        .filter(|(_, node)| on_empty_nodes.fit(*node).is_none())
        .map(|(instance_type, _)| instance_type.clone())
        .collect()
}
