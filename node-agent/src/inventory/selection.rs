//! Which cards the administrator has chosen to share, and how much of each.

use std::collections::BTreeMap;

use tranche_api::names::{NODE_CARDS, NODE_RESERVE};
use tranche_core::{Bytes, Share};

use crate::{
    config::{CardName, Options},
    host::driver::Card,
};

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceSelection {
    /// `None` for all.
    cards: Option<Vec<CardName>>,
    reserve: Share,
    /// A later entry overrides an earlier one.
    reserve_by_card: Vec<(CardName, Share)>,
}

impl DeviceSelection {
    /// What the chart says.
    pub fn from_options(options: &Options) -> Self {
        Self {
            cards: Some(options.cards.clone()).filter(|cards| !cards.is_empty()),
            reserve: options.reserve,
            reserve_by_card: Vec::new(),
        }
    }

    /// The same, with what a node's annotations say instead. They must name cards that it has.
    pub fn with_annotations(
        mut self,
        annotations: &BTreeMap<String, String>,
        is_on_node: impl Fn(&CardName) -> bool,
    ) -> Result<Self, String> {
        let parse_card = |text: &str| {
            let name = CardName::parse(text)?;
            if !is_on_node(&name) {
                return Err(format!("this node has no card {:?} to share", text.trim()));
            }
            Ok(name)
        };
        let invalid = |key: &str, why| format!("the node's annotation {key} is invalid: {why}");
        if let Some(text) = annotations.get(NODE_CARDS) {
            self.cards = parse_cards(text, parse_card).map_err(|why| invalid(NODE_CARDS, why))?;
        }
        if let Some(text) = annotations.get(NODE_RESERVE) {
            self.read_reserves(text, parse_card)
                .map_err(|why| invalid(NODE_RESERVE, why))?;
        }
        Ok(self)
    }

    /// Whether every card is selected, as it is by default.
    pub fn selects_all(&self) -> bool {
        self.cards.is_none()
    }

    pub fn selects(&self, card: &Card) -> bool {
        match &self.cards {
            Some(names) => names.iter().any(|name| names_card(name, card)),
            None => true,
        }
    }

    /// What pods can book of a card.
    pub fn capacity(&self, card: &Card) -> Bytes {
        let own_reserve = self
            .reserve_by_card
            .iter()
            .rfind(|(name, _)| names_card(name, card));
        let reserve = own_reserve.map_or(self.reserve, |(_, share)| *share);
        Bytes::mib((card.usable - reserve.of(card.usable)).whole_mib())
    }

    fn read_reserves(
        &mut self,
        text: &str,
        parse_card: impl Fn(&str) -> Result<CardName, String>,
    ) -> Result<(), String> {
        let parse_size = |text| Share::parse_bound(text).map_err(|why| why.to_string());
        let mut for_all = None;
        for entry in text.split([',', ';', '\n']) {
            if let Some((card, size)) = entry.split_once(['=', ':']) {
                self.reserve_by_card
                    .push((parse_card(card)?, parse_size(size)?));
            } else if !entry.trim().is_empty() && for_all.replace(parse_size(entry)?).is_some() {
                return Err(
                    "it has two sizes for all cards; write one, such as 0.5Gi, and name any card \
                     that differs, as in 1Gi, 0=2Gi"
                        .into(),
                );
            }
        }
        self.reserve = for_all.unwrap_or(self.reserve);
        Ok(())
    }
}

fn parse_cards(
    text: &str,
    parse_card: impl Fn(&str) -> Result<CardName, String>,
) -> Result<Option<Vec<CardName>>, String> {
    match text.trim().to_lowercase().as_str() {
        "all" => Ok(None),
        "none" => Ok(Some(Vec::new())),
        "" => Err("it is empty; write all, none or a list of cards".into()),
        _ => {
            let names = text
                .split([',', ';', ' ', '\n'])
                .filter(|name| !name.trim().is_empty());
            Ok(Some(names.map(parse_card).collect::<Result<_, _>>()?))
        }
    }
}

pub fn names_card(name: &CardName, card: &Card) -> bool {
    name.matches(card.index, &card.uuid.to_string())
}

#[cfg(test)]
mod tests {
    use tranche_ledger::limit::Uuid;

    use super::*;
    use crate::host::driver::tests::cards;

    /// The GiB that each card offers.
    fn offered(chosen: &str, reserve: &str) -> Result<Vec<u64>, String> {
        let of_chart = DeviceSelection {
            cards: Some(Vec::new()),
            reserve: Share::Amount(Bytes::gib(1)),
            reserve_by_card: Vec::new(),
        };
        let annotations = BTreeMap::from([
            (NODE_CARDS.into(), chosen.into()),
            (NODE_RESERVE.into(), reserve.into()),
        ]);
        let is_on_node = |name: &CardName| cards().iter().any(|card| names_card(name, card));
        let selection = of_chart.with_annotations(&annotations, is_on_node)?;
        let gib = |card: &Card| {
            if selection.selects(card) {
                selection.capacity(card).0 >> 30
            } else {
                0
            }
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
