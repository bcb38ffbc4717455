//! The cards that a quota's selector picks, over all nodes.

use tranche_core::{
    Bytes,
    fit::{self, Mask},
    selector::CardSelector,
};

use super::node_info::{MAX_CARDS, NodeIndex, NodeInfo};
use crate::types::node::Card;

/// The most that one card counts for, so that a node cannot overflow a sum with a false report.
const MAX_CARD_CAPACITY: Bytes = Bytes(1 << 44);

#[derive(Default, PartialEq)]
pub struct Selection {
    /// The cards that it picks on each node, by the node's index.
    pub masks: Vec<Mask>,
    /// Their sum. A node's cards count while its agent restarts, so that quotas hold steady.
    pub capacity: Bytes,
    /// The sum of those that it would pick, if they were not away.
    away: Bytes,
}

impl Selection {
    pub(super) fn of(selector: &CardSelector, nodes: &[NodeInfo]) -> Self {
        let mut selection = Self {
            masks: vec![0; nodes.len()],
            ..Self::default()
        };
        for (index, node) in nodes.iter().enumerate() {
            selection.add(selector, index, node);
        }
        selection
    }

    /// What a quota's fractions are of.
    pub fn whole(&self) -> Bytes {
        self.capacity + self.away
    }

    pub fn is_subset_of(&self, other: &Self) -> bool {
        let mut pairs = self.masks.iter().zip(&other.masks);
        pairs.all(|(ours, theirs)| ours & !theirs == 0)
    }

    pub(super) fn add(&mut self, selector: &CardSelector, index: NodeIndex, node: &NodeInfo) {
        let cards = node.report.cards.iter().enumerate();
        let picked = cards.filter(|(_, card)| picks(selector, node, card));
        self.masks[index] = picked.fold(0, |mask, (card, _)| mask | 1 << card);
        self.capacity += capacity_of(node, self.masks[index]);
        self.away += away_capacity(selector, node);
    }

    pub(super) fn remove(&mut self, selector: &CardSelector, index: NodeIndex, node: &NodeInfo) {
        self.capacity -= capacity_of(node, self.masks[index]);
        self.away -= away_capacity(selector, node);
        self.masks[index] = 0;
    }
}

fn picks(selector: &CardSelector, node: &NodeInfo, card: &Card) -> bool {
    selector.selects(node.labels(), Some(&card.model))
}

fn capacity_of(node: &NodeInfo, mask: Mask) -> Bytes {
    let cards = node.cards.iter().enumerate();
    cards
        .filter(|(index, _)| fit::has(mask, *index))
        .map(|(_, card)| card.capacity.min(MAX_CARD_CAPACITY))
        .sum()
}

fn away_capacity(selector: &CardSelector, node: &NodeInfo) -> Bytes {
    let away = node.report.away.iter().take(MAX_CARDS);
    away.filter(|card| picks(selector, node, card))
        .map(|card| card.capacity.min(MAX_CARD_CAPACITY))
        .sum()
}
