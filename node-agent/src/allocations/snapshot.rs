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

    /// What each pod has booked of a card or is about to, by its UID. A booking that would pass the
    /// card's `capacity` is left out, since it will not be admitted.
    pub fn bookings_on(&self, card: &str, capacity: Bytes) -> BTreeMap<String, Bytes> {
        let live = self.records.iter().filter(|(_, record)| record.is_live());
        let mut bookings: BTreeMap<_, _> = live
            .map(|(uid, record)| (uid.clone(), record.booked_on(card)))
            .collect();
        let mut free = capacity - bookings.values().copied().sum();
        let allocated = self
            .records
            .iter()
            .filter(|(_, record)| record.ended_at.is_none());
        let mut wanted: Vec<_> = allocated
            .map(|(uid, record)| (uid, &record.booked))
            .collect();
        wanted.extend(self.placements.iter().map(|(uid, pod)| (uid, &pod.booked)));
        wanted.sort_by_key(|(uid, _)| *uid);
        for (uid, booked) in wanted {
            let before = bookings.get(uid).copied().unwrap_or_default();
            let more = Bytes(booked.get(card).copied().unwrap_or(0)) - before;
            if more <= free {
                free -= more;
                bookings.insert(uid.clone(), before + more);
            }
        }
        bookings.retain(|_, bytes| *bytes > Bytes::ZERO);
        bookings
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
