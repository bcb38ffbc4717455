//! Evicts the pods with shares from a node whose driver NVIDIA's GPU Operator is upgrading.
//!
//! The GPU Operator evicts only pods that ask for its own resources, and cannot unload a driver that
//! others hold. Like `kubectl drain`, this controller destroys nothing that would not come back, unless
//! it is told to.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::reasons::EventReason;

use super::evacuation::{self, Candidate, Evacuation};
use crate::{index, leader::Context};

/// Which pods are evicted for a driver upgrade.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct DriverUpgrades {
    /// Whether pods with shares are evicted from a node whose driver NVIDIA's GPU Operator is upgrading
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    evict_for_driver_upgrade: bool,
    /// For a driver upgrade, also evict pods that have no controller, though nothing will replace them
    #[arg(long)]
    driver_upgrade_force: bool,
    /// For a driver upgrade, also evict pods that have an emptyDir volume, though its data is lost
    #[arg(long)]
    driver_upgrade_delete_empty_dir: bool,
}

pub async fn run(ctx: &Context, settings: DriverUpgrades) {
    evacuation::run(ctx, settings).await;
}

impl Evacuation for DriverUpgrades {
    const EVICTED: EventReason = EventReason::DriverUpgrade;
    const NOT_EVICTED: EventReason = EventReason::DriverUpgradeBlocked;
    const CAUSE: &str = "its node's GPU driver is being upgraded";

    fn candidates(&mut self, ctx: &Context) -> Vec<Candidate> {
        let pods = ctx.scheduler.lock().pods_blocking_upgrades();
        pods.iter()
            .map(index::object_ref)
            .map(|pod| Candidate { pod, is_due: true })
            .collect()
    }

    fn reason_to_spare(&self, pod: &Pod) -> Option<String> {
        let has_controller = pod
            .owner_references()
            .iter()
            .any(|owner| owner.controller == Some(true));
        let volumes = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.volumes.as_deref())
            .unwrap_or_default();
        let has_empty_dir = volumes.iter().any(|volume| volume.empty_dir.is_some());
        let (why, chart_value) = if !self.evict_for_driver_upgrade {
            ("such evictions are turned off", "evictForDriverUpgrade")
        } else if !has_controller && !self.driver_upgrade_force {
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
            "{why}. The upgrade waits until you delete the pod, or set the chart value operator.{chart_value}=true"
        ))
    }
}
