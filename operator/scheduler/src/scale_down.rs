//! Which nodes an autoscaler must not remove.
//!
//! It judges by slices whether a node's pods would fit on the others. Where those slices are split
//! among cards, it would remove the node, see the pods stay Pending, and add the node again.

use std::{cmp::Reverse, collections::HashMap};

use tranche_core::Bytes;

use crate::{
    cache::{card_types::CardTypeIndex, node_info::NodeInfo, nodes::Nodes},
    types::node::ScaleDown,
};

/// The labels by which Karpenter, EKS, GKE and AKS name a node's pool. A pod's selectors and
/// tolerations are not known here, so it is taken to suit only the pool that it is in.
const NODE_POOL_LABELS: [&str; 4] = [
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
];

/// What is free on one node's cards.
struct Room<'a> {
    node: &'a NodeInfo,
    free: Vec<Bytes>,
    /// The most that was free on one card, before any pod was thought of as moved there.
    most_free: Bytes,
}

/// The nodes whose mark is not what it should be, and what it should be.
pub fn changes(nodes: &Nodes) -> Vec<(String, ScaleDown)> {
    let mut pools = HashMap::<_, Vec<Room>>::new();
    for node in nodes.all().iter().filter(|node| node.is_schedulable()) {
        pools.entry(pool_of(node)).or_default().push(Room::of(node));
    }
    for rooms in pools.values_mut() {
        rooms.sort_by_key(|room| Reverse(room.most_free));
    }
    let mut changes = Vec::new();
    for node in nodes.all() {
        let Some(spec) = &node.spec else {
            continue;
        };
        let rooms = pools.get(&pool_of(node)).map_or(&[][..], Vec::as_slice);
        let wanted = if pods_fit_elsewhere(node, rooms) {
            ScaleDown::Allowed
        } else {
            ScaleDown::Blocked
        };
        if wanted != spec.scale_down {
            changes.push((node.name.clone(), wanted));
        }
    }
    changes
}

/// The nodes that have the mark.
pub fn blocked(nodes: &Nodes) -> impl Iterator<Item = &String> {
    let is_blocked = |node: &&NodeInfo| {
        let spec = node.spec.as_ref();
        spec.is_some_and(|spec| spec.scale_down == ScaleDown::Blocked)
    };
    nodes.all().iter().filter(is_blocked).map(|node| &node.name)
}

fn pool_of(node: &NodeInfo) -> Option<&String> {
    let labels = node.labels()?;
    NODE_POOL_LABELS.iter().find_map(|key| labels.get(*key))
}

/// Tries the largest pod first, each on cards of the type that it has now. `rooms` has the emptiest
/// node first.
fn pods_fit_elsewhere(node: &NodeInfo, rooms: &[Room]) -> bool {
    let mut pods = Vec::new();
    for pod in node.bookings().filter(|pod| pod.is_staying()) {
        if pod.meta.anti_affinity.is_some() {
            return false;
        }
        let parts = pod.requested.room_needed().iter();
        let mut parts: Vec<_> = parts
            .filter_map(|(uuid, size)| Some((*size, node.cards[node.card_index(uuid)?].card_type)))
            .collect();
        parts.sort_by_key(|(size, _)| Reverse(*size));
        pods.push(parts);
    }
    pods.sort_by(|one, other| other.cmp(one));

    // What is left on the nodes that have been given a pod, by their place in `rooms`.
    let mut left = HashMap::<usize, Vec<Bytes>>::new();
    pods.iter().all(|parts| {
        let Some((largest, _)) = parts.first() else {
            return true;
        };
        let others = rooms.iter().enumerate();
        let mut others = others
            .take_while(|(_, room)| room.most_free >= *largest)
            .filter(|(_, room)| room.node.name != node.name);
        let moved = others.find_map(|(at, room)| {
            let free = left.get(&at).unwrap_or(&room.free);
            Some((at, room.take(free, parts)?))
        });
        moved.map(|(at, free)| left.insert(at, free)).is_some()
    })
}

impl<'a> Room<'a> {
    fn of(node: &'a NodeInfo) -> Self {
        let free = node.cards.iter().map(|card| card.capacity - card.taken);
        let free: Vec<_> = free.collect();
        Self {
            node,
            most_free: free.iter().copied().max().unwrap_or_default(),
            free,
        }
    }

    /// What is left of `free` once each part has the fullest card that holds it, if all have one.
    fn take(&self, free: &[Bytes], parts: &[(Bytes, CardTypeIndex)]) -> Option<Vec<Bytes>> {
        let mut used = Vec::new();
        for (size, card_type) in parts {
            let fits = |card: &usize| {
                free[*card] >= *size
                    && self.node.cards[*card].card_type == *card_type
                    && !used.contains(card)
            };
            let card = (0..free.len()).filter(fits).min_by_key(|card| free[*card]);
            used.push(card?);
        }
        let mut left = free.to_vec();
        for (card, (size, _)) in used.into_iter().zip(parts) {
            left[card] -= *size;
        }
        Some(left)
    }
}
