//! What each pod uses, for the `GpuNode`. After a pod shrinks, the operator gives its memory to
//! others on this word.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tranche_api::{
    ElasticUse, PodUse, PodWithoutShare, PoolUse, RefusedRequest, reasons::ParkedReason,
};
use tranche_core::Bytes;

use crate::{
    channels::{next, publish},
    compute::TimeReport,
    monitor::{GRANULARITY, PodSample, PoolSample, Sample},
    policy::Evaluation,
};

/// A pod can write any figure in its ledger, and the API server takes only some.
const MAX_FIGURE: u64 = 1 << 50;

/// The figures that the `GpuNode` shows.
#[derive(Clone, Default, PartialEq)]
pub struct UsageReport {
    pub pods: Vec<PodUse>,
    pub pods_without_share: Vec<PodWithoutShare>,
    /// By the card's UUID.
    pub cards: BTreeMap<String, CardUsage>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct CardUsage {
    pub booked: Bytes,
    pub used: Bytes,
    pub utilization_percent: Option<u8>,
}

/// What this module publishes.
#[derive(Default)]
pub struct Usage {
    /// It changes seldom, because each change is a write to the API server.
    pub report: watch::Sender<UsageReport>,
    /// By the card's UUID. It changes at once, because the operator places pods by it.
    pub unbooked_use: watch::Sender<BTreeMap<String, Bytes>>,
    /// It is sent with every sample.
    pub pods: watch::Sender<Vec<PodUse>>,
}

impl Usage {
    pub async fn run(
        &self,
        mut evaluations: watch::Receiver<Option<Arc<Evaluation>>>,
        times: watch::Receiver<Arc<TimeReport>>,
    ) -> Infallible {
        let mut tracker = UsageTracker::default();
        loop {
            let evaluation = next(&mut evaluations).await;
            publish(&self.unbooked_use, evaluation.unbooked_use.clone());
            tracker.times = times.borrow().clone();
            tracker.observe(&evaluation.sample, evaluation.pods_without_share.clone());
            self.pods.send_replace(tracker.pods());
            if let Some(report) = tracker.take_report(Instant::now()) {
                publish(&self.report, report);
            }
        }
    }
}

/// How soon a change must be reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// Only sizes have changed.
    Routine,
    /// There is a new pod, peak or first refusal, or a pod has gone, been parked or woken.
    Soon,
    /// The operator waits for it, to finish a resize.
    Immediate,
}

impl Urgency {
    /// The least time since the last report.
    fn min_interval(self) -> Duration {
        match self {
            Self::Routine => Duration::from_secs(15),
            Self::Soon => Duration::from_secs(3),
            Self::Immediate => Duration::ZERO,
        }
    }
}

#[derive(Default)]
struct UsageTracker {
    /// Of each pod in the last sample. A process goes by an old limit for less than the time between
    /// samples, so a revision is in force once two have had it.
    revisions: HashMap<String, u32>,
    times: Arc<TimeReport>,
    pods: BTreeMap<String, PodUse>,
    without_share: Vec<PodWithoutShare>,
    cards: BTreeMap<String, CardUsage>,
    /// That of the most urgent change since the last report.
    urgency: Option<Urgency>,
    reported_at: Option<Instant>,
}

impl UsageTracker {
    fn observe(&mut self, sample: &Sample, without_share: Vec<PodWithoutShare>) {
        self.observe_without_share(without_share);
        self.observe_pods(sample);
        self.observe_cards(sample);
    }

    fn pods(&self) -> Vec<PodUse> {
        self.pods.values().cloned().collect()
    }

    /// All the figures, if it is time to publish them.
    fn take_report(&mut self, now: Instant) -> Option<UsageReport> {
        let min_interval = self.urgency?.min_interval();
        if self
            .reported_at
            .is_some_and(|then| now - then < min_interval)
        {
            return None;
        }
        self.urgency = None;
        self.reported_at = Some(now);
        Some(UsageReport {
            pods: self.pods(),
            pods_without_share: self.without_share.clone(),
            cards: self.cards.clone(),
        })
    }

    fn note_change(&mut self, urgency: Urgency) {
        self.urgency = self.urgency.max(Some(urgency));
    }

    fn observe_without_share(&mut self, pods: Vec<PodWithoutShare>) {
        if pods == self.without_share {
            return;
        }
        let apart_from_size = |pod: &PodWithoutShare| PodWithoutShare {
            used_bytes: 0,
            ..pod.clone()
        };
        let before = self.without_share.iter().map(apart_from_size);
        let only_sizes_changed = before.eq(pods.iter().map(apart_from_size));
        self.note_change(if only_sizes_changed {
            Urgency::Routine
        } else {
            Urgency::Soon
        });
        self.without_share = pods;
    }

    fn observe_pods(&mut self, sample: &Sample) {
        let count_before = self.pods.len();
        self.pods.retain(|uid, _| sample.pods.contains_key(uid));
        if self.pods.len() < count_before {
            self.note_change(Urgency::Soon);
        }
        for (uid, pod) in &sample.pods {
            let cards_answered = pod.cards.keys().all(|card| sample.used.contains_key(card));
            if !cards_answered || self.revisions.get(uid) != Some(&pod.revision) {
                continue;
            }
            let before = self.pods.get(uid);
            let mut current = pod_use(uid, pod, sample, before);
            add_gpu_time(&mut current, &self.times);
            if before != Some(&current) {
                self.note_change(urgency_of(pod, before, &current));
                self.pods.insert(uid.clone(), current);
            }
        }
        self.revisions = sample
            .pods
            .iter()
            .map(|(uid, pod)| (uid.clone(), pod.revision))
            .collect();
    }

    fn observe_cards(&mut self, sample: &Sample) {
        let mut cards = BTreeMap::new();
        for (uuid, used) in &sample.used {
            let nearest_step = (used.0 + GRANULARITY.0 / 2) / GRANULARITY.0;
            let usage = CardUsage {
                booked: sample.booked(uuid),
                used: Bytes(nearest_step * GRANULARITY.0),
                utilization_percent: self.times.0.get(uuid).map(|card| card.utilization.percent),
            };
            cards.insert(uuid.clone(), usage);
        }
        if cards != self.cards {
            self.note_change(Urgency::Routine);
            self.cards = cards;
        }
    }
}

fn urgency_of(pod: &PodSample, before: Option<&PodUse>, current: &PodUse) -> Urgency {
    let is_resized = before.map_or(0, |before| before.revision) != current.revision;
    if is_resized || pod.pools.iter().any(is_shrinking) {
        return Urgency::Immediate;
    }
    let milestones = |pod: &PodUse| -> Vec<_> {
        pod.grants
            .iter()
            .map(|pool| {
                let state = pool.elastic.as_ref().map(|elastic| elastic.state.clone());
                (pool.limit_bytes, pool.peak_bytes, pool.refusals > 0, state)
            })
            .collect()
    };
    if before.map(milestones) == Some(milestones(current)) {
        Urgency::Routine
    } else {
        Urgency::Soon
    }
}

fn is_shrinking(pool: &PoolSample) -> bool {
    pool.placed.booked > pool.placed.share()
}

fn pod_use(uid: &str, pod: &PodSample, sample: &Sample, before: Option<&PodUse>) -> PodUse {
    let earlier_pools = before.map_or(&[][..], |before| &before.grants);
    let grants = pod.pools.iter().map(|pool| {
        let earlier = earlier_pools
            .iter()
            .find(|earlier| earlier.pool == pool.number && earlier.uuid == pool.placed.uuid);
        pool_use(pool, used_bytes(pool, pod, sample), earlier)
    });
    PodUse {
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        uid: uid.into(),
        revision: pod.revision,
        grants: grants.collect(),
    }
}

/// NVML knows only the pod, so its time on a card is shown in its first pool there.
fn add_gpu_time(pod: &mut PodUse, times: &TimeReport) {
    let mut seen = BTreeSet::new();
    for pool in &mut pod.grants {
        let part = times.of_pod(&pod.uid, &pool.uuid);
        let is_first = seen.insert(pool.uuid.clone());
        pool.gpu_time_percent = part.filter(|_| is_first).map(|part| part.percent);
    }
}

/// Peaks and counts never fall, whatever becomes of the ledger.
fn pool_use(pool: &PoolSample, used_bytes: u64, earlier: Option<&PoolUse>) -> PoolUse {
    let ledger = &pool.ledger;
    let earlier_peak = earlier.map_or(0, |earlier| earlier.peak_bytes);
    let earlier_refusals = earlier.map_or(0, |earlier| earlier.refusals);
    PoolUse {
        gpu_time_percent: None,
        pool: pool.number,
        uuid: pool.placed.uuid.clone(),
        limit_bytes: pool.placed.limit,
        used_bytes,
        peak_bytes: ledger
            .peak
            .min(MAX_FIGURE)
            .max(used_bytes)
            .max(earlier_peak),
        refusals: ledger.refusals.min(MAX_FIGURE).max(earlier_refusals),
        last_refusal: (ledger.refusals > 0).then_some(RefusedRequest {
            asked_bytes: ledger.last_asked.min(MAX_FIGURE),
            held_bytes: ledger.last_held.min(MAX_FIGURE),
        }),
        elastic: pool.placed.share.map(|share_bytes| {
            let part = pool.elastic;
            let parked = part.map_or(0, |part| part.parked.0);
            ElasticUse {
                share_bytes,
                grant_bytes: part.map_or(share_bytes, |part| part.granted.0),
                parked_bytes: parked.next_multiple_of(GRANULARITY.0),
                state: part
                    .map_or(ParkedReason::Awake, |part| part.state)
                    .to_string(),
            }
        }),
    }
}

/// It is rounded up, but never past a limit that the pool is within.
fn used_bytes(pool: &PoolSample, pod: &PodSample, sample: &Sample) -> u64 {
    let placed = &pool.placed;
    let Bytes(used) = Bytes(pool.ledger.held) + uncounted_part(pool, pod);
    let used_of_card = sample.used.get(&placed.uuid).map_or(0, |bytes| bytes.0);
    let most_plausible = used_of_card.max(placed.booked);
    let rounded = used.min(most_plausible).next_multiple_of(GRANULARITY.0);
    if used <= placed.limit {
        rounded.min(placed.limit)
    } else {
        rounded
    }
}

/// NVML knows only the pod. What no ledger explains goes to the pools that are shrinking, or else to
/// the first on the card.
fn uncounted_part(pool: &PoolSample, pod: &PodSample) -> Bytes {
    let card = &pool.placed.uuid;
    let mut on_card = pod.pools.iter().filter(|other| other.placed.uuid == *card);
    let takes_it = if on_card.clone().any(is_shrinking) {
        is_shrinking(pool)
    } else {
        on_card
            .next()
            .is_some_and(|first| first.number == pool.number)
    };
    match pod.cards.get(card) {
        Some(memory) if takes_it => memory.held - memory.counted,
        _ => Bytes::ZERO,
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::placement::PlacedCard;
    use tranche_ledger::reader::GpuUsage;

    use super::*;
    use crate::monitor::PodMemory;

    /// A pod that has booked 8 GiB. Sizes are in MiB.
    fn sample(revision: u32, limit: u64, held: u64, counted: u64) -> Sample {
        let [limit, held, counted] = [limit, held, counted].map(Bytes::mib);
        let placed = PlacedCard {
            uuid: "card".into(),
            limit: limit.0,
            booked: 8 << 30,
            share: None,
        };
        let cards = [(
            "card".into(),
            PodMemory {
                held,
                counted,
                ..PodMemory::default()
            },
        )]
        .into();
        let pod = PodSample {
            revision,
            cards,
            pools: vec![PoolSample {
                elastic: None,
                number: 0,
                placed,
                ledger: GpuUsage {
                    held: counted.0,
                    ..GpuUsage::default()
                },
            }],
            ..PodSample::default()
        };
        Sample {
            pods: [("uid".into(), pod)].into(),
            used: [("card".into(), held)].into(),
            ..Sample::default()
        }
    }

    #[test]
    fn growth_is_reported_as_soon_as_it_is_in_force() {
        let mut usage = UsageTracker::default();
        let now = Instant::now();
        let revisions = [0, 0, 1, 1].map(|revision| {
            usage.observe(&sample(revision, 8192, 1000, 1000), Vec::new());
            Some(usage.take_report(now)?.pods.pop()?.revision)
        });
        assert_eq!(revisions, [None, None, None, Some(1)]);
    }

    #[test]
    fn a_shrink_is_reported_at_once_but_only_when_in_force_and_by_the_larger_figure() {
        let mut usage = UsageTracker::default();
        let now = Instant::now();
        let mut report = |sample: Sample| {
            usage.observe(&sample, Vec::new());
            let pod = usage.take_report(now)?.pods.pop()?;
            Some((pod.revision, pod.grants[0].used_bytes >> 20))
        };
        assert_eq!(report(sample(0, 8192, 1000, 1000)), None);
        assert_eq!(report(sample(0, 8192, 1000, 1000)), None);
        assert_eq!(report(sample(0, 8192, 6000, 6000)), None);
        assert_eq!(report(sample(1, 2048, 1000, 1000)), None);
        assert_eq!(
            report(Sample {
                used: BTreeMap::new(),
                ..sample(1, 2048, 0, 0)
            }),
            None
        );
        assert_eq!(report(sample(1, 2048, 6000, 0)), Some((1, 6016)));
        assert_eq!(report(sample(1, 2048, 600, 4096)), Some((1, 4096)));
        assert_eq!(
            report(sample(1, 2048, 600, u64::MAX >> 20)),
            Some((1, 8192))
        );
    }
}
