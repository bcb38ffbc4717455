//! The node's allocations at one moment.

use std::collections::{BTreeMap, HashMap};

use tranche_api::StuckResize;
use tranche_core::Bytes;

use super::{placed_pod::PlacedPod, record::PodRecords};

#[derive(Default, PartialEq)]
pub struct Snapshot {
    /// The pods that the kubelet has admitted.
    pub records: PodRecords,
    /// The pods that the API server has on the node, by UID.
    pub placements: HashMap<String, PlacedPod>,
}

impl Snapshot {
    pub fn is_allocated(&self, pod_uid: &str, container: &str) -> bool {
        self.records
            .get(pod_uid)
            .is_some_and(|record| record.containers.contains_key(container))
    }

    /// Whether some pod has been bound here that the kubelet has yet to ask about.
    pub fn expects_a_pod(&self) -> bool {
        // A pod with claims waits for the next agent.
        let mut placements = self.placements.iter();
        placements.any(|(uid, pod)| pod.claims.is_empty() && !self.records.contains_key(uid))
    }

    /// What the live pods have booked, by the card's UUID.
    pub fn booked(&self) -> BTreeMap<String, Bytes> {
        let mut booked = BTreeMap::<String, Bytes>::new();
        for record in self.records.values().filter(|record| record.is_live()) {
            for (card, bytes) in &record.booked {
                *booked.entry(card.clone()).or_default() += Bytes(*bytes);
            }
        }
        booked
    }

    /// The new sizes that could not be applied, and are to be tried again.
    pub fn stuck_resizes(&self) -> Vec<StuckResize> {
        let mut stuck: Vec<_> = self
            .records
            .values()
            .filter(|record| record.ended_at.is_none())
            .filter_map(|record| record.stuck_resize.clone())
            .collect();
        stuck.sort_by(|a, b| a.uid.cmp(&b.uid));
        stuck
    }
}
