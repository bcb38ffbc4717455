//! What the leader does without being asked. Each controller is a `run` function that never returns.
//!
//! A controller works in passes. It asks the scheduler what differs from how it should be, releases the
//! lock, and makes the writes. A write that fails is not repeated as it was: the next pass works it out
//! again from the latest state.

mod trigger;

mod evacuation;

mod late_placement;
mod placeholders;

mod applied_quotas;
mod autoscaled_nodes;
mod availability;
mod claim_statuses;
mod claim_templates;
mod claimed_slices;
mod driver_upgrade;
mod failed_cards;
mod gpu_node_readiness;
mod lost_slots;
mod no_room;
mod node_taints;
mod own_schedulers;
mod quota_status;
pub mod replica_spread;
mod requeue;
mod resize;
mod scheduling_gates;

use std::time::Duration;

pub use self::{driver_upgrade::DriverUpgrades, placeholders::Autoscaler};
use crate::leader::Context;

/// What the administrator has chosen for the controllers.
pub struct Config {
    pub driver_upgrades: DriverUpgrades,
    /// How long a card must have been failed before pods are evicted from it.
    pub failed_card_grace: Duration,
    /// How long there must have been no room to wake a pod before it is evicted.
    pub no_room_grace: Duration,
    pub autoscaler: Autoscaler,
    /// Whether pods may keep their own schedulers.
    pub keeps_schedulers: bool,
}

/// Runs every controller until it is dropped.
pub async fn run(ctx: &Context, config: &Config) {
    tokio::join!(
        applied_quotas::run(ctx),
        autoscaled_nodes::run(ctx, config.autoscaler),
        availability::run(ctx),
        claim_statuses::run(ctx),
        claim_templates::run(ctx),
        claimed_slices::run(ctx, config.keeps_schedulers),
        driver_upgrade::run(ctx, config.driver_upgrades),
        failed_cards::run(ctx, config.failed_card_grace),
        gpu_node_readiness::run(ctx),
        lost_slots::run(ctx),
        no_room::run(ctx, config.no_room_grace),
        node_taints::run(ctx),
        own_schedulers::run(ctx),
        placeholders::run(ctx, config.autoscaler),
        quota_status::run(ctx),
        replica_spread::run(ctx),
        requeue::run(ctx),
        resize::run(ctx),
        scheduling_gates::run(ctx),
    );
}
