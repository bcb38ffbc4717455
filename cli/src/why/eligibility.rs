//! Whether a pod's selector, affinity and tolerations allow a node.

use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration,
};
use kube::ResourceExt;

/// Kubernetes' taints for a node's passing state, such as a cordon.
const STATE_TAINTS: &str = "node.kubernetes.io/";

/// The node's state is left out, so that a cordoned node can be named.
pub fn allows(spec: &PodSpec, node: &Node) -> bool {
    let mut selector = spec.node_selector.iter().flatten();
    let affinity = spec
        .affinity
        .as_ref()
        .and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| {
        affinity
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    let mut barriers = taints
        .filter(|taint| taint.effect != "PreferNoSchedule" && !taint.key.starts_with(STATE_TAINTS));
    selector.all(|(key, value)| node.labels().get(key) == Some(value))
        && required.is_none_or(|all| {
            all.node_selector_terms
                .iter()
                .any(|term| selects(term, node))
        })
        && barriers.all(|taint| {
            spec.tolerations
                .iter()
                .flatten()
                .any(|own| tolerates(own, taint))
        })
}

fn selects(term: &NodeSelectorTerm, node: &Node) -> bool {
    let mut on_labels = term.match_expressions.iter().flatten();
    // A node's name is the only field that can be selected on.
    let mut on_name = term.match_fields.iter().flatten();
    on_labels.clone().count() + on_name.clone().count() > 0
        && on_labels.all(|rule| holds(rule, node.labels().get(&rule.key)))
        && on_name.all(|rule| holds(rule, node.metadata.name.as_ref()))
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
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

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |own: &Option<String>, its: &str| {
        own.as_deref()
            .is_none_or(|own| own.is_empty() || own == its)
    };
    let [own_value, its_value] =
        [&toleration.value, &taint.value].map(|value| value.as_deref().unwrap_or_default());
    covers(&toleration.key, &taint.key)
        && covers(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || own_value == its_value)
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
