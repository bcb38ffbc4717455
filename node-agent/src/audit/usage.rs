//! What each pod uses, for the `GpuNode`. The operator gives a cut's memory to others on this word.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use tranche_api::{GrantUse, PodUse};
use tranche_core::Bytes;

use super::{
    judge::GRAIN,
    sample::{PodSample, Sample},
};

/// The least time between reports, unless a cut waits for one.
const PERIOD: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Usage {
    /// Of each pod in the last sample. A process goes by an old limit for less than one period of
    /// the audit, so a revision is in force once two samples have had it.
    revisions: HashMap<String, u32>,
    latest: BTreeMap<String, PodUse>,
    reported: BTreeMap<String, PodUse>,
    reported_at: Option<Instant>,
}

impl Usage {
    /// The figures of all pods, if it is time to publish them.
    pub fn news(&mut self, sample: &Sample, now: Instant) -> Option<Vec<PodUse>> {
        self.latest.retain(|uid, _| sample.pods.contains_key(uid));
        let mut is_urgent = false;
        for (uid, pod) in &sample.pods {
            let cards_answered = pod.cards.keys().all(|card| sample.used.contains_key(card));
            if cards_answered && self.revisions.get(uid) == Some(&pod.revision) {
                let found = pod_use(uid, pod, sample);
                let is_cut = pod.grants.iter().any(|(_, grant, _)| grant.booked > grant.limit);
                is_urgent |= is_cut && self.reported.get(uid) != Some(&found);
                self.latest.insert(uid.clone(), found);
            }
        }
        self.revisions = sample.pods.iter().map(|(uid, pod)| (uid.clone(), pod.revision)).collect();
        let is_time = self.reported_at.is_none_or(|then| now - then >= PERIOD);
        (is_urgent || (is_time && self.latest != self.reported)).then(|| {
            (self.reported, self.reported_at) = (self.latest.clone(), Some(now));
            self.latest.values().cloned().collect()
        })
    }
}

fn pod_use(uid: &str, pod: &PodSample, sample: &Sample) -> PodUse {
    let grants = pod.grants.iter().enumerate().map(|(at, (pool, grant, counted))| {
        // NVML knows only the pod. What no ledger explains goes to the pools that are being cut, or
        // else to the first on the card.
        let mut beside =
            pod.grants.iter().enumerate().filter(|(_, other)| other.1.uuid == grant.uuid);
        let is_first = beside.clone().next().is_some_and(|(first, _)| first == at);
        let any_cut = beside.any(|(_, other)| other.1.booked > other.1.limit);
        let bears = if any_cut { grant.booked > grant.limit } else { is_first };
        let figures = pod.cards.get(&grant.uuid).filter(|_| bears);
        let used = *counted + figures.map_or(Bytes::ZERO, |it| it.held - it.counted);
        // A pod can write any figure in its ledger.
        let most = sample.used.get(&grant.uuid).map_or(0, |card| card.0).max(grant.booked);
        let rounded = used.0.min(most).next_multiple_of(GRAIN.0);
        GrantUse {
            pool: *pool,
            uuid: grant.uuid.clone(),
            limit_bytes: grant.limit,
            used_bytes: if used.0 <= grant.limit { rounded.min(grant.limit) } else { rounded },
        }
    });
    let (namespace, name) = (pod.namespace.clone(), pod.name.clone());
    PodUse { namespace, name, uid: uid.into(), revision: pod.revision, grants: grants.collect() }
}

#[cfg(test)]
mod tests {
    use tranche_api::placement::Grant;

    use super::{super::sample::Figures, *};

    /// A pod that has booked 8 GiB. Sizes are in MiB.
    fn sample(revision: u32, limit: u64, held: u64, counted: u64) -> Sample {
        let [limit, held, counted] = [limit, held, counted].map(Bytes::mib);
        let grant = Grant { uuid: "card".into(), limit: limit.0, booked: 8 << 30 };
        let cards = [("card".into(), Figures { held, counted, ..Figures::default() })].into();
        let pod = PodSample {
            revision,
            cards,
            grants: vec![(0, grant, counted)],
            ..PodSample::default()
        };
        Sample { pods: [("uid".into(), pod)].into(), used: [("card".into(), held)].into() }
    }

    #[test]
    fn a_cut_is_reported_at_once_but_only_when_in_force_and_by_the_larger_figure() {
        let (mut usage, now) = (Usage::default(), Instant::now());
        let mut tell = |sample: Sample| {
            let pod = usage.news(&sample, now)?.pop()?;
            Some((pod.revision, pod.grants[0].used_bytes >> 20))
        };
        assert_eq!(tell(sample(0, 8192, 1000, 1000)), None);
        assert_eq!(tell(sample(0, 8192, 1000, 1000)), Some((0, 1024)));
        assert_eq!(tell(sample(0, 8192, 6000, 6000)), None);
        assert_eq!(tell(sample(1, 2048, 1000, 1000)), None);
        assert_eq!(tell(Sample { used: BTreeMap::new(), ..sample(1, 2048, 0, 0) }), None);
        assert_eq!(tell(sample(1, 2048, 6000, 0)), Some((1, 6016)));
        assert_eq!(tell(sample(1, 2048, 600, 4096)), Some((1, 4096)));
        assert_eq!(tell(sample(1, 2048, 600, u64::MAX >> 20)), Some((1, 8192)));
    }
}
