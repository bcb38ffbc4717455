//! What the API server says of a pod that has been placed on the node.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodSpec};
use tranche_api::{
    delivery::containers_by_claim,
    placement::{Placement, PlacementError},
};
use tranche_runtime::ObjectRef;

#[derive(Clone, PartialEq)]
pub struct PlacedPod {
    pub id: ObjectRef,
    pub placement: Placement,
    /// What the placement books, in bytes, by the card's UUID.
    pub booked: BTreeMap<String, u64>,
    /// The containers that are running, by the pod's status.
    pub running: BTreeSet<String>,
    pub is_terminating: bool,
    pub priority: i32,
    /// With DRA, the container of each of its claims, by the `ResourceClaim`'s name.
    pub claims: BTreeMap<String, String>,
}

impl PlacedPod {
    pub fn of(pod: &Pod) -> Result<Self, PlacementError> {
        let placement = Placement::of(pod)?;
        let booked = placement.booked(pod.spec.as_ref().unwrap_or(&PodSpec::default()));
        Ok(Self {
            id: ObjectRef::of(pod),
            booked: booked
                .into_iter()
                .map(|(card, bytes)| (card, bytes.0))
                .collect(),
            running: running_containers(pod),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            priority: pod
                .spec
                .as_ref()
                .and_then(|spec| spec.priority)
                .unwrap_or(0),
            claims: containers_by_claim(pod),
            placement,
        })
    }
}

fn running_containers(pod: &Pod) -> BTreeSet<String> {
    let Some(status) = &pod.status else {
        return BTreeSet::new();
    };
    let init = status
        .init_container_statuses
        .as_deref()
        .unwrap_or_default();
    let regular = status.container_statuses.as_deref().unwrap_or_default();
    let is_running = |container: &&ContainerStatus| {
        container
            .state
            .as_ref()
            .is_some_and(|state| state.running.is_some())
    };
    init.iter()
        .chain(regular)
        .filter(is_running)
        .map(|container| container.name.clone())
        .collect()
}
