//! Holds raised pods to a `ResourceQuota` on slices.
//!
//! Kubernetes counts the slices that a pod was created with, and those cannot change. What pods have
//! been raised by is added here, whenever one is raised or created.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Pod, PodSpec, ResourceQuota, ScopedResourceSelectorRequirement},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;
use serde_json::json;
use tranche_api::{
    containers::{self, whole_number},
    has_ended,
    names::SLICES,
    request::Request,
};
use tranche_core::{Bytes, fit, slices};

use super::pods::slices_of;

/// The most slices that a quota allows, if it counts them.
pub fn hard_limit(quota: &ResourceQuota) -> Option<u64> {
    slices_in(quota.spec.as_ref()?.hard.as_ref()?)
}

/// How many more slices a pod would hold if it were created at its present size.
pub fn raised_by(pod: &Pod, smallest_card: Bytes) -> u64 {
    let Some(spec) = &pod.spec else { return 0 };
    let request = Request::read(&pod.metadata, spec).unwrap_or_default();
    let sizes: Vec<_> = containers::staged(spec)
        .filter_map(|(container, stages)| {
            Some((
                stages,
                slices::size(slices_of(&request, &container.name, smallest_card)?),
            ))
        })
        .collect();
    let size = fit::peak(sizes.iter().map(|(stages, size)| (stages, *size)));
    slices::count(size).saturating_sub(held(pod))
}

/// Says so if a new or raised pod takes a quota past its limit, and Kubernetes would not see it.
/// `stored` are the namespace's pods with shares.
pub fn refusal(
    pod: &Pod,
    stored: &[Pod],
    quota: &ResourceQuota,
    smallest_card: Bytes,
) -> Option<String> {
    let hard = hard_limit(quota).filter(|_| covers(quota, pod))?;
    let is_this = |other: &Pod| other.metadata.name == pod.metadata.name;
    let is_counted = |other: &&Pod| {
        !has_ended(other) && other.metadata.deletion_timestamp.is_none() && covers(quota, other)
    };
    let stored: Vec<_> = stored.iter().filter(is_counted).collect();
    // The status knows of pods that are about to be stored, and may be late for those that are.
    let used = quota
        .status
        .as_ref()
        .and_then(|status| slices_in(status.used.as_ref()?));
    let used = used
        .unwrap_or(0)
        .max(stored.iter().map(|other| held(other)).sum());
    let others = stored.iter().filter(|other| !is_this(other));
    let raised: u64 = others.map(|other| raised_by(other, smallest_card)).sum();
    let own_raise = raised_by(pod, smallest_card);

    let is_stored = stored.iter().any(|other| is_this(other));
    let taken = raised
        + if is_stored {
            used.saturating_sub(held(pod))
        } else {
            used
        };
    let (asked, left) = (held(pod) + own_raise, hard.saturating_sub(taken));
    if asked <= left || raised + own_raise == 0 {
        return None;
    }
    Some(format!(
        "the pod asks for {}, and ResourceQuota {} leaves it {} of {}, with resized pods counted at \
         their new sizes; ask for less, end or cut another pod, or have the quota's \
         requests.{SLICES} raised to {}",
        slices::size(asked),
        quota.name_any(),
        slices::size(left),
        slices::size(hard),
        taken + asked,
    ))
}

fn held(pod: &Pod) -> u64 {
    pod.spec.as_ref().map_or(0, containers::pod_slices)
}

fn slices_in(amounts: &BTreeMap<String, Quantity>) -> Option<u64> {
    amounts.get(&format!("requests.{SLICES}")).map(whole_number)
}

/// Whether a pod is in all of a quota's scopes.
fn covers(quota: &ResourceQuota, pod: &Pod) -> bool {
    let (Some(quota), Some(pod)) = (&quota.spec, &pod.spec) else {
        return false;
    };
    let named = quota
        .scopes
        .iter()
        .flatten()
        .map(|scope| ScopedResourceSelectorRequirement {
            scope_name: scope.clone(),
            operator: "Exists".into(),
            values: None,
        });
    let selected = quota
        .scope_selector
        .clone()
        .and_then(|selector| selector.match_expressions);
    named
        .chain(selected.unwrap_or_default())
        .all(|scope| is_in_scope(&scope, pod))
}

fn is_in_scope(scope: &ScopedResourceSelectorRequirement, pod: &PodSpec) -> bool {
    match scope.scope_name.as_str() {
        "Terminating" => pod.active_deadline_seconds.is_some(),
        "NotTerminating" => pod.active_deadline_seconds.is_none(),
        "BestEffort" => is_best_effort(pod),
        "NotBestEffort" => !is_best_effort(pod),
        "CrossNamespacePodAffinity" => has_affinity_across_namespaces(pod),
        "PriorityClass" => {
            let class = pod.priority_class_name.as_ref();
            let is_listed = scope
                .values
                .iter()
                .flatten()
                .any(|listed| Some(listed) == class);
            match scope.operator.as_str() {
                "In" => is_listed,
                "NotIn" => !is_listed,
                "DoesNotExist" => class.is_none(),
                _ => class.is_some(),
            }
        }
        _ => false,
    }
}

fn is_best_effort(pod: &PodSpec) -> bool {
    let of_pod = pod
        .resources
        .iter()
        .flat_map(|all| [&all.limits, &all.requests]);
    let of_containers = containers::all(pod).flat_map(containers::resources);
    let mut amounts = of_pod.flatten().flatten().chain(of_containers);
    !amounts.any(|(name, amount)| ["cpu", "memory"].contains(&name.as_str()) && amount.0 != "0")
}

fn has_affinity_across_namespaces(pod: &PodSpec) -> bool {
    let affinity = json!(pod.affinity);
    let kinds = ["podAffinity", "podAntiAffinity"].map(|kind| affinity[kind].as_object());
    let lists = kinds.into_iter().flatten().flat_map(|kind| kind.values());
    lists.flat_map(super::json::items).any(|term| {
        let term = term.get("podAffinityTerm").unwrap_or(term);
        term.get("namespaces").is_some() || term.get("namespaceSelector").is_some()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// It was created with four slices.
    fn pod(name: &str, size: &str, mut spec: Value) -> Pod {
        spec["containers"] = json!([{"name": "app", "resources": {"limits": {SLICES: "4"}}}]);
        let metadata = json!({"name": name, "annotations": {"tranche.dev/gpu-memory": size}});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn quota_of_4gi(mut spec: Value) -> ResourceQuota {
        spec["hard"] = json!({"requests.tranche.dev/slices": "16"});
        serde_json::from_value(json!({"metadata": {"name": "q"}, "spec": spec})).unwrap()
    }

    #[test]
    fn pods_count_at_their_present_size_and_never_below_their_slices() {
        let quota = quota_of_4gi(json!({}));
        for (other, name, size, is_refused) in [
            ("1Gi", "stored", "3Gi", false),
            ("1Gi", "stored", "3328Mi", true),
            ("256Mi", "stored", "3328Mi", true),
            ("2Gi", "stored", "2Gi", false),
            ("2Gi", "stored", "3Gi", true),
            ("2Gi", "new", "1Gi", false),
            ("3Gi", "new", "1Gi", true),
        ] {
            let stored = [
                pod("other", other, json!({})),
                pod("stored", "1Gi", json!({})),
            ];
            let said = refusal(&pod(name, size, json!({})), &stored, &quota, Bytes::gib(24));
            assert_eq!(
                said.is_some(),
                is_refused,
                "{other} {name} {size}: {said:?}"
            );
        }
    }

    #[test]
    fn a_quota_holds_only_the_pods_in_its_scopes() {
        let class = |operator| {
            let scope =
                json!({"scopeName": "PriorityClass", "operator": operator, "values": ["a"]});
            json!({"scopeSelector": {"matchExpressions": [scope]}})
        };
        let named = |scope| json!({"scopes": [scope]});
        let (in_a, in_b) = (
            json!({"priorityClassName": "a"}),
            json!({"priorityClassName": "b"}),
        );
        let (plain, deadline) = (json!({}), json!({"activeDeadlineSeconds": 9}));
        let cpu = json!({"resources": {"requests": {"cpu": "100m"}}});
        let term =
            json!({"weight": 1, "podAffinityTerm": {"topologyKey": "k", "namespaces": ["n"]}});
        let across = json!({"affinity": {"podAntiAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [term],
        }}});
        for (scopes, inside, outside) in [
            (class("In"), &in_a, &in_b),
            (class("NotIn"), &plain, &in_a),
            (class("DoesNotExist"), &plain, &in_b),
            (named("PriorityClass"), &in_b, &plain),
            (named("Terminating"), &deadline, &plain),
            (named("NotTerminating"), &plain, &deadline),
            (named("BestEffort"), &plain, &cpu),
            (named("NotBestEffort"), &cpu, &plain),
            (named("CrossNamespacePodAffinity"), &across, &plain),
        ] {
            let quota = quota_of_4gi(scopes.clone());
            let is_refused = |spec: &Value| {
                refusal(&pod("p", "80Gi", spec.clone()), &[], &quota, Bytes::gib(24)).is_some()
            };
            assert!(is_refused(inside) && !is_refused(outside), "{scopes}");
        }
    }
}
