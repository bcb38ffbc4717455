//! Moving the operator's replicas apart again.
//!
//! The scheduler spreads them over the nodes that are open as they start. After a drain or an outage
//! that may have been one node, and nothing in Kubernetes moves them later.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec, Taint, Toleration};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams, VersionMatch},
};
use tokio::time::sleep;
use tranche_api::pod_condition;
use tranche_runtime::{Lenient, ObjectRef};

use super::{failed_cards::TEMPLATE_HASH, term::Term};

const REPLICAS: &str = "app.kubernetes.io/name=tranche,app.kubernetes.io/component=operator";
const PERIOD: Duration = Duration::from_secs(30);

impl Term {
    pub(super) async fn keep_replicas_apart(&self) {
        loop {
            sleep(PERIOD).await;
            if let Err(error) = self.move_a_replica().await {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot move the replicas apart"
                );
            }
        }
    }

    /// Evicts one that follows, if they all share a node and another would take it.
    pub(super) async fn move_a_replica(&self) -> Result<()> {
        let planned = Instant::now();
        let cached = ListParams::default()
            .at("0")
            .matching(VersionMatch::NotOlderThan);
        let pods = Api::<Pod>::default_namespaced(self.client.clone());
        let replicas = pods.list(&cached.clone().labels(REPLICAS)).await?.items;
        let Some(follower) = replicas
            .iter()
            .find(|pod| pod.name_any() != self.options.identity)
        else {
            return Ok(());
        };
        let Some(spec) = &follower.spec else {
            return Ok(());
        };
        // A rollout or a failure is left to run its course.
        let is_settled_beside = |pod: &Pod| {
            pod.spec
                .as_ref()
                .is_some_and(|other| other.node_name == spec.node_name)
                && pod.labels().get(TEMPLATE_HASH) == follower.labels().get(TEMPLATE_HASH)
                && pod.metadata.deletion_timestamp.is_none()
                && pod_condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
        };
        if replicas.len() < 2 || !replicas.iter().all(is_settled_beside) {
            return Ok(());
        }
        let selector = spec
            .node_selector
            .clone()
            .unwrap_or_default()
            .into_iter()
            .collect();
        let nodes = Lenient::api(Api::<Node>::all(self.client.clone()));
        let nodes = nodes.list(&cached.labels_from(&selector)).await?;
        let mut nodes = nodes.into_iter().filter_map(Lenient::into_readable);
        if nodes.any(|node| node.metadata.name != spec.node_name && would_take(&node, spec)) {
            self.confirm(planned).await?;
            self.request_eviction(&ObjectRef::of(follower), &PostParams::default())
                .await?;
            tracing::info!(
                name = follower.name_any(),
                "evicted a replica to move it apart"
            );
        }
        Ok(())
    }
}

/// A node that is cordoned or not ready has a taint for it, which the replicas do not ask to tolerate.
fn would_take(node: &Node, pod: &PodSpec) -> bool {
    let mut taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    // An affinity can only be another webhook's, and the replica might come straight back.
    pod.affinity.is_none()
        && taints.all(|taint| {
            let mut tolerations = pod.tolerations.iter().flatten();
            taint.effect == "PreferNoSchedule"
                || tolerations.any(|toleration| tolerates(toleration, taint))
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
