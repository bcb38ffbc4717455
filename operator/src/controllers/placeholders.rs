//! Shows node autoscalers the pods that are blocked by fragmentation.
//!
//! An autoscaler sees only a node's sum of free slices, so it adds no node for a pod that fits that sum
//! but no single card. Such a pod gets a placeholder: a pod that never runs, and asks for the same
//! resources on a node that has no shares yet. The autoscaler adds a node for the placeholder.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    Container, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec, Secret,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use tranche_api::{condition, names::SHARER};
use tranche_scheduler::{FragmentedPod, INSTANCE_TYPE};

use super::trigger::Trigger;
use crate::{index, leader::Context};

const MIN_INTERVAL: Duration = Duration::from_secs(2);
const MAX_PLACEHOLDERS: usize = 100;
const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
/// A placeholder's component label and its scheduler. There is no such scheduler, so it never runs.
const PLACEHOLDER: &str = "tranche-stand-in";

/// Whether the cluster has a node autoscaler. If not, what an earlier leader left for one is removed.
#[derive(Clone, Copy)]
pub enum Autoscaler {
    Present,
    Absent,
}

pub async fn run(ctx: &Context, autoscaler: Autoscaler) {
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    let mut some_may_exist = true;
    loop {
        let blocked = match autoscaler {
            Autoscaler::Present => ctx.scheduler.lock().fragmented_pods(MAX_PLACEHOLDERS),
            Autoscaler::Absent => Vec::new(),
        };
        if blocked.is_empty() && !some_may_exist {
            trigger.next_change().await;
            continue;
        }
        some_may_exist = !blocked.is_empty();
        if let Err(error) = reconcile(ctx, &blocked).await {
            some_may_exist = true;
            let error = format!("{error:#}");
            tracing::warn!(
                error,
                "cannot update the placeholder pods for the node autoscaler"
            );
        }
        trigger.next_interval().await;
    }
}

/// Leaves exactly one placeholder for each pod of `blocked`.
async fn reconcile(ctx: &Context, blocked: &[FragmentedPod]) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(ctx.client.clone());
    let mut missing: HashMap<_, _> = blocked
        .iter()
        .map(|pod| (placeholder_name(pod), pod))
        .collect();
    let by_label = ListParams::default().labels(&format!("{COMPONENT_LABEL}={PLACEHOLDER}"));
    for placeholder in pods.list(&by_label).await? {
        let name = placeholder.name_any();
        // One that was created but never marked as unschedulable is made again.
        let is_marked = placeholder
            .status
            .is_some_and(|status| status.conditions.is_some());
        if !is_marked || missing.remove(&name).is_none() {
            pods.delete(&name, &DeleteParams::default()).await?;
        }
    }
    for (name, blocked) in missing {
        if let Err(error) = create(ctx, &name, blocked).await {
            let pod = &blocked.pod;
            let error = format!("{error:#}");
            tracing::warn!(
                pod.namespace,
                pod.name,
                error,
                "cannot create a pod's placeholder for the node autoscaler"
            );
        }
    }
    Ok(())
}

/// The name changes with the number of excluded instance types, so an outdated placeholder is replaced.
fn placeholder_name(blocked: &FragmentedPod) -> String {
    format!(
        "stand-in-{}-{}",
        blocked.pod.uid,
        blocked.useless_types.len()
    )
}

async fn create(ctx: &Context, name: &str, blocked: &FragmentedPod) -> Result<()> {
    let Some(pod) = ctx.pods.get(&index::object_ref(&blocked.pod)).await? else {
        return Ok(());
    };
    // The chart owns this Secret, so uninstalling the chart deletes the placeholders.
    let secrets = Api::<Secret>::default_namespaced(ctx.client.clone());
    let owner = secrets.get_metadata(&ctx.config.name).await?;
    let description = format!(
        "A placeholder that never runs. It asks the node autoscaler for a node for the pod {}/{}",
        blocked.pod.namespace, blocked.pod.name
    );
    let placeholder = serde_json::from_value(json!({
        "metadata": {
            "name": name,
            "labels": {COMPONENT_LABEL: PLACEHOLDER},
            "annotations": {"kubernetes.io/description": description},
            "ownerReferences": [owner.owner_ref(&())],
        },
        "spec": placeholder_spec(&pod.spec.unwrap_or_default(), blocked),
    }))?;
    let pods = Api::<Pod>::default_namespaced(ctx.client.clone());
    pods.create(&PostParams::default(), &placeholder).await?;

    // Autoscalers look only at pods that a scheduler has marked in this way.
    let message = "this is a placeholder for a pod whose share fits on no card".into();
    let unschedulable = condition(&[], "PodScheduled", false, "Unschedulable", message);
    let patch = Patch::Strategic(json!({"status": {"conditions": [unschedulable]}}));
    pods.patch_status(name, &PatchParams::default(), &patch)
        .await?;
    Ok(())
}

/// Copies only what decides where the pod could run, and whether an autoscaler adds a node for it.
fn placeholder_spec(spec: &PodSpec, blocked: &FragmentedPod) -> Value {
    let containers: Vec<_> = spec.containers.iter().map(placeholder_container).collect();
    let init_containers: Vec<_> = spec
        .init_containers
        .iter()
        .flatten()
        .map(placeholder_container)
        .collect();
    let terms = node_selector_terms(spec, blocked);
    let node_affinity = (!terms.is_empty()).then(
        || json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}),
    );
    let pods_with_shares = json!({
        "labelSelector": {"matchLabels": {SHARER: "true"}},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    });
    json!({
        "schedulerName": PLACEHOLDER,
        "automountServiceAccountToken": false,
        "containers": containers,
        "initContainers": init_containers,
        "resources": spec.resources,
        // The API server works out the priority and the overhead from these.
        "priorityClassName": spec.priority_class_name,
        "runtimeClassName": spec.runtime_class_name,
        "nodeSelector": spec.node_selector,
        "tolerations": spec.tolerations,
        "affinity": {
            "nodeAffinity": node_affinity,
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [pods_with_shares]},
        },
    })
}

fn placeholder_container(container: &Container) -> Value {
    let resources = container
        .resources
        .as_ref()
        .map(|resources| json!({"requests": resources.requests, "limits": resources.limits}));
    // This policy makes an init container a sidecar, whose resources are added to the others'.
    let restart_policy = container
        .restart_policy
        .as_ref()
        .filter(|policy| *policy == "Always");
    json!({
        "name": container.name,
        "image": "never-run",
        "resources": resources,
        "restartPolicy": restart_policy,
    })
}

/// The pod's required node affinity, less the instance types that it could not use even if they were empty.
fn node_selector_terms(spec: &PodSpec, blocked: &FragmentedPod) -> Vec<NodeSelectorTerm> {
    let required = spec.affinity.as_ref().and_then(|affinity| {
        let node_affinity = affinity.node_affinity.as_ref()?;
        node_affinity
            .required_during_scheduling_ignored_during_execution
            .clone()
    });
    let mut terms = required.unwrap_or_default().node_selector_terms;
    if blocked.useless_types.is_empty() {
        return terms;
    }
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    let exclusion = NodeSelectorRequirement {
        key: INSTANCE_TYPE.into(),
        operator: "NotIn".into(),
        values: Some(blocked.useless_types.iter().cloned().collect()),
    };
    for term in &mut terms {
        term.match_expressions
            .get_or_insert_default()
            .push(exclusion.clone());
    }
    terms
}
