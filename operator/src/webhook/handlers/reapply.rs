//! Lets a manifest be applied again to the pod, or the Job, that admission made of it.
//!
//! An apply writes the manifest's values back over those that admission changed, and most of a pod's
//! spec cannot change. So a field that differs only by what admission does keeps its stored value.
//! Any other difference is left for the API server to judge.

use serde_json::{Value, json};
use tranche_api::{
    containers,
    names::{self, CLAIMED_SLICES, OWN_SCHEDULER, PLACEMENT, QUOTA_GATE, SCHEDULER, SLICES},
    request::{Problems, Request},
};

use crate::webhook::{
    compat,
    context::{Context, Outcome},
    json::{CONTAINER_LISTS, RESOURCE_LISTS, annotations, copy_field, items, remove_annotation},
    pod::{checks, claims, mounts, node_name, own_scheduler, per_pod, slices, visible_devices},
    settings::Settings,
};

pub fn admit_pod(context: &Context, pod: &mut Value, old: Option<&Value>) -> Outcome {
    let Some(old) = old else {
        return Ok(Vec::new());
    };
    let Some(request) = request_with_share(old) else {
        return Ok(Vec::new());
    };
    let mut warnings = keep_translation(&context.settings, pod, old, &request);
    for_each_container(pod, old, |container, old| {
        keep_env(container, old);
        keep_mounts(container, old);
    });
    keep_placement(pod, old);

    let spec = &mut pod["spec"];
    let old_spec = &old["spec"];
    keep_node_affinity(
        spec,
        old_spec,
        old["metadata"]["labels"][OWN_SCHEDULER].as_str(),
    );
    keep_gate_removed(spec, old_spec);
    warnings.extend(keep_tolerations(&context.settings, spec, old_spec));
    Ok(warnings)
}

/// For a Job into whose template admission has written slices.
pub fn admit_job(context: &Context, job: &mut Value, old: Option<&Value>) -> Outcome {
    let old = old.and_then(|old| old.pointer("/spec/template"));
    let (Some(template), Some(old)) = (job.pointer_mut("/spec/template"), old) else {
        return Ok(Vec::new());
    };
    let mut warnings = Vec::new();
    if let Some(request) = request_with_share(old) {
        for key in per_pod::keys_with_default(template) {
            if let Some(stored) = old["metadata"]["annotations"].get(&key) {
                template["metadata"]["annotations"][key] = stored.clone();
            }
        }
        warnings = keep_translation(&context.settings, template, old, &request);
        for_each_container(template, old, keep_env);
    }
    check_same_slices(context, template, old)?;
    Ok(warnings)
}

/// Kubernetes lets the annotations of a suspended Job's template change, but not its resources.
/// Kueue would go on counting the old slices.
fn check_same_slices(context: &Context, template: &Value, old: &Value) -> Result<(), Problems> {
    let slices_in = |template: &Value| {
        let (spec, request) = checks::parse(template).ok()?;
        let of_each = containers::all(&spec)
            .map(|container| slices::slices_of(&request, &container.name, context.smallest_card()));
        Some(of_each.collect::<Vec<_>>())
    };
    let mut filled = template.clone();
    per_pod::fill_defaults(context, &mut filled)?;
    match (slices_in(&filled), slices_in(old)) {
        (Some(new), Some(stored)) if new.len() == stored.len() && new != stored => {
            Err(Problems::one(format!(
                "a Job's GPU memory cannot change, because Kueue counts the {SLICES} that it was \
             created with; delete the Job and create it again"
            )))
        }
        _ => Ok(()),
    }
}

/// A pod's request, if it is valid and has a share.
fn request_with_share(pod: &Value) -> Option<Request> {
    let (_, request) = checks::parse(pod).ok()?;
    (!request.pools.is_empty()).then_some(request)
}

/// Keeps the stored resources and scheduler. A new size that is written in another project's terms
/// is translated, and so resizes the pod. Returns the warnings that the stored pod would not draw.
fn keep_translation(
    settings: &Settings,
    pod: &mut Value,
    old: &Value,
    request: &Request,
) -> Vec<String> {
    let (translated, mut warnings) = translate_afresh(settings, pod);
    let (old_translated, old_warnings) = translate_afresh(settings, old);
    for (key, value) in annotations(&translated) {
        let value_in = |pod: &Value| pod["metadata"]["annotations"].get(key).cloned();
        let is_changed_by_translation = value_in(&old_translated).as_ref() != Some(value);
        let is_changed_directly = value_in(pod) != value_in(old);
        if is_changed_by_translation && !is_changed_directly {
            pod["metadata"]["annotations"][key] = value.clone();
        }
    }
    keep_scheduler(settings, pod, old, &translated);
    keep_resources(pod, old, translated, request);
    warnings.retain(|warning| !old_warnings.contains(warning));
    warnings
}

/// A copy of the pod with only the sizes that another project's keys give, and the warnings about
/// those keys.
fn translate_afresh(settings: &Settings, pod: &Value) -> (Value, Vec<String>) {
    let mut without_sizes = pod.clone();
    for (key, _) in annotations(pod).filter(|(key, _)| names::is_resizable(key)) {
        remove_annotation(&mut without_sizes, key);
    }
    let mut translated = without_sizes.clone();
    match compat::translate(&settings.compat, &mut translated) {
        Ok(warnings) => (translated, warnings),
        // The pod may be older than the choice to accept that project's manifests, so these only warn.
        Err(Problems(problems)) => (without_sizes, problems),
    }
}

fn keep_scheduler(settings: &Settings, pod: &mut Value, old: &Value, translated: &Value) {
    let applied = &translated["spec"]["schedulerName"];
    let stored = &old["spec"]["schedulerName"];
    let was_replaced = stored == SCHEDULER
        && applied
            .as_str()
            .is_some_and(|name| settings.may_replace(name));
    if was_replaced || applied == stored {
        copy_field(&mut pod["spec"], &old["spec"], "schedulerName");
    }
}

fn keep_resources(pod: &mut Value, old: &Value, mut translated: Value, request: &Request) {
    let mut without_claims = old.clone();
    claims::remove(&mut without_claims);
    claims::remove(&mut translated);
    if translated["spec"]["resourceClaims"] == without_claims["spec"]["resourceClaims"] {
        copy_field(&mut pod["spec"], &old["spec"], "resourceClaims");
    }
    let mut unchanged = Vec::new();
    for_each_container(&mut translated, &without_claims, |container, old| {
        // Slices that no annotation covers are the user's own. The others were written by admission.
        let has_written_slices = request.pools.iter().any(|pool| {
            pool.source != SLICES && pool.containers.iter().any(|name| old["name"] == *name)
        });
        let ignored = has_written_slices.then_some(SLICES);
        if comparable_resources(container, ignored) == comparable_resources(old, ignored) {
            unchanged.push(old["name"].clone());
        }
    });
    for_each_container(pod, old, |container, old| {
        if unchanged.contains(&old["name"]) {
            copy_field(container, old, "resources");
        }
    });
}

/// A container's resources without the `ignored` one, with slices under one name, and with an absent
/// map made an empty one.
fn comparable_resources(container: &Value, ignored: Option<&str>) -> Value {
    let mut resources = container["resources"].clone();
    for list in RESOURCE_LISTS {
        let mut amounts = resources[list].as_object().cloned().unwrap_or_default();
        if let Some(count) = amounts.remove(CLAIMED_SLICES) {
            amounts.entry(SLICES).or_insert(count);
        }
        amounts.retain(|name, _| Some(name.as_str()) != ignored);
        resources[list] = amounts.into();
    }
    resources
}

/// Calls `visit` with each container that is in both pods, and with its stored version.
fn for_each_container(pod: &mut Value, old: &Value, mut visit: impl FnMut(&mut Value, &Value)) {
    for list in CONTAINER_LISTS {
        let Some(Value::Array(containers)) = pod["spec"].get_mut(list) else {
            continue;
        };
        for container in containers {
            let stored = items(&old["spec"][list]);
            if let Some(old) = stored.iter().find(|old| old["name"] == container["name"]) {
                visit(container, old);
            }
        }
    }
}

fn keep_env(container: &mut Value, old: &Value) {
    fn other_variables(container: &Value) -> impl Iterator<Item = &Value> {
        let env = items(&container["env"]).iter();
        env.filter(|entry| {
            !visible_devices::is_definition(entry) && !compat::is_size_variable(entry)
        })
    }
    // Admission adds a size variable that is missing, but leaves the user's own value alone.
    let has_new_size_variable = items(&container["env"])
        .iter()
        .any(|entry| compat::is_size_variable(entry) && !items(&old["env"]).contains(entry));
    if !has_new_size_variable && other_variables(container).eq(other_variables(old)) {
        copy_field(container, old, "env");
    }
}

fn keep_mounts(container: &mut Value, old: &Value) {
    let mut admitted = container.clone();
    mounts::move_preload_file(&mut admitted);
    let applied = items(&admitted["volumeMounts"]);
    let stored = items(&old["volumeMounts"]);
    if applied.len() == stored.len() && stored.iter().all(|mount| applied.contains(mount)) {
        copy_field(container, old, "volumeMounts");
    }
}

/// A manifest that was copied from a running pod has that pod's placement, which is dropped here.
/// Any other write of a placement goes on to the admission policy, which refuses it.
fn keep_placement(pod: &mut Value, old: &Value) {
    let is_apply_of_placement = |entry: &Value| {
        let is_apply =
            entry["operation"] == "Apply" || entry["manager"] == "kubectl-client-side-apply";
        let annotations = &entry["fieldsV1"]["f:metadata"]["f:annotations"];
        is_apply && annotations.get(format!("f:{PLACEMENT}")).is_some()
    };
    if items(&pod["metadata"]["managedFields"])
        .iter()
        .any(is_apply_of_placement)
    {
        copy_field(
            &mut pod["metadata"]["annotations"],
            &old["metadata"]["annotations"],
            PLACEMENT,
        );
    }
}

fn keep_node_affinity(spec: &mut Value, old: &Value, own_scheduler_id: Option<&str>) {
    let mut admitted = spec.clone();
    node_name::turn_into_affinity(&mut admitted);
    if let Some(id) = own_scheduler_id {
        own_scheduler::require_room(&mut admitted, id);
    }
    let stored = &old["affinity"]["nodeAffinity"];
    if !stored.is_null() && admitted["affinity"]["nodeAffinity"] == *stored {
        spec["affinity"]["nodeAffinity"] = stored.clone();
        copy_field(spec, old, "nodeName");
    }
}

/// Kubernetes does not let a scheduling gate be added back once it has been removed.
fn keep_gate_removed(spec: &mut Value, old: &Value) {
    let gate = json!({"name": QUOTA_GATE});
    if !items(&old["schedulingGates"]).contains(&gate)
        && let Some(Value::Array(gates)) = spec.get_mut("schedulingGates")
    {
        gates.retain(|other| *other != gate);
    }
}

/// An apply replaces the whole list of tolerations, but Kubernetes lets none be removed. Those that
/// admission added may have come from earlier settings, so all stored ones are kept.
fn keep_tolerations(settings: &Settings, spec: &mut Value, old: &Value) -> Vec<String> {
    let is_same = |one: &Value, other: &Value| {
        ["key", "operator", "value", "effect"]
            .iter()
            .all(|field| one[field] == other[field])
    };
    let mut applied = items(&spec["tolerations"]).to_vec();
    let mut merged = Vec::new();
    let mut warnings = Vec::new();
    for stored in items(&old["tolerations"]) {
        if let Some(position) = applied
            .iter()
            .position(|toleration| is_same(toleration, stored))
        {
            merged.push(applied.remove(position));
            continue;
        }
        let is_ours = settings
            .tolerations
            .iter()
            .any(|ours| is_same(&json!(ours), stored));
        if !is_ours {
            warnings.push(format!(
                "the toleration {stored} stays, because Kubernetes does not let one be removed from a pod"
            ));
        }
        merged.push(stored.clone());
    }
    merged.extend(applied);
    if !merged.is_empty() {
        spec["tolerations"] = merged.into();
    }
    warnings
}
