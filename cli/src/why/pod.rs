//! Chooses what to say about one pod.

use k8s_openapi::api::core::v1::{Event, Pod};
use kube::ResourceExt;
use tranche_api::{
    PodWithoutShare, has_ended,
    names::{GPU_MEMORY, SHARER, SLICES, is_size},
    placement::Placement,
    reasons::EventReason,
};

use super::{
    containers,
    evictions::last_eviction,
    finding::{Finding, Topic},
    pending,
    placed::PlacedPod,
    refusals, running,
};
use crate::{
    model::{
        advice,
        objects::{is_ready, is_terminating, last_event_message, node_of},
        snapshot::Snapshot,
    },
    scheduling::capacity::{NodeCapacity, node_capacities},
    terminal::format_bytes,
};

/// Explains whatever has a pod's name: the pod if it exists, and else the last that had the name.
/// It is empty if there is no pod, and none of Tranche's events is about one.
///
/// `events` are those of every pod that has had the name, oldest first.
pub fn explain_name(
    name: &str,
    pod: Option<&Pod>,
    events: &[Event],
    snapshot: &Snapshot,
) -> Vec<Finding> {
    let uid = match pod {
        Some(pod) => pod.uid(),
        None => events
            .last()
            .and_then(|event| event.involved_object.uid.clone()),
    };
    let (own_events, earlier_events): (Vec<_>, Vec<_>) = events
        .iter()
        .partition(|event| event.involved_object.uid == uid);
    let mut findings = match pod {
        Some(pod) => explain(
            pod,
            &own_events,
            snapshot,
            node_capacities(snapshot).as_deref(),
        ),
        None => explain_deleted(name, &own_events),
    };
    if !findings.is_empty() {
        let earlier_pod = format!("An earlier pod named {name}");
        findings.extend(last_eviction(&earlier_pod, &earlier_events));
    }
    findings
}

/// `events` are the pod's own, oldest first. `nodes` is None if the user may not read `GpuNode`s.
pub fn explain(
    pod: &Pod,
    events: &[&Event],
    snapshot: &Snapshot,
    nodes: Option<&[NodeCapacity]>,
) -> Vec<Finding> {
    let name = pod.name_any();
    if !pod.labels().contains_key(SHARER) {
        let eviction = last_eviction(&format!("Pod {name}"), events);
        return vec![eviction.unwrap_or_else(|| without_share(pod, events, snapshot))];
    }
    if node_of(pod).is_none() {
        let state = failed(pod).unwrap_or_else(|| pending::explain(pod, snapshot, nodes));
        let mut findings = vec![state];
        findings.extend(not_writable(&name, events));
        return findings;
    }
    match Placement::of(pod) {
        Ok(placement) => explain_placed(&PlacedPod::new(pod, placement, snapshot), events),
        Err(error) => {
            let summary = format!("Tranche cannot tell which card pod {name} is on.");
            vec![Finding::new(Topic::Failed, summary).quote("Reason", &error.to_string())]
        }
    }
}

fn explain_placed(placed: &PlacedPod, events: &[&Event]) -> Vec<Finding> {
    let pod = placed.pod;
    let mut findings = refusals::from_node(placed);
    if findings.is_empty() {
        findings.extend(refusals::from_events(&placed.name, events, Some(placed)));
    }
    findings.extend(last_eviction(&format!("Pod {}", placed.name), events));
    findings.extend(failed(pod));
    if findings.is_empty() && !is_terminating(pod) {
        findings.extend(containers::failures(placed));
    }
    if !has_ended(pod) {
        findings.extend(running::problems(placed));
        if placed.node.is_none() {
            findings.extend(problem_of_hidden_node(placed, events));
        }
    }
    if findings.is_empty() {
        findings.push(containers::unused_share(placed).unwrap_or_else(|| running::healthy(placed)));
    }
    findings
}

fn explain_deleted(name: &str, events: &[&Event]) -> Vec<Finding> {
    let mut findings = Vec::new();
    findings.extend(refusals::from_events(name, events, None));
    findings.extend(last_eviction(&format!("Pod {name}"), events));
    if !findings.is_empty() {
        let summary =
            format!("Pod {name} no longer exists. All of the above comes from its events.");
        findings.push(Finding::new(Topic::Other, summary));
    }
    findings
}

fn not_writable(name: &str, events: &[&Event]) -> Option<Finding> {
    let message = last_event_message(events, EventReason::NotWritable)?;
    let finding = Finding::new(Topic::Failed, format!("Tranche cannot update pod {name}."))
        .quote("Event", message)
        .fix("Fix the webhook or policy that refuses updates to the pod, or create the pod again.");
    Some(finding)
}

/// A pod whose status gives a reason for its failure, as the kubelet's does when it rejects one.
fn failed(pod: &Pod) -> Option<Finding> {
    let status = pod.status.as_ref()?;
    if status.phase.as_deref() != Some("Failed") {
        return None;
    }
    let name = pod.name_any();
    let reason = status.reason.as_deref()?;
    let message = status.message.as_deref().unwrap_or_default();
    // The second is `OutOf` and the resource's name.
    if reason != "UnexpectedAdmissionError" && !reason.ends_with(SLICES) {
        let finding = Finding::new(Topic::Failed, format!("Pod {name} has failed ({reason})."));
        return Some(
            finding
                .quote("Reason", message)
                .fix("GPU memory was not the cause."),
        );
    }
    let finding = Finding::new(
        Topic::Failed,
        format!("Pod {name} was rejected by the kubelet."),
    )
    .detail(
        "The kubelet could not get the pod's share from the node's agent, which can happen \
             after a reboot or a crash.",
    )
    .quote("Reason", message)
    .fix("Create the pod again; it holds no GPU memory. A Deployment or a Job does that for you.")
    .fix("If new pods fail too, run `tranche doctor`.");
    Some(finding)
}

/// What can be told of a pod's node and card without that node's `GpuNode`.
fn problem_of_hidden_node(placed: &PlacedPod, events: &[&Event]) -> Option<Finding> {
    let name = &placed.name;
    let node_problem = |summary: String| {
        Finding::new(Topic::NodeProblem, summary)
            .fix("An administrator can run `tranche doctor` to see what is wrong.")
    };
    let node = node_of(placed.pod)?;
    if let Some(nodes) = &placed.snapshot.nodes
        && nodes
            .unreadable
            .iter()
            .any(|unreadable| unreadable.name == node)
    {
        return Some(node_problem(format!(
            "Pod {name} is on node {node}, whose GpuNode cannot be read."
        )));
    }
    // Kubernetes writes this event as it marks the pods of such a node not ready.
    let is_node_event = |event: &&Event| event.reason.as_deref() == Some("NodeNotReady");
    if !is_ready(placed.pod) && events.iter().any(is_node_event) {
        return Some(node_problem(format!(
            "Pod {name} is not ready, and its node has been NotReady."
        )));
    }
    let message = last_event_message(events, EventReason::CardFailed)?;
    Some(running::on_failed_card(name, message))
}

fn without_share(pod: &Pod, events: &[&Event], snapshot: &Snapshot) -> Finding {
    let name = pod.name_any();
    let finding = |summary: String| Finding::new(Topic::NoShare, summary);
    if let Some(usage) = use_without_share(pod, snapshot) {
        return finding(format!(
            "Pod {name} has no share, but uses {} of the shared card {}.",
            format_bytes(usage.used_bytes),
            usage.uuid
        ))
        .fix(advice::GIVE_IT_A_SHARE);
    }
    // The node's report is newer than the event, so the event counts only if the report is hidden.
    if snapshot.node_of(pod).is_none()
        && let Some(message) = last_event_message(events, EventReason::WithoutShare)
    {
        return finding(format!(
            "Pod {name} has no share, but has used a shared card."
        ))
        .quote("Event", message)
        .fix(advice::GIVE_IT_A_SHARE);
    }
    if pod.annotations().keys().any(|key| is_size(key)) {
        return finding(format!(
            "Pod {name} asks for a share but has none, because it was made while Tranche was not \
             installed."
        ))
        .fix("Create the pod again.");
    }
    finding(format!("Pod {name} has no share of a GPU.")).fix(format!(
        "To give it one, add an annotation such as {GPU_MEMORY}: 4Gi to the pod or its template, \
         and create the pod again."
    ))
}

fn use_without_share<'a>(pod: &Pod, snapshot: &'a Snapshot) -> Option<&'a PodWithoutShare> {
    let uid = pod.metadata.uid.as_ref()?;
    let reported = &snapshot.node_of(pod)?.status()?.pods_without_share;
    reported.iter().find(|usage| usage.uid == *uid)
}
