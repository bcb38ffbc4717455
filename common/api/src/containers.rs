//! A pod's containers, in the order in which the kubelet admits them.

use std::ops::RangeInclusive;

use k8s_openapi::{
    api::core::v1::{Container, PodSpec},
    apimachinery::pkg::api::resource::Quantity,
};
use tranche_core::{Bytes, Share, fit};

use crate::names::SLICES;

/// Init containers first, then the rest, each with the stages of the pod's life in which it runs.
pub fn staged(spec: &PodSpec) -> impl Iterator<Item = (&Container, RangeInclusive<usize>)> {
    let init = spec.init_containers.as_deref().unwrap_or_default();
    let last = init.len();
    let is_sidecar = |container: &Container| container.restart_policy.as_deref() == Some("Always");
    let init = init
        .iter()
        .enumerate()
        .map(move |(i, c)| (c, i..=if is_sidecar(c) { last } else { i }));
    init.chain(
        spec.containers
            .iter()
            .map(move |container| (container, last..=last)),
    )
}

/// Init containers first, then the rest.
pub fn all(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    staged(spec).map(|(container, _)| container)
}

/// The stages from the start of the first of these containers to the end of the last.
pub fn stages_of(spec: &PodSpec, names: &[String]) -> RangeInclusive<usize> {
    let stages = staged(spec).filter(|(container, _)| names.contains(&container.name));
    let span = stages
        .map(|(_, stages)| stages.into_inner())
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    span.map_or(0..=usize::MAX, |(first, last)| first..=last)
}

/// A container's limits, then its requests.
pub fn resources(container: &Container) -> impl Iterator<Item = (&String, &Quantity)> {
    let lists = container
        .resources
        .iter()
        .flat_map(|all| [&all.limits, &all.requests]);
    lists.flatten().flatten()
}

/// How many of a resource a container asks for.
pub fn count(container: &Container, resource: &str) -> u64 {
    let quantity = resources(container).find(|(name, _)| *name == resource);
    quantity.map_or(0, |(_, quantity)| whole_number(quantity))
}

/// The value of a quantity of whole things. The API server writes 1000 as `1k`.
pub fn whole_number(quantity: &Quantity) -> u64 {
    Share::parse_bound(&format!("{}B", quantity.0)).map_or(0, |share| share.of(Bytes::ZERO).0)
}

/// The slices that the kubelet counts for the whole pod.
pub fn pod_slices(spec: &PodSpec) -> u64 {
    let held: Vec<_> = staged(spec)
        .map(|(c, stages)| (stages, Bytes(count(c, SLICES))))
        .collect();
    fit::peak(held.iter().map(|(stages, slices)| (stages, *slices))).0
}
