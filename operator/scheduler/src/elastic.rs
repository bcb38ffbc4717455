//! What a node has for an elastic pod, besides cards with enough unbooked memory.

use tranche_core::{Bytes, elastic::Oversubscription};

use crate::{
    cache::{booking::Booking, node_info::NodeInfo},
    snapshot::NodeView,
};

/// What keeps an elastic pod off a card that has room for its limit. A search that ignores one of these
/// ignores those before it too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bound {
    /// The node must have room to park all of its elastic pods.
    HostMemory,
    /// The limits on a card may add up to only so many times its capacity.
    Oversubscription,
    /// The agent must serve elastic pods. This also stands for dividing compute, for a pod that asks.
    Agent,
}

/// The host memory that no pod with a share has asked for, or may be parked in, once these have gone.
/// Other pods are not known here.
pub fn free_host_memory(node: NodeView, gone: &[&Booking]) -> Bytes {
    let taken: Bytes = node.occupants().map(|pod| pod.requested.host_memory).sum();
    let freed = gone.iter().map(|pod| pod.requested.host_memory).sum();
    node.host_memory() - (taken - freed)
}

/// How much the limits on a card may rise, while `taken` is booked of it and these pods have gone.
pub fn room_for_limits(
    node: &NodeInfo,
    card: usize,
    taken: Bytes,
    gone: &[&Booking],
    most: Oversubscription,
) -> Bytes {
    let uuid = node.uuid(card);
    let freed = gone
        .iter()
        .map(|pod| pod.requested.limit_on(uuid) - pod.requested.on(uuid));
    let bursts = node.bursts(card).possible - freed.sum();
    most.of(node.cards[card].capacity) - (taken + bursts)
}

/// The burst to expect on a card: halfway between what its pods hold now and what they may.
pub fn expected_burst(node: &NodeInfo, card: usize) -> Bytes {
    let bursts = node.bursts(card);
    Bytes(bursts.used.0.midpoint(bursts.possible.0))
}
