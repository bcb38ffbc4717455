//! Puts together all of a container's edits.

use std::{io, path::Path, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{names::ALLOCATOR, placement::PlacedPool, reasons::ReadyReason};
use tranche_core::{Bytes, jax_fraction};
use tranche_ledger::{JAX_DEFAULT, LEDGER_FILE, POD_LIBRARIES, POD_POOL};

use super::{
    container_edits::{ContainerEdits, Mount},
    detect::{self, Injection},
    driver_edits::{driver_edits, for_container, leave_room_for_volumes},
    driver_folder, links,
    preload::{PreloadSource, preload_mounts},
};
use crate::{
    conditions::NotReady,
    config::InjectionMode,
    host::{
        driver::Card, installation::Installation, ledger_volume, libraries::python_variables,
        pool_files,
    },
    state_dir::layout::{PRELOAD_LIST, StateDir},
};

pub const CONTROL_DEVICE: &str = "nvidiactl";

/// A container, and what it is to get.
pub struct ContainerRequest<'a> {
    pub pod: &'a Pod,
    pub container: &'a str,
    /// Its pool's number in the placement.
    pub pool_number: usize,
    pub pool: &'a PlacedPool,
    pub cards: &'a [&'a Card],
    /// The build of the libraries.
    pub digest: &'a str,
}

/// A container's edits, and what must be remembered of them in order to start it.
pub struct Injected {
    pub edits: ContainerEdits,
    pub own_control_device: bool,
    pub mounted_driver: Option<String>,
    pub preload_source: Option<PreloadSource>,
}

pub struct Injector {
    installation: Arc<Installation>,
    state: StateDir,
    injection: Injection,
}

impl Injector {
    /// `runtime` is as the node reports it, such as `containerd://2.1.4`.
    pub fn new(
        mode: InjectionMode,
        runtime: &str,
        installation: Arc<Installation>,
        state: StateDir,
    ) -> Result<Self, NotReady> {
        let Installation { host, driver, .. } = &*installation;
        let injection = detect::choose(mode, host, runtime, &driver.cards)
            .map_err(NotReady::because(ReadyReason::NoInjection))?;
        if injection == Injection::Mounts && !installation.device_path("nvidia-uvm").exists() {
            return Err(NotReady::new(
                ReadyReason::NoDriver,
                "CUDA needs /dev/nvidia-uvm, which is missing; run nvidia-modprobe -u -c 0 on the node",
            ));
        }
        Ok(Self {
            installation,
            state,
            injection,
        })
    }

    /// How the node gives containers their cards, as its `GpuNode` says it.
    pub fn method_name(&self) -> &'static str {
        self.injection.name()
    }

    /// The driver's release, if this container gets its files one by one.
    pub fn mounted_driver(&self, pod: &Pod, container: &str) -> Option<String> {
        let injection = for_container(&self.injection, pod, container);
        (*injection == Injection::Mounts).then(|| self.installation.driver.version.clone())
    }

    /// Makes the links to the driver that edits refer to. Whatever the node does now, a container
    /// may have been given mounts.
    pub fn link_driver(&self) -> io::Result<()> {
        let libraries = &self.installation.files.libraries;
        for library in libraries {
            links::make(self.state.root(), &library.file)?;
        }
        driver_folder::make(self.state.root(), libraries)
    }

    /// Whether the node still has all that these edits mount of the driver. The guard's and the
    /// pool's files are checked as the container starts.
    pub fn has_driver_files(&self, edits: &ContainerEdits) -> bool {
        let is_of_driver = |source: &&Path| {
            !source.starts_with(self.state.pods()) && !source.starts_with(self.state.libraries())
        };
        edits
            .mounts
            .iter()
            .map(|mount| mount.host_path.as_path())
            .filter(is_of_driver)
            .all(|source| self.installation.host.has(source))
    }

    /// It writes nothing.
    pub fn inject(&self, request: &ContainerRequest) -> Injected {
        let ContainerRequest { pod, container, .. } = *request;
        let uid = pod.uid().unwrap_or_default();
        let libraries = self.state.build(request.digest);
        let pool_folder = self.state.pool(&uid, request.pool_number);
        let injection = for_container(&self.injection, pod, container);
        let preload_source = PreloadSource::of(pod, container);

        let mut edits = driver_edits(
            injection,
            &self.installation,
            self.state.root(),
            request.cards,
        );
        edits.mounts.extend([
            Mount::read_only(&libraries, POD_LIBRARIES),
            // As a folder, so that a new limit can be renamed into place.
            Mount::read_only(&pool_folder, POD_POOL),
            Mount::writable(
                &ledger_volume::path(&pool_folder),
                format!("{POD_POOL}/{LEDGER_FILE}"),
            ),
        ]);
        edits.mounts.extend(preload_mounts(
            &libraries.join(PRELOAD_LIST),
            &self.state.pod(&uid),
            preload_source.as_ref(),
        ));
        leave_room_for_volumes(&mut edits, pod, container);

        // Locks on this file show which shared blocks are alive, and a runtime gives each container
        // a file of its own. The toolkit instead gives every container the node's.
        let own_control_device = request.pool.containers.len() > 1
            && *injection != Injection::Toolkit
            && pool_files::can_hold_devices(self.state.root());
        if own_control_device {
            let device = pool_folder.join(CONTROL_DEVICE);
            edits
                .mounts
                .push(Mount::writable(&device, format!("/dev/{CONTROL_DEVICE}")));
        }
        add_framework_variables(&mut edits, pod, request.pool);

        Injected {
            edits,
            own_control_device,
            mounted_driver: self.mounted_driver(pod, container),
            preload_source,
        }
    }
}

fn add_framework_variables(edits: &mut ContainerEdits, pod: &Pod, pool: &PlacedPool) {
    let smallest_limit = pool.cards.iter().map(|grant| Bytes(grant.limit)).min();
    if let Some(fraction) = smallest_limit.and_then(jax_fraction) {
        edits.env.insert(JAX_DEFAULT.into(), fraction);
    }
    let allocator = pod
        .annotations()
        .get(ALLOCATOR)
        .and_then(|text| text.parse().ok());
    for (name, value) in python_variables(Path::new(POD_LIBRARIES), allocator.unwrap_or_default()) {
        edits
            .env
            .insert(name.into(), value.to_string_lossy().into());
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_webhook_protects_the_folder_in_which_the_guard_looks() {
        assert_eq!(tranche_api::names::POD_ROOT, tranche_ledger::POD_ROOT);
    }
}
