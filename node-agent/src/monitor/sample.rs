//! One measurement of the cards and the pools.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tranche_core::Bytes;

use super::{pod_sample::PodSample, unbooked_pods::PodInfo};

#[derive(Debug, Default)]
pub struct Sample {
    /// The pods with a share, by UID.
    pub pods: HashMap<String, PodSample>,
    /// What is in use of each card that answered, by its UUID.
    pub used: BTreeMap<String, Bytes>,
    /// The cards that are offered to pods, or still have bookings.
    pub shared: BTreeMap<String, SharedCard>,
    /// The UIDs of the pods that hold memory which they have not booked, and have yet to be looked up.
    pub unknown_pods: BTreeSet<String>,
}

/// Who holds a card's memory, other than by a share.
#[derive(Debug, Default)]
pub struct SharedCard {
    /// The whole, less what the driver reserves.
    pub usable: Bytes,
    /// Held by the node's own processes, and by pods that were given the card.
    pub outside: Bytes,
    /// By the UID in the pod's cgroup.
    pub without_share: BTreeMap<String, UnbookedPod>,
}

/// A pod with no share, and what it holds of one card.
#[derive(Debug)]
pub struct UnbookedPod {
    pub info: PodInfo,
    pub held: Bytes,
}

impl Sample {
    /// What the live pods have booked of a card.
    pub fn booked(&self, card: &str) -> Bytes {
        self.pods
            .values()
            .filter(|pod| pod.is_live)
            .filter_map(|pod| pod.cards.get(card))
            .map(|memory| memory.booked)
            .sum()
    }

    /// Whether bookings and ledgers account for all that pods hold of the shared cards.
    pub(super) fn is_accounted_for(&self) -> bool {
        self.unknown_pods.is_empty()
            && self
                .shared
                .values()
                .all(|card| card.without_share.is_empty())
            && self.pods.values().all(PodSample::is_accounted_for)
    }

    /// Adds what a process of the pod `uid` holds.
    pub(super) fn add(&mut self, card: &str, bytes: Bytes, uid: &str, info: Option<&PodInfo>) {
        if info.is_some_and(|info| info.given_cards.contains(card)) {
            return self.add_outside(card, bytes);
        }
        let Some(pod) = self.pods.get_mut(uid) else {
            return self.add_without_share(card, bytes, uid, info);
        };
        if !pod.has_booked(card) {
            let Some(info) = info else {
                self.unknown_pods.insert(uid.into());
                return;
            };
            if info.may_have_more_cards {
                return self.add_outside(card, bytes);
            }
        }
        let memory = pod.cards.entry(card.into()).or_default();
        memory.held += bytes;
        memory.processes += 1;
        if memory.held > memory.allowed() && info.is_none() {
            self.unknown_pods.insert(uid.into());
        }
    }

    pub(super) fn add_outside(&mut self, card: &str, bytes: Bytes) {
        if let Some(shared) = self.shared.get_mut(card) {
            shared.outside += bytes;
        }
    }

    fn add_without_share(&mut self, card: &str, bytes: Bytes, uid: &str, info: Option<&PodInfo>) {
        let Some(shared) = self.shared.get_mut(card) else {
            return;
        };
        match info {
            // It has just ended, or the agent has yet to see its placement.
            Some(info) if info.has_placement => {}
            Some(info) => {
                let entry = shared.without_share.entry(uid.into());
                let pod = entry.or_insert_with(|| UnbookedPod {
                    info: info.clone(),
                    held: Bytes::ZERO,
                });
                pod.held += bytes;
            }
            None => {
                self.unknown_pods.insert(uid.into());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{
        super::{pod_sample::PodMemory, unbooked_pods::tests::describe},
        *,
    };

    /// Three shared cards. The pod `sharer` has booked 4 GiB of `own`.
    fn sample() -> Sample {
        let memory = PodMemory {
            booked: Bytes::gib(4),
            ..PodMemory::default()
        };
        let pod = PodSample {
            cards: [("own".into(), memory)].into(),
            ..PodSample::default()
        };
        let shared = ["own", "whole", "other"].map(|card| (card.into(), SharedCard::default()));
        Sample {
            pods: [("sharer".into(), pod)].into(),
            shared: shared.into(),
            ..Sample::default()
        }
    }

    fn given(card: &str) -> PodInfo {
        PodInfo {
            given_cards: [card.into()].into(),
            ..describe(json!({}), json!({}), &[])
        }
    }

    /// For each card: the booking that 9 GiB on it would count against.
    fn counted_against(info: Option<&PodInfo>) -> [Option<u64>; 3] {
        ["own", "whole", "other"].map(|card| {
            let mut sample = sample();
            sample.add(card, Bytes::gib(9), "sharer", info);
            let memory = sample.pods["sharer"].cards.get(card)?;
            (memory.held == Bytes::gib(9)).then_some(memory.booked.0 >> 30)
        })
    }

    #[test]
    fn a_card_that_was_given_whole_does_not_count_against_a_share() {
        assert_eq!(
            counted_against(Some(&given("whole"))),
            [Some(4), None, Some(0)]
        );
        assert_eq!(
            counted_against(Some(&given("own"))),
            [None, Some(0), Some(0)]
        );
        let claimant = PodInfo {
            may_have_more_cards: true,
            ..given("whole")
        };
        assert_eq!(counted_against(Some(&claimant)), [Some(4), None, None]);
        assert_eq!(counted_against(None), [Some(4), None, None]);
    }

    #[test]
    fn a_pod_is_looked_up_only_for_memory_that_it_has_not_booked() {
        for (uid, card, gib, expected) in [
            ("sharer", "own", 4, false),
            ("sharer", "own", 5, true),
            ("sharer", "whole", 1, true),
            ("plain", "own", 1, true),
            ("plain", "withheld", 1, false),
        ] {
            let mut sample = sample();
            sample.add(card, Bytes::gib(gib), uid, None);
            assert_eq!(
                sample.unknown_pods.contains(uid),
                expected,
                "{uid} {card} {gib}"
            );
        }
    }

    #[test]
    fn a_pod_has_no_share_only_if_nothing_gave_it_the_card() {
        let mut sample = sample();
        let placed = PodInfo {
            has_placement: true,
            ..given("none")
        };
        for (uid, info) in [("a", given("own")), ("b", placed), ("c", given("whole"))] {
            sample.add("own", Bytes::gib(1), uid, Some(&info));
            sample.add("own", Bytes::gib(2), uid, Some(&info));
        }
        let found = sample.shared["own"].without_share.iter();
        let found: Vec<_> = found.map(|(uid, pod)| (uid.as_str(), pod.held)).collect();
        assert_eq!(found, [("c", Bytes::gib(3))]);
    }
}
