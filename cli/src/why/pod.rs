//! All that there is to say of one pod.

use k8s_openapi::api::core::v1::{Event, Pod};
use kube::ResourceExt;
use tranche_api::{
    has_ended,
    names::{
        GPU_MEMORY, SHARER,
        events::{CARD_FAILED, NOT_WRITABLE, WITHOUT_SHARE},
        is_size,
    },
    placement::Placement,
    pod_condition,
};

use super::{Finding, Topic, containers, ended, pending, placed::Placed, room::NodeCapacity};
use crate::{
    advice,
    snapshot::{Snapshot, node_of},
    terminal::short,
};

/// `events` are its own, oldest first. `sites` is None if the user may not see cards.
pub fn explain(
    pod: &Pod,
    events: &[&Event],
    facts: &Snapshot,
    sites: Option<&[NodeCapacity]>,
) -> Vec<Finding> {
    if !pod.labels().contains_key(SHARER) {
        return vec![ended::eviction(events).unwrap_or_else(|| without_share(pod, events, facts))];
    }
    if node_of(pod).is_none() {
        let unwritable = ended::last_told(events, NOT_WRITABLE).map(|message| {
            let fix = "Mend what refuses changes to it, or create it again.";
            Finding::new(Topic::Failure, format!("was told: {message}"), &[fix])
        });
        let waits = ended::by_status(pod).unwrap_or_else(|| pending::explain(pod, facts, sites));
        return [waits].into_iter().chain(unwritable).collect();
    }
    let placed = match Placement::of(pod) {
        Ok(placement) => Placed::new(pod, placement, facts),
        Err(error) => {
            return vec![Finding::new(
                Topic::Failure,
                format!("has no known card: {error}"),
                &[],
            )];
        }
    };
    let mut findings = placed.refusals();
    if findings.is_empty() {
        findings.extend(ended::refusal(events, Some(&placed)));
    }
    findings.extend(ended::eviction(events));
    findings.extend(ended::by_status(pod));
    if findings.is_empty() && pod.metadata.deletion_timestamp.is_none() {
        findings.extend(containers::failures(&placed));
    }
    if !has_ended(pod) {
        findings.extend(placed.troubles());
        if placed.host.is_none() {
            findings.extend(unseen_node(pod, events, facts));
        }
    }
    if findings.is_empty() {
        findings.push(containers::unused_share(&placed).unwrap_or_else(|| placed.all_is_well()));
    }
    findings
}

/// Nothing, if no event of Tranche's tells of it.
pub fn explain_gone(events: &[&Event]) -> Vec<Finding> {
    let mut findings: Vec<_> = ended::refusal(events, None)
        .into_iter()
        .chain(ended::eviction(events))
        .collect();
    if !findings.is_empty() {
        findings.push(Finding::new(
            Topic::Gone,
            "has gone, and is known only by its events",
            &[],
        ));
    }
    findings
}

/// What is known of a pod's node and card without the node's report.
fn unseen_node(pod: &Pod, events: &[&Event], facts: &Snapshot) -> Option<Finding> {
    let doctor = "An administrator can see what is wrong with `tranche doctor`.";
    let mut unreadable = facts.fleet.iter().flat_map(|fleet| &fleet.unreadable);
    if let Some((node, _)) = unreadable.find(|(name, _)| node_of(pod) == Some(name)) {
        let what = format!("is on {node}, whose GpuNode cannot be read");
        return Some(Finding::new(Topic::Node, what, &[doctor]));
    }
    // Kubernetes sends this event as it marks the pods of such a node not ready.
    let is_ready = pod_condition(pod, "Ready").is_some_and(|ready| ready.status == "True");
    if !is_ready && ended::last_told(events, "NodeNotReady").is_some() {
        let what = "is not ready, and its node has been NotReady";
        return Some(Finding::new(Topic::Node, what, &[doctor]));
    }
    let what = format!("was told: {}", ended::last_told(events, CARD_FAILED)?);
    Some(Finding::new(
        Topic::FailedCard,
        what,
        &["Create it again, and it gets another card."],
    ))
}

fn without_share(pod: &Pod, events: &[&Event], facts: &Snapshot) -> Finding {
    let host = facts.host_of(pod);
    let reports = host.iter().flat_map(|host| &host.report.status);
    let held = reports
        .flat_map(|status| &status.pods_without_share)
        .find(|holder| pod.metadata.uid.as_ref() == Some(&holder.uid));
    if let Some(held) = held {
        let what = format!(
            "has no share, and yet holds {} of {}, which is shared",
            short(held.used_bytes),
            held.uuid
        );
        Finding::new(Topic::NoShare, what, &[advice::WITHOUT_SHARE])
    } else if let Some(told) = ended::last_told(events, WITHOUT_SHARE).filter(|_| host.is_none()) {
        let what = format!("has no share, and was told: {told}");
        Finding::new(Topic::NoShare, what, &[advice::WITHOUT_SHARE])
    } else if pod.annotations().keys().any(|key| is_size(key)) {
        let what =
            "asks for a share but has none, because it was made while Tranche was not installed";
        Finding::new(Topic::NoShare, what, &["Create it again."])
    } else {
        let fix = format!(
            "To give it one, put the annotation {GPU_MEMORY}: 4Gi on the pod or its template, and create it again."
        );
        Finding::new(Topic::NoShare, "has no share of a GPU", &[&fix])
    }
}
