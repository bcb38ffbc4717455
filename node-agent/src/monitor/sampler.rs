//! Takes a sample at a fixed period.
//!
//! Asking how much of a card is in use costs little. Asking who holds it, and reading the ledgers,
//! costs more with every pod. So while a node is idle, its last sample is given out again.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::Client;
use parking_lot::Mutex;
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tranche_core::Bytes;
use tranche_device_plugin::Kubelet;

use super::{
    pod_sample::PodSample,
    sample::{Sample, SharedCard},
    unbooked_pods::{PodInfoCache, look_up_pods},
};
use crate::{
    allocations::Snapshot,
    elastic::ElasticReport,
    host::{cgroup, driver::Card, installation::Installation},
    inventory::Inventory,
    state_dir::layout::StateDir,
};

const PERIOD: Duration = Duration::from_secs(2);
/// How long a sample may be given out again. A refusal, or damage to a pool's files, changes no
/// [`Fingerprint`].
const MAX_REUSE_AGE: Duration = Duration::from_secs(5);

/// A sample, and when it was found to be current.
#[derive(Clone)]
pub struct TimedSample {
    pub at: Instant,
    pub sample: Arc<Sample>,
}

/// What is cheap to read, and changes when a sample would.
#[derive(PartialEq)]
struct Fingerprint {
    used: BTreeMap<String, Bytes>,
    allocations: Arc<Snapshot>,
    inventory: Arc<Inventory>,
    elastic: Arc<ElasticReport>,
    pods_looked_up: usize,
}

struct LastSample {
    taken: TimedSample,
    fingerprint: Fingerprint,
    /// Whether it was the second with its fingerprint, and left nothing unaccounted for. So no
    /// reused sample confirms a fault or a resize.
    is_reusable: bool,
}

pub struct Sampler {
    installation: Arc<Installation>,
    state: StateDir,
    inventory: watch::Receiver<Arc<Inventory>>,
    allocations: watch::Receiver<Arc<Snapshot>>,
    elastic: watch::Receiver<Arc<ElasticReport>>,
    pod_infos: Arc<PodInfoCache>,
    /// The UID of the agent's pod, whose self-test takes memory.
    own_pod: Option<String>,
    /// By the process's id.
    pods_by_pid: HashMap<u32, String>,
    /// The indexes of the cards that did not answer last time.
    unresponsive_cards: Vec<u32>,
    last: Option<LastSample>,
}

impl Sampler {
    pub fn new(
        installation: Arc<Installation>,
        state: StateDir,
        inventory: watch::Receiver<Arc<Inventory>>,
        allocations: watch::Receiver<Arc<Snapshot>>,
        elastic: watch::Receiver<Arc<ElasticReport>>,
    ) -> Self {
        Self {
            installation,
            state,
            inventory,
            allocations,
            elastic,
            pod_infos: Arc::default(),
            own_pod: cgroup::pod_of_process(std::process::id()),
            pods_by_pid: HashMap::new(),
            unresponsive_cards: Vec::new(),
            last: None,
        }
    }

    /// Publishes samples for ever. Pods are looked up apart from that, so that a slow API server
    /// delays no sample.
    pub async fn run(
        self,
        client: &Client,
        kubelet: &Kubelet,
        samples: &watch::Sender<Option<TimedSample>>,
    ) -> Infallible {
        let cards = self.installation.driver.cards.clone();
        let pod_infos = self.pod_infos.clone();
        let (unknown_pods, wanted) = watch::channel(BTreeSet::new());
        let sampler = Arc::new(Mutex::new(self));
        let sample_for_ever = async {
            loop {
                let sampler = sampler.clone();
                // A panic has been logged, and must not end the agent.
                if let Ok(taken) = spawn_blocking(move || sampler.lock().next_sample()).await {
                    unknown_pods.send_replace(taken.sample.unknown_pods.clone());
                    samples.send_replace(Some(taken));
                }
                sleep(PERIOD).await;
            }
        };
        tokio::select! {
            never = sample_for_ever => never,
            never = look_up_pods(client, kubelet, &cards, &pod_infos, wanted) => never,
        }
    }

    fn next_sample(&mut self) -> TimedSample {
        let mut fingerprint = Fingerprint {
            used: self.read_used(),
            allocations: self.allocations.borrow().clone(),
            inventory: self.inventory.borrow().clone(),
            elastic: self.elastic.borrow().clone(),
            pods_looked_up: self.pod_infos.lock().len(),
        };
        if let Some(last) = &self.last
            && last.is_reusable
            && last.taken.at.elapsed() < MAX_REUSE_AGE
            && last.fingerprint == fingerprint
        {
            return TimedSample {
                at: Instant::now(),
                sample: last.taken.sample.clone(),
            };
        }

        let sample = self.measure(&fingerprint.allocations, &fingerprint.inventory);
        // The cards were read again for the sample, and may have changed in between.
        fingerprint.used.clone_from(&sample.used);
        let is_repeat = self
            .last
            .as_ref()
            .is_some_and(|last| last.fingerprint == fingerprint);
        let is_reusable = is_repeat && sample.is_accounted_for();
        let taken = TimedSample {
            at: Instant::now(),
            sample: Arc::new(sample),
        };
        self.last = Some(LastSample {
            taken: taken.clone(),
            fingerprint,
            is_reusable,
        });
        taken
    }

    fn read_used(&self) -> BTreeMap<String, Bytes> {
        let driver = &self.installation.driver;
        driver
            .cards
            .iter()
            .filter_map(|card| Some((card.uuid.to_string(), driver.used(card).ok()?)))
            .collect()
    }

    fn measure(&mut self, allocations: &Snapshot, inventory: &Inventory) -> Sample {
        let mut sample = Sample {
            pods: self.pods_with_shares(allocations),
            ..Sample::default()
        };
        self.add_grants(&mut sample);
        for card in inventory.cards() {
            let uuid = card.uuid.to_string();
            if inventory.withheld(card).is_none() || sample.booked(&uuid) > Bytes::ZERO {
                let shared = SharedCard {
                    usable: card.usable,
                    ..SharedCard::default()
                };
                sample.shared.insert(uuid, shared);
            }
        }

        let mut cached = std::mem::take(&mut self.pods_by_pid);
        let were_unresponsive = std::mem::take(&mut self.unresponsive_cards);
        for card in inventory.cards() {
            if let Err(error) = self.read_card(card, &mut cached, &mut sample) {
                self.unresponsive_cards.push(card.index);
                if !were_unresponsive.contains(&card.index) {
                    tracing::warn!(card = %card.uuid, %error, "cannot audit a card");
                }
            }
        }
        self.add_grants(&mut sample);
        sample.pods.retain(|_, pod| !pod.is_only_bound());
        self.prune_caches(&sample);
        sample
    }

    fn add_grants(&self, sample: &mut Sample) {
        let report = self.elastic.borrow().clone();
        for (uid, pod) in &mut sample.pods {
            pod.add_grants(report.pods.get(uid));
        }
    }

    fn pods_with_shares(&self, allocations: &Snapshot) -> HashMap<String, PodSample> {
        let Snapshot {
            records,
            placements,
        } = allocations;
        let uids: BTreeSet<_> = records.keys().chain(placements.keys()).collect();
        let mut pods = HashMap::new();
        for uid in uids {
            if let Some(mut pod) = PodSample::of(records.get(uid), placements.get(uid)) {
                pod.read_pools(&self.state.pod(uid));
                pods.insert(uid.clone(), pod);
            }
        }
        pods
    }

    /// `cached` has the pods of some processes from the last sample.
    fn read_card(
        &mut self,
        card: &Card,
        cached: &mut HashMap<u32, String>,
        sample: &mut Sample,
    ) -> anyhow::Result<()> {
        let driver = &self.installation.driver;
        let uuid = card.uuid.to_string();
        let used = driver.used(card)?;
        for (pid, bytes) in driver.processes(card)? {
            let uid = match cached.remove(&pid).or_else(|| cgroup::pod_of_process(pid)) {
                Some(uid) if self.own_pod.as_ref() != Some(&uid) => uid,
                _ => {
                    sample.add_outside(&uuid, bytes);
                    continue;
                }
            };
            sample.add(&uuid, bytes, &uid, self.pod_infos.lock().get(&uid));
            self.pods_by_pid.insert(pid, uid);
        }
        sample.used.insert(uuid, used);
        Ok(())
    }

    fn prune_caches(&mut self, sample: &Sample) {
        self.pod_infos.lock().retain(|uid, _| {
            let mut holders = self.pods_by_pid.values();
            sample.pods.contains_key(uid) || holders.any(|holder| holder == uid)
        });
        // An id can pass to another pod's process, so no fault is confirmed from the cache.
        self.pods_by_pid.retain(|_, uid| {
            let pod = sample.pods.get(uid);
            pod.is_some_and(PodSample::is_accounted_for)
        });
    }
}
