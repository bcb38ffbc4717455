//! A pod's containers, in the order in which the kubelet admits them.
//!
//! A pod's life is divided into *stages*: one for each init container, and a last one in which the
//! ordinary containers run. A sidecar runs from its own stage to the last. Containers that have no
//! stage in common never run together, so they can use the same memory.

use std::{ops::RangeInclusive, time::Duration};

use k8s_openapi::{
    api::core::v1::{Container, PodSpec},
    apimachinery::pkg::api::resource::Quantity,
};
use tranche_core::{Bytes, Share, fit};

use crate::names::{SLICE_RESOURCES, SLICES};

/// The init containers and then the others, each with the stages in which it runs.
pub fn staged(spec: &PodSpec) -> impl Iterator<Item = (&Container, RangeInclusive<usize>)> {
    let init_containers = spec.init_containers.as_deref().unwrap_or_default();
    let last_stage = init_containers.len();
    let init = init_containers
        .iter()
        .enumerate()
        .map(move |(stage, container)| {
            let is_sidecar = container.restart_policy.as_deref() == Some("Always");
            let end = if is_sidecar { last_stage } else { stage };
            (container, stage..=end)
        });
    let ordinary = spec
        .containers
        .iter()
        .map(move |container| (container, last_stage..=last_stage));
    init.chain(ordinary)
}

/// The init containers and then the others.
pub fn all(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    staged(spec).map(|(container, _)| container)
}

/// The stages from the start of the first named container to the end of the last. If the pod has
/// none of them, this is the pod's whole life.
pub fn stages_of(spec: &PodSpec, names: &[String]) -> RangeInclusive<usize> {
    staged(spec)
        .filter(|(container, _)| names.contains(&container.name))
        .map(|(_, stages)| stages)
        .reduce(|span, stages| *span.start().min(stages.start())..=*span.end().max(stages.end()))
        .unwrap_or(0..=usize::MAX)
}

/// The shortest stall for which a container's liveness probe can restart it. None if it has no probe.
pub fn liveness_tolerance(container: &Container) -> Option<Duration> {
    let probe = container.liveness_probe.as_ref()?;
    // Kubernetes' defaults, which a template may leave out.
    let or = |field: Option<i32>, default| {
        field
            .filter(|value| *value > 0)
            .map_or(default, |value| u64::from(value.unsigned_abs()))
    };
    let timeout = or(probe.timeout_seconds, 1);
    // A probe that hangs delays the next.
    let period = or(probe.period_seconds, 10).max(timeout);
    let failures = or(probe.failure_threshold, 3);
    Some(Duration::from_secs((failures - 1) * period + timeout))
}

/// A container's limits, then its requests.
pub fn resources(container: &Container) -> impl Iterator<Item = (&String, &Quantity)> {
    let requirements = container.resources.as_ref();
    let limits = requirements.and_then(|resources| resources.limits.as_ref());
    let requests = requirements.and_then(|resources| resources.requests.as_ref());
    [limits, requests].into_iter().flatten().flatten()
}

/// How many units of a resource a container asks for.
pub fn count(container: &Container, resource: &str) -> u64 {
    let found = resources(container).find(|(name, _)| *name == resource);
    found.map_or(0, |(_, quantity)| whole_number(quantity))
}

/// How many slices a container asks for, under either name.
pub fn slices(container: &Container) -> u64 {
    let counts = SLICE_RESOURCES.map(|resource| count(container, resource));
    counts.into_iter().max().unwrap_or(0)
}

/// The value of a quantity that counts whole things. The API server writes 1000 as `1k`.
pub fn whole_number(quantity: &Quantity) -> u64 {
    // The suffixes are those of an amount of bytes, so the same parser serves.
    match Share::parse_bound(&format!("{}B", quantity.0)) {
        Ok(amount) => amount.of(Bytes::ZERO).0,
        Err(_) => 0,
    }
}

/// The slices that the kubelet counts for the whole pod: the most that any one stage holds.
pub fn pod_slices(spec: &PodSpec) -> u64 {
    pod_count(spec, SLICES)
}

/// The same for any resource.
pub fn pod_count(spec: &PodSpec, resource: &str) -> u64 {
    let held: Vec<_> = staged(spec)
        .map(|(container, stages)| (stages, Bytes(count(container, resource))))
        .collect();
    fit::peak(held.iter().map(|(stages, slices)| (stages, *slices))).0
}
