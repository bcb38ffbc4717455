//! A pod that sets `nodeName` would skip the scheduler, and so would get no card.

use serde_json::{Value, json};

use crate::webhook::json::ensure_list;

/// Replaces a pod's `nodeName` with a required affinity for the same node.
pub fn turn_into_affinity(spec: &mut Value) {
    let node = spec
        .as_object_mut()
        .and_then(|spec| spec.remove("nodeName"));
    let Some(node) = node.filter(|node| node != "") else {
        return;
    };
    let on_node = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    require(spec, "matchFields", &on_node);
}

/// Adds a requirement on a node's fields or labels to a pod's required affinity.
pub fn require(spec: &mut Value, list: &str, requirement: &Value) {
    let required =
        &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = ensure_list(&mut required["nodeSelectorTerms"]);
    if terms.is_empty() {
        terms.push(json!({}));
    }
    // A node has to match only one of the terms, so every term needs the requirement.
    for term in terms {
        let requirements = ensure_list(&mut term[list]);
        if !requirements.contains(requirement) {
            requirements.push(requirement.clone());
        }
    }
}
