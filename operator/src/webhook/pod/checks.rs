//! Refuses pods whose limit could not be enforced, and warns of those that may not run as meant.

use k8s_openapi::{
    api::core::v1::{Container, PodSpec, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use serde_json::Value;
use tranche_api::{
    containers,
    delivery::Delivery,
    names::{self, WHOLE_CARDS},
    placement,
    request::{Pool, Problems, Request, near_misses},
};
use tranche_core::{Bytes, Share, context_warning, slices};

use super::{
    mounts, parking,
    visible_devices::{self, Access},
};
use crate::webhook::{
    cards::CardSummary,
    context::{Context, Outcome},
    json::annotations,
};

/// A pod or a template that has passed the checks.
pub struct Checked {
    pub spec: PodSpec,
    pub request: Request,
    pub warnings: Vec<String>,
}

/// Parses a pod or a template.
pub fn parse(pod: &Value) -> Result<(PodSpec, Request), Problems> {
    let pod = PodTemplateSpec::deserialize(pod).map_err(Problems::one)?;
    let spec = pod.spec.unwrap_or_default();
    let request = Request::read(&pod.metadata.unwrap_or_default(), &spec)?;
    Ok((spec, request))
}

/// Parses and checks a pod or a template.
pub fn check(context: &Context, pod: &Value) -> Result<Checked, Problems> {
    let (spec, request) = parse(pod)?;
    let has_share = !request.pools.is_empty();
    let mut problems = Vec::new();
    let mut warnings = Vec::new();

    for (key, meant) in near_misses(annotations(pod).map(|(key, _)| key.as_str()), &spec) {
        let advice = format!("unknown annotation {key:?}; write {meant}");
        // Beside a share that works, the key may well belong to another program.
        if !has_share && names::is_size(&meant) {
            problems.push(advice);
        } else {
            warnings.push(advice);
        }
    }

    if has_share {
        let scheduler = spec.scheduler_name.as_deref().unwrap_or_default();
        if !context.settings.may_replace(scheduler) && !context.settings.keeps(Some(scheduler)) {
            problems.push(format!(
                "the scheduler {scheduler:?} cannot place a pod with a share of a GPU; remove \
                 schedulerName, or list that scheduler in the chart value pods.replaceSchedulers or \
                 pods.keepSchedulers"
            ));
        }
        if let Err(Problems(found)) = check_annotation_size(pod, &request) {
            problems.extend(found);
        }
        for container in containers::all(&spec) {
            let access = Access::of(container, &request);
            if let Some(warning) = visible_devices::warning(container, access) {
                warnings.push(warning);
            }
            if access == Access::Share {
                problems.extend(container_problems(container, &spec));
                if context.settings.delivery == Delivery::Dra {
                    warnings.extend(mounts::late_preload_warning(container, &spec));
                }
            }
        }
    }

    match check_sizes(context, &request.pools) {
        Ok(found) => warnings.extend(found),
        Err(Problems(found)) => problems.extend(found),
    }
    if !problems.is_empty() {
        return Err(Problems(problems));
    }
    warnings.extend(parking::warnings(context, &spec, &request.pools));
    if let Some(cards) = &context.cards {
        warnings.extend(cards.warnings(&request));
    }
    Ok(Checked {
        spec,
        request,
        warnings,
    })
}

/// Refuses annotations that leave no room for the placement.
pub fn check_annotation_size(pod: &Value, request: &Request) -> Result<(), Problems> {
    let metadata = ObjectMeta::deserialize(&pod["metadata"]).unwrap_or_default();
    placement::check_room(&metadata, request).map_err(Problems::one)
}

/// Checks the sizes of pools against the cluster's cards.
pub fn check_sizes(context: &Context, pools: &[Pool]) -> Outcome {
    let mut problems = Vec::new();
    let mut warnings = Vec::new();
    for pool in pools {
        match check_size(pool, context.cards.as_deref()) {
            Ok(None) => {}
            Ok(Some(warning)) => warnings.push(format!("{}: {warning}", pool.limit_source())),
            Err(problem) => problems.push(problem),
        }
    }
    if problems.is_empty() {
        Ok(warnings)
    } else {
        Err(Problems(problems))
    }
}

/// Returns a warning, if there is one, or a problem.
fn check_size(pool: &Pool, cards: Option<&CardSummary>) -> Result<Option<String>, String> {
    let need = &pool.need;
    if let Some(cards) = cards
        && need.size_on(cards.largest).is_none()
    {
        let (key, fraction) = match need.share {
            Share::NONE => (pool.limit_source(), need.limit()),
            share => (pool.source.clone(), share),
        };
        return Err(format!(
            "{key}: {fraction} of the largest card is {}, which is below the smallest share; write {} or more",
            fraction.of(cards.largest),
            slices::size(need.containers),
        ));
    }
    let least = need.limit_on(Bytes::ZERO);
    Ok(match (need.limit(), cards) {
        (_, Some(cards)) if least > cards.largest => Some(format!(
            "{least} is more than the largest card has ({}), so the pod will stay Pending",
            cards.largest
        )),
        (limit, Some(cards)) if need.share.of(cards.largest) > limit.of(cards.largest) => {
            Some(format!(
                "{limit} is less than the share of {} on the largest card, so the pod has no burst there",
                need.share
            ))
        }
        (_, Some(cards)) => context_warning(need.limit_on(cards.smallest)),
        (Share::Amount(limit), None) => context_warning(limit),
        (Share::Fraction(_), None) => None,
    })
}

/// What keeps a container from holding a share.
fn container_problems(container: &Container, spec: &PodSpec) -> Vec<String> {
    let name = &container.name;
    let mut problems = Vec::new();
    let security = container.security_context.as_ref();
    if security.is_some_and(|security| security.privileged == Some(true)) {
        problems.push(format!(
            "container {name:?} is privileged, so it could use every card on the node; remove privileged: true"
        ));
    }
    if containers::count(container, WHOLE_CARDS) > 0 {
        problems.push(format!(
            "container {name:?} asks for whole cards as well as a share of one; remove {WHOLE_CARDS}"
        ));
    }
    problems.extend(mounts::problems(container, spec));
    problems
}
