//! What each pod uses, for the `GpuNode`. The operator gives a cut's memory to others on this word.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use tranche_api::{GrantUse, PodUse, PodWithoutShare, RefusedRequest};
use tranche_core::Bytes;

use super::{judge::GRAIN, pod_sample::PodSample, sample::Sample};

/// The least time between reports. It is shorter for a new pod, peak or first refusal, and nothing for
/// a resize or a cut that waits.
const PERIOD: Duration = Duration::from_secs(15);
const SOON: Duration = Duration::from_secs(3);
/// A pod can write any figure in its ledger, and the API server takes only some.
const MOST: u64 = 1 << 50;

#[derive(Clone, Default, PartialEq)]
pub struct Uses {
    pub pods: Vec<PodUse>,
    pub pods_without_share: Vec<PodWithoutShare>,
    /// What is booked and what is used of each card.
    pub cards: BTreeMap<String, (u64, u64)>,
}

#[derive(Default)]
pub struct Usage {
    /// Of each pod in the last sample. A process goes by an old limit for less than one period of
    /// the audit, so a revision is in force once two samples have had it.
    revisions: HashMap<String, u32>,
    pods: BTreeMap<String, PodUse>,
    without_share: Vec<PodWithoutShare>,
    cards: BTreeMap<String, (u64, u64)>,
    /// How long after the last report the next is due, if anything has changed.
    due_after: Option<Duration>,
    reported_at: Option<Instant>,
}

impl Usage {
    pub fn note(&mut self, sample: &Sample, without_share: Vec<PodWithoutShare>) {
        let mut changed =
            |wait: Duration| self.due_after = Some(self.due_after.unwrap_or(PERIOD).min(wait));
        let before = std::mem::replace(&mut self.without_share, without_share);
        if before != self.without_share {
            let apart_from_size = |pod: &PodWithoutShare| PodWithoutShare {
                used_bytes: 0,
                ..pod.clone()
            };
            let only_sizes = before
                .iter()
                .map(apart_from_size)
                .eq(self.without_share.iter().map(apart_from_size));
            changed(if only_sizes { PERIOD } else { SOON });
        }
        let count = self.pods.len();
        self.pods.retain(|uid, _| sample.pods.contains_key(uid));
        if self.pods.len() < count {
            changed(SOON);
        }
        for (uid, pod) in &sample.pods {
            let cards_answered = pod.cards.keys().all(|card| sample.used.contains_key(card));
            if !cards_answered || self.revisions.get(uid) != Some(&pod.revision) {
                continue;
            }
            let before = self.pods.get(uid);
            let found = pod_use(uid, pod, sample, before);
            if before != Some(&found) {
                let gist = |it: &PodUse| {
                    it.grants
                        .iter()
                        .map(|it| (it.limit_bytes, it.peak_bytes, it.refusals > 0))
                        .collect::<Vec<_>>()
                };
                let is_resized = before.map_or(0, |old| old.revision) != found.revision;
                let is_cut = pod
                    .grants
                    .iter()
                    .any(|(_, grant, _)| grant.booked > grant.limit);
                changed(if is_resized || is_cut {
                    Duration::ZERO
                } else if before.map(gist) != Some(gist(&found)) {
                    SOON
                } else {
                    PERIOD
                });
                self.pods.insert(uid.clone(), found);
            }
        }
        let figures = |(card, used): (&String, &Bytes)| {
            (
                card.clone(),
                (
                    sample.booked(card).0,
                    (used.0 + GRAIN.0 / 2) / GRAIN.0 * GRAIN.0,
                ),
            )
        };
        if std::mem::replace(&mut self.cards, sample.used.iter().map(figures).collect())
            != self.cards
        {
            changed(PERIOD);
        }
        self.revisions = sample
            .pods
            .iter()
            .map(|(uid, pod)| (uid.clone(), pod.revision))
            .collect();
    }

    pub fn pods(&self) -> Vec<PodUse> {
        self.pods.values().cloned().collect()
    }

    /// All the figures, if it is time to publish them.
    pub fn news(&mut self, now: Instant) -> Option<Uses> {
        self.due_after
            .take_if(|wait| self.reported_at.is_none_or(|then| now - then >= *wait))?;
        self.reported_at = Some(now);
        Some(Uses {
            pods: self.pods(),
            pods_without_share: self.without_share.clone(),
            cards: self.cards.clone(),
        })
    }
}

fn pod_use(uid: &str, pod: &PodSample, sample: &Sample, before: Option<&PodUse>) -> PodUse {
    let grants = pod
        .grants
        .iter()
        .enumerate()
        .map(|(at, (pool, grant, column))| {
            // NVML knows only the pod. What no ledger explains goes to the pools that are being cut, or
            // else to the first on the card.
            let mut beside = pod
                .grants
                .iter()
                .enumerate()
                .filter(|(_, other)| other.1.uuid == grant.uuid);
            let is_first = beside.clone().next().is_some_and(|(first, _)| first == at);
            let any_cut = beside.any(|(_, other)| other.1.booked > other.1.limit);
            let bears = if any_cut {
                grant.booked > grant.limit
            } else {
                is_first
            };
            let figures = pod.cards.get(&grant.uuid).filter(|_| bears);
            let used = Bytes(column.held) + figures.map_or(Bytes::ZERO, |it| it.held - it.counted);
            let most = sample
                .used
                .get(&grant.uuid)
                .map_or(0, |card| card.0)
                .max(grant.booked);
            let rounded = used.0.min(most).next_multiple_of(GRAIN.0);
            let used_bytes = if used.0 <= grant.limit {
                rounded.min(grant.limit)
            } else {
                rounded
            };
            let mut earlier = before.iter().flat_map(|pod| &pod.grants);
            let earlier = earlier.find(|it| it.pool == *pool && it.uuid == grant.uuid);
            let (asked_bytes, held_bytes) =
                (column.last_asked.min(MOST), column.last_held.min(MOST));
            GrantUse {
                pool: *pool,
                uuid: grant.uuid.clone(),
                limit_bytes: grant.limit,
                used_bytes,
                peak_bytes: column
                    .peak
                    .min(MOST)
                    .max(used_bytes)
                    .max(earlier.map_or(0, |it| it.peak_bytes)),
                // The guard takes a count back if the allocator then makes room.
                refusals: column
                    .refusals
                    .min(MOST)
                    .max(earlier.map_or(0, |it| it.refusals)),
                last_refusal: (column.refusals > 0).then_some(RefusedRequest {
                    asked_bytes,
                    held_bytes,
                }),
            }
        });
    let (namespace, name) = (pod.namespace.clone(), pod.name.clone());
    PodUse {
        namespace,
        name,
        uid: uid.into(),
        revision: pod.revision,
        grants: grants.collect(),
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::placement::Grant;
    use tranche_ledger::reader::GpuUsage;

    use super::{super::pod_sample::Figures, *};

    /// A pod that has booked 8 GiB. Sizes are in MiB.
    fn sample(revision: u32, limit: u64, held: u64, counted: u64) -> Sample {
        let [limit, held, counted] = [limit, held, counted].map(Bytes::mib);
        let grant = Grant {
            uuid: "card".into(),
            limit: limit.0,
            booked: 8 << 30,
        };
        let cards = [(
            "card".into(),
            Figures {
                held,
                counted,
                ..Figures::default()
            },
        )]
        .into();
        let pod = PodSample {
            revision,
            cards,
            grants: vec![(
                0,
                grant,
                GpuUsage {
                    held: counted.0,
                    ..GpuUsage::default()
                },
            )],
            ..PodSample::default()
        };
        Sample {
            pods: [("uid".into(), pod)].into(),
            used: [("card".into(), held)].into(),
            ..Sample::default()
        }
    }

    #[test]
    fn a_raise_is_reported_as_soon_as_it_is_in_force() {
        let (mut usage, now) = (Usage::default(), Instant::now());
        let revisions = [0, 0, 1, 1].map(|revision| {
            usage.note(&sample(revision, 8192, 1000, 1000), Vec::new());
            Some(usage.news(now)?.pods.pop()?.revision)
        });
        assert_eq!(revisions, [None, None, None, Some(1)]);
    }

    #[test]
    fn a_cut_is_reported_at_once_but_only_when_in_force_and_by_the_larger_figure() {
        let (mut usage, now) = (Usage::default(), Instant::now());
        let mut tell = |sample: Sample| {
            usage.note(&sample, Vec::new());
            let pod = usage.news(now)?.pods.pop()?;
            Some((pod.revision, pod.grants[0].used_bytes >> 20))
        };
        assert_eq!(tell(sample(0, 8192, 1000, 1000)), None);
        assert_eq!(tell(sample(0, 8192, 1000, 1000)), None);
        assert_eq!(tell(sample(0, 8192, 6000, 6000)), None);
        assert_eq!(tell(sample(1, 2048, 1000, 1000)), None);
        assert_eq!(
            tell(Sample {
                used: BTreeMap::new(),
                ..sample(1, 2048, 0, 0)
            }),
            None
        );
        assert_eq!(tell(sample(1, 2048, 6000, 0)), Some((1, 6016)));
        assert_eq!(tell(sample(1, 2048, 600, 4096)), Some((1, 4096)));
        assert_eq!(tell(sample(1, 2048, 600, u64::MAX >> 20)), Some((1, 8192)));
    }
}
