//! Advertises `tranche.dev/claimed-slices` on nodes. Other schedulers do not ignore that resource, as
//! Tranche's does, and would find it on none.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_api::names::CLAIMED_SLICES;
use tranche_runtime::Lenient;

use super::trigger::Trigger;
use crate::leader::Context;

const MIN_INTERVAL: Duration = Duration::from_millis(500);

/// If they are not to be advertised, this takes them off the nodes.
pub async fn run(ctx: &Context, are_advertised: bool) {
    let nodes = Lenient::api(Api::<Node>::all(ctx.client.clone()));
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    loop {
        let changes = ctx.scheduler.lock().claimed_slice_changes(are_advertised);
        for (node, count) in changes {
            let amount = json!({CLAIMED_SLICES: count.map(|count| count.to_string())});
            let patch =
                Patch::Merge(json!({"status": {"capacity": amount, "allocatable": amount}}));
            if let Err(error) = nodes
                .patch_status(&node, &PatchParams::default(), &patch)
                .await
            {
                tracing::warn!(node, %error, "cannot set a node's {CLAIMED_SLICES}");
            }
        }
        trigger.next_change().await;
    }
}
