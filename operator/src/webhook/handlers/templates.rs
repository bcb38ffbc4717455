//! Checks a workload's pod template as the workload is applied.
//!
//! Otherwise a mistake would surface only later, when its controller failed to create a pod.

use serde_json::{Value, json};
use tranche_api::{
    names::{self, CONTAINER_GPU_MEMORY, GPU_MEMORY, PoolKeys},
    request::{Problems, Request},
};

use crate::webhook::{
    compat,
    context::{Context, Outcome},
    json::annotations,
    pod::{
        checks::{self, Checked},
        per_pod,
    },
};

const MAX_MISPLACED_WARNINGS: usize = 8;

pub fn admit(context: &Context, workload: &mut Value, old: Option<&Value>) -> Outcome {
    let pointer = template_pointer(workload);
    let Some(template) = workload.pointer(pointer) else {
        return Ok(Vec::new());
    };
    let misplaced = misplaced_annotations(workload);
    let misplaced_before = old.map(misplaced_annotations).unwrap_or_default();
    let mut newly_misplaced = misplaced.clone();
    newly_misplaced.retain(|annotation| !misplaced_before.contains(annotation));
    // A workload that is already stored must stay free to scale, finish and be deleted.
    let is_template_unchanged = old.is_some_and(|old| old.pointer(pointer) == Some(template));
    if is_template_unchanged && newly_misplaced.is_empty() {
        return Ok(Vec::new());
    }

    let Checked {
        request,
        mut warnings,
        ..
    } = check_template(context, template)?;
    if request.pools.is_empty() && misplaced.iter().any(|(key, _)| *key == GPU_MEMORY) {
        let field = pointer[1..].replace('/', ".");
        return Err(Problems::one(format!(
            "{GPU_MEMORY} has no effect here, because pods do not inherit a workload's \
             annotations; move it to {field}.metadata.annotations"
        )));
    }
    for (key, value) in newly_misplaced.into_iter().take(MAX_MISPLACED_WARNINGS) {
        if template["metadata"]["annotations"][key] != *value {
            let advice = how_to_set(context, workload, intended_key(&request, key), value);
            warnings.push(format!(
                "{key} has no effect outside the pod template; {advice}"
            ));
        }
    }
    Ok(warnings)
}

/// Where a workload keeps its pod template, as a JSON pointer.
fn template_pointer(workload: &Value) -> &'static str {
    if workload["kind"] == "CronJob" {
        "/spec/jobTemplate/spec/template"
    } else {
        "/spec/template"
    }
}

/// Checks a template as its pods will be checked. Quotas may change before those are created, so
/// what a quota would refuse is only a warning here.
fn check_template(context: &Context, template: &Value) -> Result<Checked, Problems> {
    let mut template = template.clone();
    let compat_warnings = compat::translate(&context.settings.compat, &mut template)?;
    let mut quota_warnings = Vec::new();
    for key in per_pod::keys_with_default(&template) {
        let size = match per_pod::default_size(context, &template) {
            Ok(size) => size.to_string(),
            Err(problem) => {
                quota_warnings.push(format!("{key}: {problem}"));
                // Any valid size lets the other checks run.
                let limit = PoolKeys::of(&key)
                    .map(|keys| keys.limit)
                    .unwrap_or_default();
                let is_elastic = template["metadata"]["annotations"][limit].is_string();
                if is_elastic { "0" } else { "100%" }.into()
            }
        };
        template["metadata"]["annotations"][key] = size.into();
    }
    let mut checked = checks::check(context, &template)?;
    if quota_warnings.is_empty()
        && let Err(Problems(found)) = per_pod::check_maximum(context, &template, &checked.request)
    {
        quota_warnings = found;
    }
    if let Err(Problems(found)) =
        per_pod::check_compute(context, &template, checked.request.compute)
    {
        quota_warnings.extend(found);
    }
    checked.warnings = [compat_warnings, checked.warnings, quota_warnings].concat();
    Ok(checked)
}

/// Tranche's annotations on the workload itself, and on a CronJob's template for Jobs.
fn misplaced_annotations(workload: &Value) -> Vec<(&String, &Value)> {
    annotations(workload)
        .chain(annotations(&workload["spec"]["jobTemplate"]))
        .filter(|(key, _)| names::is_ours(key))
        .collect()
}

/// The key that does what `key` was meant to do. A pod's only pool may be a container's own.
fn intended_key<'a>(request: &'a Request, key: &'a str) -> &'a str {
    match &request.pools[..] {
        [pool] if key == GPU_MEMORY && pool.source.starts_with(CONTAINER_GPU_MEMORY) => {
            &pool.source
        }
        _ => key,
    }
}

/// The command that gives a workload's pods an annotation, or why they could not have it.
fn how_to_set(context: &Context, workload: &Value, key: &str, value: &Value) -> String {
    let pointer = template_pointer(workload);
    let mut template = workload.pointer(pointer).cloned().unwrap_or_default();
    let has_key = template["metadata"]["annotations"][key].is_string();
    template["metadata"]["annotations"][key] = value.clone();
    if let Err(Problems(problems)) = check_template(context, &template) {
        return format!(
            "in the template it would be refused: {}",
            problems.join("; ")
        );
    }

    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let kind = text(&workload["kind"]).to_lowercase();
    let name = text(&workload["metadata"]["name"]);
    let kubectl = format!("kubectl -n {}", text(&workload["metadata"]["namespace"]));
    if kind != "job" {
        let mut patch = json!({"metadata": {"annotations": {key: value}}});
        for field in pointer[1..].rsplit('/') {
            patch = json!({field: patch});
        }
        let patch = shell_quote(&patch.to_string());
        return format!("to set it there, run: {kubectl} patch {kind} {name} -p {patch}");
    }
    let is_resize = names::is_resizable(key) && (has_key || !names::is_limit(key));
    if !is_resize {
        return "create the Job again with it in spec.template.metadata.annotations".into();
    }
    let assignment = shell_quote(&format!("{key}={}", text(value).trim()));
    format!(
        "a Job's template cannot change, so to resize its existing pods, run: {kubectl} annotate \
         --overwrite pods -l batch.kubernetes.io/job-name={name} {assignment}"
    )
}

/// Quotes text as one word for a POSIX shell.
fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
