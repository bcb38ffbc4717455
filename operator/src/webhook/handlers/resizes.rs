//! Checks a new size for an existing pod. The scheduler decides later whether there is room for it.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::Value;
use tranche_api::{
    containers,
    names::{self, CONTAINER_GPU_MEMORY, GPU_MEMORY, GPU_MEMORY_LIMIT, SLICES},
    request::{Pool, Problems, Request},
};
use tranche_core::{Share, compute::Compute, slices};

use crate::webhook::{
    context::{Context, Outcome},
    json::remove_annotation,
    pod::{checks, parking, per_pod},
};

pub fn admit(context: &Context, pod: &mut Value, old: Option<&Value>) -> Outcome {
    let before = match old {
        Some(old) => checks::parse(old)?.1,
        None => Request::default(),
    };
    redirect_to_only_pool(pod, &before)?;
    per_pod::fill_defaults(context, pod)?;
    let (spec, after) = checks::parse(pod)?;
    let Some(pairs) = pair_pools(&before, &after) else {
        return Err(Problems::one(
            "once a pod exists, its GPU memory can be resized, but not added or removed; create the pod again",
        ));
    };
    let mut resized = Vec::new();
    let mut may_grow = false;
    for (old, new) in pairs {
        if old.need.elastic.is_some() != new.need.elastic.is_some() {
            return Err(Problems::one(
                "once a pod exists, its GPU memory limit can be changed, but not added or removed; create the pod again",
            ));
        }
        if old.need != new.need {
            let may_rise = |old: Share, new: Share| old != new && !old.surely_exceeds(new);
            may_grow |= may_rise(old.need.share, new.need.share)
                || may_rise(old.need.limit(), new.need.limit());
            resized.push(new.clone());
        }
    }

    let is_unbound = spec.node_name.as_deref().unwrap_or_default().is_empty();
    if is_unbound
        && resized
            .iter()
            .any(|pool| has_surplus_slices(context, &spec, pool))
    {
        return Err(Problems::one(
            "a pod that is waiting for a card cannot be given less than it began with; create it again with the smaller size",
        ));
    }
    // A pod that is above a newer maximum may still shrink towards it.
    if may_grow {
        per_pod::check_maximum(context, pod, &after)?;
    }
    let weight = |request: &Request| request.compute.unwrap_or_default().weight();
    if weight(&after) > weight(&before) {
        let raised = Compute {
            weight: Some(weight(&after)),
            ..Compute::default()
        };
        per_pod::check_compute(context, pod, Some(raised))?;
    }
    let warnings = checks::check_sizes(context, &resized)?;
    Ok([warnings, parking::warnings(context, &spec, &resized)].concat())
}

/// Each pool as it was and as it is to be, or `None` if a pool has been added or removed.
fn pair_pools<'a>(before: &'a Request, after: &'a Request) -> Option<Vec<(&'a Pool, &'a Pool)>> {
    if before.pools.len() != after.pools.len() {
        return None;
    }
    let mut pairs = Vec::new();
    for new in &after.pools {
        let old = before
            .pools
            .iter()
            .find(|old| old.containers == new.containers)?;
        // Without its annotation, a pool would fall back to the slices that admission wrote.
        let has_lost_annotation = old.source != SLICES && !names::is_size(&new.source);
        if has_lost_annotation {
            return None;
        }
        pairs.push((old, new));
    }
    Some(pairs)
}

/// Whether a pool's containers request more slices than its new size would book. A pod's slices
/// cannot change, so the kubelet might then find too few of them on the chosen node.
fn has_surplus_slices(context: &Context, spec: &PodSpec, pool: &Pool) -> bool {
    if matches!(pool.need.share, Share::Fraction(_)) && context.cards.is_none() {
        return false;
    }
    let requested: u64 = containers::all(spec)
        .filter(|container| pool.containers.contains(&container.name))
        .map(containers::slices)
        .sum();
    let size = pool
        .need
        .share
        .of(context.smallest_card())
        .times(pool.need.cards);
    requested > slices::count(size).max(pool.need.containers)
}

/// Lets `tranche.dev/gpu-memory` and its limit resize a pod whose only pool belongs to one container,
/// as in a pod that was translated from another project's resources.
fn redirect_to_only_pool(pod: &mut Value, before: &Request) -> Result<(), Problems> {
    let keys: Vec<_> = before
        .pools
        .iter()
        .map(|pool| pool.source.as_str())
        .collect();
    if !keys.is_empty()
        && keys.iter().all(|key| key.starts_with(CONTAINER_GPU_MEMORY))
        && let Some(size) = remove_annotation(pod, GPU_MEMORY)
    {
        let [key] = keys[..] else {
            return Err(Problems::one(format!(
                "the pod's containers have separate sizes; resize one of them with {}",
                keys.join(" or ")
            )));
        };
        pod["metadata"]["annotations"][key] = size;
    }
    if let [pool] = &before.pools[..]
        && pool.need.elastic.is_some()
        && pool.source != GPU_MEMORY
        && let Some(limit) = remove_annotation(pod, GPU_MEMORY_LIMIT)
    {
        pod["metadata"]["annotations"][pool.limit_source()] = limit;
    }
    Ok(())
}
