//! Cards that are out of service for a while. They still count towards quotas that are fractions, so
//! that a pod which has to leave such a card can start on another.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Card, GpuNodeStatus};

/// After this a card is no longer expected back.
const LONGEST: SignedDuration = SignedDuration::from_hours(24);

/// A card that was shared, and is expected back.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AwayCard {
    /// As `nvidia-smi -L` shows it.
    pub uuid: String,
    /// The product's name.
    pub model: String,
    /// What pods could book of it.
    #[schemars(range(min = 0))]
    pub capacity_bytes: i64,
    /// When it went.
    pub since: Time,
}

impl AwayCard {
    /// The card, as far as it is remembered.
    pub fn card(&self) -> Card {
        Card {
            uuid: self.uuid.clone(),
            model: self.model.clone(),
            capacity_bytes: self.capacity_bytes.try_into().unwrap_or(0),
            ..Card::default()
        }
    }

    /// The cards that are away as a node's status changes from `before` to `after`: those that have
    /// failed, or all while the agent has no driver open. One that is withheld by choice is not.
    pub fn list(before: &GpuNodeStatus, after: &GpuNodeStatus, now: Timestamp) -> Vec<Self> {
        // The API server keeps whole seconds.
        let since = Time(Timestamp::from_second(now.as_second()).unwrap_or(now));
        let were_shared = before.cards.iter().map(|card| Self {
            uuid: card.uuid.clone(),
            model: card.model.clone(),
            capacity_bytes: card.capacity_bytes.try_into().unwrap_or(i64::MAX),
            since: since.clone(),
        });
        let has_failed = |uuid: &str| {
            after
                .withheld
                .iter()
                .any(|card| card.uuid == uuid && card.has_failed())
        };
        let is_away = |card: &Self| {
            (after.driver_version.is_none() || has_failed(&card.uuid))
                && after.cards.iter().all(|shared| shared.uuid != card.uuid)
                && now.duration_since(card.since.0) < LONGEST
        };
        before
            .away
            .iter()
            .cloned()
            .chain(were_shared)
            .filter(is_away)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::WithheldCard;

    fn with_driver(shared: &[&str], withheld: &[(&str, &str)]) -> GpuNodeStatus {
        let card = |uuid: &&str| Card {
            uuid: uuid.to_string(),
            ..Card::default()
        };
        let withhold = |&(uuid, reason): &(&str, &str)| WithheldCard {
            uuid: uuid.into(),
            reason: reason.into(),
            message: String::new(),
        };
        GpuNodeStatus {
            driver_version: Some("580".into()),
            cards: shared.iter().map(card).collect(),
            withheld: withheld.iter().map(withhold).collect(),
            ..GpuNodeStatus::default()
        }
    }

    #[test]
    fn a_card_is_away_through_maintenance_or_a_fault_for_a_day() {
        let closed = GpuNodeStatus::default;
        let mut status = with_driver(&["a", "b", "c"], &[]);
        for (hour, mut next, expected) in [
            (0, closed(), vec!["a", "b", "c"]),
            (1, closed(), vec!["a", "b", "c"]),
            (
                2,
                with_driver(&["a"], &[("b", "Lost"), ("c", "NotChosen")]),
                vec!["b"],
            ),
            (
                23,
                with_driver(&[], &[("a", "Unhealthy"), ("b", "Lost")]),
                vec!["b", "a"],
            ),
            (
                24,
                with_driver(&[], &[("a", "Unhealthy"), ("b", "Lost")]),
                vec!["a"],
            ),
            (25, with_driver(&["b"], &[]), vec![]),
        ] {
            next.away =
                AwayCard::list(&status, &next, Timestamp::from_second(hour * 3600).unwrap());
            let away: Vec<_> = next.away.iter().map(|card| card.uuid.as_str()).collect();
            assert_eq!(away, expected, "at hour {hour}");
            status = next;
        }
    }
}
