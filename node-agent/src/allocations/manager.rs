//! Gives each container the pool and the cards that its pod's placement names.

use std::{collections::HashMap, path::Path, sync::Arc, time::SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tranche_api::placement::{PlacedPool, Placement};
use tranche_core::Bytes;

use super::{
    admission::{Clearances, check_capacity},
    checkpoint::Checkpoint,
    driver_limits::DriverLimits,
    files::PodFiles,
    library_store::LibraryStore,
    placed_pod::PlacedPod,
    record::{Allocation, ContainerKey, PodRecord, PodRecords, Slices},
    recovery::{self, DeliveredEdits},
    resize::apply_resizes,
    snapshot::Snapshot,
};
use crate::{
    config::Options,
    edits::{ContainerDevice, ContainerEdits, ContainerRequest, Injector},
    host::{installation::Installation, libraries::Libraries},
    inventory::Inventory,
    state_dir::{
        layout::{CDI_HOOK, DRIVER_LINKS, LIBRARIES, StateDir},
        selinux::label_for_containers,
    },
};

/// Reading its snapshot never waits. Every other method may wait for the disk, so async code must
/// not call one directly.
pub struct Manager {
    installation: Arc<Installation>,
    inventory: watch::Receiver<Arc<Inventory>>,
    injector: Injector,
    state_dir: StateDir,
    libraries: LibraryStore,
    files: PodFiles,
    driver_limits: Option<DriverLimits>,
    /// Whether new pods get the driver's own limit. Those that have it keep it in any case.
    sets_driver_limits: bool,
    state: Mutex<State>,
    snapshot: watch::Sender<Arc<Snapshot>>,
}

struct State {
    checkpoint: Checkpoint,
    /// The latest of each pod on the node, by UID.
    placements: HashMap<String, PlacedPod>,
    clearances: Clearances,
    /// Whether the API server has listed the node's pods, so that lost records have been rebuilt.
    has_listed_pods: bool,
    /// Whether this agent has made the files that all containers share.
    has_prepared_node: bool,
}

impl Manager {
    /// Reads the state folder. `kubelet_pods` is where the kubelet keeps a folder for each pod.
    pub fn open(
        options: &Options,
        libraries: Libraries,
        installation: Arc<Installation>,
        inventory: watch::Receiver<Arc<Inventory>>,
        injector: Injector,
        kubelet_pods: &Path,
    ) -> Result<Self> {
        let state_dir = StateDir::new(&options.state_dir);
        let libraries = LibraryStore::new(state_dir.clone(), libraries);
        let checkpoint = Checkpoint::open(state_dir.clone(), &libraries, &installation.host)?;
        let snapshot = Snapshot {
            records: checkpoint.records.clone(),
            placements: HashMap::new(),
        };
        Ok(Self {
            files: PodFiles {
                state: state_dir.clone(),
                installation: installation.clone(),
                kubelet_pods: kubelet_pods.into(),
                managed_memory: options.managed_memory,
            },
            driver_limits: DriverLimits::new(installation.clone()),
            sets_driver_limits: options.driver_limit,
            installation,
            inventory,
            injector,
            state_dir,
            libraries,
            state: Mutex::new(State {
                checkpoint,
                placements: HashMap::new(),
                clearances: Clearances::new(),
                has_listed_pods: false,
                has_prepared_node: false,
            }),
            snapshot: watch::Sender::new(Arc::new(snapshot)),
        })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshot.subscribe()
    }

    /// Records what a container is to get, and returns its edits. It cannot fail: a container that
    /// must not start gets no card, and [`Self::prepare`] says why.
    pub fn allocate(&self, pod: &Pod, container: &str, slices: &Slices) -> ContainerEdits {
        let inventory = self.inventory();
        let uid = pod.uid().unwrap_or_default();
        let placed = PlacedPod::of(pod);
        let found = match &placed {
            Ok(placed) => find_pool(&placed.placement, container, &inventory),
            Err(error) => Err(anyhow!("{error}")),
        };
        let rejection = found.as_ref().err().map(|error| format!("{error:#}"));
        let (pool_number, pool) = found.unwrap_or_default();
        let cards: Vec<_> = pool
            .cards
            .iter()
            .filter_map(|card| inventory.card(&card.uuid).ok())
            .collect();
        let injected = self.injector.inject(&ContainerRequest {
            pod,
            container,
            pool_number,
            pool: &pool,
            cards: &cards,
            digest: self.libraries.digest(),
        });
        tracing::debug!(
            pod.metadata.namespace,
            pod.metadata.name,
            container,
            cards = ?pool.cards,
            rejection,
            "allocated"
        );
        let allocation = Allocation {
            allocated_at: SystemTime::now(),
            slices: slices.clone(),
            pool: pool_number,
            cards: pool.cards,
            rejection,
            digest: self.libraries.digest().into(),
            own_control_device: injected.own_control_device,
            uses_cdi: injected.uses_cdi,
            mounted_driver: injected.mounted_driver,
            preload_source: injected.preload_source,
        };

        self.update(|state| {
            let record = state.checkpoint.records.entry(uid.clone()).or_default();
            record.namespace = pod.namespace().unwrap_or_default();
            record.name = pod.name_any();
            // A pod's containers may be allocated from different revisions. The record has the
            // oldest, so that all are then brought up to date.
            if let Ok(placed) = placed
                && (record.containers.is_empty() || placed.placement.revision < record.revision)
            {
                record.revision = placed.placement.revision;
                record.booked = placed.booked;
            }
            record
                .containers
                .insert(container.into(), allocation.clone());
            // `prepare` tries again, where a failure can be borne.
            let _ = state.checkpoint.save(&uid);
            self.files
                .create_fallback_preload_list(&uid, container, &allocation);
            self.apply_resizes(state);
        });
        injected.edits
    }

    /// Makes all that a container needs in order to start, if it may. It is called before each start.
    pub fn prepare(&self, key: &ContainerKey) -> Result<()> {
        self.update(|state| {
            let inventory = self.inventory();
            ensure!(
                inventory.is_driver_trusted(),
                "the node's driver has not passed Tranche's self-test; see kubectl get gpunodes"
            );
            let uid = &key.pod_uid;
            let record = state.checkpoint.records.get(uid);
            let allocation = record
                .and_then(|record| record.containers.get(&key.container))
                .context(LostRecord)?
                .clone();
            let is_first_start = record.is_some_and(|record| !record.admitted);
            admit(
                &mut state.checkpoint.records,
                &state.clearances,
                &inventory,
                uid,
            )?;
            if is_first_start
                && self.sets_driver_limits
                && let Some(limits) = &self.driver_limits
                && let Some(record) = state.checkpoint.records.get_mut(uid)
                // A restore that the driver refused would ruin its process.
                && !record.is_elastic()
            {
                limits.start(uid, record);
            }
            state.checkpoint.save(uid)?;
            self.prepare_node(state)?;
            self.check_can_start(&allocation)?;
            self.files.create(key, &allocation, &inventory)?;
            label_for_containers(self.state_dir.root(), &self.state_dir.pod(uid))
        })
    }

    /// Takes in a pod as the API server now has it. If its record has been lost, that is rebuilt
    /// with what `read_delivered` gives for its UID.
    pub fn apply(&self, pod: &Pod, read_delivered: impl FnOnce(&str) -> Vec<DeliveredEdits>) {
        self.update(|state| {
            if let Ok(placed) = PlacedPod::of(pod) {
                self.recover(&mut state.checkpoint, pod, &placed, read_delivered);
                state.placements.insert(placed.id.uid.clone(), placed);
            }
            self.apply_resizes(state);
        });
    }

    /// Notes that a pod has ended or been deleted. Its files stay until [`Self::release`].
    pub fn end(&self, uid: &str) {
        self.update(|state| {
            state.placements.remove(uid);
            if let Some(record) = state.checkpoint.records.get_mut(uid) {
                record.end();
            }
            self.apply_resizes(state);
        });
    }

    /// Notes that every pod which the API server had at `began` has been applied. Those that were
    /// allocated before then and are not among them have ended.
    pub fn finish_listing(&self, began: SystemTime) {
        self.update(|state| {
            state.has_listed_pods = true;
            for (uid, record) in &mut state.checkpoint.records {
                let mut allocations = record.containers.values();
                let is_older = allocations.all(|allocation| allocation.allocated_at < began);
                if is_older && !state.placements.contains_key(uid) {
                    record.end();
                }
            }
            self.apply_resizes(state);
        });
    }

    /// Forgets a pod that has no process left, and removes its files.
    pub fn release(&self, uid: &str) -> Result<()> {
        self.update(|state| {
            ContainerDevice::remove_all(uid);
            let removed = state.checkpoint.remove(uid);
            self.apply_resizes(state);
            removed
        })
    }

    /// Says which bookings no burst is in the way of.
    pub fn set_clearances(&self, clearances: Clearances) {
        self.update(|state| {
            state.clearances = clearances;
            self.apply_resizes(state);
        });
    }

    /// Tries again to apply the sizes that pods, or the driver, could not be given.
    pub fn retry_resizes(&self) {
        let snapshot = self.snapshot();
        let lacks_driver_limit = |record: &PodRecord| {
            record.is_limited_by_driver && record.driver_limits != record.booked
        };
        if !snapshot.stuck_resizes().is_empty() || snapshot.records.values().any(lacks_driver_limit)
        {
            self.update(|state| self.apply_resizes(state));
        }
    }

    /// Fails if the state folder could not take a new pod. Otherwise it writes whatever is missing.
    pub fn repair_state_dir(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.checkpoint.repair(&self.libraries)?;
        if !state.has_prepared_node {
            self.prepare_node(&mut state)?;
        }
        Ok(())
    }

    /// Removes the builds of the libraries that no pod uses, once every pod is known.
    pub fn remove_unused_libraries(&self) -> Result<()> {
        let state = self.state.lock();
        if state.has_listed_pods {
            self.libraries.remove_unused(&state.checkpoint.records)?;
        }
        Ok(())
    }

    /// Stores how many of a pod's refusals have been reported, and says whether that is a new count.
    pub fn mark_refusals_reported(&self, uid: &str, count: u64) -> bool {
        self.update(|state| match state.checkpoint.records.get_mut(uid) {
            Some(record) if record.refusals_reported != count => {
                record.refusals_reported = count;
                // At worst the next agent reports them again.
                let _ = state.checkpoint.save(uid);
                true
            }
            _ => false,
        })
    }

    /// Changes the state, and publishes the result before any other change can be made.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let last = self.snapshot();
        if last.records != state.checkpoint.records || last.placements != state.placements {
            self.snapshot.send_replace(Arc::new(Snapshot {
                records: state.checkpoint.records.clone(),
                placements: state.placements.clone(),
            }));
        }
        result
    }

    fn inventory(&self) -> Arc<Inventory> {
        self.inventory.borrow().clone()
    }

    fn apply_resizes(&self, state: &mut State) {
        let inventory = self.inventory();
        apply_resizes(
            &mut state.checkpoint,
            &state.placements,
            &state.clearances,
            &inventory,
            &self.files,
            &self.libraries,
        );
        if let Some(limits) = &self.driver_limits {
            limits.update(&mut state.checkpoint.records, &state.placements);
        }
    }

    /// Makes whatever is missing of the files that all containers share.
    fn prepare_node(&self, state: &mut State) -> Result<()> {
        self.libraries.install()?;
        self.injector.link_driver()?;
        if !state.has_prepared_node {
            self.injector.update_cdi_hook()?;
        }
        let records = state.checkpoint.records.values();
        let mut allocations = records.flat_map(|record| record.containers.values());
        if self.injector.uses_cdi() || allocations.any(|allocation| allocation.uses_cdi) {
            self.injector.write_cdi_specification()?;
        }
        let root = self.state_dir.root();
        for name in [LIBRARIES, DRIVER_LINKS, CDI_HOOK] {
            if root.join(name).exists() {
                label_for_containers(root, &root.join(name))?;
            }
        }
        state.has_prepared_node = true;
        Ok(())
    }

    fn check_can_start(&self, allocation: &Allocation) -> Result<()> {
        if let Some(rejection) = &allocation.rejection {
            bail!("{rejection}");
        }
        let version = &self.installation.driver.version;
        let mounted = allocation.mounted_driver.as_ref();
        ensure!(
            mounted.is_none_or(|mounted| mounted == version),
            "the node's driver has changed to {version} since the pod was created; create the pod again"
        );
        ensure!(
            self.libraries.has_guard(&allocation.digest),
            "the node has lost the library that enforces this container's limit; create the pod again"
        );
        Ok(())
    }

    /// Gives a pod its record, if it should have one and has none that can be read.
    fn recover(
        &self,
        checkpoint: &mut Checkpoint,
        pod: &Pod,
        placed: &PlacedPod,
        read_delivered: impl FnOnce(&str) -> Vec<DeliveredEdits>,
    ) {
        let uid = &placed.id.uid;
        let existing = checkpoint.records.get(uid);
        if existing.is_some_and(|record| !record.containers.is_empty()) {
            return;
        }
        let libraries = self.state_dir.libraries();
        let Some(mut record) =
            recovery::rebuild(pod, placed, &self.injector, &libraries, read_delivered)
        else {
            return;
        };
        tracing::warn!(
            record.namespace,
            record.name,
            "rebuilt a pod's record from its placement"
        );
        record.is_of_later_version = existing.is_some_and(|record| record.is_of_later_version);
        checkpoint.records.insert(uid.clone(), record);
        // `Checkpoint::repair` tries again.
        let _ = checkpoint.save(uid);
    }
}

/// The kubelet is starting a container of which the agent knows nothing.
#[derive(Debug, thiserror::Error)]
#[error("the node has lost its record of this container's pool; create the pod again")]
pub struct LostRecord;

/// The number of a container's pool, and the pool.
fn find_pool(
    placement: &Placement,
    container: &str,
    inventory: &Inventory,
) -> Result<(usize, PlacedPool)> {
    let (number, pool) = placement
        .pools
        .iter()
        .enumerate()
        .find(|(_, pool)| pool.containers.iter().any(|name| name == container))
        .context("the pod's placement has no pool for this container; create the pod again")?;
    for card in &pool.cards {
        inventory.card(&card.uuid)?;
    }
    Ok((number, pool.clone()))
}

/// Lets a pod's containers start, once its cards have room for it.
fn admit(
    records: &mut PodRecords,
    clearances: &Clearances,
    inventory: &Inventory,
    uid: &str,
) -> Result<()> {
    if let Some(record) = records.get(uid)
        && !record.admitted
    {
        for (card, bytes) in &record.booked {
            check_capacity(records, clearances, inventory, uid, card, Bytes(*bytes))?;
        }
    }
    if let Some(record) = records.get_mut(uid) {
        record.admitted = true;
    }
    Ok(())
}
