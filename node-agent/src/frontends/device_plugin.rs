//! The front end for the kubelet's device plugin API.
//!
//! It also answers while the agent has no driver, as during maintenance. A kubelet that restarts
//! admits its pods again. It fails one with a share in a container that is not running, such as a
//! finished init container, unless a plugin still advertises its slices.

use std::{
    convert::Infallible,
    path::Path,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::sync::watch;
use tranche_device_plugin::{
    Kubelet, PLUGIN_FOLDER, Provider, Retryable, Slices,
    proto::{self, ContainerAllocateResponse},
    read_checkpoint,
};

use super::slices::{count_including, count_to_advertise, held_slices, holders};
use crate::{
    allocations::{DeliveredEdits, LostRecord, Manager, MemoryStillHeld, Snapshot, read_records},
    blocking::unblock,
    channels::{changed, current, publish},
    edits::{ContainerEdits, DeviceNode, Mount},
    inventory::Inventory,
    messages::StartDelay,
    state_dir::layout::StateDir,
};

/// Passes the kubelet's calls to the manager, and refuses them until there is one.
#[derive(Default)]
pub struct DevicePlugin {
    manager: OnceLock<Arc<Manager>>,
    /// Why there is no manager.
    standby_reason: Mutex<String>,
    /// The plugin registers once this is set.
    kubelet: watch::Sender<Option<Kubelet>>,
    slice_count: watch::Sender<u64>,
    is_registered: watch::Sender<bool>,
}

impl DevicePlugin {
    /// Answers the kubelet, from the time that there are slices to advertise.
    pub async fn serve(self: &Arc<Self>) -> Infallible {
        let kubelet = current(&mut self.kubelet.subscribe()).await;
        tranche_device_plugin::serve(
            Path::new(PLUGIN_FOLDER),
            kubelet,
            self.clone(),
            self.slice_count.subscribe(),
            &self.is_registered,
        )
        .await
    }

    /// True while the kubelet has the list of slices.
    pub fn registration(&self) -> watch::Receiver<bool> {
        self.is_registered.subscribe()
    }

    pub fn is_standing_by(&self) -> bool {
        self.manager.get().is_none()
    }

    /// Whether some pod has been bound here that the kubelet has yet to ask about.
    pub fn expects_a_pod(&self) -> bool {
        self.manager
            .get()
            .is_some_and(|manager| manager.snapshot().expects_a_pod())
    }

    /// Sets what a container that cannot start for want of a manager is told.
    pub fn set_standby_reason(&self, reason: &str) {
        *self.standby_reason.lock() = reason.into();
    }

    /// Registers with just the slices that pods may hold, if there are any. It writes no file.
    pub async fn stand_by(&self, kubelet: Kubelet, state: StateDir) {
        if self.kubelet.borrow().is_some() {
            return;
        }
        let count = unblock(move || count_in_use(&state)).await;
        if count > 0 {
            publish(&self.slice_count, count);
            self.kubelet.send_replace(Some(kubelet));
        }
    }

    /// Starts passing calls to the manager, and keeps the number of slices current.
    pub async fn advertise(
        &self,
        kubelet: Kubelet,
        manager: Arc<Manager>,
        mut inventory: watch::Receiver<Arc<Inventory>>,
    ) -> Infallible {
        let mut allocations = self.manager.get_or_init(|| manager).subscribe();
        // The count comes first, so that the kubelet never sees fewer slices than pods hold.
        self.update_count(&mut allocations, &mut inventory);
        self.kubelet.send_replace(Some(kubelet));
        loop {
            tokio::select! {
                () = changed(&mut allocations) => {}
                () = changed(&mut inventory) => {}
            }
            self.update_count(&mut allocations, &mut inventory);
        }
    }

    fn update_count(
        &self,
        allocations: &mut watch::Receiver<Arc<Snapshot>>,
        inventory: &mut watch::Receiver<Arc<Inventory>>,
    ) {
        let allocations = allocations.borrow_and_update().clone();
        let inventory = inventory.borrow_and_update().clone();
        publish(
            &self.slice_count,
            count_to_advertise(&allocations, &inventory),
        );
    }

    fn manager(&self) -> Result<&Arc<Manager>> {
        self.manager.get().with_context(|| {
            let reason = self.standby_reason.lock();
            StartDelay::NodeNotOffering
                .message(&format!("the node shares no GPU for now: {reason}"))
        })
    }
}

impl Provider for DevicePlugin {
    fn is_allocated(&self, pod_uid: &str, container: &str) -> bool {
        self.manager
            .get()
            .is_some_and(|manager| manager.snapshot().is_allocated(pod_uid, container))
    }

    fn allocate(
        &self,
        pod: &Pod,
        container: &str,
        slices: &Slices,
    ) -> Result<ContainerAllocateResponse> {
        Ok(to_response(
            self.manager()?.allocate(pod, container, slices),
        ))
    }

    fn pre_start(&self, slices: &Slices) -> Result<()> {
        let manager = self.manager()?;
        let keys = holders(&manager.snapshot(), slices);
        ensure!(!keys.is_empty(), LostRecord);
        for key in keys {
            manager.prepare(&key).map_err(mark_if_retryable)?;
        }
        Ok(())
    }
}

/// What the kubelet's checkpoint says that it gives the containers of a pod.
pub fn read_delivered(pod_uid: &str) -> Vec<DeliveredEdits> {
    read_checkpoint(Path::new(PLUGIN_FOLDER))
        .into_iter()
        .filter(|entry| entry.pod_uid == pod_uid)
        .map(|entry| DeliveredEdits {
            container: entry.container,
            slices: entry.slices,
            edits: from_response(entry.response),
        })
        .collect()
}

fn mark_if_retryable(error: anyhow::Error) -> anyhow::Error {
    if error.is::<MemoryStillHeld>() {
        Retryable(StartDelay::MemoryStillHeld.message(&error.to_string())).into()
    } else {
        error
    }
}

/// How many slices must be advertised to include all that pods may hold.
fn count_in_use(state: &StateDir) -> u64 {
    let records = read_records(state).unwrap_or_default();
    let by_agent = records.values().flat_map(held_slices);
    let entries = read_checkpoint(Path::new(PLUGIN_FOLDER));
    let by_kubelet = entries.into_iter().flat_map(|entry| entry.slices);
    count_including(by_agent.chain(by_kubelet))
}

fn to_response(edits: ContainerEdits) -> ContainerAllocateResponse {
    let mounts = edits.mounts.into_iter().map(|mount| proto::Mount {
        host_path: mount.host_path.display().to_string(),
        container_path: mount.container_path,
        read_only: mount.read_only,
    });
    let devices = edits
        .device_nodes
        .into_iter()
        .map(|node| proto::DeviceSpec {
            host_path: node.host_path.display().to_string(),
            container_path: node.container_path,
            permissions: node.permissions,
        });
    let cdi_devices = edits
        .cdi_devices
        .into_iter()
        .map(|name| proto::CdiDevice { name });
    ContainerAllocateResponse {
        envs: edits.env.into_iter().collect(),
        mounts: mounts.collect(),
        devices: devices.collect(),
        cdi_devices: cdi_devices.collect(),
    }
}

fn from_response(response: ContainerAllocateResponse) -> ContainerEdits {
    let mounts = response.mounts.into_iter().map(|mount| Mount {
        host_path: mount.host_path.into(),
        container_path: mount.container_path,
        read_only: mount.read_only,
    });
    let device_nodes = response.devices.into_iter().map(|device| DeviceNode {
        host_path: device.host_path.into(),
        container_path: device.container_path,
        permissions: device.permissions,
    });
    let cdi_devices = response.cdi_devices.into_iter().map(|device| device.name);
    ContainerEdits {
        env: response.envs.into_iter().collect(),
        mounts: mounts.collect(),
        device_nodes: device_nodes.collect(),
        cdi_devices: cdi_devices.collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_come_back_from_the_kubelet_as_they_were_sent() {
        let edits = ContainerEdits {
            env: [("NAME".into(), "value".into())].into(),
            device_nodes: vec![DeviceNode {
                host_path: "/driver/dev/nvidia0".into(),
                container_path: "/dev/nvidia0".into(),
                permissions: "rw".into(),
            }],
            mounts: vec![
                Mount::read_only(Path::new("/state/pool"), "/pool"),
                Mount::writable(Path::new("/state/ledger"), "/pool/ledger"),
            ],
            cdi_devices: vec!["nvidia.com/gpu=0".into()],
        };
        assert_eq!(from_response(to_response(edits.clone())), edits);
    }
}
