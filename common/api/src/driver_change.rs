//! What a node's labels say of work on its driver.

use std::collections::BTreeMap;

/// NVIDIA's GPU Operator stops its own users of the driver by the values of these labels.
const DEPLOY: &str = "nvidia.com/gpu.deploy.";
const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";
/// From when it clears the node of pods until the new driver is ready.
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
        let is_paused = |why| {
            labels
                .iter()
                .any(|(key, it)| key.starts_with(DEPLOY) && it.contains(why))
        };
        let is_upgrading = labels
            .get(UPGRADE_STATE)
            .is_some_and(|it| UPGRADING.contains(&it.as_str()));
        if is_upgrading || is_paused("paused-for-driver-upgrade") {
            return Some(Self::Upgrade);
        }
        is_paused("paused-for-").then_some(Self::Other)
    }
}
