//! Answering the kubelet while the agent has no driver, as during maintenance.
//!
//! A kubelet that restarts admits its pods again. It fails one with a share in a container that is
//! not running, such as a finished init container, unless a plugin still advertises its slices.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tranche_device_plugin::{ContainerAllocateResponse, Provider, Slices, allocations};

use crate::{PLUGIN_FOLDER, provider::Pools, store};

/// Passes the kubelet's calls to the pools, and refuses them until there are any.
#[derive(Default)]
pub struct Standby {
    pub pools: OnceLock<Arc<Pools>>,
    /// Why there are none.
    pub why: Mutex<String>,
}

impl Standby {
    fn pools(&self) -> Result<&Arc<Pools>> {
        self.pools.get().with_context(|| {
            crate::messages::StartDelay::NodeNotOffering.message(&format!(
                "the node shares no GPU for now: {}",
                self.why.lock()
            ))
        })
    }
}

impl Provider for Standby {
    fn has_assigned(&self, pod_uid: &str, container: &str) -> bool {
        self.pools
            .get()
            .is_some_and(|pools| pools.has_assigned(pod_uid, container))
    }

    fn assign(
        &self,
        pod: &Pod,
        container: &str,
        slices: &Slices,
    ) -> Result<ContainerAllocateResponse> {
        self.pools()?.assign(pod, container, slices)
    }

    fn prepare(&self, slices: &Slices) -> Result<()> {
        self.pools()?.prepare(slices)
    }
}

/// How many slices must be advertised to include all that pods may hold. It writes nothing.
pub fn slices_in_use(state: &Path) -> u64 {
    let records = store::read_records(state).unwrap_or_default();
    let recorded = records
        .into_values()
        .flat_map(|record| record.containers.into_values());
    let allocated = allocations(PLUGIN_FOLDER.as_ref()).into_iter();
    let held = recorded
        .map(|assignment| assignment.slices)
        .chain(allocated.map(|allocation| allocation.slices));
    held.flatten()
        .max()
        .map_or(0, |last| last.saturating_add(1))
}
