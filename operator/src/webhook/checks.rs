//! Refuses pods that could not run limited, and warns of those that may disappoint.

use std::path::{Component, Path, PathBuf};

use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec};
use serde::Deserialize;
use serde_json::Value;
use tranche_api::{
    containers,
    names::{NO_DEVICES, PRELOAD_FILE, VISIBLE_DEVICES, WHOLE_CARDS},
    request::{Pool, Problems, Request},
};
use tranche_core::{Share, context_warning, slices};
use tranche_ledger::POD_ROOT;

use super::{Cluster, cards::Cards};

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
    let mut problems = Vec::new();
    if !request.pools.is_empty() {
        let scheduler = spec.scheduler_name.as_deref().unwrap_or_default();
        if !cluster.settings.may_replace(scheduler) {
            problems.push(format!(
                "the scheduler {scheduler:?} cannot book GPU memory; remove schedulerName, or list it in the chart's pods.replaceSchedulers"
            ));
        }
        for container in containers::all(&spec) {
            let faults = faults(container, request.includes(&container.name));
            problems.extend(
                faults.iter().map(|fault| format!("container {:?} {fault}", container.name)),
            );
        }
    }
    match check_sizes(&request, cards) {
        Ok(mut warnings) if problems.is_empty() => {
            warnings.extend(cards.into_iter().flat_map(|cards| cards.warnings(&request)));
            Ok(Checked { spec, request, warnings })
        }
        sizes => Err(Problems([problems, sizes.err().map(|it| it.0).unwrap_or_default()].concat())),
    }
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
    if problems.is_empty() { Ok(warnings) } else { Err(Problems(problems)) }
}

/// Whether a container gets whole cards from NVIDIA's device plugin.
pub fn has_whole_cards(container: &Container) -> bool {
    containers::count(container, WHOLE_CARDS) > 0
}

fn faults(container: &Container, holds_share: bool) -> Vec<String> {
    let mut faults = Vec::new();
    let mut settings =
        container.env.iter().flatten().filter(|variable| variable.name == VISIBLE_DEVICES);
    let picks_cards = settings.any(|variable| {
        variable.value_from.is_some()
            || !["", "none", NO_DEVICES].contains(&variable.value.as_deref().unwrap_or(""))
    });
    if picks_cards {
        faults.push(format!(
            "sets {VISIBLE_DEVICES}, which picks cards that are not its own; remove the variable"
        ));
    }
    if !holds_share {
        return faults;
    }
    if container.security_context.as_ref().and_then(|context| context.privileged) == Some(true) {
        faults.push("is privileged, so it would see every card; remove privileged: true".into());
    }
    if has_whole_cards(container) {
        faults.push(format!("asks for {WHOLE_CARDS} as well as a share; remove {WHOLE_CARDS}"));
    }
    let mounts = container.volume_mounts.iter().flatten().map(|mount| &mount.mount_path);
    let devices = container.volume_devices.iter().flatten().map(|device| &device.device_path);
    for path in mounts.chain(devices).chain(&container.termination_message_path) {
        if [POD_ROOT, PRELOAD_FILE].iter().any(|ours| normal(path).starts_with(ours)) {
            faults.push(format!(
                "has a mount at {path:?}, which would hide its limit; mount it elsewhere"
            ));
        }
    }
    faults
}

/// The path as the runtime will take it.
fn normal(path: &str) -> PathBuf {
    let mut normal = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::ParentDir => _ = normal.pop(),
            Component::Normal(name) => normal.push(name),
            _ => {}
        }
    }
    normal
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
