//! Feeds the meter, and keeps it on the node's disk.
//!
//! A scrape gets only what has been stored, so no counter falls when the agent is killed.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tranche_api::{WorkloadName, has_ended, placement::Placement, pod_condition};
use tranche_core::Bytes;
use tranche_runtime::{Change, ObjectRef};

use super::meter::{Account, Counter, Meter, PodBooking, Time};
use crate::{
    blocking::unblock,
    channels::next,
    compute::TimeReport,
    host::pool_files,
    inventory::Inventory,
    monitor::{Sample, TimedSample},
    state_dir::layout::{USAGE_CHECKPOINT, version_of},
};

const VERSION: u32 = 1;
/// Anyone may scrape, so a scrape that comes sooner than this after a write gets what was written.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(500);
/// How often the counters are stored while pods run, no booking changes and nobody scrapes.
const MAX_WRITE_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Deserialize, Serialize)]
struct File<M> {
    version: u32,
    #[serde(flatten)]
    meter: M,
}

/// What a scrape shows.
pub struct Reading {
    pub counters: Arc<[(Account, Counter)]>,
    /// The time since the driver last gave figures for every card that has a booking.
    pub age: Option<Duration>,
}

struct State {
    meter: Meter,
    has_unsaved_booking: bool,
    measured_at: Option<Instant>,
}

#[derive(Default)]
struct Saved {
    at: Option<Instant>,
    counters: Arc<[(Account, Counter)]>,
    has_failed: bool,
}

pub struct SharedMeter {
    /// None if a later release wrote the file, which is then left for that release.
    path: Option<PathBuf>,
    inventory: watch::Receiver<Arc<Inventory>>,
    /// Time is counted from here by the monotonic clock, so that setting the node's clock adds none.
    started: (Instant, Time),
    state: Mutex<State>,
    /// It is held while the file is written, and `state` is not.
    saved: Mutex<Saved>,
}

impl SharedMeter {
    /// If the file in `state_dir` is missing or damaged, new counters start at zero.
    pub fn open(state_dir: PathBuf, inventory: watch::Receiver<Arc<Inventory>>) -> Self {
        let path = state_dir.join(USAGE_CHECKPOINT);
        let contents = fs::read(&path).unwrap_or_default();
        let is_of_later_version = version_of(&contents) > Some(VERSION.into());
        Self {
            path: (!is_of_later_version).then_some(path),
            inventory,
            started: (Instant::now(), seconds(Timestamp::now())),
            state: Mutex::new(State {
                meter: parse(&contents).unwrap_or_default().resumed(),
                has_unsaved_booking: false,
                measured_at: None,
            }),
            saved: Mutex::default(),
        }
    }

    pub fn pod_changed(&self, change: &Change<Pod>) {
        let now = self.now();
        let mut state = self.state.lock();
        let has_changed = match change {
            Change::Apply(pod) => booking_of(pod)
                .is_some_and(|booking| state.meter.apply(booking, |uuid| self.model_of(uuid), now)),
            Change::Delete(pod) => {
                state.meter.delete(&pod.uid, now);
                true
            }
            Change::InitDone { .. } => {
                state.meter.finish_listing(now);
                true
            }
        };
        state.has_unsaved_booking |= has_changed;
    }

    /// Counts each sample.
    pub async fn run(
        self: &Arc<Self>,
        mut samples: watch::Receiver<Option<TimedSample>>,
        times: watch::Receiver<Arc<TimeReport>>,
    ) -> Infallible {
        loop {
            let TimedSample { sample, .. } = next(&mut samples).await;
            let (meter, times) = (self.clone(), times.borrow().clone());
            unblock(move || {
                let has_unsaved_booking = meter.measure(&sample, &times);
                meter.save_unless_newer_than(if has_unsaved_booking {
                    Duration::ZERO
                } else {
                    MAX_WRITE_INTERVAL
                });
            })
            .await;
        }
    }

    /// This may wait for the disk.
    pub fn read(&self) -> Reading {
        Reading {
            counters: self.save_unless_newer_than(MIN_WRITE_INTERVAL),
            age: self.state.lock().measured_at.map(|at| at.elapsed()),
        }
    }

    /// Stores the counters as the agent stops. This waits for the disk.
    pub fn save(&self) {
        self.save_unless_newer_than(Duration::ZERO);
    }

    /// Says whether a booking has changed since the last write.
    fn measure(&self, sample: &Sample, times: &TimeReport) -> bool {
        let held = |uid: &str| -> BTreeMap<_, _> {
            let cards = sample.pods.get(uid).into_iter().flat_map(|pod| &pod.cards);
            cards
                .map(|(uuid, memory)| (uuid.clone(), memory.held))
                .collect()
        };
        let live = sample.pods.values().filter(|pod| pod.is_live);
        let mut booked_cards = live.flat_map(|pod| pod.cards.keys());
        let mut state = self.state.lock();
        state
            .meter
            .measure(held, |uuid| self.model_of(uuid), self.now());
        state.meter.set_parked(|uid, uuid| {
            let memory = sample.pods.get(uid).and_then(|pod| pod.cards.get(uuid));
            memory.map(|memory| memory.parked).unwrap_or_default()
        });
        state
            .meter
            .set_gpu_time(|uid, uuid| times.of_pod(uid, uuid).map_or(0.0, |part| part.now));
        if booked_cards.all(|uuid| sample.used.contains_key(uuid)) {
            state.measured_at = Some(Instant::now());
        }
        state.has_unsaved_booking
    }

    fn save_unless_newer_than(&self, interval: Duration) -> Arc<[(Account, Counter)]> {
        let mut saved = self.saved.lock();
        if saved.at.is_some_and(|at| at.elapsed() < interval) {
            return saved.counters.clone();
        }
        saved.at = Some(Instant::now());
        let mut state = self.state.lock();
        state.meter.update(self.now());
        let counters = state.meter.counters();
        let has_changed = std::mem::take(&mut state.has_unsaved_booking)
            || !state.meter.is_idle()
            || *saved.counters != *counters;
        if let Some(path) = &self.path
            && (has_changed || saved.has_failed)
        {
            let file = File {
                version: VERSION,
                meter: &state.meter,
            };
            let contents = serde_json::to_vec(&file).unwrap_or_default();
            drop(state);
            let result = pool_files::replace(path, &contents, 0o600);
            if let Err(error) = &result
                && !saved.has_failed
            {
                tracing::warn!(%error, "cannot store the usage counters; they are kept in memory");
            }
            saved.has_failed = result.is_err();
        }
        saved.counters = counters.into();
        saved.counters.clone()
    }

    fn now(&self) -> Time {
        let (instant, time) = self.started;
        time + instant.elapsed().as_secs_f64()
    }

    fn model_of(&self, uuid: &str) -> String {
        match self.inventory.borrow().card(uuid) {
            Ok(card) => card.model.clone(),
            Err(_) => "unknown".into(),
        }
    }
}

fn parse(contents: &[u8]) -> Option<Meter> {
    let file: File<Meter> = serde_json::from_slice(contents).ok()?;
    (file.version == VERSION).then_some(file.meter)
}

fn seconds(time: Timestamp) -> Time {
    time.as_duration().as_secs_f64()
}

/// None for a pod with no placement, which has booked nothing.
fn booking_of(pod: &Pod) -> Option<PodBooking> {
    let booked: BTreeMap<String, Bytes> = Placement::of(pod).ok()?.booked(pod.spec.as_ref()?);
    let scheduled = pod_condition(pod, "PodScheduled");
    let bound_at = scheduled.and_then(|condition| condition.last_transition_time.as_ref());
    let bound_at = seconds(bound_at.or(pod.metadata.creation_timestamp.as_ref())?.0);
    let statuses = pod
        .status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    let last_exit = statuses
        .flatten()
        .flatten()
        .filter_map(|container| {
            container
                .state
                .as_ref()?
                .terminated
                .as_ref()?
                .finished_at
                .as_ref()
        })
        .max();
    let ObjectRef { namespace, uid, .. } = ObjectRef::of(pod);
    Some(PodBooking {
        uid,
        namespace,
        workload: WorkloadName::of(pod),
        booked,
        bound_at,
        finished_at: has_ended(pod).then(|| last_exit.map_or(bound_at, |time| seconds(time.0))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"updatedAt":20.0,
        "counters":[[{"namespace":"n","workload":{"kind":"Job","name":"j"},"model":"M"},
            {"since":10.0,"booked":70.0,"used":30.0,"burst":0.0,"changedAt":20.0}]],
        "pods":{"u":{"namespace":"n","workload":{"kind":"Job","name":"j"},
            "cards":{"GPU-1":{"model":"M","booked":7,"used":3}},"bookedUntil":20.0,"usedUntil":20.0}}}"#;

    #[test]
    fn version_1_is_read_and_a_damaged_or_later_file_is_not() {
        let mut meter = parse(VERSION_1.as_bytes()).unwrap();
        meter.delete("u", 30.0);
        let (_, counter) = &meter.counters()[0];
        assert_eq!((counter.since, counter.booked), (10.0, 140.0));
        assert!(parse(&VERSION_1.as_bytes()[..99]).is_none());
        assert!(
            parse(
                VERSION_1
                    .replace(r#""version":1"#, r#""version":2"#)
                    .as_bytes()
            )
            .is_none()
        );
    }
}
