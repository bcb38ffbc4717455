//! One look at the cards and the pools.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::CString,
    fs,
    os::unix::ffi::OsStringExt,
    path::PathBuf,
    sync::Arc,
};

use tranche_api::placement::Grant;
use tranche_core::Bytes;
use tranche_ledger::{LEDGER_FILE, LIMIT_FILE, limit::Limit, reader};

use super::{cgroup, driver_limit::DriverLimit};
use crate::{driver::Card, provider::Pools, store::PodRecord};

/// A pod's figures on one card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub booked: Bytes,
    pub limit: Bytes,
    /// By NVML.
    pub held: Bytes,
    /// By its ledgers, which it can write.
    pub counted: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Files {
    /// None of its containers has started yet.
    #[default]
    NotMade,
    Sound,
    Unusable(String),
}

#[derive(Clone, Debug, Default)]
pub struct PodSample {
    pub namespace: String,
    pub name: String,
    pub files: Files,
    pub driver_limited: bool,
    pub cards: BTreeMap<String, Figures>,
    /// That of the placement which was in force as the sample began.
    pub revision: u32,
    /// Each card of each pool, with the pool's number and what its ledger counts there.
    pub grants: Vec<(usize, Grant, Bytes)>,
}

#[derive(Debug, Default)]
pub struct Sample {
    /// By UID.
    pub pods: HashMap<String, PodSample>,
    /// What each card that answered has lost in all.
    pub used: BTreeMap<String, Bytes>,
}

/// For each card and cgroup, the size at which the driver's limit was tried, and whether it took.
type Tried = HashMap<(u32, PathBuf), (Bytes, bool)>;

pub struct Sampler {
    pools: Arc<Pools>,
    driver_limit: Option<DriverLimit>,
    /// By the pod's UID.
    tried: HashMap<String, Tried>,
    silent_cards: Vec<u32>,
}

impl Sampler {
    pub fn new(pools: Arc<Pools>) -> Self {
        let driver_limit = DriverLimit::find(&pools.host.view(&pools.installation.files.nvml));
        Self { pools, driver_limit, tried: HashMap::new(), silent_cards: Vec::new() }
    }

    pub fn take(&mut self) -> Sample {
        let pools = self.pools.clone();
        let records: Vec<_> = {
            let store = pools.store.lock();
            let with_folders = |(uid, record): (&String, &PodRecord)| {
                let folders = record.pools().into_keys().map(|pool| store.pool_folder(uid, pool));
                (uid.clone(), folders.collect::<Vec<_>>(), record.clone())
            };
            store
                .pods
                .iter()
                .filter(|(_, record)| !record.name.is_empty())
                .map(with_folders)
                .collect()
        };
        let mut sample = Sample::default();
        sample.pods.extend(
            records.iter().map(|(uid, folders, record)| (uid.clone(), read_pod(record, folders))),
        );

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

        self.tried.retain(|uid, _| sample.pods.contains_key(uid));
        for (uid, pod) in &mut sample.pods {
            pod.driver_limited =
                self.tried.get(uid).is_some_and(|tried| tried.values().all(|(_, took)| *took));
        }
        sample
    }

    fn read_card(&mut self, card: &Card, sample: &mut Sample) -> anyhow::Result<()> {
        let (driver, uuid) = (&self.pools.installation.driver, card.uuid.to_string());
        let (used, processes) = (driver.used(card)?, driver.processes(card)?);
        for (pid, bytes) in processes {
            let Some(member) = cgroup::of_process(pid) else { continue };
            let Some(pod) = sample.pods.get_mut(&member.pod_uid) else { continue };
            let figures = pod.cards.entry(uuid.clone()).or_default();
            figures.held += bytes;
            if let Some(limit) = &self.driver_limit {
                let (device, tried) = (
                    driver.nvml.device_by_index(card.index)?,
                    self.tried.entry(member.pod_uid).or_default(),
                );
                for folder in member.folders {
                    let key = (card.index, folder);
                    if tried.get(&key).is_none_or(|(size, _)| *size != figures.booked) {
                        let took = limit.set(&device, &key.1, figures.booked);
                        tried.insert(key, (figures.booked, took));
                    }
                }
            }
        }
        sample.used.insert(uuid, used);
        Ok(())
    }
}

/// `folders` has one for each of the record's pools.
fn read_pod(record: &PodRecord, folders: &[PathBuf]) -> PodSample {
    let cards = record.booked.iter().map(|(card, bytes)| {
        let (booked, limit) = (Bytes(*bytes), Bytes(record.limit_on(card)));
        (card.clone(), Figures { booked, limit, ..Figures::default() })
    });
    let (namespace, name, revision) =
        (record.namespace.clone(), record.name.clone(), record.revision);
    let mut pod =
        PodSample { namespace, name, revision, cards: cards.collect(), ..PodSample::default() };
    let mut trouble = record.containers.values().find_map(|assignment| assignment.refusal.clone());
    for (folder, (pool, grants)) in folders.iter().zip(record.pools()) {
        let first = pod.grants.len();
        pod.grants.extend(grants.iter().map(|grant| (pool, grant.clone(), Bytes::ZERO)));
        if !folder.join(LEDGER_FILE).exists() {
            continue;
        }
        let limit = fs::read(folder.join(LIMIT_FILE)).unwrap_or_default();
        let ledger = CString::new(folder.join(LEDGER_FILE).into_os_string().into_vec()).ok();
        match (Limit::parse(&limit), ledger.and_then(|ledger| reader::held(&ledger))) {
            (Some(_), Some(columns)) => {
                pod.files = Files::Sound;
                for ((_, grant, counted), bytes) in pod.grants[first..].iter_mut().zip(columns) {
                    *counted = Bytes(bytes);
                    pod.cards.entry(grant.uuid.clone()).or_default().counted += Bytes(bytes);
                }
            }
            (None, _) => {
                trouble =
                    Some("its limit file is missing or damaged, so it gets no GPU memory".into())
            }
            (_, None) => {
                trouble = Some("its ledger is damaged, so new processes get no GPU memory".into())
            }
        }
    }
    if let Some(trouble) = trouble {
        pod.files = Files::Unusable(trouble);
    }
    pod
}
