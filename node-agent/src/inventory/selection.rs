//! Which of the node's cards are shared, and how much of each.

use std::collections::BTreeMap;

use tranche_api::{
    WithheldCard,
    names::{NODE_CARDS, NODE_RESERVE},
};
use tranche_core::{Bytes, Share, excerpt};

use crate::{
    driver::Card,
    health::{self, Absent, Fault},
    neighbours::Contested,
};

/// A card as an administrator names it: by its index in `nvidia-smi`, or by its UUID.
#[derive(Clone, Debug, PartialEq)]
pub enum CardName {
    Index(u32),
    Uuid(String),
}

impl CardName {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.parse() {
            Ok(index) => Ok(Self::Index(index)),
            Err(_) if text.len() == 40 && text.to_lowercase().starts_with("gpu-") => {
                Ok(Self::Uuid(text.into()))
            }
            Err(_) => Err(format!(
                "{:?} is not a card; write its index or UUID from nvidia-smi -L",
                excerpt(text)
            )),
        }
    }

    fn is(&self, card: &Card) -> bool {
        self.names(card.index, &card.uuid.to_string())
    }

    fn names(&self, index: u32, uuid: &str) -> bool {
        match self {
            Self::Index(own) => *own == index,
            Self::Uuid(own) => own.eq_ignore_ascii_case(uuid),
        }
    }
}

/// What the administrator has chosen.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// None for all.
    pub cards: Option<Vec<CardName>>,
    pub reserve: Share,
    pub reserve_by_card: Vec<(CardName, Share)>,
}

impl Choice {
    /// The same, with what a node's annotations say instead. They must name cards that it has.
    pub fn with(
        mut self,
        annotations: &BTreeMap<String, String>,
        cards: &[Card],
        absent: &[Absent],
    ) -> Result<Self, String> {
        let known = |text: &str| {
            let name = CardName::parse(text)?;
            let is_here = cards.iter().any(|card| name.is(card))
                || absent
                    .iter()
                    .any(|card| name.names(card.index, &card.withheld.uuid));
            is_here
                .then_some(name)
                .ok_or_else(|| format!("this node has no card {:?} to share", text.trim()))
        };
        let fault = |key: &'static str| move |why| format!("the node's annotation {key}: {why}");
        if let Some(text) = annotations.get(NODE_CARDS) {
            let names = text
                .split([',', ';', ' ', '\n'])
                .filter(|name| !name.trim().is_empty());
            self.cards = match text.trim().to_lowercase().as_str() {
                "all" => None,
                "none" => Some(Vec::new()),
                "" => {
                    return Err(fault(NODE_CARDS)(
                        "is empty; write all, none or a list".into(),
                    ));
                }
                _ => Some(
                    names
                        .map(known)
                        .collect::<Result<_, _>>()
                        .map_err(fault(NODE_CARDS))?,
                ),
            };
        }
        let entries = annotations
            .get(NODE_RESERVE)
            .into_iter()
            .flat_map(|text| text.split([',', ';', '\n']));
        let share =
            |text| Share::parse_bound(text).map_err(|why| fault(NODE_RESERVE)(why.to_string()));
        let mut for_all = None;
        for entry in entries.filter(|entry| !entry.trim().is_empty()) {
            match entry.split_once(['=', ':']) {
                Some((card, size)) => {
                    self.reserve_by_card
                        .push((known(card).map_err(fault(NODE_RESERVE))?, share(size)?));
                }
                None if for_all.replace(share(entry)?).is_some() => {
                    return Err(fault(NODE_RESERVE)(
                        "has two sizes for all cards; write 0.5Gi, or 1Gi, 0=2Gi".into(),
                    ));
                }
                None => {}
            }
        }
        self.reserve = for_all.unwrap_or(self.reserve);
        Ok(self)
    }
}

#[derive(Clone, PartialEq)]
pub struct Allotment {
    pub choice: Choice,
    pub contested: Contested,
    /// By the card's index.
    pub faults: BTreeMap<u32, Fault>,
}

impl Allotment {
    pub fn capacity(&self, card: &Card) -> Bytes {
        let own = self
            .choice
            .reserve_by_card
            .iter()
            .rev()
            .find(|(name, _)| name.is(card));
        let reserve = own.map_or(self.choice.reserve, |(_, share)| *share);
        Bytes::mib((card.usable - reserve.of(card.usable)).whole_mib())
    }

    /// Why a card is not shared, if it is not.
    pub fn withheld(&self, card: &Card) -> Option<WithheldCard> {
        if let Some(fault) = self.faults.get(&card.index) {
            return Some(health::withheld(card.index, card.uuid.to_string(), fault));
        }
        let is_chosen = self
            .choice
            .cards
            .as_ref()
            .is_none_or(|names| names.iter().any(|it| it.is(card)));
        let (reason, message) = match self.contested.get(&card.index) {
            _ if !is_chosen => (
                "NotChosen",
                format!("GPU {} is not among the cards to share", card.index),
            ),
            Some(resource) => (
                WithheldCard::CONTESTED,
                format!("GPU {} is also given out as {resource}", card.index),
            ),
            None => return None,
        };
        Some(WithheldCard {
            uuid: card.uuid.to_string(),
            reason: reason.into(),
            message,
        })
    }
}

#[cfg(test)]
pub mod tests {
    use tranche_ledger::limit::Uuid;

    use super::*;

    pub fn cards() -> Vec<Card> {
        let (model, size) = (String::new(), Bytes::gib(80));
        let card = |index| Card {
            index,
            minor: index + 1,
            uuid: Uuid(index.into()),
            model: model.clone(),
            total: size,
            usable: size,
            free: size,
        };
        (0..3).map(card).collect()
    }

    /// The GiB that each card offers.
    fn offered(chosen: &str, reserve: &str) -> Result<Vec<u64>, String> {
        let base = Choice {
            cards: Some(Vec::new()),
            reserve: Share::Amount(Bytes::gib(1)),
            reserve_by_card: Vec::new(),
        };
        let annotations = [
            (NODE_CARDS.into(), chosen.into()),
            (NODE_RESERVE.into(), reserve.into()),
        ]
        .into();
        let allotment = Allotment {
            choice: base.with(&annotations, &cards(), &[])?,
            contested: BTreeMap::new(),
            faults: BTreeMap::new(),
        };
        let gib = |card: &Card| {
            allotment
                .withheld(card)
                .map_or(allotment.capacity(card).0 >> 30, |_| 0)
        };
        Ok(cards().iter().map(gib).collect())
    }

    #[test]
    fn a_node_overrides_the_chart_however_it_is_typed() {
        let last = Uuid(2).to_string().to_lowercase();
        assert_eq!(offered(" All", "").unwrap(), [79; 3]);
        assert_eq!(offered("none", "").unwrap(), [0; 3]);
        assert_eq!(
            offered(&format!("0, {last},"), "2 = 25%; 4 gi").unwrap(),
            [76, 0, 60]
        );
        for (chosen, reserve, why) in [
            ("0-2", "", "write its index or UUID"),
            ("3", "", "has no card \"3\""),
            ("", "", "is empty"),
            ("all", "0,5Gi", "has two sizes"),
            ("all", "1=512", "has no unit"),
        ] {
            assert!(
                offered(chosen, reserve).unwrap_err().contains(why),
                "{chosen} {reserve}"
            );
        }
    }
}
