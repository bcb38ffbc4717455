//! Lets a manifest be applied again to the pod, or the Job, that admission made of it.
//!
//! An apply writes the manifest's values back over those that admission changed, and most of a pod's
//! spec cannot change. So a field that differs only by what admission does keeps its stored value.
//! Any other difference is left for the API server to judge.

use serde_json::{Value, json};
use tranche_api::{
    names::{self, PLACEMENT, QUOTA_GATE, SCHEDULER, SLICES},
    request::{Problems, Request},
};

use super::{
    Cluster, Settings,
    checks::read,
    json::{annotations, copy_field, items, remove_annotation},
    mounts, pods, quotas, visibility,
};

pub fn admit_pod(
    cluster: &Cluster,
    pod: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let Some((old, request)) = with_share(old) else {
        return Ok(Vec::new());
    };
    let mut warnings = keep_translation(&cluster.settings, pod, old, &request);
    for_each_container(pod, old, |container, old| {
        keep_variables(container, old);
        keep_mounts(container, old);
    });
    keep_placement(pod, old);
    let (spec, old) = (&mut pod["spec"], &old["spec"]);
    keep_node_affinity(spec, old);
    keep_gate_open(spec, old);
    warnings.extend(keep_tolerations(&cluster.settings, spec, old));
    Ok(warnings)
}

/// For a Job whose template has had its slices written.
pub fn admit_job(
    cluster: &Cluster,
    job: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let old = with_share(old.and_then(|old| old.pointer("/spec/template")));
    let (Some(template), Some((old, request))) = (job.pointer_mut("/spec/template"), old) else {
        return Ok(Vec::new());
    };
    for (key, size) in quotas::defaulted(template) {
        if let Some(stored) = old["metadata"]["annotations"].get(key) {
            *size = stored.clone();
        }
    }
    Ok(keep_translation(&cluster.settings, template, old, &request))
}

fn with_share(pod: Option<&Value>) -> Option<(&Value, Request)> {
    let (_, request) = read(pod?).ok()?;
    if request.pools.is_empty() {
        None
    } else {
        Some((pod?, request))
    }
}

/// Keeps the resources and the scheduler. A new size in a peer's terms becomes one in ours.
fn keep_translation(
    settings: &Settings,
    pod: &mut Value,
    old: &Value,
    request: &Request,
) -> Vec<String> {
    let (mut wished, warnings) = translated(settings, pod);
    let (wished_before, warned_before) = translated(settings, old);
    for (key, value) in annotations(&wished) {
        let of = |pod: &Value| pod["metadata"]["annotations"].get(key).cloned();
        if of(&wished_before).as_ref() != Some(value) && of(pod) == of(old) {
            pod["metadata"]["annotations"][key] = value.clone();
        }
    }

    let mut kept = Vec::new();
    for_each_container(&mut wished, old, |container, old| {
        // Slices that stand alone are the user's own, and the others were written by admission.
        let has_written_slices = request.pools.iter().any(|pool| {
            pool.source != SLICES && pool.containers.iter().any(|name| old["name"] == *name)
        });
        let ignored = has_written_slices.then_some(SLICES);
        if resources_less(container, ignored) == resources_less(old, ignored) {
            kept.push(old["name"].clone());
        }
    });
    for_each_container(pod, old, |container, old| {
        if kept.contains(&old["name"]) {
            copy_field(container, old, "resources");
        }
    });

    let (scheduler, stored) = (
        &wished["spec"]["schedulerName"],
        &old["spec"]["schedulerName"],
    );
    let is_replaced = stored == SCHEDULER
        && scheduler
            .as_str()
            .is_some_and(|name| settings.may_replace(name));
    if is_replaced || scheduler == stored {
        copy_field(&mut pod["spec"], &old["spec"], "schedulerName");
    }
    warnings
        .into_iter()
        .filter(|warning| !warned_before.contains(warning))
        .collect()
}

/// The pod with only those sizes that its peer's keys give, and the warnings about these keys.
fn translated(settings: &Settings, pod: &Value) -> (Value, Vec<String>) {
    let mut bare = pod.clone();
    for (key, _) in annotations(pod).filter(|(key, _)| names::is_size(key)) {
        remove_annotation(&mut bare, key);
    }
    let mut translated = bare.clone();
    match settings.peers.translate(&mut translated) {
        Ok(warnings) => (translated, warnings),
        // The pod may be older than the choice to read that peer, so this refuses nothing itself.
        Err(problems) => (bare, problems.0),
    }
}

/// Calls `work` with each container that is in both pods, and its old self.
fn for_each_container(pod: &mut Value, old: &Value, mut work: impl FnMut(&mut Value, &Value)) {
    for list in ["initContainers", "containers"] {
        let Some(Value::Array(containers)) = pod["spec"].get_mut(list) else {
            continue;
        };
        for container in containers {
            let stored = items(&old["spec"][list]);
            if let Some(old) = stored.iter().find(|old| old["name"] == container["name"]) {
                work(container, old);
            }
        }
    }
}

/// A container's resources in a form that can be compared.
fn resources_less(container: &Value, ignored: Option<&str>) -> Value {
    let mut resources = container["resources"].clone();
    for kind in ["limits", "requests"] {
        let mut amounts = resources[kind].as_object().cloned().unwrap_or_default();
        amounts.retain(|name, _| Some(name.as_str()) != ignored);
        resources[kind] = amounts.into();
    }
    resources
}

fn keep_variables(container: &mut Value, old: &Value) {
    fn others(container: &Value) -> impl Iterator<Item = &Value> {
        items(&container["env"])
            .iter()
            .filter(|variable| !visibility::is_setting(variable))
    }
    if others(container).eq(others(old)) {
        copy_field(container, old, "env");
    }
}

fn keep_mounts(container: &mut Value, old: &Value) {
    let mut moved = container.clone();
    mounts::move_preload_file(&mut moved);
    let (mounts, stored) = (items(&moved["volumeMounts"]), items(&old["volumeMounts"]));
    if mounts.len() == stored.len() && stored.iter().all(|mount| mounts.contains(mount)) {
        copy_field(container, old, "volumeMounts");
    }
}

/// A manifest that was copied from a running pod has that pod's placement. Other writes of a placement
/// go on to be refused.
fn keep_placement(pod: &mut Value, old: &Value) {
    let is_applied = items(&pod["metadata"]["managedFields"])
        .iter()
        .any(|entry| {
            let annotations = &entry["fieldsV1"]["f:metadata"]["f:annotations"];
            annotations.get(format!("f:{PLACEMENT}")).is_some()
                && (entry["operation"] == "Apply"
                    || entry["manager"] == "kubectl-client-side-apply")
        });
    if is_applied {
        copy_field(
            &mut pod["metadata"]["annotations"],
            &old["metadata"]["annotations"],
            PLACEMENT,
        );
    }
}

fn keep_node_affinity(spec: &mut Value, old: &Value) {
    let mut turned = spec.clone();
    pods::turn_node_name_into_affinity(&mut turned);
    let stored = &old["affinity"]["nodeAffinity"];
    if !stored.is_null() && turned["affinity"]["nodeAffinity"] == *stored {
        spec["affinity"]["nodeAffinity"] = stored.clone();
        copy_field(spec, old, "nodeName");
    }
}

/// A pod that has passed our gate cannot be put behind it again.
fn keep_gate_open(spec: &mut Value, old: &Value) {
    let gate = json!({"name": QUOTA_GATE});
    if !items(&old["schedulingGates"]).contains(&gate)
        && let Some(Value::Array(gates)) = spec.get_mut("schedulingGates")
    {
        gates.retain(|other| *other != gate);
    }
}

/// An apply replaces the whole list, from which Kubernetes lets nothing be removed. Ours need not be
/// those of today's settings, so all are kept.
fn keep_tolerations(settings: &Settings, spec: &mut Value, old: &Value) -> Vec<String> {
    let is_same = |one: &Value, other: &Value| {
        ["key", "operator", "value", "effect"]
            .iter()
            .all(|field| one[field] == other[field])
    };
    let mut wished = items(&spec["tolerations"]).to_vec();
    let (mut kept, mut warnings) = (Vec::new(), Vec::new());
    for stored in items(&old["tolerations"]) {
        if let Some(place) = wished
            .iter()
            .position(|toleration| is_same(toleration, stored))
        {
            kept.push(wished.remove(place));
            continue;
        }
        if !settings
            .tolerations
            .iter()
            .any(|ours| is_same(&json!(ours), stored))
        {
            warnings.push(format!(
                "the toleration {stored} stays, because a pod can lose none"
            ));
        }
        kept.push(stored.clone());
    }
    kept.extend(wished);
    if !kept.is_empty() {
        spec["tolerations"] = kept.into();
    }
    warnings
}
