//! Holds pods that have grown to a `ResourceQuota` on slices.
//!
//! Kubernetes counts the slices that a pod was created with, and a resize cannot change those. So
//! whenever a pod is created or grows, this adds what all pods have grown by and checks again.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Pod, PodSpec, ResourceQuota, ScopedResourceSelectorRequirement},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;
use serde_json::json;
use tranche_api::{
    containers::{self, whole_number},
    delivery::Delivery,
    has_ended,
    names::SLICE_RESOURCES,
    request::{Problems, Request},
};
use tranche_core::{Bytes, fit, slices};

use super::{
    json::{entries, items},
    pod::slices::slices_of,
};

pub fn counts_slices(quota: &ResourceQuota) -> bool {
    SLICE_RESOURCES
        .iter()
        .any(|resource| hard_limit(quota, resource).is_some())
}

/// How many more slices a pod would hold if it were created at its present size.
pub fn growth(pod: &Pod, smallest_card: Bytes) -> u64 {
    let Some(spec) = &pod.spec else { return 0 };
    let request = Request::read(&pod.metadata, spec).unwrap_or_default();
    let sizes: Vec<_> = containers::staged(spec)
        .filter_map(|(container, stages)| {
            let count = slices_of(&request, &container.name, smallest_card)?;
            Some((stages, slices::size(count)))
        })
        .collect();
    let size = fit::peak(sizes.iter().map(|(stages, size)| (stages, *size)));
    slices::count(size).saturating_sub(held(pod))
}

/// Refuses a new or growing pod that takes a quota past its limit in a way that Kubernetes would not
/// see. `stored` has the namespace's existing pods with shares.
pub fn check(
    pod: &Pod,
    stored: &[Pod],
    quota: &ResourceQuota,
    smallest_card: Bytes,
) -> Result<(), Problems> {
    let resource = resource_of(pod);
    let Some(hard) = hard_limit(quota, resource).filter(|_| covers(quota, pod)) else {
        return Ok(());
    };
    let is_counted = |other: &&Pod| {
        resource_of(other) == resource
            && !has_ended(other)
            && other.metadata.deletion_timestamp.is_none()
            && covers(quota, other)
    };
    let is_this_pod = |other: &&Pod| other.metadata.name == pod.metadata.name;
    let counted = || stored.iter().filter(is_counted);

    let own_growth = growth(pod, smallest_card);
    let growth_of_others: u64 = counted()
        .filter(|other| !is_this_pod(other))
        .map(|other| growth(other, smallest_card))
        .sum();
    if own_growth + growth_of_others == 0 {
        // Kubernetes' own count is right, so its own check is enough.
        return Ok(());
    }

    // The status knows of pods that are about to be stored, but may lag behind those that are.
    let mut held_by_others = used(quota, resource)
        .unwrap_or(0)
        .max(counted().map(held).sum());
    if counted().any(|other| is_this_pod(&other)) {
        held_by_others = held_by_others.saturating_sub(held(pod));
    }
    let taken = held_by_others + growth_of_others;
    let left = hard.saturating_sub(taken);
    let asked = held(pod) + own_growth;
    if asked <= left {
        return Ok(());
    }
    Err(Problems::one(format!(
        "the pod asks for {} of GPU memory, but ResourceQuota {} leaves it {} of {}, counting \
         resized pods at their new sizes; ask for less, delete or shrink another pod, or have the \
         quota's requests.{resource} raised to {}",
        slices::size(asked),
        quota.name_any(),
        slices::size(left),
        slices::size(hard),
        taken + asked,
    )))
}

/// The most slices that a quota allows, if it counts them.
fn hard_limit(quota: &ResourceQuota, resource: &str) -> Option<u64> {
    slices_in(quota.spec.as_ref()?.hard.as_ref()?, resource)
}

/// The slices that a quota's status counts as used.
fn used(quota: &ResourceQuota, resource: &str) -> Option<u64> {
    slices_in(quota.status.as_ref()?.used.as_ref()?, resource)
}

/// The slices that Kubernetes counts for a pod.
fn held(pod: &Pod) -> u64 {
    let spec = pod.spec.as_ref();
    spec.map_or(0, |spec| containers::pod_count(spec, resource_of(pod)))
}

fn resource_of(pod: &Pod) -> &'static str {
    Delivery::of(pod).resource()
}

fn slices_in(amounts: &BTreeMap<String, Quantity>, resource: &str) -> Option<u64> {
    amounts
        .get(&format!("requests.{resource}"))
        .map(whole_number)
}

/// Whether a pod is in all of a quota's scopes.
fn covers(quota: &ResourceQuota, pod: &Pod) -> bool {
    let (Some(quota), Some(pod)) = (&quota.spec, &pod.spec) else {
        return false;
    };
    // An entry of `scopes` is short for an `Exists` requirement in `scopeSelector`.
    let as_requirement = |scope: &String| ScopedResourceSelectorRequirement {
        scope_name: scope.clone(),
        operator: "Exists".into(),
        values: None,
    };
    let from_scopes = quota.scopes.iter().flatten().map(as_requirement);
    let from_selector = quota
        .scope_selector
        .clone()
        .unwrap_or_default()
        .match_expressions;
    from_scopes
        .chain(from_selector.unwrap_or_default())
        .all(|scope| is_in_scope(&scope, pod))
}

/// Follows <https://kubernetes.io/docs/concepts/policy/resource-quotas/#quota-scopes>.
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
        .flat_map(|resources| [&resources.limits, &resources.requests]);
    let of_containers = containers::all(pod).flat_map(containers::resources);
    let mut amounts = of_pod.flatten().flatten().chain(of_containers);
    !amounts.any(|(name, amount)| ["cpu", "memory"].contains(&name.as_str()) && amount.0 != "0")
}

fn has_affinity_across_namespaces(pod: &PodSpec) -> bool {
    let affinity = json!(pod.affinity);
    let term_lists = entries(&affinity["podAffinity"]).chain(entries(&affinity["podAntiAffinity"]));
    term_lists.flat_map(|(_, terms)| items(terms)).any(|term| {
        // A preferred term is wrapped together with its weight.
        let term = term.get("podAffinityTerm").unwrap_or(term);
        term.get("namespaces").is_some() || term.get("namespaceSelector").is_some()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use tranche_api::names::SLICES;

    use super::*;

    /// A pod that was created with four slices, and now asks for `size`.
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
            let outcome = check(&pod(name, size, json!({})), &stored, &quota, Bytes::gib(24));
            assert_eq!(
                outcome.is_err(),
                is_refused,
                "{other} {name} {size}: {outcome:?}"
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
                check(&pod("p", "80Gi", spec.clone()), &[], &quota, Bytes::gib(24)).is_err()
            };
            assert!(is_refused(inside) && !is_refused(outside), "{scopes}");
        }
    }
}
