//! Gives the plan the node's pods and their activity, writes the compute files, and reads the cards'
//! utilisation.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tranche_core::compute::Compute;
use tranche_ledger::{
    MAX_CARDS,
    activity::{Activity, INTERVAL_US},
    compute::{CardTime, ComputeFile, Sharing, scale_slice},
};

use super::{
    gpu_time::{Reading, TimeReport},
    plan::{self, plan},
};
use crate::{
    allocations::Snapshot,
    blocking::unblock,
    channels::{changed, publish},
    host::{cgroup, driver::Card, installation::Installation, ledger_volume, pool_files},
    state_dir::layout::StateDir,
};

/// How often the cards' utilisation is read.
const READING_PERIOD: Duration = Duration::from_secs(2);
/// How often the plan is made again while some pod has a compute annotation.
const PLANNING_PERIOD: Duration = Duration::from_micros(INTERVAL_US);

/// One pool's part of one card.
struct PoolOnCard {
    folder: PathBuf,
    card_index: usize,
    activity: Activity,
}

struct PodOnCard<'a> {
    uid: &'a str,
    compute: Option<Compute>,
    pools: Vec<PoolOnCard>,
}

impl PodOnCard<'_> {
    fn for_plan(&self) -> plan::Pod {
        let activities = self.pools.iter().map(|pool| pool.activity);
        plan::Pod {
            compute: self.compute,
            contexts: activities
                .clone()
                .map(Activity::contexts_in_hundredths)
                .sum(),
            is_busy: activities
                .clone()
                .any(|activity| activity.busy_contexts > 0),
        }
    }
}

pub struct TimeSharer {
    installation: Arc<Installation>,
    state: StateDir,
    /// What each pool's compute file says, by the pool's folder. With no card, it has none.
    written: HashMap<PathBuf, ComputeFile>,
    report: TimeReport,
    read_at: Option<Instant>,
    /// The time of the last sample that has been read, by the card's index. Asked for those since 0, NVML
    /// gives all that the driver has kept, which is over 10 s of them.
    sampled_until: HashMap<u32, u64>,
    has_write_failed: bool,
}

impl TimeSharer {
    pub fn new(installation: Arc<Installation>, state: StateDir) -> Self {
        Self {
            installation,
            state,
            written: HashMap::new(),
            report: TimeReport::default(),
            read_at: None,
            sampled_until: HashMap::new(),
            has_write_failed: false,
        }
    }

    pub async fn run(
        self,
        mut allocations: watch::Receiver<Arc<Snapshot>>,
        reports: &watch::Sender<Arc<TimeReport>>,
    ) -> Infallible {
        let sharer = Arc::new(Mutex::new(self));
        loop {
            let snapshot = allocations.borrow_and_update().clone();
            let has_annotations = has_annotations(&snapshot);
            let sharer = sharer.clone();
            if let Some(report) = unblock(move || sharer.lock().round(&snapshot)).await {
                publish(reports, Arc::new(report));
            }
            let period = if has_annotations {
                PLANNING_PERIOD
            } else {
                READING_PERIOD
            };
            let _ = timeout(period, changed(&mut allocations)).await;
        }
    }

    /// Gives a report if one is due.
    fn round(&mut self, snapshot: &Snapshot) -> Option<TimeReport> {
        let cards = self.pods_by_card(snapshot);
        // A new agent that has yet to list the pods must not take their limits away.
        let is_known = |pod: &PodOnCard| snapshot.placements.contains_key(pod.uid);
        let mut files = Self::plan_files(&cards);
        for pods in cards.values().filter(|pods| !pods.iter().all(is_known)) {
            for pool in pods.iter().flat_map(|pod| &pod.pools) {
                files.remove(&pool.folder);
            }
        }
        self.write(files);
        if self.read_at.is_some_and(|at| at.elapsed() < READING_PERIOD) {
            return None;
        }
        self.read_at = Some(Instant::now());
        let installation = self.installation.clone();
        let mut report = TimeReport::default();
        for card in &installation.driver.cards {
            let uuid = card.uuid.to_string();
            let pods = cards.get(uuid.as_str()).map_or(&[][..], Vec::as_slice);
            if let Some(reading) = self.read(card, pods) {
                let before = self.report.0.remove(&uuid).unwrap_or_default();
                report.0.insert(uuid, before.followed_by(reading));
            }
        }
        self.report = report.clone();
        Some(report)
    }

    /// By the card's UUID. Each card's pods are in the order of their UIDs, so that their windows stay put.
    fn pods_by_card<'a>(&self, snapshot: &'a Snapshot) -> BTreeMap<&'a str, Vec<PodOnCard<'a>>> {
        let reads_activity = has_annotations(snapshot);
        let live = snapshot
            .records
            .iter()
            .filter(|(_, record)| record.is_live());
        let mut cards = BTreeMap::<_, Vec<PodOnCard>>::new();
        for (uid, record) in live.collect::<BTreeMap<_, _>>() {
            let compute = snapshot
                .placements
                .get(uid)
                .and_then(|pod| pod.placement.compute);
            for (number, parts) in record.pools() {
                let folder = self.state.pool(uid, number);
                let read = || pool_files::read_activity(&ledger_volume::path(&folder));
                let activities = reads_activity
                    .then(read)
                    .flatten()
                    .unwrap_or([Activity::default(); MAX_CARDS]);
                for (card_index, (part, activity)) in parts.iter().zip(activities).enumerate() {
                    let pods = cards.entry(part.uuid.as_str()).or_default();
                    let pool = PoolOnCard {
                        folder: folder.clone(),
                        card_index,
                        activity,
                    };
                    match pods.last_mut().filter(|pod| pod.uid == uid) {
                        Some(pod) => pod.pools.push(pool),
                        None => pods.push(PodOnCard {
                            uid,
                            compute,
                            pools: vec![pool],
                        }),
                    }
                }
            }
        }
        cards
    }

    fn plan_files(cards: &BTreeMap<&str, Vec<PodOnCard>>) -> HashMap<PathBuf, ComputeFile> {
        let mut files = HashMap::<_, ComputeFile>::new();
        for pods in cards.values() {
            let times = plan(&pods.iter().map(PodOnCard::for_plan).collect::<Vec<_>>());
            for (place, pod) in pods.iter().enumerate() {
                let (time, contexts) =
                    (times.get(place).copied(), pod.for_plan().contexts.max(100));
                for pool in &pod.pools {
                    let own = pool.activity.contexts_in_hundredths().max(100);
                    let file = files.entry(pool.folder.clone()).or_default();
                    file.cards[pool.card_index] = time.map(|time| part_of(time, own, contexts));
                }
            }
        }
        files
    }

    /// A file that cannot be written is tried again in the next round.
    fn write(&mut self, mut files: HashMap<PathBuf, ComputeFile>) {
        let mut failure = None;
        files.retain(|folder, file| {
            if self.written.get(folder) == Some(file) {
                return true;
            }
            let result = pool_files::write_compute(folder, file);
            // A pool has no folder until its first container starts.
            let is_written = result.is_ok();
            failure = failure.take().or(result.err().filter(|_| folder.exists()));
            is_written
        });
        if let Some(error) = &failure
            && !self.has_write_failed
        {
            tracing::warn!(%error, "cannot write a pool's compute file");
        }
        self.has_write_failed = failure.is_some();
        self.written = files;
    }

    fn read(&mut self, card: &Card, pods: &[PodOnCard]) -> Option<Reading> {
        let driver = &self.installation.driver;
        let mut reading = Reading {
            utilization: f64::from(driver.utilization_percent(card).ok()?.min(100)) / 100.0,
            pods: pods.iter().map(|pod| (pod.uid.into(), 0.0)).collect(),
            others: 0.0,
        };
        // A card that has just gone idle still has samples, which must not count for whoever works next.
        let before = self.report.0.get(&card.uuid.to_string());
        let was_idle = before.is_some_and(|before| before.utilization.now == 0.0);
        if pods.is_empty() || (was_idle && reading.utilization == 0.0) {
            return Some(reading);
        }
        let since = self.sampled_until.entry(card.index).or_default();
        for sample in driver.process_samples(card, *since) {
            *since = sample.timestamp.max(*since);
            let uid = cgroup::pod_of_process(sample.pid).unwrap_or_default();
            *reading.pods.get_mut(&uid).unwrap_or(&mut reading.others) += f64::from(sample.sm_util);
        }
        Some(reading)
    }
}

fn has_annotations(snapshot: &Snapshot) -> bool {
    snapshot
        .placements
        .values()
        .any(|pod| pod.placement.compute.is_some())
}

/// What falls to some of a pod's contexts. Both numbers of contexts are in hundredths.
fn part_of(time: CardTime, some: u32, all: u32) -> CardTime {
    let slice_us = match time.sharing {
        Sharing::Divided => scale_slice(time.slice_us, some, all),
        Sharing::Whole | Sharing::Turns => time.slice_us,
    };
    CardTime { slice_us, ..time }
}
