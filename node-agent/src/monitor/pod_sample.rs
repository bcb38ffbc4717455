//! What one pod with a share has booked, and what its pools' files say.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use tranche_api::placement::Grant;
use tranche_core::Bytes;
use tranche_ledger::{limit::Uuid, reader::GpuUsage};

use crate::{ledger_volume, placements::Placed, pool_files, store::PodRecord};

/// A pod's figures on one card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub booked: Bytes,
    pub limit: Bytes,
    /// By NVML.
    pub held: Bytes,
    /// How many processes hold that.
    pub processes: usize,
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
    pub files: Files,
    pub driver_limited: bool,
    pub cards: BTreeMap<String, Figures>,
    /// That of the placement which was in force as the sample began.
    pub revision: u32,
    /// Each card of each pool, with the pool's number and what its ledger says of it.
    pub grants: Vec<(usize, Grant, GpuUsage)>,
    /// The pools in which a container runs, which must therefore have their files.
    pub running_pools: BTreeSet<usize>,
}

impl PodSample {
    /// By the agent's record, or else by the placement. It needs one of them.
    pub fn of(record: Option<&PodRecord>, placed: Option<&Placed>) -> Option<Self> {
        let mut sample = match record.filter(|record| !record.name.is_empty()) {
            Some(record) => Self::recorded(record),
            None => Self::placed(placed?),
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

    fn recorded(record: &PodRecord) -> Self {
        let cards = record.booked.iter().map(|(card, bytes)| {
            let (booked, limit) = (Bytes(*bytes), Bytes(record.limit_on(card)));
            (
                card.clone(),
                Figures {
                    booked,
                    limit,
                    ..Figures::default()
                },
            )
        });
        let grants = record.pools().into_iter().flat_map(|(pool, grants)| {
            grants
                .iter()
                .map(move |grant| (pool, grant.clone(), GpuUsage::default()))
        });
        let refusal = record
            .containers
            .values()
            .find_map(|assignment| assignment.refusal.clone());
        Self {
            namespace: record.namespace.clone(),
            name: record.name.clone(),
            is_live: record.is_live(),
            files: refusal.map_or(Files::NotMade, Files::Unusable),
            cards: cards.collect(),
            revision: record.revision,
            grants: grants.collect(),
            ..Self::default()
        }
    }

    /// Its revision is 0: nothing shows that a later one was applied, and the operator would give a
    /// cut's memory away on that word.
    fn placed(placed: &Placed) -> Self {
        let cards = placed.booked.iter().map(|(card, bytes)| {
            (
                card.clone(),
                Figures {
                    booked: Bytes(*bytes),
                    ..Figures::default()
                },
            )
        });
        let grants = placed
            .placement
            .pools
            .iter()
            .enumerate()
            .flat_map(|(number, pool)| {
                pool.cards
                    .iter()
                    .map(move |grant| (number, grant.clone(), GpuUsage::default()))
            });
        Self {
            namespace: placed.id.namespace.clone(),
            name: placed.id.name.clone(),
            source: Source::Placement,
            is_live: !placed.running.is_empty(),
            cards: cards.collect(),
            grants: grants.collect(),
            ..Self::default()
        }
    }

    /// Whether the kubelet may have yet to admit it, so that there is nothing to judge.
    pub fn is_only_bound(&self) -> bool {
        self.source == Source::Placement
            && !self.is_live
            && self.cards.values().all(|figures| figures.processes == 0)
    }

    pub fn has_booked(&self, card: &str) -> bool {
        self.cards
            .get(card)
            .is_some_and(|figures| figures.booked > Bytes::ZERO)
    }

    /// `folder` is the pod's.
    pub fn read_pools(&mut self, folder: &Path) {
        for grants in self.grants.chunk_by_mut(|a, b| a.0 == b.0) {
            let number = grants[0].0;
            let pool = folder.join(number.to_string());
            let ledger = ledger_volume::path(&pool);
            let read = || {
                (
                    pool_files::read_limit(&pool),
                    pool_files::read_ledger(&ledger),
                )
            };
            let trouble = match read() {
                (Some(limit), Some(columns)) => {
                    for ((_, grant, place), column) in grants.iter_mut().zip(columns) {
                        *place = column;
                        let figures = self.cards.entry(grant.uuid.clone()).or_default();
                        figures.counted += Bytes(column.held);
                        if self.source == Source::Placement
                            && let Some(card) = Uuid::parse(grant.uuid.as_bytes())
                            && let Some((_, in_force)) = limit.find(card)
                        {
                            grant.limit = in_force;
                            figures.limit = (figures.limit + Bytes(in_force))
                                .min(figures.booked.max(Bytes(in_force)));
                        }
                    }
                    if self.files == Files::NotMade {
                        self.files = Files::Sound;
                    }
                    continue;
                }
                _ if !ledger.exists() && self.running_pools.contains(&number) => {
                    "the node has lost its pool's files, so it gets no more GPU memory; create the \
                     pod again"
                }
                // It may have been made, or cleared away, between the two readings.
                _ if !ledger.exists() || matches!(read(), (Some(_), Some(_))) => continue,
                (None, _) => "its limit file is missing or damaged, so it gets no GPU memory",
                (_, None) => "its ledger is damaged, so new processes get no GPU memory",
            };
            self.files = Files::Unusable(trouble.into());
        }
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

    /// A pod that has been cut from 4 GiB to 2 GiB.
    fn placed(state: &str) -> Placed {
        let cards = vec![Grant {
            uuid: CARD.to_string(),
            limit: 2 << 30,
            booked: 4 << 30,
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
        Placed::of(&serde_json::from_value::<Pod>(pod).unwrap()).unwrap()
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
            assert!(matches!(&pod.files, Files::Unusable(why) if why.contains("has lost")));
        }
    }

    #[test]
    fn a_pod_that_has_yet_to_start_is_judged_only_if_it_holds_memory() {
        let mut pod = PodSample::of(None, Some(&placed("waiting"))).unwrap();
        pod.read_pools(tempfile::tempdir().unwrap().path());
        assert!(pod.files == Files::NotMade && pod.is_only_bound());
        pod.cards.entry(CARD.to_string()).or_default().processes = 1;
        assert!(!pod.is_only_bound());
    }

    #[test]
    fn without_a_record_a_cut_is_not_said_to_be_in_force() {
        let folder = tempfile::tempdir().unwrap();
        let pool = folder.path().join("0");
        let ledger = ledger_volume::path(&pool);
        pool_files::make_folder(&pool).unwrap();
        pool_files::make_folder(ledger.parent().unwrap()).unwrap();
        pool_files::create(&pool, &Limit::default().with(CARD, 4 << 30).unwrap()).unwrap();
        std::fs::rename(pool.join(LEDGER_FILE), ledger).unwrap();

        let mut pod = PodSample::of(None, Some(&placed("running"))).unwrap();
        pod.read_pools(folder.path());
        assert_eq!((&pod.files, pod.revision), (&Files::Sound, 0));
        assert_eq!(pod.cards[&CARD.to_string()].limit, Bytes::gib(4));
        assert_eq!(pod.grants[0].1.limit, 4 << 30);
    }
}
