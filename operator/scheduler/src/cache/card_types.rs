//! The kinds of card in the cluster. A search matches a pod's models, and works out its fractions, once
//! for each kind and not for each of thousands of cards.

use tranche_core::Bytes;

use crate::types::node::Card;

/// A position in [`CardTypes`]. It passes to another type once the last card of this one has gone.
pub type CardTypeIndex = usize;

pub struct CardType {
    pub model: String,
    pub capacity: Bytes,
    /// How many cards are of this type.
    pub count: usize,
}

#[derive(Default)]
pub struct CardTypes(Vec<Option<CardType>>);

impl CardTypes {
    /// One entry for each index, so that a table made from these can be read by index.
    pub fn by_index(&self) -> impl Iterator<Item = Option<&CardType>> {
        self.0.iter().map(Option::as_ref)
    }

    pub fn capacities(&self) -> impl Iterator<Item = Bytes> {
        self.0.iter().flatten().map(|card_type| card_type.capacity)
    }

    /// Zero if there is no card.
    pub fn smallest_capacity(&self) -> Bytes {
        self.capacities().min().unwrap_or_default()
    }

    pub(super) fn add(&mut self, card: &Card) -> CardTypeIndex {
        for (index, entry) in self.0.iter_mut().enumerate() {
            if let Some(known) = entry
                && known.capacity == card.capacity
                && known.model == card.model
            {
                known.count += 1;
                return index;
            }
        }
        let index = self.0.iter().position(Option::is_none).unwrap_or_else(|| {
            self.0.push(None);
            self.0.len() - 1
        });
        self.0[index] = Some(CardType {
            model: card.model.clone(),
            capacity: card.capacity,
            count: 1,
        });
        index
    }

    pub(super) fn remove(&mut self, index: CardTypeIndex) {
        match &mut self.0[index] {
            Some(known) if known.count > 1 => known.count -= 1,
            entry => *entry = None,
        }
    }
}
