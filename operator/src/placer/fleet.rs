//! The nodes and their cards, and what is booked on each.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::Node;
use tranche_api::{Card, GpuNode, containers, names::SLICES};
use tranche_core::{Bytes, fit};

use crate::follow::{Change, Id};

/// What one pod takes of a node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Load {
    /// By UUID.
    pub cards: BTreeMap<String, Bytes>,
    pub slices: u64,
    /// The pod's placement cannot be read, so it may be anywhere on the node.
    pub unknown: bool,
}

impl Load {
    pub fn total(&self) -> Bytes {
        self.cards.values().copied().sum()
    }
}

#[derive(Default)]
pub struct Site {
    /// The UIDs of the `GpuNode` and the `Node` that were last seen.
    sources: [String; 2],
    cards: Vec<Card>,
    ready: bool,
    /// As the kubelet reports them. None while it has no word from the device plugin.
    slices: u64,
    booked: HashMap<String, Bytes>,
    booked_slices: u64,
    unknown_loads: u32,
}

impl Site {
    /// Whether a pod that is bound here now would be admitted.
    pub fn is_open(&self) -> bool {
        self.ready && self.slices > 0 && self.unknown_loads == 0
    }

    pub fn cards(&self) -> Vec<fit::Card> {
        let card = |card: &Card| {
            let taken = self.booked.get(&card.uuid).copied().unwrap_or_default()
                + Bytes(card.unbooked_use_bytes);
            fit::Card { capacity: card.capacity(), free: card.capacity() - taken }
        };
        self.cards.iter().map(card).collect()
    }

    pub fn uuid(&self, card: usize) -> &str {
        &self.cards[card].uuid
    }

    pub fn free_slices(&self) -> u64 {
        self.slices.saturating_sub(self.booked_slices)
    }

    fn capacity(&self) -> Bytes {
        self.cards.iter().map(Card::capacity).sum()
    }
}

#[derive(Default)]
pub struct Fleet {
    sites: HashMap<String, Site>,
    capacity: Bytes,
    /// Rises whenever what is on offer changes.
    pub revision: u64,
}

impl Fleet {
    pub fn site(&self, node: &str) -> Option<&Site> {
        self.sites.get(node)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> + Clone {
        self.sites.keys()
    }

    /// The sum of all cards. A node's count while its agent restarts, so that quotas hold steady.
    pub fn capacity(&self) -> Bytes {
        self.capacity
    }

    pub fn cards_changed(&mut self, change: Change<GpuNode>) {
        self.update(change, 0, |site, node| {
            site.cards = node.map(|node| node.cards().to_vec()).unwrap_or_default();
            site.ready = node.is_some_and(GpuNode::is_ready);
        });
    }

    pub fn node_changed(&mut self, change: Change<Node>) {
        self.update(change, 1, |site, node| {
            let slices =
                node.and_then(|node| node.status.as_ref()?.allocatable.as_ref()?.get(SLICES));
            site.slices = slices.map_or(0, containers::whole_number);
        });
    }

    pub fn add(&mut self, node: &str, load: &Load) {
        let site = self.sites.entry(node.into()).or_default();
        for (uuid, bytes) in &load.cards {
            *site.booked.entry(uuid.clone()).or_default() += *bytes;
        }
        site.booked_slices += load.slices;
        site.unknown_loads += u32::from(load.unknown);
    }

    pub fn remove(&mut self, node: &str, load: &Load) {
        let Some(site) = self.sites.get_mut(node) else { return };
        site.booked.retain(|uuid, booked| {
            *booked -= load.cards.get(uuid).copied().unwrap_or_default();
            *booked > Bytes::ZERO
        });
        site.booked_slices -= load.slices;
        site.unknown_loads -= u32::from(load.unknown);
        self.forget_if_empty(node);
    }

    fn update<K: kube::Resource>(
        &mut self,
        change: Change<K>,
        source: usize,
        set: impl FnOnce(&mut Site, Option<&K>),
    ) {
        let (id, object) = match change {
            Change::Present(object) => (Id::of(&object), Some(object)),
            Change::Gone(id) => (id, None),
            Change::Listed { .. } => return,
        };
        let site = self.sites.entry(id.name.clone()).or_default();
        if object.is_some() || site.sources[source] == id.uid {
            let (capacity, offer) =
                (site.capacity(), (site.cards.clone(), site.ready, site.slices));
            site.sources[source] = if object.is_some() { id.uid } else { String::new() };
            set(site, object.as_ref());
            self.capacity = self.capacity - capacity + site.capacity();
            self.revision += u64::from(offer != (site.cards.clone(), site.ready, site.slices));
        }
        self.forget_if_empty(&id.name);
    }

    fn forget_if_empty(&mut self, node: &str) {
        if self.sites.get(node).is_some_and(|site| {
            site.sources.iter().all(String::is_empty)
                && site.booked.is_empty()
                && (site.booked_slices, site.unknown_loads) == (0, 0)
        }) {
            self.sites.remove(node);
        }
    }
}
