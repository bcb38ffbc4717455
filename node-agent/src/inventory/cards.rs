//! The node's cards at one moment.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use tokio::sync::watch;
use tranche_api::{WithheldCard, reasons::WithheldReason};
use tranche_core::Bytes;

use super::{
    fault::{AbsentCard, Fault},
    foreign_plugins::Contested,
    selection::{DeviceSelection, names_card},
};
use crate::{config::CardName, host::driver::Card};

/// Only this module's parent changes it. Others subscribe to it, and ask it questions.
#[derive(Clone, PartialEq)]
pub struct Inventory {
    /// Those that the driver offered as the agent started.
    pub(super) cards: Vec<Card>,
    pub(super) absent: Vec<AbsentCard>,
    pub(super) selection: DeviceSelection,
    pub(super) contested: Contested,
    /// By the card's index.
    pub(super) faults: BTreeMap<u32, Fault>,
    pub(super) is_driver_trusted: bool,
}

impl Inventory {
    /// The cards that the driver offered as the agent started, shared or not.
    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// The cards on which pods can be placed.
    pub fn shared_cards(&self) -> impl Iterator<Item = &Card> {
        self.cards
            .iter()
            .filter(|card| self.withheld(card).is_none())
    }

    /// One of a pod's cards.
    pub fn card(&self, uuid: &str) -> Result<&Card> {
        self.cards
            .iter()
            .find(|card| card.uuid.to_string() == uuid)
            .with_context(|| {
                format!("the pod's card {uuid} is not on this node; create the pod again")
            })
    }

    /// What pods can book of a card.
    pub fn capacity(&self, card: &Card) -> Bytes {
        self.selection.capacity(card)
    }

    /// Why a card is not shared, if it is not.
    pub fn withheld(&self, card: &Card) -> Option<WithheldCard> {
        let fault = if let Some(fault) = self.faults.get(&card.index) {
            fault.clone()
        } else if !self.selection.selects(card) {
            Fault::new(WithheldReason::NotChosen, "is not among the cards to share")
        } else {
            let resource = self.contested.get(&card.index)?;
            let description = format!("is also given out as {resource}");
            Fault::new(WithheldReason::Contested, description)
        };
        Some(fault.withhold(card.index, card.uuid.to_string()))
    }

    /// Every card that is not shared, those that the driver no longer offers included.
    pub fn all_withheld(&self) -> Vec<WithheldCard> {
        let present = self.cards.iter().filter_map(|card| self.withheld(card));
        let absent = self.absent.iter().map(|card| card.withheld.clone());
        present.chain(absent).collect()
    }

    /// Whether the guard is known to work with the driver.
    pub fn is_driver_trusted(&self) -> bool {
        self.is_driver_trusted
    }

    /// Whether the node has, or had, a card of this name.
    pub(super) fn has_card(&self, name: &CardName) -> bool {
        let names_absent = |card: &AbsentCard| name.matches(card.index, &card.withheld.uuid);
        self.cards.iter().any(|card| names_card(name, card)) || self.absent.iter().any(names_absent)
    }
}

/// Changes the published inventory. Subscribers wake only if it then differs.
pub fn update(sender: &watch::Sender<Arc<Inventory>>, change: impl FnOnce(&mut Inventory)) {
    sender.send_if_modified(|current| {
        let mut next = Inventory::clone(current);
        change(&mut next);
        let is_new = next != **current;
        if is_new {
            *current = Arc::new(next);
        }
        is_new
    });
}
