//! The device plugin's slices: how many to advertise, and which container holds some.

use std::collections::{BTreeMap, BTreeSet};

use tranche_core::{Bytes, slices};

use crate::{
    allocations::{ContainerKey, PodRecord, Slices, Snapshot},
    inventory::Inventory,
};

/// A slice that is held is never withdrawn: the kubelet would fail its pod.
pub fn count_to_advertise(allocations: &Snapshot, inventory: &Inventory) -> u64 {
    let records = allocations.records.values();
    let spare: u64 = records.clone().map(spare_slices).sum();
    let wanted = slices::count(memory_to_cover(allocations, inventory)) + spare;
    wanted.max(count_including(records.flat_map(held_slices)))
}

/// How many slices must be advertised to include all of these.
pub fn count_including(held: impl Iterator<Item = u64>) -> u64 {
    held.max().map_or(0, |last| last.saturating_add(1))
}

pub fn held_slices(record: &PodRecord) -> impl Iterator<Item = u64> {
    record
        .containers
        .values()
        .flat_map(|allocation| allocation.slices.iter().copied())
}

/// The containers that hold exactly these slices. Slices pass from pod to pod, so they are those of
/// the pod that was last given them. An init container and its successor can hold the same ones,
/// for different pools.
pub fn holders(allocations: &Snapshot, slices: &Slices) -> Vec<ContainerKey> {
    let mut matches = Vec::new();
    for (uid, record) in &allocations.records {
        for (container, allocation) in &record.containers {
            if allocation.slices == *slices {
                matches.push((allocation.allocated_at, uid, container));
            }
        }
    }
    let latest_pod = matches.iter().max().map(|(_, uid, _)| *uid);
    matches
        .into_iter()
        .filter(|(_, uid, _)| Some(*uid) == latest_pod)
        .map(|(_, uid, container)| ContainerKey {
            pod_uid: uid.clone(),
            container: container.clone(),
        })
        .collect()
}

/// The kubelet cannot take slices back from a pod that shrinks, so spare ones stand for the memory
/// that it has given back. They also make up for the slice that a container with no share holds.
fn spare_slices(record: &PodRecord) -> u64 {
    if record.revision == 0 && !record.is_elastic() {
        return 0;
    }
    let held: BTreeSet<_> = held_slices(record).collect();
    let size = record.booked.keys().map(|card| record.share_on(card)).sum();
    (held.len() as u64).saturating_sub(slices::count(size))
}

/// The shared cards' capacity. Pods that stay on a card which has been withheld or lost are added,
/// so that they take no other card's slices.
fn memory_to_cover(allocations: &Snapshot, inventory: &Inventory) -> Bytes {
    let mut by_card = BTreeMap::<String, Bytes>::new();
    for record in allocations
        .records
        .values()
        .filter(|record| record.is_live())
    {
        for card in record.booked.keys() {
            *by_card.entry(card.clone()).or_default() += record.share_on(card);
        }
    }
    for card in inventory.shared_cards() {
        let size = by_card.entry(card.uuid.to_string()).or_default();
        *size = inventory.capacity(card).max(*size);
    }
    by_card.into_values().sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A pod whose containers were allocated these slices, at this second.
    fn record(second: u64, containers: &[(&str, &[u64])]) -> PodRecord {
        let allocation = |slices| {
            json!({"at": {"secs_since_epoch": second, "nanos_since_epoch": 0}, "slices": slices,
                "pool": 0, "cards": [], "guard": "", "ownControlDevice": false})
        };
        let containers: BTreeMap<_, _> = containers
            .iter()
            .map(|(name, slices)| (name, allocation(slices)))
            .collect();
        let record = json!({"namespace": "n", "name": "p", "booked": {}, "containers": containers});
        serde_json::from_value(record).unwrap()
    }

    #[test]
    fn slices_belong_to_each_container_that_holds_them_in_the_latest_pod() {
        let old = record(1, &[("app", &[4, 5])]);
        let new = record(2, &[("init", &[4, 5]), ("app", &[4, 5]), ("log", &[6])]);
        let allocations = Snapshot {
            records: [("old".into(), old), ("new".into(), new)].into(),
            ..Snapshot::default()
        };
        let expected = ["app", "init"].map(|container| ContainerKey {
            pod_uid: "new".into(),
            container: container.into(),
        });
        assert_eq!(holders(&allocations, &[4, 5].into()), expected);
        assert_eq!(holders(&allocations, &[4].into()), []);
    }
}
