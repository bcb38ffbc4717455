//! Whether a pod's node selector, node affinity and tolerations allow a node.

use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration,
};
use kube::ResourceExt;

/// The prefix of the taints that Kubernetes sets for a node's passing state, such as a cordon.
const STATE_TAINT_PREFIX: &str = "node.kubernetes.io/";

/// The node's passing state is ignored, so that advice can name a cordoned node.
pub fn allows(spec: &PodSpec, node: &Node) -> bool {
    matches_selector(spec, node) && matches_affinity(spec, node) && tolerates_taints(spec, node)
}

fn matches_selector(spec: &PodSpec, node: &Node) -> bool {
    let mut selector = spec.node_selector.iter().flatten();
    selector.all(|(key, value)| node.labels().get(key) == Some(value))
}

fn matches_affinity(spec: &PodSpec, node: &Node) -> bool {
    let required = spec.affinity.as_ref().and_then(|affinity| {
        let node_affinity = affinity.node_affinity.as_ref()?;
        node_affinity
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    required.is_none_or(|selector| {
        let mut terms = selector.node_selector_terms.iter();
        terms.any(|term| matches_term(term, node))
    })
}

fn matches_term(term: &NodeSelectorTerm, node: &Node) -> bool {
    let on_labels = term.match_expressions.as_deref().unwrap_or_default();
    // A node's name is the only field that can be selected on.
    let on_name = term.match_fields.as_deref().unwrap_or_default();
    if on_labels.is_empty() && on_name.is_empty() {
        return false;
    }
    let name = node.metadata.name.as_ref();
    on_name.iter().all(|rule| satisfies(rule, name))
        && on_labels
            .iter()
            .all(|rule| satisfies(rule, node.labels().get(&rule.key)))
}

fn satisfies(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match &*rule.operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

fn tolerates_taints(spec: &PodSpec, node: &Node) -> bool {
    let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_deref());
    let tolerations = spec.tolerations.as_deref().unwrap_or_default();
    taints
        .unwrap_or_default()
        .iter()
        .filter(|taint| taint.effect != "PreferNoSchedule")
        .filter(|taint| !taint.key.starts_with(STATE_TAINT_PREFIX))
        .all(|taint| {
            let mut tolerations = tolerations.iter();
            tolerations.any(|toleration| tolerates(toleration, taint))
        })
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    // An empty key or effect matches every taint.
    let matches = |tolerated: &Option<String>, actual: &str| {
        let tolerated = tolerated.as_deref().unwrap_or_default();
        tolerated.is_empty() || tolerated == actual
    };
    let tolerated_value = toleration.value.as_deref().unwrap_or_default();
    let matches_value = toleration.operator.as_deref() == Some("Exists")
        || tolerated_value == taint.value.as_deref().unwrap_or_default();
    matches(&toleration.key, &taint.key)
        && matches(&toleration.effect, &taint.effect)
        && matches_value
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::read;

    #[test]
    fn selectors_affinities_and_taints_all_count() {
        let taints = json!([
            {"key": "gpu", "value": "yes", "effect": "NoSchedule"},
            {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"},
        ]);
        let node: Node = read(json!({
            "metadata": {"name": "n", "labels": {"cards": "8"}},
            "spec": {"taints": taints},
        }));
        let allowed = |field: &str, value: Value| {
            let mut spec = json!({"containers": [], "tolerations": [{"operator": "Exists"}]});
            spec[field] = value;
            allows(&read(spec), &node)
        };
        assert!(allowed(
            "tolerations",
            json!([{"key": "gpu", "value": "yes"}])
        ));
        assert!(!allowed(
            "tolerations",
            json!([{"key": "gpu", "value": "no"}])
        ));
        assert!(allowed("nodeSelector", json!({"cards": "8"})));
        assert!(!allowed("nodeSelector", json!({"cards": "4"})));
        for (list, key, operator, value, expected) in [
            ("matchFields", "metadata.name", "In", "n", true),
            ("matchFields", "metadata.name", "In", "m", false),
            ("matchExpressions", "cards", "Gt", "4", true),
            ("matchExpressions", "cards", "Lt", "4", false),
            ("matchExpressions", "zone", "NotIn", "a", true),
        ] {
            let term = json!({list: [{"key": key, "operator": operator, "values": [value]}]});
            let required = json!({"nodeSelectorTerms": [{}, term]});
            let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
            assert_eq!(
                allowed("affinity", affinity),
                expected,
                "{key} {operator} {value}"
            );
        }
    }
}
