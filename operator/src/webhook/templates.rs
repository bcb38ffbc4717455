//! Checks the pod template of a workload, whose faults only its controller would otherwise see.

use serde_json::{Value, json};
use tranche_api::{
    names::{self, CONTAINER_GPU_MEMORY, GPU_MEMORY},
    request::{Problems, Request},
};

use super::{
    Cluster,
    checks::check,
    json::annotations,
    pods,
    quotas::{defaulted, fill_defaults},
};

pub fn admit(
    cluster: &Cluster,
    workload: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let job = if workload["kind"] == "CronJob" {
        "/spec/jobTemplate"
    } else {
        ""
    };
    let path = format!("{job}/spec/template");
    let Some(template) = workload.pointer(&path) else {
        return Ok(Vec::new());
    };
    let misplaced = misplaced_annotations(workload, job);
    let misplaced_before = old
        .map(|old| misplaced_annotations(old, job))
        .unwrap_or_default();
    let mut added = misplaced.clone();
    added.retain(|annotation| !misplaced_before.contains(annotation));
    // What was stored before must stay free to scale, finish and be deleted.
    if added.is_empty() && old.is_some_and(|old| old.pointer(&path) == Some(template)) {
        return Ok(Vec::new());
    }
    let (request, mut warnings) = check_template(cluster, template)?;
    if request.pools.is_empty() && misplaced.iter().any(|(key, _)| *key == GPU_MEMORY) {
        let place = path[1..].replace('/', ".");
        let problem = format!(
            "{GPU_MEMORY} does not reach the pods from here; move it to {place}.metadata.annotations"
        );
        return Err(Problems(vec![problem]));
    }
    for (key, value) in added.into_iter().take(8) {
        if template["metadata"]["annotations"][key] != *value {
            let cure = how_to_set(cluster, workload, &path, pool_key(&request, key), value);
            warnings.push(format!("{key} does not reach the pods from here; {cure}"));
        }
    }
    Ok(warnings)
}

fn check_template(cluster: &Cluster, template: &Value) -> Result<(Request, Vec<String>), Problems> {
    // Quotas may yet change, or be applied after this. They only warn here.
    let (mut template, mut of_quotas) = (template.clone(), Vec::new());
    let of_peers = cluster.settings.peers.translate(&mut template)?;
    let default = cluster.default_share(&template);
    for (key, value) in defaulted(&mut template) {
        *value = default
            .as_ref()
            .map_or("100%".into(), |share| share.to_string())
            .into();
        of_quotas.extend(default.as_ref().err().map(|why| format!("{key}: {why}")));
    }
    let checked = check(&template, cluster)?;
    if of_quotas.is_empty() {
        of_quotas.extend(cluster.over_maximum(&template, &checked.request));
    }
    Ok((
        checked.request,
        [of_peers, checked.warnings, of_quotas].concat(),
    ))
}

/// Our annotations on the workload itself, and on the template for Jobs at `job`.
fn misplaced_annotations<'a>(workload: &'a Value, job: &str) -> Vec<(&'a String, &'a Value)> {
    let mut all: Vec<_> = annotations(workload).collect();
    if !job.is_empty() {
        all.extend(workload.pointer(job).into_iter().flat_map(annotations));
    }
    all.retain(|(key, _)| names::is_ours(key));
    all
}

/// The key that does what `key` was meant to. A pod's only pool may be a container's own.
fn pool_key<'a>(request: &'a Request, key: &'a str) -> &'a str {
    match &request.pools[..] {
        [pool] if key == GPU_MEMORY && pool.source.starts_with(CONTAINER_GPU_MEMORY) => {
            &pool.source
        }
        _ => key,
    }
}

/// The command that gives a workload's pods an annotation, or why they could not have it.
fn how_to_set(cluster: &Cluster, workload: &Value, path: &str, key: &str, value: &Value) -> String {
    let mut template = workload.pointer(path).cloned().unwrap_or_default();
    template["metadata"]["annotations"][key] = value.clone();
    if let Err(problems) = check_template(cluster, &template) {
        return format!(
            "in their template it would be refused: {}",
            problems.0.join("; ")
        );
    }
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let kind = text(&workload["kind"]).to_lowercase();
    let name = text(&workload["metadata"]["name"]);
    let kubectl = format!("kubectl -n {}", text(&workload["metadata"]["namespace"]));
    if kind != "job" {
        let patch = json!({"metadata": {"annotations": {key: value}}});
        let fields = path[1..].rsplit('/');
        let patch = fields.fold(patch, |inner, field| json!({field: inner}));
        return format!(
            "run: {kubectl} patch {kind} {name} -p {}",
            quoted(&patch.to_string())
        );
    }
    if !names::is_size(key) {
        return "create the Job again with it in spec.template.metadata.annotations".into();
    }
    format!(
        "a Job's template cannot change, so to resize its present pods run: {kubectl} annotate \
         --overwrite pods -l batch.kubernetes.io/job-name={name} {}",
        quoted(&format!("{key}={}", text(value).trim())),
    )
}

/// As one word for a POSIX shell.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Writes the slices into a new Job's template, for what counts a template's requests, as Kueue does.
pub fn write_slices(
    cluster: &Cluster,
    job: &mut Value,
    _: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let Some(template) = job.pointer_mut("/spec/template") else {
        return Ok(Vec::new());
    };
    let warnings = cluster.settings.peers.translate(template)?;
    fill_defaults(cluster, template)?;
    let checked = check(template, cluster)?;
    pods::write_slices(cluster, template, &checked);
    Ok(warnings)
}
