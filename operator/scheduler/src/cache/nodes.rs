//! All the nodes, and which of their cards each quota selects.

use std::{collections::HashMap, ops::Index};

use rustc_hash::FxHashMap;
use tranche_core::{Bytes, selector::CardSelector};

use super::{
    card_types::CardTypes,
    node_info::{CardInfo, NodeIndex, NodeInfo},
    outline::Outline,
    selection::Selection,
};
use crate::types::{labels::Labels, node::Card};

#[derive(Default)]
pub struct Nodes {
    /// A vacant position holds a node with no name and no cards.
    nodes: Vec<NodeInfo>,
    /// One for each of those.
    outlines: Vec<Option<Outline>>,
    vacant: Vec<NodeIndex>,
    by_name: FxHashMap<String, NodeIndex>,
    pub card_types: CardTypes,
    /// One for each selector that a quota has.
    pub(super) selections: HashMap<CardSelector, Selection>,
    /// Rises whenever what the nodes offer changes.
    pub revision: u64,
}

/// What of a node bears on where pods fit. The agent's reports of use change far more often than this.
#[derive(PartialEq)]
struct Offer {
    uuids: Vec<String>,
    cards: Vec<CardInfo>,
    away: Vec<Card>,
    labels: Option<Labels>,
    is_ready: bool,
    serves_elastic_pods: bool,
    divides_compute: bool,
    host_memory: Bytes,
    slices: u64,
    claimed_slices: Option<u64>,
}

impl Offer {
    fn of(node: &NodeInfo) -> Self {
        let cards = node.report.cards.iter();
        Self {
            uuids: cards.map(|card| card.uuid.clone()).collect(),
            cards: node.cards.clone(),
            away: node.report.away.clone(),
            labels: node.labels().cloned(),
            is_ready: node.report.is_ready,
            serves_elastic_pods: node.report.serves_elastic_pods,
            divides_compute: node.report.divides_compute,
            host_memory: node.host_memory(),
            slices: node.slices(),
            claimed_slices: node.claimed_slices(),
        }
    }
}

impl Index<NodeIndex> for Nodes {
    type Output = NodeInfo;

    fn index(&self, index: NodeIndex) -> &NodeInfo {
        &self.nodes[index]
    }
}

impl Nodes {
    /// By index.
    pub fn all(&self) -> &[NodeInfo] {
        &self.nodes
    }

    pub fn outline(&self, index: NodeIndex) -> Option<&Outline> {
        self.outlines[index].as_ref()
    }

    pub fn index_of(&self, name: &str) -> Option<NodeIndex> {
        self.by_name.get(name).copied()
    }

    /// The indices of those nodes that are known, in ascending order.
    pub fn indices_of(&self, names: &[impl AsRef<str>]) -> Vec<NodeIndex> {
        let mut is_named = vec![false; self.nodes.len()];
        for index in names.iter().filter_map(|name| self.index_of(name.as_ref())) {
            is_named[index] = true;
        }
        (0..is_named.len())
            .filter(|index| is_named[*index])
            .collect()
    }

    /// The cards of a selector that some quota has.
    pub fn selection(&self, selector: &CardSelector) -> &Selection {
        &self.selections[selector]
    }

    /// The labels by which quotas select nodes.
    pub fn selected_labels(&self) -> impl Iterator<Item = (&String, &String)> {
        self.selections
            .keys()
            .flat_map(|selector| &selector.node_labels)
    }

    /// For changing a node's bookings. Any other change goes through [`Self::update`].
    pub(super) fn change_bookings<T>(
        &mut self,
        index: NodeIndex,
        change: impl FnOnce(&mut NodeInfo) -> T,
    ) -> T {
        let result = change(&mut self.nodes[index]);
        self.outlines[index] = Outline::of(&self.nodes[index]);
        result
    }

    pub(super) fn index_or_insert(&mut self, name: &str) -> NodeIndex {
        if let Some(index) = self.index_of(name) {
            return index;
        }
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(NodeInfo::default());
            self.outlines.push(None);
            for selection in self.selections.values_mut() {
                selection.masks.push(0);
            }
            self.nodes.len() - 1
        });
        self.nodes[index].name = name.into();
        self.by_name.insert(name.into(), index);
        index
    }

    pub(super) fn remove_if_vacant(&mut self, index: NodeIndex) {
        let node = &mut self.nodes[index];
        if node.is_vacant() && self.by_name.remove(&node.name).is_some() {
            *node = NodeInfo::default();
            self.outlines[index] = None;
            self.vacant.push(index);
        }
    }

    /// Changes a node's spec or report, and brings all that follows from them up to date.
    pub(super) fn update(&mut self, index: NodeIndex, change: impl FnOnce(&mut NodeInfo)) {
        let node = &mut self.nodes[index];
        let uids = |node: &NodeInfo| [node.node_uid.clone(), node.gpu_node_uid.clone()];
        let old_uids = uids(node);
        let old_offer = Offer::of(node);

        for (selector, selection) in &mut self.selections {
            selection.remove(selector, index, node);
        }
        change(node);
        node.recount(&mut self.card_types);
        self.outlines[index] = Outline::of(node);
        for (selector, selection) in &mut self.selections {
            selection.add(selector, index, node);
        }

        if uids(node) != old_uids {
            self.revision += 1;
            node.appeared_at = self.revision;
        } else if Offer::of(node) != old_offer {
            self.revision += 1;
        }
    }

    pub(super) fn track_selector(&mut self, selector: &CardSelector) {
        self.selections
            .entry(selector.clone())
            .or_insert_with(|| Selection::of(selector, &self.nodes));
    }
}
