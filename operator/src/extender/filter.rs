//! `filter`: on which of the nodes that `kube-scheduler` offers does the pod's share fit?

use std::{borrow::Cow, collections::HashMap, fmt::Display, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tranche_core::unschedulable::NODES_REFUSED;
use tranche_scheduler::Candidates;

use super::evict::evict_victims;
use crate::{
    index,
    leader::{Context, now},
};

/// How long a pod of a new namespace holds up `kube-scheduler`, until the watch shows that namespace.
const NAMESPACE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExtenderArgs<'a> {
    pod: Pod,
    #[serde(borrow)]
    node_names: Vec<NodeName<'a>>,
}

/// A request can name thousands of nodes, so each name is borrowed from its body.
#[derive(Deserialize)]
struct NodeName<'a>(#[serde(borrow)] Cow<'a, str>);

impl AsRef<str> for NodeName<'_> {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

/// Reserves memory on the best node. If the pod fits nowhere, it starts any evictions that make room.
pub async fn filter(ctx: Arc<Context>, args: ExtenderArgs<'_>) -> Value {
    let ExtenderArgs { pod, node_names } = args;
    // Without this wait, `kube-scheduler` could run any distance ahead of the API server.
    drop(ctx.bind_permits.acquire().await);
    let info = match index::pod_info(&pod) {
        Ok(info) => info,
        Err(problems) => return refuse(&node_names, problems),
    };
    let namespace = &info.meta.key.namespace;
    if timeout(NAMESPACE_TIMEOUT, until_known(&ctx, namespace))
        .await
        .is_err()
    {
        // After an error, unlike a refusal, `kube-scheduler` soon asks again by itself.
        return json!({"Error": format!("Tranche has yet to see the labels of namespace {namespace}")});
    }
    let candidates = if pod.spec.as_ref().is_some_and(has_node_preferences) {
        Candidates::All
    } else {
        Candidates::Best
    };
    let result = ctx
        .scheduler
        .lock()
        .filter(&info, &node_names, candidates, now());
    let failure = match result {
        Ok(nodes) => return json!({"NodeNames": nodes}),
        Err(failure) => failure,
    };
    ctx.scheduler_changed.send_replace(());
    if let Some(eviction) = failure.eviction {
        tokio::spawn(evict_victims(ctx, eviction));
    }
    refuse(&node_names, failure.diagnosis)
}

/// Waits until the scheduler can tell which quotas cover a namespace.
async fn until_known(ctx: &Context, namespace: &str) {
    let mut changes = ctx.scheduler_changed.subscribe();
    while ctx.scheduler.lock().awaits_namespace(namespace) {
        // This cannot fail, because the context owns the sender.
        let _ = changes.changed().await;
    }
}

fn refuse(nodes: &[NodeName], why: impl Display) -> Value {
    // `kube-scheduler` takes the message for a format string when it writes the pod's event.
    let message = format!("{NODES_REFUSED}{why}").replace('%', " percent");
    let failed: HashMap<_, _> = nodes.iter().map(|node| (&node.0, &message)).collect();
    // On a node that is merely "failed", `kube-scheduler` would evict pods without freeing any one card.
    json!({"NodeNames": [], "FailedAndUnresolvableNodes": failed})
}

/// Whether the pod prefers some nodes to others. If so, `kube-scheduler` gets to choose among all that fit.
fn has_node_preferences(spec: &PodSpec) -> bool {
    let affinity = json!(spec.affinity);
    let has_preferred_terms = |kind: &str| {
        let terms = affinity[kind]["preferredDuringSchedulingIgnoredDuringExecution"].as_array();
        terms.is_some_and(|terms| !terms.is_empty())
    };
    let mut constraints = spec.topology_spread_constraints.iter().flatten();
    ["nodeAffinity", "podAffinity", "podAntiAffinity"]
        .into_iter()
        .any(has_preferred_terms)
        || constraints.any(|constraint| constraint.when_unsatisfiable == "ScheduleAnyway")
}
