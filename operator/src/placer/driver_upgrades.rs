//! Clearing a node whose driver NVIDIA's GPU Operator is upgrading.
//!
//! It evicts only pods that ask for its own resources, and cannot unload a driver that others hold.
//! Like `kubectl drain`, it destroys nothing that would not come back unless it is told to.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::names::events;
use tranche_runtime::ObjectRef;

use super::{evacuate::Evacuation, term::Term};

/// Which pods are evicted for a driver upgrade.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct DriverUpgrades {
    /// Whether pods with shares are evicted from a node whose driver NVIDIA's GPU Operator is upgrading
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    evict_for_driver_upgrade: bool,
    /// Evict those that have no controller too, though nothing will replace them
    #[arg(long)]
    driver_upgrade_force: bool,
    /// Evict those that have an emptyDir volume too, though its data is lost
    #[arg(long)]
    driver_upgrade_delete_empty_dir: bool,
}

impl Evacuation for DriverUpgrades {
    const EVICTED: &str = events::DRIVER_UPGRADE;
    const STAYS: &str = events::DRIVER_UPGRADE_BLOCKED;
    const CAUSE: &str = "its node's GPU driver is being upgraded";

    fn due(&mut self, term: &Term) -> Vec<ObjectRef> {
        term.books.lock().in_way_of_upgrades()
    }

    fn objection(&self, pod: &Pod) -> Option<String> {
        let is_bare = !pod
            .owner_references()
            .iter()
            .any(|owner| owner.controller == Some(true));
        let mut volumes = pod
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten());
        let has_empty_dir = volumes.any(|volume| volume.empty_dir.is_some());
        let (why, value) = if !self.evict_for_driver_upgrade {
            ("such evictions are turned off", "evictForDriverUpgrade")
        } else if is_bare && !self.driver_upgrade_force {
            ("it has no controller to replace it", "driverUpgrade.force")
        } else if has_empty_dir && !self.driver_upgrade_delete_empty_dir {
            (
                "its emptyDir data would be lost",
                "driverUpgrade.deleteEmptyDir",
            )
        } else {
            return None;
        };
        Some(format!(
            "{why}. It holds the upgrade up until it is deleted, or the chart has operator.{value}=true"
        ))
    }
}
