//! Corrects what node autoscalers make of a node whose cards are shared.
//!
//! - They may not remove a node while its pods would fit on no other node's cards.
//! - Cluster Autoscaler takes a node with its cloud's GPU label to be unready until it offers a
//!   resource that the autoscaler knows as a GPU. A few such nodes stop it from adding any. So the
//!   node gets one of those resources that hands out no card.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tranche_api::names::{AUTOSCALER_GPU, SCALE_DOWN_BLOCKED};
use tranche_runtime::Lenient;
use tranche_scheduler::ScaleDown;

use super::{placeholders::Autoscaler, trigger::Trigger};
use crate::leader::Context;

/// Karpenter can remove a node within seconds of the change that seems to allow it.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// With server-side apply, an annotation that someone else has set too outlasts Tranche's.
const FIELD_MANAGER: &str = "tranche-autoscaled-nodes";

pub async fn run(ctx: &Context, autoscaler: Autoscaler) {
    let nodes = Lenient::api(Api::<Node>::all(ctx.client.clone()));
    let params = PatchParams::apply(FIELD_MANAGER).force();
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    loop {
        let (marks, seemingly_unready) = {
            let scheduler = ctx.scheduler.lock();
            let marks = match autoscaler {
                Autoscaler::Present => scheduler.scale_down_changes(),
                Autoscaler::Absent => scheduler.scale_down_marks_to_clear(),
            };
            (marks, scheduler.nodes_unready_to_autoscaler())
        };
        if marks.is_empty() && seemingly_unready.is_empty() {
            trigger.next_change().await;
            continue;
        }
        for (node, scale_down) in marks {
            let patch = Patch::Apply(marked(&node, scale_down));
            match nodes.patch(&node, &params, &patch).await {
                Ok(_) => tracing::info!(node, ?scale_down, "marked a node for the autoscaler"),
                Err(error) => tracing::warn!(node, %error, "cannot mark a node for the autoscaler"),
            }
        }
        for node in seemingly_unready {
            let one = json!({AUTOSCALER_GPU: "1"});
            let patch = Patch::Merge(json!({"status": {"capacity": one, "allocatable": one}}));
            if let Err(error) = nodes
                .patch_status(&node, &PatchParams::default(), &patch)
                .await
            {
                tracing::warn!(node, %error, "cannot give a node the resource {AUTOSCALER_GPU}");
            }
        }
        trigger.next_interval().await;
    }
}

fn marked(name: &str, scale_down: ScaleDown) -> Value {
    let mut node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}});
    if scale_down == ScaleDown::Blocked {
        node["metadata"]["annotations"] = json!({
            SCALE_DOWN_BLOCKED: "true",
            "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
            "karpenter.sh/do-not-disrupt": "true",
        });
    }
    node
}
