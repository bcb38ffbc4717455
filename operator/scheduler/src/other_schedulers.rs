//! What other schedulers need to be told. They ask no extender, and see a node as one total of slices.

use std::collections::BTreeSet;

use tranche_core::{slices, unschedulable::Unschedulable};

use crate::{
    cache::{node_info::NodeInfo, nodes::Nodes},
    explain::diagnose,
    search::Search,
    snapshot::Snapshot,
    types::pod::PodInfo,
};

/// Where a pod that keeps its own scheduler stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Prospect {
    /// It has room already.
    Reserved,
    /// It fits on no node.
    NoRoom(Unschedulable),
    /// It fits on some node.
    Room {
        /// The nodes that have enough slices for it, but no room.
        misleading: Vec<String>,
    },
}

pub fn prospect(snapshot: &Snapshot, pod: &PodInfo) -> Prospect {
    if snapshot.cache.booking(pod.uid()).is_some() {
        return Prospect::Reserved;
    }
    let all = snapshot.nodes().all();
    let indices: Vec<_> = (0..all.len()).collect();
    let search = Search::new(snapshot, pod);
    let fitting: BTreeSet<_> = search.ranked(&indices).into_iter().collect();
    if fitting.is_empty() {
        return Prospect::NoRoom(diagnose(&search, &indices, None).reason);
    }
    let others = all
        .iter()
        .enumerate()
        .filter(|(index, _)| !fitting.contains(index));
    let misleading =
        others.filter(|(_, node)| node.free_claimed_slices(&[]) >= Some(pod.claimed_slices));
    Prospect::Room {
        misleading: misleading.map(|(_, node)| node.name.clone()).collect(),
    }
}

/// The nodes that advertise the wrong number of slices for pods with claims, each with the right one.
pub fn claimed_slice_changes(nodes: &Nodes, are_advertised: bool) -> Vec<(String, Option<u64>)> {
    let change = |node: &NodeInfo| {
        let advertised = node.spec.as_ref()?.claimed_slices;
        let has_had_cards = advertised.is_some() || !node.cards.is_empty();
        let wanted = (are_advertised && has_had_cards).then(|| slices_to_advertise(node));
        (wanted != advertised).then(|| (node.name.clone(), wanted))
    };
    nodes.all().iter().filter_map(change).collect()
}

/// Those of the cards, and more for the pods that request more than they book, as after a shrink. The
/// kubelet fails the pods that exceed this, so it is never less than they request.
fn slices_to_advertise(node: &NodeInfo) -> u64 {
    let cards = node.report.cards.iter().chain(&node.report.away);
    let capacity = slices::count(cards.map(|card| card.capacity).sum());
    let (mut requested, mut surplus) = (0, 0);
    for pod in node.bookings().map(|pod| &pod.requested) {
        requested += pod.claimed_slices;
        surplus += pod
            .claimed_slices
            .saturating_sub(slices::count(pod.total()));
    }
    requested.max(capacity + surplus)
}

/// Each node's name with each of its labels that has this prefix.
pub fn labels_with_prefix(nodes: &Nodes, prefix: &str) -> BTreeSet<(String, String)> {
    let mut found = BTreeSet::new();
    for node in nodes.all() {
        let keys = node.labels().into_iter().flat_map(|labels| labels.keys());
        let matching = keys.filter(|key| key.starts_with(prefix));
        found.extend(matching.map(|key| (node.name.clone(), key.clone())));
    }
    found
}
