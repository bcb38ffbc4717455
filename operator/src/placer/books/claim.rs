//! What a pod asks of the books, and what a placed pod takes.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use tranche_api::{
    containers,
    placement::{Placement, PlacementError},
    request::{Problems, Request},
};
use tranche_core::fit::Need;

use crate::{follow::Id, placer::fleet::Load};

/// A pod that is to be placed.
#[derive(Clone)]
pub struct Claim {
    pub pod: Id,
    pub needs: Vec<Need>,
    /// For each need, its containers.
    pub containers: Vec<Vec<String>>,
    pub slices: u64,
}

impl Claim {
    pub fn of(pod: &Pod) -> Result<Self, Problems> {
        let none = PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&none);
        let request = Request::read(&pod.metadata, spec)?;
        Ok(Self {
            pod: Id::of(pod),
            needs: request.needs(),
            containers: request.pools.into_iter().map(|pool| pool.containers).collect(),
            slices: containers::pod_slices(spec),
        })
    }

    /// The shares, for a message.
    pub fn describe(&self) -> String {
        self.needs.iter().map(|need| need.share.to_string()).collect::<Vec<_>>().join(" + ")
    }

    pub fn load(&self, placement: &Placement) -> Load {
        let stages: Vec<_> = self.needs.iter().map(|need| need.stages.clone()).collect();
        Load { cards: placement.booked_over(&stages), slices: self.slices, unknown: false }
    }
}

/// What a bound pod takes of its node.
pub fn load_of(pod: &Pod, spec: &PodSpec) -> Load {
    let mut load = Load { slices: containers::pod_slices(spec), ..Load::default() };
    match Placement::of(pod) {
        Ok(placement) => load.cards = placement.booked(spec),
        // The node gives such a pod no card.
        Err(PlacementError::Missing) => {}
        Err(_) => load.unknown = true,
    }
    load
}
