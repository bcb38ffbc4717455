//! A node's free memory in one cache line, by which a search rules out most nodes cheaply.

use tranche_core::Bytes;

use super::{card_types::CardTypeIndex, node_info::NodeInfo};

const MAX_CARDS: usize = 8;

/// It leaves out nominations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outline {
    /// That of all the node's cards.
    pub card_type: CardTypeIndex,
    /// Zero for a card that the node does not have.
    pub free_mib: [u32; MAX_CARDS],
    pub free_on_node: Bytes,
}

impl Outline {
    /// None for a node with too many cards, or with cards of several types.
    pub fn of(node: &NodeInfo) -> Option<Self> {
        let mut outline = Self {
            card_type: node.cards.first()?.card_type,
            free_mib: [0; MAX_CARDS],
            free_on_node: Bytes::ZERO,
        };
        for (index, card) in node.cards.iter().enumerate() {
            if card.card_type != outline.card_type {
                return None;
            }
            let free = card.capacity - card.taken;
            *outline.free_mib.get_mut(index)? = free.whole_mib().try_into().ok()?;
            outline.free_on_node += free;
        }
        Some(outline)
    }
}
