//! Keeps the pools in step with their pods' placements, and checks those against the cards.
//!
//! The operator never overbooks a card. The node makes sure, since a pod that is let in cannot be
//! taken back without harm.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs,
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use tranche_api::{
    StuckResize, has_ended,
    placement::{Placement, PlacementError},
};
use tranche_core::{Bytes, slices};
use tranche_device_plugin::NotYet;
use tranche_ledger::LIMIT_FILE;
use tranche_runtime::{Change, ObjectRef};

use crate::{
    audit,
    driver::Card,
    pool_files,
    provider::Pools,
    store::{PodRecord, Store},
};

/// A placement, and what it books on each card.
#[derive(Clone)]
pub struct Placed {
    pub id: ObjectRef,
    pub placement: Placement,
    pub booked: BTreeMap<String, u64>,
    /// The containers that are running, by the pod's status.
    pub running: BTreeSet<String>,
}

impl Placed {
    pub fn of(pod: &Pod) -> Result<Self, PlacementError> {
        let placement = Placement::of(pod)?;
        let booked = placement.booked(pod.spec.as_ref().unwrap_or(&PodSpec::default()));
        let statuses = pod.status.iter().flat_map(|status| {
            status
                .init_container_statuses
                .iter()
                .chain(&status.container_statuses)
                .flatten()
        });
        let running = statuses.filter(|status| {
            status
                .state
                .as_ref()
                .is_some_and(|state| state.running.is_some())
        });
        Ok(Self {
            id: ObjectRef::of(pod),
            running: running.map(|status| status.name.clone()).collect(),
            booked: booked
                .into_iter()
                .map(|(card, bytes)| (card, bytes.0))
                .collect(),
            placement,
        })
    }
}

/// The UIDs of the pods that have a process on the node. A pod's sandbox is one, and outlasts its
/// containers.
pub fn pods_with_processes() -> HashSet<String> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pod_of = |pid: u32| {
        let uid = audit::of_process(pid)?.pod_uid;
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let is_zombie = String::from_utf8_lossy(&status).contains("\nState:\tZ");
        (!is_zombie).then_some(uid)
    };
    entries
        .filter_map(|entry| pod_of(entry.file_name().to_str()?.parse().ok()?))
        .collect()
}

impl Pools {
    /// Takes in a change to one of the node's pods.
    pub fn pod_changed(&self, change: Change<Pod>) {
        let mut store = self.store.lock();
        let mut placements = self.placements.lock();
        let mut end = |uid: &str| {
            placements.remove(uid);
            store.pods.get_mut(uid).into_iter().for_each(PodRecord::end);
        };
        match change {
            Change::Apply(pod) if has_ended(&pod) => end(&ObjectRef::of(&pod).uid),
            Change::Apply(pod) => {
                if let Ok(placed) = Placed::of(&pod) {
                    self.recover(&mut store, &pod, &placed);
                    placements.insert(placed.id.uid.clone(), placed);
                }
            }
            Change::Delete(pod) => end(&pod.uid),
            Change::InitDone { began } => {
                store.has_every_pod = true;
                let began = SystemTime::now() - began.elapsed();
                for (uid, record) in &mut store.pods {
                    let was_here = record.containers.values().all(|it| it.at < began);
                    if was_here && !placements.contains_key(uid) {
                        record.end();
                    }
                }
            }
        }
        drop(placements);
        self.reconcile(&mut store);
    }

    /// Gives each pod its latest sizes, and advertises the slices that those call for.
    pub fn reconcile(&self, store: &mut Store) {
        let is_behind = |uid: &str, placed: &Placed| {
            store
                .pods
                .get(uid)
                .is_some_and(|record| record.revision < placed.placement.revision)
        };
        let placements = self.placements.lock();
        let behind = placements
            .iter()
            .filter(|(uid, placed)| is_behind(uid, placed));
        let mut behind: Vec<_> = behind
            .map(|(uid, placed)| (uid.clone(), placed.clone()))
            .collect();
        drop(placements);
        // What is given back comes first, since a raise may need it.
        behind.sort_by_key(|(uid, placed)| {
            placed.booked.values().gt(store.pods[uid].booked.values())
        });
        for (uid, placed) in behind {
            let revision = placed.placement.revision;
            let Err(error) = self.resize(store, &uid, placed) else {
                continue;
            };
            let Some(PodRecord {
                namespace,
                name,
                stuck,
                ..
            }) = store.pods.get_mut(&uid)
            else {
                continue;
            };
            // The whole of an I/O error can name a new temporary file each time.
            let message = match error.downcast_ref::<std::io::Error>() {
                Some(cause) => format!("{error}: {}", cause.kind()),
                None => format!("{error:#}"),
            };
            if stuck
                .as_ref()
                .is_none_or(|before| before.revision != revision)
            {
                tracing::warn!(namespace, name, error = message, "cannot resize a pod");
            }
            *stuck = Some(StuckResize {
                uid,
                revision,
                message,
            });
        }
        let count = self.slices_for(store);
        self.slices
            .send_if_modified(|before| std::mem::replace(before, count) != count);
    }

    /// The new sizes that could not be applied, and are to be tried again.
    pub fn stuck_resizes(&self) -> Vec<StuckResize> {
        let store = self.store.lock();
        let current = store.pods.values().filter(|record| record.ended.is_none());
        let mut stuck: Vec<_> = current.filter_map(|record| record.stuck.clone()).collect();
        stuck.sort_by(|a, b| a.uid.cmp(&b.uid));
        stuck
    }

    /// Whether some pod has been bound here that the kubelet has yet to ask about.
    pub fn expects_a_pod(&self) -> bool {
        let store = self.store.lock();
        self.placements
            .lock()
            .keys()
            .any(|uid| !store.pods.contains_key(uid))
    }

    /// Lets a pod's containers start, once its cards have room for it.
    pub fn admit(&self, store: &mut Store, uid: &str) -> Result<()> {
        if let Some(record) = store.pods.get(uid).filter(|record| !record.admitted) {
            self.check_room(store, uid, record.booked.iter())?;
            store
                .pods
                .get_mut(uid)
                .into_iter()
                .for_each(|record| record.admitted = true);
        }
        Ok(())
    }

    fn check_room<'a>(
        &self,
        store: &Store,
        uid: &str,
        wanted: impl Iterator<Item = (&'a String, &'a u64)>,
    ) -> Result<()> {
        let others = store
            .pods
            .iter()
            .filter(|(other, record)| *other != uid && record.admitted);
        let (live, ended): (Vec<_>, Vec<_>) = others.partition(|(_, record)| record.is_live());
        for (uuid, bytes) in wanted {
            let Ok(card) = self.card(uuid) else { continue };
            let allotment = self.allotment.lock().clone();
            if let Some(withheld) = allotment.withheld(card) {
                bail!("{}", withheld.message);
            }
            let booking = |(_, record): &(&String, &PodRecord)| {
                Bytes(record.booked.get(uuid).copied().unwrap_or(0))
            };
            let wanted = Bytes(*bytes);
            let free = allotment.capacity(card) - live.iter().map(booking).sum();
            ensure!(
                wanted <= free,
                "the pod's placement books {wanted} of {uuid}, which has {free} free"
            );
            // A pod that is deleted by force leaves the API server before its processes exit, and
            // until they do they can take all of their share.
            if wanted > free - ended.iter().map(booking).sum() {
                let running = pods_with_processes();
                let kept = ended
                    .iter()
                    .filter(|(uid, _)| running.contains(*uid))
                    .map(booking)
                    .sum();
                if wanted > free - kept {
                    bail!(NotYet(
                        crate::messages::StartDelay::MemoryStillHeld.message(&format!(
                            "the pod needs {wanted} of {uuid}, and a deleted pod still runs there; \
                         this one gets the memory when that has exited"
                        ))
                    ));
                }
            }
        }
        Ok(())
    }

    fn resize(
        &self,
        store: &mut Store,
        uid: &str,
        Placed {
            placement,
            booked,
            running,
            ..
        }: Placed,
    ) -> Result<()> {
        let mut record = store.pods[uid].clone();
        if record.admitted {
            let raised = booked
                .iter()
                .filter(|(card, bytes)| record.booked.get(*card) < Some(bytes));
            self.check_room(store, uid, raised)?;
        }
        for assignment in record.containers.values_mut() {
            let pool = placement
                .pools
                .get(assignment.pool)
                .into_iter()
                .flat_map(|pool| &pool.cards);
            for grant in &mut assignment.cards {
                // A container cannot be given other cards, and their order is that of its ledger.
                if let Some(new) = pool.clone().find(|new| new.uuid == grant.uuid) {
                    grant.clone_from(new);
                }
            }
        }
        let record = PodRecord {
            revision: placement.revision,
            booked,
            stuck: None,
            ..record
        };
        // One pool may get its raise and the next not, so a raise is booked first.
        if let Some(current) = store.pods.get_mut(uid) {
            current.book_at_least(&record);
        }
        for (pool, cards) in record.pools() {
            let folder = store.pool_folder(uid, pool);
            let file = folder.join(LIMIT_FILE);
            let Some(before) = pool_files::read_limit(&folder) else {
                let in_use = running.iter().any(|name| {
                    record
                        .containers
                        .get(name)
                        .is_some_and(|own| own.pool == pool)
                });
                ensure!(
                    !in_use && !file.exists(),
                    "the pool's limit file is missing or damaged"
                );
                // A pool that has yet to be made will be made from the record.
                continue;
            };
            let limit = self.limit(cards, before.managed_exempt)?;
            if limit != before {
                pool_files::replace(&file, limit.to_string().as_bytes(), 0o444)
                    .with_context(|| format!("cannot write {}", file.display()))?;
            }
        }
        store.pods.insert(uid.into(), record);
        // The limits are in force. `Store::check` tries the record again.
        let _ = store.save(uid);
        Ok(())
    }

    /// A pod keeps its slices through a cut, so spare ones stand for what it has given back. One that
    /// is held is never withdrawn: the kubelet would fail its pod.
    fn slices_for(&self, store: &Store) -> u64 {
        let (mut spare, mut past_held) = (0, 0);
        for record in store.pods.values() {
            let each = record
                .containers
                .values()
                .map(|assignment| &assignment.slices);
            past_held = each
                .clone()
                .filter_map(|it| Some(it.last()? + 1))
                .fold(past_held, u64::max);
            if record.revision > 0 {
                let held = each.flatten().collect::<BTreeSet<_>>().len() as u64;
                let size = record
                    .booked
                    .keys()
                    .map(|card| Bytes(record.limit_on(card)))
                    .sum();
                spare += held.saturating_sub(slices::count(size));
            }
        }
        // Pods that stay on a card which has been withheld or lost must take no other card's slices.
        let mut sizes = BTreeMap::<&str, Bytes>::new();
        for record in store.pods.values().filter(|record| record.is_live()) {
            for uuid in record.booked.keys() {
                *sizes.entry(uuid).or_default() += Bytes(record.limit_on(uuid));
            }
        }
        let allotment = self.allotment.lock();
        let offered = self
            .installation
            .driver
            .cards
            .iter()
            .filter(|it| allotment.withheld(it).is_none());
        let size = |card: &Card| {
            allotment
                .capacity(card)
                .max(sizes.remove(&*card.uuid.to_string()).unwrap_or_default())
        };
        let capacity = offered.map(size).sum::<Bytes>() + sizes.into_values().sum();
        (slices::count(capacity) + spare).max(past_held)
    }
}
