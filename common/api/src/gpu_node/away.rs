//! Works out which cards are out of service for a while.
//!
//! Such cards still count towards quotas that are fractions. Otherwise the quota would shrink, and
//! a pod that has to leave a failed card could not start on another.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{cards::AwayCard, resource::GpuNodeStatus};
use crate::condition::as_stored;

/// A card that has been away for this long is no longer expected back.
const AWAY_TIMEOUT: SignedDuration = SignedDuration::from_hours(24);

impl AwayCard {
    /// The cards that are away once a node's status has changed from `before` to `after`.
    ///
    /// A card that was shared is away if it has failed, or if the agent has no driver open. A card
    /// that is withheld by choice is not away.
    pub fn list(before: &GpuNodeStatus, after: &GpuNodeStatus, now: Timestamp) -> Vec<Self> {
        let were_away = before.away.iter().cloned();
        let were_shared = before.cards.iter().map(|card| Self {
            uuid: card.uuid.clone(),
            model: card.model.clone(),
            capacity_bytes: card.capacity_bytes.try_into().unwrap_or(i64::MAX),
            since: as_stored(now),
        });
        let is_away = |card: &Self| {
            let is_shared = after.cards.iter().any(|shared| shared.uuid == card.uuid);
            let has_failed = after
                .withheld
                .iter()
                .any(|withheld| withheld.uuid == card.uuid && withheld.has_failed());
            let is_out_of_service = has_failed || after.driver_version.is_none();
            is_out_of_service && !is_shared && now.duration_since(card.since.0) < AWAY_TIMEOUT
        };
        were_away.chain(were_shared).filter(is_away).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Card, WithheldCard};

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
        let no_driver = GpuNodeStatus::default;
        let mut status = with_driver(&["a", "b", "c"], &[]);
        for (hour, mut next, expected) in [
            (0, no_driver(), vec!["a", "b", "c"]),
            (1, no_driver(), vec!["a", "b", "c"]),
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
