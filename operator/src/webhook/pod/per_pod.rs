//! Applies what quotas say of a single pod: its default size, its largest size and its compute.

use std::collections::BTreeMap;

use kube::core::Selector;
use serde::Deserialize;
use serde_json::Value;
use tranche_api::{
    names::{self, DEFAULT_SIZE},
    request::{Problems, Request},
};
use tranche_core::{
    Share,
    compute::Compute,
    fit::{self, PoolRequest},
    unschedulable::Unschedulable,
};

use crate::webhook::{context::Context, directory::Quota, json::annotations};

/// The quotas that apply to a pod or a template.
pub fn matching_quotas<'a>(context: &'a Context, pod: &Value) -> Vec<&'a Quota> {
    let labels = BTreeMap::deserialize(&pod["metadata"]["labels"]).unwrap_or_default();
    context
        .quotas
        .iter()
        .filter(|quota| quota.rules.covers(&labels))
        .collect()
}

/// The keys of the annotations in which a pod or a template asks for the default size.
pub fn keys_with_default(pod: &Value) -> Vec<String> {
    let is_default = |text: &str| text.trim().eq_ignore_ascii_case(DEFAULT_SIZE);
    annotations(pod)
        .filter(|(key, value)| names::is_size(key) && value.as_str().is_some_and(is_default))
        .map(|(key, _)| key.clone())
        .collect()
}

/// Whether a pod, or a workload's template, asks for the default size.
pub fn asks_for_default(object: &Value) -> bool {
    let template = &object["spec"]["template"];
    let pod = if template.get("metadata").is_some() {
        template
    } else {
        object
    };
    !keys_with_default(pod).is_empty()
}

/// The size for which `default` stands in a pod or a template.
///
/// A namespace's own quota wins over a cluster quota, and a team's over one for all namespaces. Then
/// a quota for some pods wins over one for all pods, and then a quota for all cards over one for
/// some cards. Quotas that still tie must agree.
pub fn default_size(context: &Context, pod: &Value) -> Result<Share, String> {
    let mut candidates = Vec::new();
    for Quota { name, rules } in matching_quotas(context, pod) {
        if let Some(size) = rules.default {
            let width = rules.namespaces.as_ref().map(Selector::selects_all);
            let rank = (width, rules.pods.selects_all(), !rules.gpus.selects_all());
            candidates.push((rank, name, size));
        }
    }
    candidates.sort_by_key(|&(rank, name, _)| (rank, name));
    let Some(&(best_rank, best_name, best_size)) = candidates.first() else {
        return Err(
            "no quota that applies to this pod has a perPod.default; write a size such as 4Gi"
                .into(),
        );
    };
    for (rank, name, size) in candidates {
        if rank == best_rank && size != best_size {
            return Err(format!(
                "the default size is {best_size} in {best_name} but {size} in {name}; \
                 write a size such as 4Gi"
            ));
        }
    }
    Ok(best_size)
}

/// Replaces `default` with the size that it stands for, so that the pod keeps its size when the
/// quota changes.
pub fn fill_defaults(context: &Context, pod: &mut Value) -> Result<(), Problems> {
    for key in keys_with_default(pod) {
        let size = default_size(context, pod)
            .map_err(|problem| Problems::one(format!("{key}: {problem}")))?;
        pod["metadata"]["annotations"][key] = size.to_string().into();
    }
    Ok(())
}

/// Refuses a request that a `perPod.max` rules out on every card.
pub fn check_maximum(context: &Context, pod: &Value, request: &Request) -> Result<(), Problems> {
    let needs = || request.pools.iter().map(|pool| &pool.need);
    let smallest_card = context.smallest_card();
    let size_above = |max: Share, size: fn(&PoolRequest) -> Share| {
        let least_total = fit::peak(
            needs().map(|need| (&need.stages, size(need).of(smallest_card).times(need.cards))),
        );
        let mut sizes = needs().map(size).chain([Share::Amount(least_total)]);
        sizes.find(|size| size.surely_exceeds(max))
    };
    for Quota { name, rules } in matching_quotas(context, pod) {
        // A quota for some cards leaves the pod the others.
        let Some(max) = rules.max.filter(|_| rules.gpus.selects_all()) else {
            continue;
        };
        if let Some(asked) = size_above(max, |need| need.share) {
            return Err(Problems::one(format!(
                "the pod asks for {asked} of GPU memory, but {name} allows a pod at most \
                 {max}; ask for less, or have the quota's perPod.max raised"
            )));
        }
        if rules.elastic_limit.is_none()
            && let Some(asked) = size_above(max, PoolRequest::limit)
        {
            return Err(Problems::one(format!(
                "the pod's GPU memory limit is {asked}, but {name} allows a pod at most {max}; \
                 lower that limit, or have the quota given an elasticLimit"
            )));
        }
    }
    Ok(())
}

/// Refuses what a quota does not let a pod ask of any card's time.
pub fn check_compute(
    context: &Context,
    pod: &Value,
    compute: Option<Compute>,
) -> Result<(), Problems> {
    let refusal = |Quota { name, rules }: &Quota| {
        let reason = Unschedulable::for_compute(compute?, rules.compute, || name.clone())?;
        let fix = match reason {
            Unschedulable::LatencyNotAllowed { .. } => {
                "remove the class, or have the quota given compute.allowLatency"
            }
            _ => "lower the weight, or have the quota's compute.maxWeight raised",
        };
        rules
            .gpus
            .selects_all()
            .then(|| Problems::one(format!("{}; {fix}", reason.sentence())))
    };
    matching_quotas(context, pod)
        .into_iter()
        .find_map(refusal)
        .map_or(Ok(()), Err)
}
