//! Moves the operator's replicas apart when they have all ended up on one node.
//!
//! The scheduler spreads them over the nodes that are schedulable as they start. After a drain or an
//! outage that may have been a single node, and nothing in Kubernetes moves them later.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec, Taint, Toleration};
use kube::{
    Api, ResourceExt,
    api::{ListParams, VersionMatch},
};
use tokio::time::sleep;
use tranche_api::pod_condition;
use tranche_runtime::{Lenient, ObjectRef};

use super::evacuation::TEMPLATE_HASH;
use crate::{leader::Context, pods::Mode};

const REPLICA_LABELS: &str = "app.kubernetes.io/name=tranche,app.kubernetes.io/component=operator";
/// The replicas are not watched, so this controller polls.
const PERIOD: Duration = Duration::from_secs(30);

pub async fn run(ctx: &Context) {
    loop {
        sleep(PERIOD).await;
        if let Err(error) = reconcile(ctx).await {
            let error = format!("{error:#}");
            tracing::warn!(error, "cannot spread the operator's replicas over nodes");
        }
    }
}

/// Evicts one follower, if all replicas share a node and another node would take it.
pub async fn reconcile(ctx: &Context) -> Result<()> {
    let planned_at = Instant::now();
    let from_cache = ListParams::default()
        .at("0")
        .matching(VersionMatch::NotOlderThan);
    let pods = Api::<Pod>::default_namespaced(ctx.client.clone());
    let replicas = pods
        .list(&from_cache.clone().labels(REPLICA_LABELS))
        .await?
        .items;
    let Some(follower) = replicas
        .iter()
        .find(|pod| pod.name_any() != ctx.config.identity)
    else {
        return Ok(());
    };
    let Some(spec) = &follower.spec else {
        return Ok(());
    };
    // A rollout or a failure is left to run its course.
    let is_stable_on_same_node = |pod: &Pod| {
        pod.spec
            .as_ref()
            .is_some_and(|other| other.node_name == spec.node_name)
            && pod.labels().get(TEMPLATE_HASH) == follower.labels().get(TEMPLATE_HASH)
            && pod.metadata.deletion_timestamp.is_none()
            && pod_condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
    };
    if replicas.len() < 2 || !replicas.iter().all(is_stable_on_same_node) {
        return Ok(());
    }
    let node_labels = spec.node_selector.clone().unwrap_or_default();
    let selected = from_cache.labels_from(&node_labels.into_iter().collect());
    let nodes = Lenient::api(Api::<Node>::all(ctx.client.clone()));
    let nodes = nodes.list(&selected).await?;
    let mut nodes = nodes.into_iter().filter_map(Lenient::into_readable);
    if nodes.any(|node| node.metadata.name != spec.node_name && would_take(&node, spec)) {
        ctx.fence.confirm(planned_at).await?;
        ctx.pods.evict(&ObjectRef::of(follower), Mode::Real).await?;
        let name = follower.name_any();
        tracing::info!(name, "evicted a replica so that it starts on another node");
    }
    Ok(())
}

/// A node that is cordoned or not ready has a taint for that, which the replicas do not tolerate.
fn would_take(node: &Node, pod: &PodSpec) -> bool {
    // An affinity is not evaluated here, so the replica might come straight back.
    if pod.affinity.is_some() {
        return false;
    }
    let taints = node
        .spec
        .as_ref()
        .and_then(|spec| spec.taints.as_deref())
        .unwrap_or_default();
    let tolerations = pod.tolerations.as_deref().unwrap_or_default();
    taints.iter().all(|taint| {
        taint.effect == "PreferNoSchedule"
            || tolerations
                .iter()
                .any(|toleration| tolerates(toleration, taint))
    })
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let is_any_or = |field: &Option<String>, wanted: &str| {
        field
            .as_deref()
            .is_none_or(|given| given.is_empty() || given == wanted)
    };
    is_any_or(&toleration.key, &taint.key)
        && is_any_or(&toleration.effect, &taint.effect)
        && toleration.toleration_seconds.is_none()
        && (toleration.operator.as_deref() == Some("Exists") || toleration.value == taint.value)
}
