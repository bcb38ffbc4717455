//! Reads from a node's labels whether NVIDIA's GPU Operator is working on its driver.

use std::collections::BTreeMap;

/// The GPU Operator stops its own components by setting these labels to `paused-for-<reason>`.
const DEPLOY_PREFIX: &str = "nvidia.com/gpu.deploy.";
const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";
/// The upgrade's states from when it starts to remove pods until the new driver is ready.
const UPGRADING: [&str; 3] = [
    "pod-deletion-required",
    "drain-required",
    "pod-restart-required",
];

/// Why NVIDIA's GPU Operator needs a node's driver to be free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverChange {
    /// The driver is to be replaced. If no pod is in its way, the node is not cordoned.
    Upgrade,
    /// Something else, such as a change of MIG mode.
    Other,
}

impl DriverChange {
    /// Reads a node's labels.
    pub fn of(labels: &BTreeMap<String, String>) -> Option<Self> {
        let is_paused = |marker| {
            labels
                .iter()
                .any(|(key, value)| key.starts_with(DEPLOY_PREFIX) && value.contains(marker))
        };
        let is_upgrading = labels
            .get(UPGRADE_STATE)
            .is_some_and(|state| UPGRADING.contains(&state.as_str()));
        if is_upgrading || is_paused("paused-for-driver-upgrade") {
            return Some(Self::Upgrade);
        }
        is_paused("paused-for-").then_some(Self::Other)
    }
}
