//! Keeps the `GpuAvailability` up to date.

use std::time::{Duration, Instant};

use kube::{
    Api,
    api::{Patch, PatchParams},
};
use tranche_api::{AvailableCards, GpuAvailability, GpuAvailabilitySpec, GpuAvailabilityStatus};
use tranche_scheduler::CardGroup;

use super::trigger::Trigger;
use crate::leader::{Context, FIELD_MANAGER};

const MIN_INTERVAL: Duration = Duration::from_secs(5);
/// How often it is applied though nothing has changed, in case it has been deleted. The API server
/// stores nothing for an apply that changes nothing.
const REPAIR_INTERVAL: Duration = Duration::from_mins(10);

pub async fn run(ctx: &Context) {
    let api = Api::<GpuAvailability>::all(ctx.client.clone());
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    let mut written: Option<(Vec<CardGroup>, Instant)> = None;
    loop {
        let groups = ctx.scheduler.lock().card_groups();
        let last = written.as_ref();
        if !last.is_some_and(|(last, at)| *last == groups && at.elapsed() < REPAIR_INTERVAL) {
            let params = PatchParams::apply(FIELD_MANAGER).force();
            let patch = Patch::Apply(availability(&groups));
            match api.patch(GpuAvailability::NAME, &params, &patch).await {
                Ok(_) => written = Some((groups, Instant::now())),
                Err(error) => tracing::warn!(%error, "cannot write the GpuAvailability"),
            }
        }
        trigger.next_change().await;
    }
}

fn availability(groups: &[CardGroup]) -> GpuAvailability {
    let cards = groups.iter().map(|group| AvailableCards {
        model: group.model.clone(),
        capacity: group.capacity.to_string(),
        node_labels: group.node_labels.clone(),
        most_free: group.most_free.to_string(),
    });
    let mut availability = GpuAvailability::new(GpuAvailability::NAME, GpuAvailabilitySpec {});
    availability.status = Some(GpuAvailabilityStatus {
        cards: cards.collect(),
    });
    availability
}
