//! Gives a pod that keeps its own scheduler the label and the affinity by which the leader steers it.

use serde_json::{Value, json};
use tranche_api::{
    names::{NO_ROOM_FOR, OWN_SCHEDULER},
    own_scheduler::no_room_label,
};

use super::node_name;
use crate::webhook::json::items;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// A pod has no UID yet, so it gets an ID of its own. One that it already has may be another pod's.
pub fn mark(pod: &mut Value) {
    let id = format!("{:016x}", fastrand::u64(..));
    require_room(&mut pod["spec"], &id);
    pod["metadata"]["labels"][OWN_SCHEDULER] = id.into();
}

/// Takes away what a pod has from an earlier pass, or from the pod that it was copied from.
pub fn unmark(pod: &mut Value) {
    if let Some(Value::Object(labels)) = pod.pointer_mut("/metadata/labels") {
        labels.remove(OWN_SCHEDULER);
    }
    let Some(Value::Object(affinity)) = pod.pointer_mut("/spec/affinity/nodeAffinity") else {
        return;
    };
    let terms = affinity
        .get_mut(REQUIRED)
        .and_then(|required| required.get_mut("nodeSelectorTerms"));
    let Some(Value::Array(terms)) = terms else {
        return;
    };
    let is_ours = |requirement: &Value| {
        requirement["key"]
            .as_str()
            .is_some_and(|key| key.starts_with(NO_ROOM_FOR))
    };
    let mut matches_every_node = false;
    for term in terms {
        if let Some(Value::Array(requirements)) = term.get_mut("matchExpressions")
            && requirements.iter().any(is_ours)
        {
            requirements.retain(|requirement| !is_ours(requirement));
            matches_every_node |= requirements.is_empty() && items(&term["matchFields"]).is_empty();
        }
    }
    // An empty term would match no node.
    if matches_every_node {
        affinity.remove(REQUIRED);
    }
}

pub fn require_room(spec: &mut Value, id: &str) {
    let requirement = json!({"key": no_room_label(id), "operator": "DoesNotExist"});
    node_name::require(spec, "matchExpressions", &requirement);
}
