//! Warns of what would go wrong when an elastic pod is parked, or waits for its turn on a card.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use tranche_api::{containers, host_memory, request::Pool};
use tranche_core::{Bytes, fit::PoolRequest};

use crate::webhook::context::Context;

/// What the agent wants free under a memory limit, beyond the copy itself.
const MEMORY_MARGIN: Bytes = Bytes::mib(256);
/// What to allow, after another pod's turn, for parking that pod and waking this one.
const HANDOVER: Duration = Duration::from_secs(30);
const JAX_PREALLOCATE: &str = "XLA_PYTHON_CLIENT_PREALLOCATE";

pub fn warnings(context: &Context, spec: &PodSpec, pools: &[Pool]) -> Vec<String> {
    let card = context.smallest_card();
    let wait = Duration::from_secs(context.settings.turn_seconds.into()) + HANDOVER;
    let mut warnings = Vec::new();
    for pool in pools.iter().filter(|pool| may_be_parked(&pool.need)) {
        let copy = pool.need.limit_on(card).times(pool.need.cards);
        let members =
            containers::all(spec).filter(|container| pool.containers.contains(&container.name));
        for container in members {
            let found = [
                memory_warning(container, spec, copy),
                liveness_warning(container, wait),
                preallocation_warning(container),
            ];
            let named = |warning| format!("container {:?}: {warning}", container.name);
            warnings.extend(found.into_iter().flatten().map(named));
        }
    }
    warnings
}

fn may_be_parked(need: &PoolRequest) -> bool {
    need.elastic
        .is_some_and(|elastic| elastic.park_after.is_some() || elastic.limit != need.share)
}

fn memory_warning(container: &Container, spec: &PodSpec, copy: Bytes) -> Option<String> {
    let limits = [&container.resources, &spec.resources]
        .map(|resources| host_memory::limit(resources.as_ref()));
    let limit = limits.into_iter().flatten().min()?;
    (limit <= copy + MEMORY_MARGIN).then(|| {
        format!(
            "its memory limit of {limit} cannot hold {copy} of parked GPU memory, so it may be evicted \
             instead of parked; raise that limit to {}",
            limit + copy
        )
    })
}

fn liveness_warning(container: &Container, wait: Duration) -> Option<String> {
    let tolerance =
        containers::liveness_tolerance(container).filter(|tolerance| *tolerance < wait)?;
    let (tolerance, wait) = (tolerance.as_secs(), wait.as_secs());
    Some(format!(
        "its liveness probe gives up after {tolerance}s, but a CUDA call can wait {wait}s or more for \
         its turn; if the probe can stall behind one, raise its failureThreshold"
    ))
}

fn preallocation_warning(container: &Container) -> Option<String> {
    let variable = container
        .env
        .iter()
        .flatten()
        .rfind(|variable| variable.name == JAX_PREALLOCATE)?;
    // These are the values that JAX takes for no.
    let is_on = !["false", "False", "0"].contains(&variable.value.as_deref()?);
    is_on.then(|| {
        format!(
            "with {JAX_PREALLOCATE}, JAX takes most of the limit as it starts; remove the variable"
        )
    })
}
