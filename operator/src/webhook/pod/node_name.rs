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
    let required =
        &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = ensure_list(&mut required["nodeSelectorTerms"]);
    if terms.is_empty() {
        terms.push(json!({}));
    }
    // A node has to match only one of the terms, so every term needs the requirement.
    let on_node = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    for term in terms {
        let fields = ensure_list(&mut term["matchFields"]);
        if !fields.contains(&on_node) {
            fields.push(on_node.clone());
        }
    }
}
