//! What one pod with a share has booked, and what its pools' files say.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use tranche_api::placement::PlacedCard;
use tranche_core::Bytes;
use tranche_ledger::{limit::Uuid, reader::GpuUsage};

use crate::{
    allocations::{PlacedPod, PodRecord},
    elastic::{PartReport, PodReport},
    host::{ledger_volume, pool_files},
};

/// A difference of less than this is noise: an idle card, or a context that is being made.
pub const GRANULARITY: Bytes = Bytes::mib(64);

/// A pod's memory on one card.
#[derive(Clone, Copy, Debug, Default)]
pub struct PodMemory {
    pub booked: Bytes,
    pub limit: Bytes,
    /// What its elastic pools have been granted beyond their bookings.
    pub granted_burst: Bytes,
    /// What they say that they have in host memory.
    pub parked: Bytes,
    /// By NVML.
    pub held: Bytes,
    /// How many processes hold that.
    pub processes: usize,
    /// By its ledgers, which it can write.
    pub counted: Bytes,
}

impl PodMemory {
    /// The most that it may be found to hold.
    pub fn allowed(&self) -> Bytes {
        self.booked + self.granted_burst
    }
}

/// One card of one pool.
#[derive(Clone, Debug)]
pub struct PoolSample {
    /// The pool's number in the placement.
    pub number: usize,
    pub placed: PlacedCard,
    /// What the pool's ledger says of the card.
    pub ledger: GpuUsage,
    /// Only for an elastic pool, once it has its files.
    pub elastic: Option<PartReport>,
}

/// The state of all of a pod's pools.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum PoolFiles {
    /// None of its containers has started yet.
    #[default]
    NotMade,
    Readable,
    Unusable(String),
}

/// Where a pod's sizes were found.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Source {
    #[default]
    Record,
    /// The agent has no record of the pod that it can read.
    Placement,
}

#[derive(Clone, Debug, Default)]
pub struct PodSample {
    pub namespace: String,
    pub name: String,
    pub source: Source,
    /// Whether its booking counts.
    pub is_live: bool,
    pub files: PoolFiles,
    /// By the card's UUID.
    pub cards: BTreeMap<String, PodMemory>,
    /// That of the placement which was in force as the sample began.
    pub revision: u32,
    /// A pool's cards are together, in the order of its ledger.
    pub pools: Vec<PoolSample>,
    /// The pools in which a container runs, which must therefore have their files.
    pub running_pools: BTreeSet<usize>,
    /// Whether the driver holds it to its booking too.
    pub has_driver_limit: bool,
}

impl PodSample {
    /// By the agent's record, or else by the placement. It needs one of them.
    pub(super) fn of(record: Option<&PodRecord>, placed: Option<&PlacedPod>) -> Option<Self> {
        let mut sample = match record {
            Some(record) if !record.name.is_empty() => Self::from_record(record),
            _ => Self::from_placement(placed?),
        };
        if let Some(placed) = placed {
            for (number, pool) in placed.placement.pools.iter().enumerate() {
                if pool
                    .containers
                    .iter()
                    .any(|name| placed.running.contains(name))
                {
                    sample.running_pools.insert(number);
                }
            }
        }
        Some(sample)
    }

    fn from_record(record: &PodRecord) -> Self {
        let rejection = record
            .containers
            .values()
            .find_map(|allocation| allocation.rejection.clone());
        let mut sample = Self {
            namespace: record.namespace.clone(),
            name: record.name.clone(),
            is_live: record.is_live(),
            files: rejection.map_or(PoolFiles::NotMade, PoolFiles::Unusable),
            revision: record.revision,
            has_driver_limit: record.driver_limits == record.booked,
            ..Self::default()
        };
        for (card, booked) in &record.booked {
            let memory = sample.cards.entry(card.clone()).or_default();
            memory.booked = Bytes(*booked);
            memory.limit = record.limit_on(card);
        }
        for (number, cards) in record.pools() {
            sample.add_pool(number, cards);
        }
        sample
    }

    /// Its revision is 0: nothing shows that a later one was applied, and the operator would give
    /// away the memory of a pod that has shrunk on that word.
    fn from_placement(placed: &PlacedPod) -> Self {
        let mut sample = Self {
            namespace: placed.id.namespace.clone(),
            name: placed.id.name.clone(),
            source: Source::Placement,
            is_live: !placed.running.is_empty(),
            ..Self::default()
        };
        for (card, booked) in &placed.booked {
            sample.cards.entry(card.clone()).or_default().booked = Bytes(*booked);
        }
        for (number, pool) in placed.placement.pools.iter().enumerate() {
            sample.add_pool(number, &pool.cards);
        }
        sample
    }

    fn add_pool(&mut self, number: usize, cards: &[PlacedCard]) {
        self.pools.extend(cards.iter().map(|placed| PoolSample {
            number,
            placed: placed.clone(),
            ledger: GpuUsage::default(),
            elastic: None,
        }));
    }

    /// Takes in its grants. They change while a card is measured, so call this both before and after.
    pub(super) fn add_grants(&mut self, report: Option<&PodReport>) {
        let mut sums = BTreeMap::<String, (Bytes, Bytes)>::new();
        for pool in self
            .pools
            .iter_mut()
            .filter(|pool| pool.placed.is_elastic())
        {
            let key = (pool.number, pool.placed.uuid.clone());
            pool.elastic = report.and_then(|report| report.parts.get(&key).copied());
            // No pod is evicted for a grant that the agent has yet to read.
            let reserved = pool
                .elastic
                .map_or(Bytes(pool.placed.limit), |it| it.reserved);
            let (burst, parked) = sums.entry(key.1).or_default();
            *burst += reserved - Bytes(pool.placed.booked);
            *parked += pool.elastic.map(|it| it.parked).unwrap_or_default();
        }
        for (card, (burst, parked)) in sums {
            let memory = self.cards.entry(card).or_default();
            memory.granted_burst = memory.granted_burst.max(burst);
            memory.parked = parked;
        }
    }

    /// Whether the kubelet may have yet to admit it, so that there is nothing to measure.
    pub(super) fn is_only_bound(&self) -> bool {
        self.source == Source::Placement
            && !self.is_live
            && self.cards.values().all(|memory| memory.processes == 0)
    }

    /// A share of 0 counts too.
    pub(super) fn has_booked(&self, card: &str) -> bool {
        let is_booked = |memory: &PodMemory| memory.booked > Bytes::ZERO;
        self.cards.get(card).is_some_and(is_booked)
            || self.pools.iter().any(|pool| pool.placed.uuid == card)
    }

    /// Whether its booking and its ledgers both account for what NVML says that it holds.
    pub(super) fn is_accounted_for(&self) -> bool {
        self.cards.values().all(|memory| {
            memory.held <= memory.allowed() && memory.held <= memory.counted + GRANULARITY
        })
    }

    /// `folder` is the pod's.
    pub(super) fn read_pools(&mut self, folder: &Path) {
        let numbers: BTreeSet<_> = self.pools.iter().map(|pool| pool.number).collect();
        for number in numbers {
            if let Err(problem) = self.read_pool(number, &folder.join(number.to_string())) {
                self.files = PoolFiles::Unusable(problem.into());
            }
        }
    }

    fn read_pool(&mut self, number: usize, folder: &Path) -> Result<(), &'static str> {
        let ledger = ledger_volume::path(folder);
        let read = || {
            (
                pool_files::read_limit(folder),
                pool_files::read_ledger(&ledger),
            )
        };
        let (limit, usages) = match read() {
            (Some(limit), Some(usages)) => (limit, usages),
            _ if !ledger.exists() && self.running_pools.contains(&number) => {
                return Err(
                    "the node has lost the files of the pod's pool, so the pod gets no more \
                            GPU memory; create it again",
                );
            }
            // It may have been made, or removed, between the two readings.
            _ if !ledger.exists() || matches!(read(), (Some(_), Some(_))) => return Ok(()),
            (None, _) => {
                return Err(
                    "the pod's limit file is missing or damaged, so the pod gets no GPU \
                            memory; create it again",
                );
            }
            (_, None) => {
                return Err(
                    "the pod's ledger is damaged, so its new processes get no GPU memory; \
                            create the pod again",
                );
            }
        };
        let cards_of_pool = self.pools.iter_mut().filter(|pool| pool.number == number);
        for (pool, usage) in cards_of_pool.zip(usages) {
            pool.ledger = usage;
            let memory = self.cards.entry(pool.placed.uuid.clone()).or_default();
            memory.counted += Bytes(usage.held);
            // With no record, only the file says which limit is in force.
            if self.source == Source::Placement
                && let Some(card) = Uuid::parse(pool.placed.uuid.as_bytes())
                && let Some((_, in_force)) = limit.find(card)
            {
                pool.placed.limit = in_force;
                let most = memory.booked.max(Bytes(in_force));
                memory.limit = (memory.limit + Bytes(in_force)).min(most);
            }
        }
        if self.files == PoolFiles::NotMade {
            self.files = PoolFiles::Readable;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;
    use tranche_api::{
        names::PLACEMENT,
        placement::{PlacedPool, Placement},
    };
    use tranche_ledger::{LEDGER_FILE, limit::Limit};

    use super::*;

    const CARD: Uuid = Uuid(7);

    /// A pod that has shrunk from 4 GiB to 2 GiB.
    fn placed(state: &str) -> PlacedPod {
        let cards = vec![PlacedCard {
            uuid: CARD.to_string(),
            limit: 2 << 30,
            booked: 4 << 30,
            share: None,
        }];
        let pool = PlacedPool {
            containers: vec!["app".into()],
            cards,
            ..PlacedPool::default()
        };
        let mut placement = Placement::new(vec![pool]);
        placement.revision = 3;
        let pod = json!({
            "metadata": {"name": "p", "annotations": {PLACEMENT: placement.to_annotation()}},
            "spec": {"containers": [{"name": "app"}]},
            "status": {"containerStatuses": [{"name": "app", "state": {state: {}}}]},
        });
        PlacedPod::of(&serde_json::from_value::<Pod>(pod).unwrap()).unwrap()
    }

    #[test]
    fn a_running_pod_whose_record_and_files_are_gone_keeps_its_booking_and_has_no_pool() {
        let folder = tempfile::tempdir().unwrap();
        for record in [None, Some(&PodRecord::default())] {
            let mut pod = PodSample::of(record, Some(&placed("running"))).unwrap();
            pod.read_pools(folder.path());
            assert_eq!(
                (&*pod.name, pod.cards[&CARD.to_string()].booked),
                ("p", Bytes::gib(4))
            );
            assert!(pod.is_live && !pod.is_only_bound());
            assert!(matches!(&pod.files, PoolFiles::Unusable(why) if why.contains("has lost")));
        }
    }

    #[test]
    fn a_pod_that_has_yet_to_start_is_measured_only_if_it_holds_memory() {
        let mut pod = PodSample::of(None, Some(&placed("waiting"))).unwrap();
        pod.read_pools(tempfile::tempdir().unwrap().path());
        assert!(pod.files == PoolFiles::NotMade && pod.is_only_bound());
        pod.cards.entry(CARD.to_string()).or_default().processes = 1;
        assert!(!pod.is_only_bound());
    }

    #[test]
    fn without_a_record_a_shrink_is_not_said_to_be_in_force() {
        let folder = tempfile::tempdir().unwrap();
        let pool = folder.path().join("0");
        let ledger = ledger_volume::path(&pool);
        pool_files::make_folder(&pool).unwrap();
        pool_files::make_folder(ledger.parent().unwrap()).unwrap();
        pool_files::create(&pool, &Limit::default().with(CARD, 4 << 30).unwrap()).unwrap();
        std::fs::rename(pool.join(LEDGER_FILE), ledger).unwrap();

        let mut pod = PodSample::of(None, Some(&placed("running"))).unwrap();
        pod.read_pools(folder.path());
        assert_eq!((&pod.files, pod.revision), (&PoolFiles::Readable, 0));
        assert_eq!(pod.cards[&CARD.to_string()].limit, Bytes::gib(4));
        assert_eq!(pod.pools[0].placed.limit, 4 << 30);
    }
}
