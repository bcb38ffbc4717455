//! Whether each pod's limit is in force.
//!
//! NVML's figures and the ledgers are not read at one instant, and a dying process leaves its ledger
//! before it leaves the card, so nothing is concluded from one sample.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use tranche_api::{names::GPU_MEMORY, reasons::LimitReason};
use tranche_core::Bytes;
use tranche_runtime::ObjectRef;

use super::limit_status::{EVICT_AFTER, Finding, LimitStatus};
use crate::monitor::{GRANULARITY, PodMemory, PodSample, PoolFiles, Sample};

/// How long a pod must be over its booking, in every sample, to be reported.
const REPORT_AFTER: Duration = Duration::from_millis(300);
/// How long NVML must show more than the ledgers do.
const UNCOUNTED_AFTER: Duration = Duration::from_secs(3);

/// How far NVML's figure may pass the guard's in an honest pod. Each context takes some memory that
/// no request shows, and how much depends on the card.
fn tolerance(memory: &PodMemory) -> Bytes {
    let tenth_of_booking = Bytes(memory.allowed().0 / 10);
    GRANULARITY
        .times(memory.processes)
        .min(tenth_of_booking)
        .max(GRANULARITY)
}

/// Something that has been wrong with a pod in every sample for a while.
struct Violation<'a> {
    card: &'a str,
    memory: &'a PodMemory,
    duration: Duration,
}

/// Times one kind of violation.
#[derive(Default)]
struct Timer {
    since: Option<Instant>,
}

impl Timer {
    fn check<'a>(
        &mut self,
        pod: &'a PodSample,
        now: Instant,
        is_violated: fn(&PodMemory) -> bool,
    ) -> Option<Violation<'a>> {
        let Some((card, memory)) = pod.cards.iter().find(|(_, memory)| is_violated(memory)) else {
            self.since = None;
            return None;
        };
        Some(Violation {
            card,
            memory,
            duration: now - *self.since.get_or_insert(now),
        })
    }
}

#[derive(Default)]
struct PodTimers {
    over_booking: Timer,
    past_tolerance: Timer,
    uncounted: Timer,
}

#[derive(Default)]
pub struct Evaluator {
    /// By the pod's UID.
    timers: HashMap<String, PodTimers>,
}

impl Evaluator {
    /// A pod is judged by its own figures alone.
    pub fn evaluate(&mut self, sample: &Sample, now: Instant) -> Vec<LimitStatus> {
        self.timers.retain(|uid, _| sample.pods.contains_key(uid));
        let mut statuses = Vec::new();
        for (uid, pod) in &sample.pods {
            let reason_if_in_force = if pod.has_driver_limit {
                LimitReason::GuardAndDriver
            } else {
                LimitReason::Guard
            };
            let timers = self.timers.entry(uid.clone()).or_default();
            if let Some(status) = timers.evaluate(uid, pod, reason_if_in_force, now) {
                statuses.push(status);
            }
        }
        statuses
    }
}

impl PodTimers {
    /// There is nothing to say of a pod that has not started.
    fn evaluate(
        &mut self,
        uid: &str,
        pod: &PodSample,
        reason_if_in_force: LimitReason,
        now: Instant,
    ) -> Option<LimitStatus> {
        let over_booking = self
            .over_booking
            .check(pod, now, |memory| memory.held > memory.allowed());
        let past_tolerance = self.past_tolerance.check(pod, now, |memory| {
            memory.held > memory.allowed() + tolerance(memory)
        });
        let uncounted = self.uncounted.check(pod, now, |memory| {
            memory.held > memory.counted + tolerance(memory)
        });

        let (reason, message) = if let Some(over) = &over_booking
            && over.duration >= REPORT_AFTER
        {
            let worst = past_tolerance.as_ref().unwrap_or(over);
            (LimitReason::OverLimit, describe_over_booking(worst))
        } else if let PoolFiles::Unusable(why) = &pod.files {
            (LimitReason::NoPool, why.clone())
        } else if let Some(uncounted) = &uncounted
            && uncounted.duration >= UNCOUNTED_AFTER
        {
            (LimitReason::Uncounted, describe_uncounted(uncounted))
        } else if pod.files == PoolFiles::NotMade {
            return None;
        } else {
            (reason_if_in_force, describe_limits(pod))
        };
        Some(LimitStatus {
            pod: ObjectRef {
                namespace: pod.namespace.clone(),
                name: pod.name.clone(),
                uid: uid.into(),
            },
            finding: Finding::WithShare(reason),
            message,
            is_eviction_due: past_tolerance.is_some_and(|over| over.duration >= EVICT_AFTER),
        })
    }
}

fn describe_over_booking(Violation { card, memory, .. }: &Violation) -> String {
    if memory.limit > memory.booked {
        return format!(
            "the pod holds {} MiB of {card}, but its share and its grants come to {} MiB, so some \
             program in it does not wait for a grant",
            memory.held.whole_mib(),
            memory.allowed().whole_mib()
        );
    }
    format!(
        "the pod holds {} MiB of {card}, but has booked {} MiB. Raise its {GPU_MEMORY}, or have it \
         use less",
        memory.held.whole_mib(),
        memory.booked.whole_mib()
    )
}

fn describe_uncounted(Violation { card, memory, .. }: &Violation) -> String {
    format!(
        "the pod holds {} MiB of {card}, of which the guard has counted {} MiB, so some program in \
         it is not held to the limit",
        memory.held.whole_mib(),
        memory.counted.whole_mib()
    )
}

fn describe_limits(pod: &PodSample) -> String {
    let limits: Vec<_> = pod
        .cards
        .iter()
        .map(|(card, memory)| format!("{} of {card}", memory.limit))
        .collect();
    format!("the pod is limited to {}", limits.join(" and "))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Each pod has booked 4 GiB, and is given as the MiB that it holds and that it has counted.
    pub fn sample(used: u64, pods: &[(u64, u64)]) -> Sample {
        let pods = pods.iter().enumerate().map(|(i, (held, counted))| {
            let memory = PodMemory {
                booked: Bytes::gib(4),
                limit: Bytes::gib(4),
                held: Bytes::mib(*held),
                processes: 1,
                counted: Bytes::mib(*counted),
                ..PodMemory::default()
            };
            (
                i.to_string(),
                PodSample {
                    is_live: true,
                    files: PoolFiles::Readable,
                    cards: [("card".into(), memory)].into(),
                    ..PodSample::default()
                },
            )
        });
        let used = [("card".into(), Bytes::mib(used))].into();
        Sample {
            pods: pods.collect(),
            used,
            ..Sample::default()
        }
    }

    /// Each pod's reason, and whether it is to be evicted, after samples half a second apart.
    fn after(samples: impl IntoIterator<Item = Vec<(u64, u64)>>) -> Vec<(&'static str, bool)> {
        let mut evaluator = Evaluator::default();
        let mut now = Instant::now();
        let mut last = Vec::new();
        for pods in samples {
            last = evaluator.evaluate(&sample(0, &pods), now);
            now += Duration::from_millis(500);
        }
        last.sort_by_key(|status| status.pod.uid.clone());
        last.iter()
            .map(|status| (status.finding.reason(), status.is_eviction_due))
            .collect()
    }

    #[test]
    fn a_pod_that_stays_over_is_reported_and_then_evicted_alone() {
        let pods = vec![(4161, 4000), (4096, 4096)];
        assert_eq!(after(vec![pods.clone(); 1]), [("Guard", false); 2]);
        assert_eq!(
            after(vec![pods.clone(); 2]),
            [("OverLimit", false), ("Guard", false)]
        );
        assert_eq!(
            after(vec![pods; 21]),
            [("OverLimit", true), ("Guard", false)]
        );
    }

    #[test]
    fn a_pod_within_the_tolerance_is_reported_but_never_evicted() {
        for held in [4097, 4160] {
            assert_eq!(after(vec![vec![(held, 4096)]; 99]), [("OverLimit", false)]);
        }
        let then_more = [vec![vec![(4097, 4096)]; 99], vec![vec![(8000, 4096)]; 20]].concat();
        assert_eq!(after(then_more), [("OverLimit", false)]);
    }

    #[test]
    fn the_tolerance_grows_with_the_processes_up_to_a_tenth_of_the_booking() {
        for (booked, processes, expected) in [(0, 9, 64), (4000, 3, 192), (4000, 99, 400)] {
            let memory = PodMemory {
                booked: Bytes::mib(booked),
                processes,
                ..PodMemory::default()
            };
            assert_eq!(tolerance(&memory), Bytes::mib(expected));
        }
    }

    #[test]
    fn moments_over_do_not_add_up() {
        assert_eq!(
            after((0..99).map(|i| vec![(if i % 2 == 0 { 8000 } else { 4000 }, 4000)])),
            [("Guard", false)]
        );
    }

    #[test]
    fn use_that_the_guard_missed_is_reported_but_not_evicted() {
        assert_eq!(after(vec![vec![(2000, 0)]; 99]), [("Uncounted", false)]);
    }
}
