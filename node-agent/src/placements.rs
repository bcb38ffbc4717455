//! Keeps the pools in step with their pods' placements, and checks those against the cards.
//!
//! The operator never overbooks a card. The node makes sure, since a pod that is let in cannot be
//! taken back without harm.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use tranche_api::{
    has_ended,
    placement::{Placement, PlacementError},
};
use tranche_controller::{Change, Id};
use tranche_core::{Bytes, slices};
use tranche_ledger::LIMIT_FILE;

use crate::{
    driver::Card,
    pool_files,
    provider::Pools,
    store::{PodRecord, Store},
};

/// A placement, and what it books on each card.
#[derive(Clone)]
pub struct Placed {
    pub id: Id,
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
            status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
        });
        let running = statuses
            .filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
        Ok(Self {
            id: Id::of(pod),
            running: running.map(|status| status.name.clone()).collect(),
            booked: booked.into_iter().map(|(card, bytes)| (card, bytes.0)).collect(),
            placement,
        })
    }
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
            Change::Present(pod) if has_ended(&pod) => end(&Id::of(&pod).uid),
            Change::Present(pod) => {
                placements.extend(Placed::of(&pod).map(|it| (Id::of(&pod).uid, it)))
            }
            Change::Gone(pod) => end(&pod.uid),
            Change::Listed { began } => {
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
            store.pods.get(uid).is_some_and(|record| record.revision < placed.placement.revision)
        };
        let placements = self.placements.lock();
        let behind = placements.iter().filter(|(uid, placed)| is_behind(uid, placed));
        let mut behind: Vec<_> =
            behind.map(|(uid, placed)| (uid.clone(), placed.clone())).collect();
        drop(placements);
        // What is given back comes first, since a raise may need it.
        behind.sort_by_key(|(uid, placed)| {
            placed.booked.values().gt(store.pods[uid].booked.values())
        });
        for (uid, placed) in behind {
            let revision = placed.placement.revision;
            if let Err(error) = self.resize(store, &uid, placed)
                && let Some(PodRecord { namespace, name, stuck_at, .. }) = store.pods.get_mut(&uid)
                && std::mem::replace(stuck_at, revision) != revision
            {
                tracing::warn!(
                    namespace,
                    name,
                    error = format!("{error:#}"),
                    "cannot resize a pod"
                );
            }
        }
        let count = self.slices_for(store);
        self.slices.send_if_modified(|before| std::mem::replace(before, count) != count);
    }

    /// Whether a new size could not be applied, and is to be tried again.
    pub fn has_a_stuck_resize(&self) -> bool {
        self.store.lock().pods.values().any(|record| record.stuck_at > record.revision)
    }

    /// Whether some pod has been bound here that the kubelet has yet to ask about.
    pub fn expects_a_pod(&self) -> bool {
        let store = self.store.lock();
        self.placements.lock().keys().any(|uid| !store.pods.contains_key(uid))
    }

    /// Lets a pod's containers start, once its cards have room for it.
    pub fn admit(&self, store: &mut Store, uid: &str) -> Result<()> {
        if let Some(record) = store.pods.get(uid).filter(|record| !record.admitted) {
            self.check_room(store, uid, record.booked.iter())?;
            store.pods.get_mut(uid).into_iter().for_each(|record| record.admitted = true);
        }
        Ok(())
    }

    fn check_room<'a>(
        &self,
        store: &Store,
        uid: &str,
        wanted: impl Iterator<Item = (&'a String, &'a u64)>,
    ) -> Result<()> {
        let others = store.pods.iter().filter(|(other, it)| *other != uid && it.is_live());
        for (uuid, bytes) in wanted {
            let Ok(card) = self.card(uuid) else { continue };
            let allotment = self.allotment.lock();
            if let Some(withheld) = allotment.withheld(card) {
                bail!("{}", withheld.message);
            }
            let taken =
                others.clone().filter_map(|(_, it)| it.booked.get(uuid)).map(|it| Bytes(*it));
            let (wanted, free) = (Bytes(*bytes), allotment.capacity(card) - taken.sum());
            ensure!(
                wanted <= free,
                "the pod's placement books {wanted} of {uuid}, which has {free} free"
            );
        }
        Ok(())
    }

    fn resize(
        &self,
        store: &mut Store,
        uid: &str,
        Placed { placement, booked, .. }: Placed,
    ) -> Result<()> {
        let mut record = store.pods[uid].clone();
        if record.admitted {
            let raised =
                booked.iter().filter(|(card, bytes)| record.booked.get(*card) < Some(bytes));
            self.check_room(store, uid, raised)?;
        }
        for assignment in record.containers.values_mut() {
            let pool =
                placement.pools.get(assignment.pool).into_iter().flat_map(|pool| &pool.cards);
            for grant in &mut assignment.cards {
                // A container cannot be given other cards, and their order is that of its ledger.
                if let Some(new) = pool.clone().find(|new| new.uuid == grant.uuid) {
                    grant.clone_from(new);
                }
            }
        }
        for (pool, cards) in record.pools() {
            let folder = store.pool_folder(uid, pool);
            // A pool that has yet to be made will be made from the record.
            let Some(before) = pool_files::read_limit(&folder) else {
                continue;
            };
            let limit = self.limit(cards, before.managed_exempt)?;
            if limit != before {
                pool_files::replace(&folder.join(LIMIT_FILE), limit.to_string().as_bytes(), 0o444)?;
            }
        }
        store.pods.insert(uid.into(), PodRecord { revision: placement.revision, booked, ..record });
        store.save(uid)
    }

    /// A pod keeps its slices through a cut, so spare ones stand for what it has given back. One that
    /// is held is never withdrawn: the kubelet would fail its pod.
    fn slices_for(&self, store: &Store) -> u64 {
        let (mut spare, mut past_held) = (0, 0);
        for record in store.pods.values() {
            let each = record.containers.values().map(|assignment| &assignment.slices);
            past_held =
                each.clone().filter_map(|it| Some(it.last()? + 1)).fold(past_held, u64::max);
            if record.revision > 0 {
                let held = each.flatten().collect::<BTreeSet<_>>().len() as u64;
                let size = record.booked.keys().map(|card| Bytes(record.limit_on(card))).sum();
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
        let offered =
            self.installation.driver.cards.iter().filter(|it| allotment.withheld(it).is_none());
        let size = |card: &Card| {
            allotment.capacity(card).max(sizes.remove(&*card.uuid.to_string()).unwrap_or_default())
        };
        let capacity = offered.map(size).sum::<Bytes>() + sizes.into_values().sum();
        (slices::count(capacity) + spare).max(past_held)
    }
}
