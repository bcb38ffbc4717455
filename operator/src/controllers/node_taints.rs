//! Taints a node on which another device plugin offers a card that has shares, and removes the startup
//! taint from a node that is ready.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_runtime::Lenient;
use tranche_scheduler::{TaintAction, TaintChange};

use super::trigger::Trigger;
use crate::{index, leader::Context};

const MIN_INTERVAL: Duration = Duration::from_millis(500);

pub async fn run(ctx: &Context) {
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    loop {
        let stale = ctx.scheduler.lock().taint_changes();
        if stale.is_empty() {
            trigger.next_change().await;
            continue;
        }
        for TaintChange {
            node,
            taint,
            action,
        } in stale
        {
            let key = index::taint_key(taint);
            match change_taint(ctx, &node, key, action).await {
                Ok(()) => tracing::info!(node, key, ?action, "changed a node's taint"),
                Err(error) => tracing::warn!(node, key, %error, "cannot change a node's taint"),
            }
        }
        trigger.next_interval().await;
    }
}

async fn change_taint(
    ctx: &Context,
    name: &str,
    key: &str,
    action: TaintAction,
) -> kube::Result<()> {
    let nodes = Lenient::api(Api::<Node>::all(ctx.client.clone()));
    let Some(node) = nodes.get(name).await?.into_readable() else {
        return Ok(());
    };
    let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
    taints.retain(|taint| taint.key != key);
    if action == TaintAction::Add {
        taints.push(Taint {
            key: key.into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        });
    }
    // The patch replaces the whole list, so it must fail if someone else has changed the node.
    let patch = json!({
        "metadata": {"resourceVersion": node.metadata.resource_version},
        "spec": {"taints": taints},
    });
    nodes
        .patch(name, &PatchParams::default(), &Patch::Merge(patch))
        .await?;
    Ok(())
}
