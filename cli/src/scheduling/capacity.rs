//! What each card has free, and which pods have booked the rest.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::Pod;
use tranche_api::{Card, placement::Placement};
use tranche_core::Bytes;

use crate::model::{
    nodes::NodeInfo,
    objects::node_of,
    snapshot::{Scope, Snapshot},
};

pub struct NodeCapacity<'a> {
    pub info: &'a NodeInfo,
    pub is_schedulable: bool,
    pub cards: Vec<CardCapacity<'a>>,
}

pub struct CardCapacity<'a> {
    pub card: &'a Card,
    /// What is booked, or in use outside any booking.
    pub taken: Bytes,
    /// The bookings of the pods that the user may read.
    pub bookings: Vec<Booking<'a>>,
}

/// What one pod has booked of one card.
#[derive(Clone, Copy)]
pub struct Booking<'a> {
    pub pod: &'a Pod,
    pub size: Bytes,
}

impl<'a> CardCapacity<'a> {
    pub fn empty(card: &'a Card) -> Self {
        Self {
            card,
            taken: Bytes::ZERO,
            bookings: Vec::new(),
        }
    }

    pub fn capacity(&self) -> Bytes {
        self.card.capacity()
    }

    pub fn free(&self) -> Bytes {
        self.capacity() - self.taken
    }
}

/// What a pod has booked, by the card's UUID.
pub fn booked_by(pod: &Pod) -> BTreeMap<String, Bytes> {
    match (Placement::of(pod), &pod.spec) {
        (Ok(placement), Some(spec)) => placement.booked(spec),
        _ => BTreeMap::new(),
    }
}

/// None if the user may not read `GpuNode`s.
pub fn node_capacities(snapshot: &Snapshot) -> Option<Vec<NodeCapacity<'_>>> {
    let mut by_card = HashMap::<_, Vec<_>>::new();
    for pod in &snapshot.pods {
        for (uuid, size) in booked_by(pod) {
            let bookings = by_card.entry((node_of(pod), uuid)).or_default();
            bookings.push(Booking { pod, size });
        }
    }
    let mut nodes = Vec::new();
    for info in &snapshot.nodes.as_ref()?.with_agent {
        let mut cards = Vec::new();
        for card in info.gpu_node.cards() {
            let key = (Some(&*info.name), card.uuid.clone());
            let bookings = by_card.remove(&key).unwrap_or_default();
            let visible: Bytes = bookings.iter().map(|booking| booking.size).sum();
            let booked = match snapshot.scope {
                Scope::AllNamespaces => visible,
                // The agent's figure lags, but it counts the pods that the user may not read.
                Scope::OneNamespace => visible.max(Bytes(card.booked_bytes)),
            };
            cards.push(CardCapacity {
                card,
                taken: booked + Bytes(card.unbooked_use_bytes),
                bookings,
            });
        }
        nodes.push(NodeCapacity {
            info,
            is_schedulable: info.is_schedulable(),
            cards,
        });
    }
    Some(nodes)
}
