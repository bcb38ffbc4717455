//! The counters, and the rates at which each pod adds to them. Nothing here does I/O or reads a clock.
//!
//! These types are stored as JSON, and every later release must read them.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use tranche_api::WorkloadName;
use tranche_core::Bytes;

/// Seconds since 1970.
pub type Time = f64;

/// The longest time without figures that is estimated from those on both sides of it. Any longer time
/// is well past what `tranche usage` reports as a gap, so nothing is left out in silence.
const MAX_ESTIMATED: Time = 300.0;
/// How long a counter is still shown once it has stopped, so that Prometheus gets its last value.
const RETENTION: Time = 3600.0;

/// What one counter is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Account {
    pub namespace: String,
    pub workload: WorkloadName,
    pub model: String,
}

/// In byte-seconds. They never fall. A counter that is lost or dropped starts again with a new `since`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Counter {
    pub since: Time,
    pub booked: f64,
    pub used: f64,
    /// The part of `used` that was beyond what was booked.
    pub burst: f64,
    /// What was in host memory, which is no part of `used`.
    #[serde(default)]
    pub parked: f64,
    /// An estimate of its time on the card, in seconds.
    #[serde(default)]
    pub gpu_seconds: f64,
    changed_at: Time,
}

/// What the API server says of a pod.
pub struct PodBooking {
    pub uid: String,
    pub namespace: String,
    pub workload: WorkloadName,
    /// By the card's UUID.
    pub booked: BTreeMap<String, Bytes>,
    pub bound_at: Time,
    /// Set once it has ended: when its last container did.
    pub finished_at: Option<Time>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct CardRates {
    model: String,
    booked: u64,
    used: u64,
    #[serde(default)]
    parked: u64,
    /// Its part of the card's time. Nothing is assumed of the time while no agent runs.
    #[serde(skip)]
    gpu_time: f64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct PodRates {
    namespace: String,
    workload: WorkloadName,
    /// By the card's UUID.
    cards: BTreeMap<String, CardRates>,
    /// How far its booking has been counted. None once that has ended.
    booked_until: Option<Time>,
    used_until: Time,
    /// False until the API server has shown it to this agent. It may have ended while none ran.
    #[serde(skip)]
    is_confirmed: bool,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(from = "Vec<(Account, Counter)>", into = "Vec<(Account, Counter)>")]
struct Counters(BTreeMap<Account, Counter>);

impl From<Vec<(Account, Counter)>> for Counters {
    fn from(list: Vec<(Account, Counter)>) -> Self {
        Self(list.into_iter().collect())
    }
}

impl From<Counters> for Vec<(Account, Counter)> {
    fn from(counters: Counters) -> Self {
        counters.0.into_iter().collect()
    }
}

impl Counters {
    fn of(&mut self, pod: &PodRates, card: &CardRates, now: Time) -> &mut Counter {
        let account = Account {
            namespace: pod.namespace.clone(),
            workload: pod.workload.clone(),
            model: card.model.clone(),
        };
        let counter = self.0.entry(account).or_insert_with(|| Counter {
            since: now,
            ..Counter::default()
        });
        counter.changed_at = now;
        counter
    }

    fn add_booked(&mut self, pod: &mut PodRates, until: Time, now: Time) {
        let Some(from) = pod.booked_until else {
            return;
        };
        let seconds = (until - from).max(0.0);
        for card in pod.cards.values() {
            self.of(pod, card, now).booked += card.booked as f64 * seconds;
        }
        pod.booked_until = Some(from + seconds);
    }

    fn add_used(&mut self, pod: &mut PodRates, now: Time) {
        let seconds = (now - pod.used_until).max(0.0);
        for card in pod
            .cards
            .values()
            .filter(|card| card.used > 0 || card.parked > 0)
        {
            let counter = self.of(pod, card, now);
            counter.used += card.used as f64 * seconds;
            counter.burst += card.used.saturating_sub(card.booked) as f64 * seconds;
            counter.gpu_seconds += card.gpu_time * seconds;
            counter.parked += card.parked as f64 * seconds;
        }
        pod.used_until += seconds;
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Meter {
    counters: Counters,
    /// By UID.
    pods: HashMap<String, PodRates>,
    /// When the counters were last brought up to date.
    updated_at: Option<Time>,
    /// That time as the earlier agent left it, until the API server has listed the node's pods.
    #[serde(skip)]
    interrupted_at: Option<Time>,
    /// When this agent last had the driver's figures.
    #[serde(skip)]
    measured_at: Option<Time>,
}

impl Meter {
    /// Continues from what an earlier agent stored.
    pub fn resumed(self) -> Self {
        Self {
            interrupted_at: self.updated_at,
            ..self
        }
    }

    pub fn counters(&self) -> Vec<(Account, Counter)> {
        self.counters.clone().into()
    }

    /// Whether no counter is rising.
    pub fn is_idle(&self) -> bool {
        self.pods.is_empty()
    }

    /// Takes in a pod as the API server now has it. Says whether any rate has changed.
    pub fn apply(
        &mut self,
        booking: PodBooking,
        model_of: impl Fn(&str) -> String,
        now: Time,
    ) -> bool {
        let is_known = self.pods.contains_key(&booking.uid);
        // A pod that the earlier agent never saw counts from when it was bound.
        let start = self
            .interrupted_at
            .map_or(now, |at| at.max(booking.bound_at).min(now));
        if !is_known && booking.finished_at.is_some_and(|end| end.min(now) <= start) {
            return false;
        }
        let pod = self.pods.entry(booking.uid).or_insert_with(|| PodRates {
            namespace: booking.namespace,
            workload: booking.workload,
            cards: BTreeMap::new(),
            booked_until: Some(start),
            used_until: now,
            is_confirmed: false,
        });
        let until = match booking.finished_at {
            Some(end) if !pod.is_confirmed => end.min(now),
            _ => now,
        };
        if is_known {
            self.counters.add_booked(pod, until, now);
        }
        let mut has_changed = booking.finished_at.is_some();
        for (uuid, Bytes(booked)) in booking.booked {
            let card = pod.card(&uuid, &model_of);
            has_changed |= std::mem::replace(&mut card.booked, booked) != booked;
        }
        self.counters.add_booked(pod, until, now);
        pod.is_confirmed = true;
        if booking.finished_at.is_some() {
            pod.booked_until = None;
        }
        has_changed
    }

    pub fn delete(&mut self, uid: &str, now: Time) {
        if let Some(pod) = self.pods.get_mut(uid) {
            self.counters.add_booked(pod, now, now);
            pod.booked_until = None;
        }
    }

    /// Notes that every pod of the node has been applied. Any other was deleted while no agent ran.
    /// If that was a short time, it is taken to have gone halfway through.
    pub fn finish_listing(&mut self, now: Time) {
        self.interrupted_at = None;
        for pod in self.pods.values_mut() {
            if !pod.is_confirmed {
                if let Some(from) = pod.booked_until.filter(|from| now - from <= MAX_ESTIMATED) {
                    self.counters.add_booked(pod, from.midpoint(now), now);
                }
                pod.booked_until = None;
            }
        }
    }

    /// Takes in what the driver says that each pod holds, by the pod's UID and then the card's UUID.
    pub fn measure(
        &mut self,
        held: impl Fn(&str) -> BTreeMap<String, Bytes>,
        model_of: impl Fn(&str) -> String,
        now: Time,
    ) {
        let is_continuous = self.is_measuring(now);
        for (uid, pod) in &mut self.pods {
            let held = held(uid);
            if !is_continuous {
                let is_short = now - pod.used_until <= MAX_ESTIMATED;
                for (uuid, card) in &mut pod.cards {
                    let after = held.get(uuid).filter(|_| is_short);
                    card.used = card.used.min(after.map_or(0, |bytes| bytes.0));
                    card.parked = if is_short { card.parked } else { 0 };
                    card.gpu_time = 0.0;
                }
            }
            self.counters.add_used(pod, now);
            for card in pod.cards.values_mut() {
                card.used = 0;
            }
            for (uuid, Bytes(used)) in held {
                pod.card(&uuid, &model_of).used = used;
            }
        }
        self.measured_at = Some(now);
        self.pods.retain(|_, pod| {
            pod.booked_until.is_some() || pod.cards.values().any(|card| card.used > 0)
        });
    }

    /// Takes in what each pod has parked from each card. It must follow [`Self::measure`].
    pub fn set_parked(&mut self, parked: impl Fn(&str, &str) -> Bytes) {
        for (uid, pod) in &mut self.pods {
            for (uuid, card) in &mut pod.cards {
                card.parked = parked(uid, uuid).0;
            }
        }
    }

    /// The same for each pod's part of each card's time.
    pub fn set_gpu_time(&mut self, part: impl Fn(&str, &str) -> f64) {
        for (uid, pod) in &mut self.pods {
            for (uuid, card) in &mut pod.cards {
                card.gpu_time = part(uid, uuid);
            }
        }
    }

    /// Brings the counters up to the present.
    pub fn update(&mut self, now: Time) {
        let is_measuring = self.is_measuring(now);
        for pod in self.pods.values_mut() {
            if pod.is_confirmed {
                self.counters.add_booked(pod, now, now);
            }
            if is_measuring {
                self.counters.add_used(pod, now);
            }
        }
        self.counters
            .0
            .retain(|_, counter| now - counter.changed_at < RETENTION);
        self.updated_at = self.interrupted_at.or(Some(now));
    }

    fn is_measuring(&self, now: Time) -> bool {
        self.measured_at.is_some_and(|at| now - at <= MAX_ESTIMATED)
    }
}

impl PodRates {
    fn card(&mut self, uuid: &str, model_of: impl Fn(&str) -> String) -> &mut CardRates {
        self.cards.entry(uuid.into()).or_insert_with(|| CardRates {
            model: model_of(uuid),
            booked: 0,
            used: 0,
            parked: 0,
            gpu_time: 0.0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(_: &str) -> String {
        "M".into()
    }

    /// All pods are of one workload.
    fn booking(uid: &str, bytes: u64, bound_at: Time, finished_at: Option<Time>) -> PodBooking {
        PodBooking {
            uid: uid.into(),
            namespace: "n".into(),
            workload: WorkloadName {
                kind: "Job".into(),
                name: "j".into(),
            },
            booked: [("card".into(), Bytes(bytes))].into(),
            bound_at,
            finished_at,
        }
    }

    fn measure(meter: &mut Meter, bytes: u64, now: Time) {
        meter.measure(|_| [("card".into(), Bytes(bytes))].into(), model, now);
    }

    /// Booked, used and burst.
    fn totals(meter: &mut Meter, now: Time) -> [f64; 3] {
        meter.update(now);
        let (_, counter) = meter.counters().pop().unwrap();
        [counter.booked, counter.used, counter.burst]
    }

    /// The pod `p` has booked 10 bytes and used 4 for 100 s, and then the agent has restarted.
    fn restarted() -> Meter {
        let mut meter = Meter::default();
        meter.apply(booking("p", 10, 0.0, None), model, 0.0);
        measure(&mut meter, 4, 0.0);
        meter.update(100.0);
        let stored = serde_json::to_string(&meter).unwrap();
        serde_json::from_str::<Meter>(&stored).unwrap().resumed()
    }

    #[test]
    fn a_pod_counts_through_a_resize_and_until_it_ends() {
        let mut meter = Meter::default();
        meter.apply(booking("p", 10, 0.0, None), model, 1.0);
        measure(&mut meter, 12, 2.0);
        meter.apply(booking("p", 20, 0.0, None), model, 4.0);
        measure(&mut meter, 5, 4.0);
        assert_eq!(totals(&mut meter, 5.0), [50.0, 29.0, 0.0]);
        measure(&mut meter, 23, 5.0);
        for now in [6.0, 7.0] {
            meter.apply(booking("p", 20, 0.0, Some(5.0)), model, now);
        }
        measure(&mut meter, 0, 7.0);
        meter.apply(booking("p", 20, 0.0, Some(5.0)), model, 8.0);
        assert_eq!(totals(&mut meter, 99.0), [70.0, 75.0, 6.0]);
        assert!(meter.is_idle());
        meter.update(7.0 + RETENTION);
        assert!(meter.counters().is_empty());
    }

    #[test]
    fn a_restart_loses_no_booking_and_estimates_use_only_over_a_short_time() {
        for (back, used) in [(120.0, 460.0), (1000.0, 400.0)] {
            let mut meter = restarted();
            assert_eq!(totals(&mut meter, back), [1000.0, 400.0, 0.0]);
            meter.apply(booking("p", 10, 0.0, None), model, back);
            meter.finish_listing(back);
            measure(&mut meter, 3, back);
            assert_eq!(totals(&mut meter, back), [10.0 * back, used, 0.0]);
        }
    }

    #[test]
    fn what_happened_while_no_agent_ran_is_counted_from_the_pods_own_times() {
        for (listed, booked) in [
            (vec![], 1100.0),
            (vec![booking("p", 10, 0.0, Some(105.0))], 1050.0),
            (vec![booking("new", 1, 115.0, None)], 1105.0),
            (vec![booking("short", 1, 102.0, Some(104.0))], 1102.0),
            (vec![booking("counted", 1, 50.0, Some(60.0))], 1100.0),
        ] {
            let mut meter = restarted();
            for pod in listed {
                meter.apply(pod, model, 120.0);
            }
            meter.finish_listing(120.0);
            assert_eq!(totals(&mut meter, 120.0)[0], booked);
        }
    }
}
