//! One look at the cards and the pools.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::time::{ClockId, clock_gettime};
use tranche_core::Bytes;

use super::{
    cgroup::{self, Membership},
    driver_limit::DriverLimit,
    pace::{Doubt, Pace},
    pod_sample::PodSample,
    profiles::{Profile, Profiles},
};
use crate::{driver::Card, provider::Pools};

#[derive(Debug, Default)]
pub struct Sample {
    /// The pods with a share, by UID.
    pub pods: HashMap<String, PodSample>,
    /// What each card that answered has lost in all.
    pub used: BTreeMap<String, Bytes>,
    /// The cards that are offered to pods, or still have bookings.
    pub shared: BTreeMap<String, SharedCard>,
    /// The UIDs of the pods that hold memory which they have not booked, and have no profile yet.
    pub unknown: BTreeSet<String>,
}

/// Who holds a card's memory, other than by a share.
#[derive(Debug, Default)]
pub struct SharedCard {
    /// The whole, less what the driver reserves.
    pub usable: Bytes,
    /// Held by the node's own processes, and by pods that were given the card.
    pub outside: Bytes,
    /// By the UID in the pod's cgroup.
    pub without_share: BTreeMap<String, (Profile, Bytes)>,
}

impl Sample {
    pub fn booked(&self, card: &str) -> Bytes {
        let live = self.pods.values().filter(|pod| pod.is_live);
        live.filter_map(|pod| pod.cards.get(card))
            .map(|figures| figures.booked)
            .sum()
    }

    /// Adds what a process of the pod `uid` holds. Gives the pod's booking, if it counts against one.
    pub fn add(
        &mut self,
        card: &str,
        bytes: Bytes,
        uid: &str,
        profile: Option<&Profile>,
    ) -> Option<Bytes> {
        if profile.is_some_and(|profile| profile.given.contains(card)) {
            self.add_outside(card, bytes);
            return None;
        }
        let Some(pod) = self.pods.get_mut(uid) else {
            let shared = self.shared.get_mut(card)?;
            match profile {
                // It has just ended, or the agent has yet to see its placement.
                Some(profile) if profile.has_placement => {}
                Some(profile) => {
                    let entry = shared.without_share.entry(uid.into());
                    entry.or_insert_with(|| (profile.clone(), Bytes::ZERO)).1 += bytes;
                }
                None => drop(self.unknown.insert(uid.into())),
            }
            return None;
        };
        if !pod.has_booked(card) {
            let Some(profile) = profile else {
                self.unknown.insert(uid.into());
                return None;
            };
            if profile.may_have_more {
                self.add_outside(card, bytes);
                return None;
            }
        }
        let figures = pod.cards.entry(card.into()).or_default();
        figures.held += bytes;
        figures.processes += 1;
        if figures.held > figures.booked && profile.is_none() {
            self.unknown.insert(uid.into());
        }
        Some(figures.booked)
    }

    fn add_outside(&mut self, card: &str, bytes: Bytes) {
        if let Some(shared) = self.shared.get_mut(card) {
            shared.outside += bytes;
        }
    }
}

/// For each card and cgroup, the size at which the driver's limit was tried, and whether it took.
type Tried = HashMap<(u32, PathBuf), (Bytes, bool)>;

pub struct Sampler {
    pools: Arc<Pools>,
    profiles: Arc<Profiles>,
    /// The UID of the agent's pod, whose self-test takes memory.
    own_pod: Option<String>,
    driver_limit: Option<DriverLimit>,
    /// By the pod's UID.
    tried: HashMap<String, Tried>,
    silent_cards: Vec<u32>,
    pace: Pace,
    /// The pod of each process in the last sample, and in this one.
    members: [HashMap<u32, Membership>; 2],
}

impl Sampler {
    pub fn new(pools: Arc<Pools>, profiles: Arc<Profiles>) -> Self {
        let driver_limit = DriverLimit::find(&pools.host.view(&pools.installation.files.nvml));
        Self {
            pools,
            profiles,
            own_pod: cgroup::of_process(std::process::id()).map(|member| member.pod_uid),
            driver_limit,
            tried: HashMap::new(),
            silent_cards: Vec::new(),
            pace: Pace::default(),
            members: Default::default(),
        }
    }

    pub fn take_if_due(&mut self, doubt: Doubt) -> Option<Sample> {
        self.pace
            .is_due(|| signs(&self.pools, &self.profiles), doubt, Instant::now())
            .then(|| {
                // An id can pass to another pod's process, so no fault is confirmed from memory.
                self.members = [std::mem::take(&mut self.members[1]), HashMap::new()];
                if doubt != Doubt::None {
                    self.members[0].clear();
                }
                let work = || {
                    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
                };
                let (before, sample) = (work(), self.take());
                self.pace
                    .took(work().saturating_sub(before), Instant::now());
                sample
            })
    }

    fn take(&mut self) -> Sample {
        let pools = self.pools.clone();
        let mut sample = Sample {
            pods: pods_with_shares(&pools),
            ..Sample::default()
        };
        for card in &pools.installation.driver.cards {
            let uuid = card.uuid.to_string();
            if pools.allotment.lock().withheld(card).is_none() || sample.booked(&uuid) > Bytes::ZERO
            {
                sample.shared.insert(
                    uuid,
                    SharedCard {
                        usable: card.usable,
                        ..Default::default()
                    },
                );
            }
        }

        let mut silent = Vec::new();
        for card in &pools.installation.driver.cards {
            if let Err(error) = self.read_card(card, &mut sample) {
                silent.push(card.index);
                if !self.silent_cards.contains(&card.index) {
                    tracing::warn!(card = %card.uuid, %error, "cannot audit a card");
                }
            }
        }
        self.silent_cards = silent;

        sample.pods.retain(|_, pod| !pod.is_only_bound());
        let holders = &self.members[1];
        self.profiles.lock().retain(|uid, _| {
            sample.pods.contains_key(uid) || holders.values().any(|member| member.pod_uid == *uid)
        });
        self.tried.retain(|uid, _| sample.pods.contains_key(uid));
        for (uid, pod) in &mut sample.pods {
            pod.driver_limited = self
                .tried
                .get(uid)
                .is_some_and(|tried| tried.values().all(|(_, took)| *took));
        }
        sample
    }

    fn read_card(&mut self, card: &Card, sample: &mut Sample) -> anyhow::Result<()> {
        let (driver, uuid) = (&self.pools.installation.driver, card.uuid.to_string());
        let (used, processes) = (driver.used(card)?, driver.processes(card)?);
        for (pid, bytes) in processes {
            let member = self.members[0]
                .remove(&pid)
                .or_else(|| cgroup::of_process(pid));
            let Some(member) =
                member.filter(|member| self.own_pod.as_ref() != Some(&member.pod_uid))
            else {
                sample.add_outside(&uuid, bytes);
                continue;
            };
            let member = &*self.members[1].entry(pid).or_insert(member);
            let booked = sample.add(
                &uuid,
                bytes,
                &member.pod_uid,
                self.profiles.lock().get(&member.pod_uid),
            );
            if let Some((limit, booked)) = self.driver_limit.as_ref().zip(booked) {
                let (device, tried) = (
                    driver.nvml.device_by_index(card.index)?,
                    self.tried.entry(member.pod_uid.clone()).or_default(),
                );
                for folder in &member.folders {
                    let key = (card.index, folder.clone());
                    if tried.get(&key).is_none_or(|(size, _)| *size != booked) {
                        let took = limit.set(&device, &key.1, booked);
                        tried.insert(key, (booked, took));
                    }
                }
            }
        }
        sample.used.insert(uuid, used);
        Ok(())
    }
}

fn pods_with_shares(pools: &Pools) -> HashMap<String, PodSample> {
    let store = pools.store.lock();
    let placements = pools.placements.lock();
    let uids: BTreeSet<_> = store.pods.keys().chain(placements.keys()).collect();
    let sample = |uid: &String| {
        Some((
            uid.clone(),
            PodSample::of(store.pods.get(uid), placements.get(uid))?,
        ))
    };
    let mut pods: HashMap<_, _> = uids.into_iter().filter_map(sample).collect();
    let folders = store.pods_folder();
    drop((placements, store));
    for (uid, pod) in &mut pods {
        pod.read_pools(&folders.join(uid));
    }
    pods
}

fn signs(pools: &Pools, profiles: &Profiles) -> Vec<u64> {
    let driver = &pools.installation.driver;
    let mut signs: Vec<_> = driver
        .cards
        .iter()
        .map(|card| driver.used(card).map_or(u64::MAX, |it| it.0))
        .collect();
    let store = pools.store.lock();
    let progress = store
        .pods
        .values()
        .map(|pod| u64::from(pod.revision) + u64::from(pod.is_live()));
    signs.extend([store.pods.len() as u64, progress.sum()]);
    signs.extend([
        pools.placements.lock().len() as u64,
        profiles.lock().len() as u64,
    ]);
    signs
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{
        super::{pod_sample::Figures, profiles::tests::profile},
        *,
    };

    /// Three shared cards. The pod `sharer` has booked 4 GiB of `own`.
    fn sample() -> Sample {
        let figures = Figures {
            booked: Bytes::gib(4),
            ..Figures::default()
        };
        let pod = PodSample {
            cards: [("own".into(), figures)].into(),
            ..PodSample::default()
        };
        let shared = ["own", "whole", "other"].map(|card| (card.into(), SharedCard::default()));
        Sample {
            pods: [("sharer".into(), pod)].into(),
            shared: shared.into(),
            ..Sample::default()
        }
    }

    fn given(card: &str) -> Profile {
        Profile {
            given: [card.into()].into(),
            ..profile(json!({}), json!({}), &[])
        }
    }

    /// For each card: the booking that 9 GiB on it would count against.
    fn counted_against(profile: Option<&Profile>) -> [Option<u64>; 3] {
        ["own", "whole", "other"]
            .map(|card| sample().add(card, Bytes::gib(9), "sharer", profile))
            .map(|booked| booked.map(|bytes| bytes.0 >> 30))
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
        let claimant = Profile {
            may_have_more: true,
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
            assert_eq!(sample.unknown.contains(uid), expected, "{uid} {card} {gib}");
        }
    }

    #[test]
    fn a_pod_has_no_share_only_if_nothing_gave_it_the_card() {
        let (mut sample, placed) = (
            sample(),
            Profile {
                has_placement: true,
                ..given("none")
            },
        );
        for (uid, profile) in [("a", given("own")), ("b", placed), ("c", given("whole"))] {
            sample.add("own", Bytes::gib(1), uid, Some(&profile));
            sample.add("own", Bytes::gib(2), uid, Some(&profile));
        }
        let found = sample.shared["own"].without_share.iter();
        let found: Vec<_> = found
            .map(|(uid, (_, held))| (uid.as_str(), *held))
            .collect();
        assert_eq!(found, [("c", Bytes::gib(3))]);
    }
}
