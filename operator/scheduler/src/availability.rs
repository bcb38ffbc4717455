//! The most that is free on one card, for users who may not see the cards or each other's pods.

use std::collections::{BTreeMap, BTreeSet};

use tranche_core::Bytes;

use crate::{snapshot::Snapshot, types::labels::Labels};

/// Cards that every quota treats alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CardGroup {
    /// Their product's name.
    pub model: String,
    /// What pods can book of each.
    pub capacity: Bytes,
    /// Those labels of their nodes by which some quota selects cards.
    pub node_labels: Labels,
    /// The most that a new pod could book of one of them.
    pub most_free: Bytes,
}

/// The groups of the cards that take new pods, in a fixed order.
pub fn card_groups(snapshot: &Snapshot) -> Vec<CardGroup> {
    let selecting: BTreeSet<_> = snapshot.nodes().selected_labels().collect();
    let mut groups = BTreeMap::<_, Bytes>::new();
    for index in 0..snapshot.nodes().all().len() {
        let node = snapshot.node(index);
        let info = &snapshot.nodes()[index];
        let Some(spec) = &info.spec else {
            continue;
        };
        if !info.is_schedulable() || spec.is_cordoned {
            continue;
        }
        let labels: Vec<_> = spec
            .labels
            .iter()
            .filter(|label| selecting.contains(label))
            .collect();
        for (card, report) in info.report.cards.iter().enumerate() {
            let key = (&report.model, report.capacity, labels.clone());
            let most_free = groups.entry(key).or_default();
            *most_free = node.free(card).max(*most_free);
        }
    }
    let owned = |(key, value): (&String, &String)| (key.clone(), value.clone());
    let groups = groups.into_iter();
    groups
        .map(|((model, capacity, labels), most_free)| CardGroup {
            model: model.clone(),
            capacity,
            node_labels: labels.into_iter().map(owned).collect(),
            most_free,
        })
        .collect()
}
