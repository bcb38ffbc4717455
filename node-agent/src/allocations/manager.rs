//! Gives each container the pool and the cards that its pod's placement names.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    time::SystemTime,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tranche_api::{
    names::ALLOCATOR,
    placement::{Grant, PlacedPool, Placement},
};
use tranche_core::{Bytes, jax_fraction};
use tranche_device_plugin::{ContainerAllocateResponse, Provider, Slices};
use tranche_ledger::{GUARD_FILE, JAX_DEFAULT, LEDGER_FILE, POD_LIBRARIES, POD_POOL, limit::Limit};

use crate::{
    Libraries, ManagedMemory, Options,
    allotment::Allotment,
    driver::Card,
    driver_trial,
    health::{self, Absent},
    host::Host,
    injection::{self, Injection, PodList, mount},
    installation::Installation,
    ledger_volume,
    placements::Placed,
    pool_files::{self, make_folder},
    python_variables,
    report::{Offer, Unready},
    store::{Assignment, PRELOAD_LIST, Store},
};

pub const CONTROL_DEVICE: &str = "nvidiactl";

pub struct Pools {
    pub host: Host,
    pub installation: Installation,
    pub absent: Vec<Absent>,
    /// Where the agent finds the kubelet's folder for each pod.
    pub kubelet_pods: PathBuf,
    pub injection: Injection,
    /// Whether the guard is known to work with the driver.
    pub trusts_driver: AtomicBool,
    managed_exempt: bool,
    pub store: Mutex<Store>,
    /// The latest of each pod on the node, by UID. It is locked after the store.
    pub placements: Mutex<HashMap<String, Placed>>,
    /// It is locked after the store.
    pub allotment: Mutex<Allotment>,
    /// How many slices to advertise.
    pub slices: watch::Sender<u64>,
}

impl Pools {
    pub fn new(
        options: &Options,
        host: Host,
        installation: Installation,
        runtime: &str,
        libraries: Libraries,
        slices: watch::Sender<u64>,
        kubelet_pods: PathBuf,
    ) -> Result<Self, Unready> {
        let Installation { driver, files } = &installation;
        let known = health::memory::recall(&options.state_dir);
        let (faults, absent) = (
            health::recalled_faults(driver, &known),
            health::absent(driver, known),
        );
        // A node whose cards have all failed goes on saying which they were.
        if driver.cards.is_empty() && !absent.iter().any(|card| card.withheld.has_failed()) {
            return Err(Unready {
                reason: "NoCards",
                message: format!("the driver has no card to share. {}", driver.excuses()),
            });
        }
        let injection = injection::choose(options.injection, &host, runtime, &driver.cards);
        let injection = injection.map_err(Unready::because("NoInjection"))?;
        if injection == Injection::Mounts && !host.has(files.devices.join("nvidia-uvm")) {
            let message =
                "CUDA needs /dev/nvidia-uvm; run nvidia-modprobe -u -c 0 on the node".into();
            return Err(Unready {
                reason: "NoDriver",
                message,
            });
        }
        let store = Store::open(&options.state_dir, libraries)
            .map_err(Unready::because("StateUnusable"))?;
        let pools = Self {
            trusts_driver: driver_trial::is_trusted(&store.root, driver).into(),
            host,
            installation,
            injection,
            allotment: Allotment {
                choice: options.choice(),
                contested: Default::default(),
                faults,
            }
            .into(),
            managed_exempt: options.managed_memory == ManagedMemory::Exempt,
            absent,
            kubelet_pods,
            store: store.into(),
            placements: Mutex::default(),
            slices,
        };
        pools.reconcile(&mut pools.store.lock());
        Ok(pools)
    }

    pub fn offer(&self) -> Offer {
        let (driver, allotment) = (&self.installation.driver, self.allotment.lock());
        let publish = |card: &Card| tranche_api::Card {
            uuid: card.uuid.to_string(),
            model: card.model.clone(),
            total_bytes: card.total.0,
            capacity_bytes: allotment.capacity(card).0,
            ..Default::default()
        };
        let withheld = driver
            .cards
            .iter()
            .filter_map(|card| allotment.withheld(card));
        Offer {
            driver_version: driver.version.clone(),
            injection: self.injection.name(),
            cards: driver
                .cards
                .iter()
                .filter(|it| allotment.withheld(it).is_none())
                .map(publish)
                .collect(),
            withheld: withheld
                .chain(self.absent.iter().map(|it| it.withheld.clone()))
                .collect(),
        }
    }

    pub fn card(&self, uuid: &str) -> Result<&Card> {
        let found = self
            .installation
            .driver
            .cards
            .iter()
            .find(|card| card.uuid.to_string() == uuid);
        found.with_context(|| format!("the pod's card {uuid} is not on this node"))
    }

    /// The driver's release, if this container gets its files one by one.
    pub fn mounted_driver(&self, pod: &Pod, container: &str) -> Option<String> {
        (*self.injection.for_container(pod, container) == Injection::Mounts)
            .then(|| self.installation.driver.version.clone())
    }

    /// What a pool's limit file says of these cards.
    pub fn limit(&self, cards: &[Grant], managed_exempt: bool) -> Result<Limit> {
        let mut empty = Limit::default();
        empty.managed_exempt = managed_exempt;
        cards.iter().try_fold(empty, |limit, grant| {
            limit
                .with(self.card(&grant.uuid)?.uuid, grant.limit)
                .context("the placement has too many cards")
        })
    }

    /// The number of a container's pool, and the pool.
    fn place(&self, placement: &Placement, container: &str) -> Result<(usize, PlacedPool)> {
        let mut pools = placement.pools.iter().enumerate();
        let found = pools.find(|(_, pool)| pool.containers.iter().any(|name| name == container));
        let (number, pool) = found.context("the pod's placement has no pool for this container")?;
        pool.cards
            .iter()
            .try_for_each(|grant| self.card(&grant.uuid).map(drop))?;
        Ok((number, pool.clone()))
    }
}

impl Provider for Pools {
    fn has_assigned(&self, pod_uid: &str, container: &str) -> bool {
        self.store
            .lock()
            .pods
            .get(pod_uid)
            .is_some_and(|pod| pod.containers.contains_key(container))
    }

    fn assign(
        &self,
        pod: &Pod,
        container: &str,
        slices: &Slices,
    ) -> Result<ContainerAllocateResponse> {
        let (mut store, uid) = (self.store.lock(), pod.uid().unwrap_or_default());
        let placement = Placed::of(pod);
        let placed = match &placement {
            Ok(placed) => self.place(&placed.placement, container),
            Err(error) => Err(anyhow!("{error}")),
        };
        let refusal = placed.as_ref().err().map(|error| format!("{error:#}"));
        let (
            pool,
            PlacedPool {
                containers, cards, ..
            },
        ) = placed.unwrap_or_default();

        let own_cards: Vec<_> = cards
            .iter()
            .filter_map(|grant| self.card(&grant.uuid).ok())
            .collect();
        let injection = self.injection.for_container(pod, container);
        let mut edit = injection.edit(
            &self.host,
            &store.root,
            &self.installation.files,
            &own_cards,
        );
        let (libraries, folder) = (
            store.library_folder(&store.digest),
            store.pool_folder(&uid, pool),
        );
        edit.mounts.extend([
            mount(&libraries, POD_LIBRARIES, true),
            // As a folder, so that a new limit can be renamed into place.
            mount(&folder, POD_POOL, true),
            mount(
                &ledger_volume::path(&folder),
                format!("{POD_POOL}/{LEDGER_FILE}"),
                false,
            ),
        ]);
        let (pod_list, pod_folder) = (PodList::of(pod, container), store.pod_folder(&uid));
        let guard_only = libraries.join(PRELOAD_LIST);
        edit.mounts.extend(injection::preload_mounts(
            &guard_only,
            &pod_folder,
            pod_list.as_ref(),
        ));
        injection::leave_room_for_volumes(&mut edit, pod, container);

        // Locks on this file show which shared blocks are alive, and a runtime gives each container
        // a file of its own. The toolkit instead gives every container the node's.
        let own_control_device = containers.len() > 1
            && *injection != Injection::Toolkit
            && pool_files::can_hold_devices(&store.root);
        if own_control_device {
            edit.mounts.push(mount(
                &folder.join(CONTROL_DEVICE),
                format!("/dev/{CONTROL_DEVICE}"),
                false,
            ));
        }
        if let Some(fraction) = cards
            .iter()
            .map(|grant| Bytes(grant.limit))
            .min()
            .and_then(jax_fraction)
        {
            edit.envs.insert(JAX_DEFAULT.into(), fraction);
        }
        let allocator = pod
            .annotations()
            .get(ALLOCATOR)
            .and_then(|text| text.parse().ok());
        for (name, value) in python_variables(POD_LIBRARIES.as_ref(), allocator.unwrap_or_default())
        {
            edit.envs
                .insert(name.into(), value.to_string_lossy().into());
        }

        tracing::debug!(
            pod.metadata.namespace,
            pod.metadata.name,
            container,
            ?cards,
            refusal,
            "assigned"
        );
        let (at, slices, guard) = (SystemTime::now(), slices.clone(), store.digest.clone());
        let assignment = Assignment {
            at,
            slices,
            pool,
            cards,
            refusal,
            guard,
            own_control_device,
            mounted_driver: self.mounted_driver(pod, container),
            pod_list: pod_list.clone(),
        };
        let record = store.pods.entry(uid.clone()).or_default();
        (record.namespace, record.name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        // A pod's containers may be served from different revisions. The oldest is brought up to date.
        if let Ok(Placed {
            placement, booked, ..
        }) = placement
            && (record.containers.is_empty() || placement.revision < record.revision)
        {
            (record.revision, record.booked) = (placement.revision, booked);
        }
        record.containers.insert(container.into(), assignment);
        // `prepare` tries again, where a failure can be borne.
        let _ = store.save(&uid);
        // Already, because an earlier release would start the container without making this.
        if let Some(list) = &pod_list {
            let _ = list.write_guard_only(&pod_folder);
        }
        self.reconcile(&mut store);
        Ok(edit)
    }

    fn prepare(&self, slices: &Slices) -> Result<()> {
        ensure!(
            self.trusts_driver.load(Ordering::Relaxed),
            "the node's driver has not passed the self-test (see kubectl get gpunodes)"
        );
        let mut store = self.store.lock();
        // Slices pass from pod to pod, so the latest to be given these is the one that holds them.
        let all = store.pods.iter().flat_map(|(uid, pod)| {
            pod.containers
                .values()
                .map(move |assignment| (uid, assignment))
        });
        let holders = all.filter(|(_, assignment)| assignment.slices == *slices);
        let Some(uid) = holders
            .max_by_key(|(_, it)| it.at)
            .map(|(uid, _)| uid.clone())
        else {
            bail!("the node has lost its record of this container's pool; create the pod again");
        };
        self.admit(&mut store, &uid)?;
        store.save(&uid)?;
        store.install_libraries()?;
        self.injection
            .prepare(&store.root, &self.installation.files)?;
        // An init container and its successor can hold the same slices, for different pools.
        let own = store
            .pods
            .get(&uid)
            .into_iter()
            .flat_map(|pod| pod.containers.values());
        own.filter(|assignment| assignment.slices == *slices)
            .try_for_each(|assignment| {
                if let Some(refusal) = &assignment.refusal {
                    bail!("{refusal}");
                }
                let version = &self.installation.driver.version;
                let same_driver = assignment
                    .mounted_driver
                    .as_ref()
                    .is_none_or(|mounted| mounted == version);
                ensure!(
                    same_driver,
                    "the node's driver has changed to {version}; create the pod again"
                );
                let libraries = store.library_folder(&assignment.guard);
                let has_guard = [GUARD_FILE, PRELOAD_LIST]
                    .iter()
                    .all(|file| libraries.join(file).is_file());
                ensure!(
                    has_guard,
                    "the node has lost this container's guard; create the pod again"
                );

                let limit = self.limit(&assignment.cards, self.managed_exempt)?;
                let folder = store.pool_folder(&uid, assignment.pool);
                make_folder(&folder)?;
                if let Some(list) = &assignment.pod_list {
                    list.write(
                        &self.host,
                        &self.kubelet_pods.join(&uid),
                        &store.pod_folder(&uid),
                    )?;
                }
                if assignment.own_control_device {
                    let model = self
                        .host
                        .view(self.installation.files.devices.join(CONTROL_DEVICE));
                    pool_files::copy_device(&model, &folder.join(CONTROL_DEVICE))
                        .context("cannot make the control device")?;
                }
                // The ledger comes last, so that a pool with one is whole.
                pool_files::create_limit(&folder, &limit)
                    .and_then(|()| ledger_volume::create(&folder))
                    .with_context(|| format!("cannot make a pool in {}", folder.display()))
            })
    }
}
