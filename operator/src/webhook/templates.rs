//! Checks the pod template of a workload, whose faults only its controller would otherwise see.

use serde_json::Value;
use tranche_api::{names::GPU_MEMORY, request::Problems};

use super::{
    Cluster,
    checks::check,
    pods,
    quotas::{defaulted, fill_defaults},
};

pub fn admit(
    cluster: &Cluster,
    workload: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let job = if workload["kind"] == "CronJob" { "/spec/jobTemplate" } else { "" };
    let path = format!("{job}/spec/template");
    let Some(template) = workload.pointer(&path) else { return Ok(Vec::new()) };
    let misplaced = |workload: &Value| {
        let annotations = |at: &str| workload.pointer(&format!("{at}/metadata/annotations"));
        ["", job].into_iter().filter_map(annotations).any(|all| all.get(GPU_MEMORY).is_some())
    };
    // What was stored before must stay free to scale, finish and be deleted.
    if old.is_some_and(|old| {
        old.pointer(&path) == Some(template) && misplaced(old) == misplaced(workload)
    }) {
        return Ok(Vec::new());
    }
    // Quotas may yet change, or be applied after this. They only warn here.
    let (mut template, mut of_quotas) = (template.clone(), Vec::new());
    let of_peers = cluster.settings.peers.translate(&mut template)?;
    let default = cluster.default_share(&template);
    for (key, value) in defaulted(&mut template) {
        *value = default.as_ref().map_or("100%".into(), |share| share.to_string()).into();
        of_quotas.extend(default.as_ref().err().map(|why| format!("{key}: {why}")));
    }
    let checked = check(&template, cluster)?;
    if of_quotas.is_empty() {
        of_quotas.extend(cluster.over_maximum(&template, &checked.request));
    }
    if checked.request.pools.is_empty() && misplaced(workload) {
        let place = path[1..].replace('/', ".");
        let problem = format!(
            "{GPU_MEMORY} does not reach the pods from here; move it to {place}.metadata.annotations"
        );
        return Err(Problems(vec![problem]));
    }
    Ok([of_peers, checked.warnings, of_quotas].concat())
}

/// Writes the slices into a new Job's template, for what counts a template's requests, as Kueue does.
pub fn write_slices(
    cluster: &Cluster,
    job: &mut Value,
    _: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let Some(template) = job.pointer_mut("/spec/template") else { return Ok(Vec::new()) };
    let warnings = cluster.settings.peers.translate(template)?;
    fill_defaults(cluster, template)?;
    let checked = check(template, cluster)?;
    pods::write_slices(cluster, template, &checked);
    Ok(warnings)
}
