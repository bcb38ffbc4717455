//! Puts together all of a container's edits.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{
    delivery::Delivery, names::ALLOCATOR, placement::PlacedPool, reasons::ReadyReason,
};
use tranche_core::{Bytes, jax_fraction};
use tranche_ledger::{JAX_DEFAULT, LEDGER_FILE, POD_LIBRARIES, POD_POOL};

use super::{
    cdi,
    container_edits::{ContainerEdits, Mount},
    container_spec::sets_variable,
    detect::{self, Injection},
    driver_edits::{driver_edits, for_container},
    driver_folder, links,
    preload::{PreloadSource, image_list, preload_mounts},
    runtime_settings::RuntimeSettings,
};
use crate::{
    conditions::NotReady,
    config::InjectionMode,
    host::{driver::Card, installation::Installation, ledger_volume, libraries::python_variables},
    state_dir::layout::{CDI_HOOK, PRELOAD_LIST, StateDir},
};

/// Stands for the release of a driver whose files are gone. It equals no real one.
const UNKNOWN_DRIVER: &str = "unknown";

const JAX_PREALLOCATE: &str = "XLA_PYTHON_CLIENT_PREALLOCATE";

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
    pub uses_cdi: bool,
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
        delivery: Delivery,
        runtime: &str,
        installation: Arc<Installation>,
        state: StateDir,
    ) -> Result<Self, NotReady> {
        let Installation { host, driver, .. } = &*installation;
        let settings = RuntimeSettings::read(host, runtime);
        if delivery == Delivery::Dra
            && let Some(why) = settings.why_no_cdi()
        {
            let message =
                format!("{why}, and DRA needs CDI; turn it on, or set delivery to device-plugin");
            return Err(NotReady::new(ReadyReason::NoInjection, message));
        }
        let injection = detect::choose(mode, &settings, &driver.cards)
            .map_err(NotReady::because(ReadyReason::NoInjection))?;
        if injection != Injection::Toolkit && !installation.device_path("nvidia-uvm").exists() {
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

    /// Whether new containers get their cards from the agent's CDI specification.
    pub fn uses_cdi(&self) -> bool {
        self.injection == Injection::Cdi
    }

    /// Replaces an earlier release's hook, which may not read this one's arguments.
    pub fn update_cdi_hook(&self) -> Result<()> {
        if self.state.root().join(CDI_HOOK).exists() {
            cdi::install_hook(&self.state)?;
        }
        Ok(())
    }

    /// Whatever the node does now, a container may have been given CDI devices.
    pub fn write_cdi_specification(&self) -> Result<()> {
        cdi::write(&self.installation, &self.state)
    }

    /// Makes the links to the driver that edits refer to. Whatever the node does now, a container
    /// may have been given mounts.
    pub fn link_driver(&self) -> Result<()> {
        let libraries = &self.installation.files.libraries;
        for library in libraries {
            links::make(self.state.root(), &library.file)?;
        }
        Ok(driver_folder::make(self.state.root(), libraries)?)
    }

    /// The release of the driver whose files these edits mount one by one, if they do. It is the
    /// node's if they are all there, once [`Self::link_driver`] has run.
    pub fn mounted_driver(&self, edits: &ContainerEdits) -> Option<String> {
        let is_of_driver = |source: &&Path| {
            !source.starts_with(self.state.pods()) && !source.starts_with(self.state.libraries())
        };
        let files = edits.mounts.iter().filter(|mount| mount.read_only);
        let sources = files.map(|mount| mount.host_path.as_path());
        let mut sources = sources.filter(is_of_driver).peekable();
        sources.peek()?;
        Some(
            if sources.all(|source| self.installation.host.has(source)) {
                self.installation.driver.version.clone()
            } else {
                UNKNOWN_DRIVER.into()
            },
        )
    }

    /// It writes nothing.
    pub fn inject(&self, request: &ContainerRequest) -> Injected {
        let ContainerRequest { pod, container, .. } = *request;
        let uid = pod.uid().unwrap_or_default();
        let libraries = self.state.build(request.digest);
        let pool_folder = self.state.pool(&uid, request.pool_number);
        let injection = for_container(self.injection, pod, container);
        let mut edits = driver_edits(
            injection,
            &self.installation,
            self.state.root(),
            request.cards,
            pod,
            container,
        );
        let uses_cdi = !edits.cdi_devices.is_empty();
        edits.mounts.extend([
            Mount::read_only(&libraries, POD_LIBRARIES),
            // As a folder, so that a new limit can be renamed into place.
            Mount::read_only(&pool_folder, POD_POOL),
            Mount::writable(
                &ledger_volume::path(&pool_folder),
                format!("{POD_POOL}/{LEDGER_FILE}"),
            ),
        ]);

        let pod_folder = self.state.pod(&uid);
        let preload_source = PreloadSource::of(pod, container);
        let preload_list = match &preload_source {
            Some(source) => Some(source.file(&pod_folder)),
            None => uses_cdi.then(|| image_list(&pod_folder, container)),
        };
        edits.mounts.extend(preload_mounts(
            &libraries.join(PRELOAD_LIST),
            preload_list.as_deref(),
        ));

        // Locks on this file show which shared blocks are alive, and a runtime gives each container
        // a file of its own.
        let own_control_device = request.pool.containers.len() > 1;
        if own_control_device {
            let device = ledger_volume::device_folder(
                &pool_folder,
                self.state.root(),
                &self.installation.host,
            );
            let path = format!("/dev/{CONTROL_DEVICE}");
            edits.mounts.retain(|mount| mount.container_path != path);
            edits
                .mounts
                .push(Mount::writable(&device.join(CONTROL_DEVICE), path));
        }
        add_framework_variables(&mut edits, pod, request.pool);
        // JAX would take three quarters of the limit as it starts, and all of that would be burst.
        if request.pool.is_elastic() && !sets_variable(pod, container, JAX_PREALLOCATE) {
            edits.env.insert(JAX_PREALLOCATE.into(), "false".into());
        }

        Injected {
            edits,
            own_control_device,
            uses_cdi,
            mounted_driver: (injection == Injection::Mounts)
                .then(|| self.installation.driver.version.clone()),
            preload_source,
        }
    }
}

fn add_framework_variables(edits: &mut ContainerEdits, pod: &Pod, pool: &PlacedPool) {
    let smallest_limit = pool.cards.iter().map(|card| Bytes(card.limit)).min();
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
