//! Refuses pods that could not run limited, and warns of those that may disappoint.

use k8s_openapi::{
    api::core::v1::{Container, PodSpec, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use serde_json::Value;
use tranche_api::{
    containers,
    names::{self, WHOLE_CARDS},
    placement,
    request::{Pool, Problems, Request, near_misses},
};
use tranche_core::{Share, context_warning, slices};

use super::{
    Cluster,
    cards::Cards,
    json::annotations,
    mounts,
    visibility::{self, Access},
};

/// A pod or a template that has passed.
pub struct Checked {
    pub spec: PodSpec,
    pub request: Request,
    pub warnings: Vec<String>,
}

/// Reads a pod, or a template for pods.
pub fn read(pod: &Value) -> Result<(PodSpec, Request), Problems> {
    let pod =
        PodTemplateSpec::deserialize(pod).map_err(|error| Problems(vec![error.to_string()]))?;
    let spec = pod.spec.unwrap_or_default();
    let request = Request::read(&pod.metadata.unwrap_or_default(), &spec)?;
    Ok((spec, request))
}

/// Checks a pod, or a template for pods.
pub fn check(pod: &Value, cluster: &Cluster) -> Result<Checked, Problems> {
    let cards = cluster.cards.as_deref();
    let (spec, request) = read(pod)?;
    let (mut problems, mut warnings) = (Vec::new(), Vec::new());
    for (key, meant) in near_misses(annotations(pod).map(|(key, _)| key.as_str()), &spec) {
        let advice = format!("unknown annotation {key:?}; write {meant}");
        // Beside a share that works, it may well be somebody else's.
        if request.pools.is_empty() && names::is_size(&meant) {
            problems.push(advice);
        } else {
            warnings.push(advice);
        }
    }
    if !request.pools.is_empty() {
        let scheduler = spec.scheduler_name.as_deref().unwrap_or_default();
        if !cluster.settings.may_replace(scheduler) {
            problems.push(format!(
                "the scheduler {scheduler:?} cannot book GPU memory; remove schedulerName, or list it in the chart's pods.replaceSchedulers"
            ));
        }
        problems.extend(check_room(pod, &request).err());
        for container in containers::all(&spec) {
            let access = Access::of(container, &request);
            warnings.extend(visibility::warning(container, access));
            if access == Access::Share {
                let faults = faults(container, &spec).into_iter();
                problems
                    .extend(faults.map(|fault| format!("container {:?} {fault}", container.name)));
            }
        }
    }
    match check_sizes(&request, cards) {
        Ok(of_sizes) => warnings.extend(of_sizes),
        Err(of_sizes) => problems.extend(of_sizes.0),
    }
    if !problems.is_empty() {
        return Err(Problems(problems));
    }
    warnings.extend(cards.into_iter().flat_map(|cards| cards.warnings(&request)));
    Ok(Checked {
        spec,
        request,
        warnings,
    })
}

/// Refuses annotations that leave no room for the placement.
pub fn check_room(pod: &Value, request: &Request) -> Result<(), String> {
    let metadata = ObjectMeta::deserialize(&pod["metadata"]).unwrap_or_default();
    placement::check_room(&metadata, request).map_err(|error| error.to_string())
}

/// Gives warnings about the sizes of the pools, or refuses them.
pub fn check_sizes(request: &Request, cards: Option<&Cards>) -> Result<Vec<String>, Problems> {
    let (mut problems, mut warnings) = (Vec::new(), Vec::new());
    for pool in &request.pools {
        match check_size(pool, cards) {
            Ok(warning) => {
                warnings.extend(warning.map(|warning| format!("{}: {warning}", pool.source)))
            }
            Err(problem) => problems.push(format!("{}: {problem}", pool.source)),
        }
    }
    if problems.is_empty() {
        Ok(warnings)
    } else {
        Err(Problems(problems))
    }
}

/// What keeps a container from holding a share.
fn faults(container: &Container, spec: &PodSpec) -> Vec<String> {
    let mut faults = Vec::new();
    if container
        .security_context
        .as_ref()
        .and_then(|context| context.privileged)
        == Some(true)
    {
        faults.push("is privileged, so it would see every card; remove privileged: true".into());
    }
    if containers::count(container, WHOLE_CARDS) > 0 {
        faults.push(format!(
            "asks for {WHOLE_CARDS} as well as a share; remove {WHOLE_CARDS}"
        ));
    }
    faults.extend(mounts::faults(container, spec));
    faults
}

fn check_size(pool: &Pool, cards: Option<&Cards>) -> Result<Option<String>, String> {
    match (pool.need.share, cards) {
        (Share::Amount(size), Some(&Cards { largest, .. })) if size > largest => Ok(Some(format!(
            "{size} is more than the largest card has ({largest}), so the pod will wait"
        ))),
        (Share::Amount(size), _) => Ok(context_warning(size)),
        (share, Some(&Cards { largest, .. })) if pool.need.size_on(largest).is_none() => {
            let (size, least) = (share.of(largest), slices::size(pool.need.containers));
            Err(format!(
                "{share} of the largest card is {size}, below the smallest share; write {least} or more"
            ))
        }
        (share, Some(&Cards { smallest, .. })) => Ok(context_warning(share.of(smallest))),
        (_, None) => Ok(None),
    }
}
