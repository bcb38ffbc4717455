//! What samples mean. NVML's figures and the ledgers are not read at one instant, and a dying process
//! leaves its ledger before it leaves the card, so nothing is concluded from one sample.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

use tranche_core::Bytes;
use tranche_runtime::ObjectRef;

use super::{
    pace::Doubt,
    pod_sample::{Figures, Files, PodSample},
    sample::Sample,
    verdict::{Finding, Verdict},
};

/// How long a pod must be over its booking, in every sample, to be reported and to be evicted.
const REPORT_AFTER: Duration = Duration::from_millis(300);
pub const EVICT_AFTER: Duration = Duration::from_secs(10);
/// How long NVML must show more than the ledgers do.
const UNCOUNTED_AFTER: Duration = Duration::from_secs(3);
/// Less than this is noise: an idle card, or a context that is being made.
pub const GRAIN: Bytes = Bytes::mib(64);
/// Unbooked use is the least of this many samples, and is kept this long after it falls.
const STEADY_SAMPLES: usize = 4;
const LINGER: Duration = Duration::from_secs(5);

/// How far NVML's figure may pass the guard's in an honest pod. Each context takes some memory that
/// no request shows, and how much depends on the card.
fn tolerance(figures: &Figures) -> Bytes {
    GRAIN
        .times(figures.processes)
        .min(Bytes(figures.booked.0 / 10))
        .max(GRAIN)
}

/// Whether a fault is still being timed. One that has been reported for good is not.
pub fn is_recent(since: Option<Instant>, time: Duration) -> bool {
    since.is_some_and(|then| then.elapsed() < 2 * time)
}

#[derive(Default)]
struct Since {
    over: Option<Instant>,
    past_tolerance: Option<Instant>,
    uncounted: Option<Instant>,
}

#[derive(Default)]
struct Unbooked {
    recent: VecDeque<Bytes>,
    /// What is reported, and when it was last borne out.
    reported: Option<(Bytes, Instant)>,
}

#[derive(Default)]
pub struct Judge {
    pods: HashMap<String, Since>,
    cards: HashMap<String, Unbooked>,
}

impl Judge {
    /// A pod is judged by its own figures alone.
    pub fn verdicts(&mut self, sample: &Sample, now: Instant) -> Vec<Verdict> {
        self.pods.retain(|uid, _| sample.pods.contains_key(uid));
        let judge = |(uid, pod): (&String, &PodSample)| {
            let since = self.pods.entry(uid.clone()).or_default();
            let lasting = |since: &mut Option<Instant>, fault: fn(&Figures) -> bool| {
                let found = pod.cards.iter().find(|(_, figures)| fault(figures));
                *since = found.map(|_| since.unwrap_or(now));
                found.zip(since.map(|since| now - since))
            };
            let over = lasting(&mut since.over, |figures| figures.held > figures.booked);
            let past_tolerance = lasting(&mut since.past_tolerance, |figures| {
                figures.held > figures.booked + tolerance(figures)
            });
            let uncounted = lasting(&mut since.uncounted, |figures| {
                figures.held > figures.counted + tolerance(figures)
            });
            let mib = Bytes::whole_mib;
            let (finding, message) = match (over, uncounted, &pod.files) {
                (Some((found, time)), ..) if time >= REPORT_AFTER => {
                    let (card, figures) = past_tolerance.map_or(found, |(worst, _)| worst);
                    let (held, booked) = (mib(figures.held), mib(figures.booked));
                    let message =
                        format!("it holds {held} MiB of {card}, and has booked {booked} MiB");
                    (Finding::OverLimit, message)
                }
                (.., Files::Unusable(why)) => (Finding::NoPool, why.clone()),
                (_, Some(((card, figures), time)), _) if time >= UNCOUNTED_AFTER => {
                    let (held, counted) = (mib(figures.held), mib(figures.counted));
                    let message = format!(
                        "it holds {held} MiB of {card}, of which the guard has counted {counted} MiB"
                    );
                    (Finding::Uncounted, message)
                }
                (.., Files::NotMade) => return None,
                _ => {
                    let limits = pod
                        .cards
                        .iter()
                        .map(|(card, it)| format!("{} of {card}", it.limit));
                    let limits = limits.collect::<Vec<_>>().join(" and ");
                    let finding = if pod.driver_limited {
                        Finding::GuardAndDriver
                    } else {
                        Finding::Guard
                    };
                    (finding, format!("it is limited to {limits}"))
                }
            };
            let evict = past_tolerance.is_some_and(|(_, time)| time >= EVICT_AFTER);
            let (namespace, name) = (pod.namespace.clone(), pod.name.clone());
            Some(Verdict {
                pod: ObjectRef {
                    namespace,
                    name,
                    uid: uid.clone(),
                },
                finding,
                message,
                evict,
            })
        };
        sample.pods.iter().filter_map(judge).collect()
    }

    /// What the samples so far leave open.
    pub fn doubt(&self) -> Doubt {
        let doubt = |since: &Since| {
            if is_recent(since.over, EVICT_AFTER) || is_recent(since.past_tolerance, EVICT_AFTER) {
                Doubt::Grave
            } else if is_recent(since.uncounted, UNCOUNTED_AFTER) {
                Doubt::Some
            } else {
                Doubt::None
            }
        };
        self.pods.values().map(doubt).max().unwrap_or(Doubt::None)
    }

    /// For each card, what is in use beyond every pod's booking.
    pub fn unbooked_use(&mut self, sample: &Sample, now: Instant) -> BTreeMap<String, Bytes> {
        for (uuid, used) in &sample.used {
            // A ledger also knows of what NVML gives to no process: exported and managed memory.
            let pods = sample.pods.values().filter(|pod| pod.is_live);
            let pods = pods.filter_map(|pod| pod.cards.get(uuid));
            let explained: Bytes = pods.map(|it| it.held.max(it.counted).min(it.booked)).sum();
            let card = self.cards.entry(uuid.clone()).or_default();
            card.recent.push_front(*used - explained);
            card.recent.truncate(STEADY_SAMPLES);
            let steady = card.recent.iter().min().filter(|least| **least >= GRAIN);
            let steady = Bytes(steady.map_or(0, |least| least.0.next_multiple_of(GRAIN.0)));
            if card
                .reported
                .is_none_or(|(reported, then)| steady >= reported || now - then >= LINGER)
            {
                card.reported = Some((steady, now));
            }
        }
        self.cards
            .iter()
            .filter_map(|(uuid, card)| Some((uuid.clone(), card.reported?.0)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pod has booked 4 GiB, and is given as the MiB that it holds and that it has counted.
    fn sample(used: u64, pods: &[(u64, u64)]) -> Sample {
        let pods = pods.iter().enumerate().map(|(i, (held, counted))| {
            let figures = Figures {
                booked: Bytes::gib(4),
                limit: Bytes::gib(4),
                held: Bytes::mib(*held),
                processes: 1,
                counted: Bytes::mib(*counted),
            };
            (
                i.to_string(),
                PodSample {
                    is_live: true,
                    files: Files::Sound,
                    cards: [("card".into(), figures)].into(),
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

    /// The verdicts on each pod after samples that are half a second apart.
    fn after(samples: impl IntoIterator<Item = Vec<(u64, u64)>>) -> Vec<(&'static str, bool)> {
        let (mut judge, start) = (Judge::default(), Instant::now());
        let each = samples.into_iter().zip(0..).map(|(pods, i)| {
            judge.verdicts(&sample(0, &pods), start + i * Duration::from_millis(500))
        });
        let mut last = each.last().unwrap();
        last.sort_by_key(|verdict| verdict.pod.uid.clone());
        last.iter()
            .map(|verdict| (verdict.finding.reason(), verdict.evict))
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
            let figures = Figures {
                booked: Bytes::mib(booked),
                processes,
                ..Figures::default()
            };
            assert_eq!(tolerance(&figures), Bytes::mib(expected));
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

    #[test]
    fn what_a_deleted_pod_still_holds_is_unbooked() {
        let mut sample = sample(2048, &[(2048, 2048)]);
        sample.pods.get_mut("0").unwrap().is_live = false;
        assert_eq!(
            Judge::default().unbooked_use(&sample, Instant::now())["card"],
            Bytes::gib(2)
        );
    }

    #[test]
    fn unbooked_use_is_what_no_booking_explains() {
        let unbooked = |used, pods: &[_]| {
            Judge::default().unbooked_use(&sample(used, pods), Instant::now())["card"].whole_mib()
        };
        assert_eq!(unbooked(5, &[]), 0);
        assert_eq!(unbooked(4096, &[(518, 4096)]), 0);
        assert_eq!(unbooked(3000, &[(2000, 2000)]), 1024);
        assert_eq!(unbooked(6144, &[(6144, u64::MAX >> 20)]), 2048);
    }
}
