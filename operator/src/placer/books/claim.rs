//! What a pod asks of the books, and what a placed pod takes.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use tranche_api::{
    containers,
    placement::{Placement, PlacementError},
    request::{Problems, Request},
};
use tranche_core::{
    Bytes,
    fit::{self, Need},
};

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
        Load { cards: per_card(placement, &stages), slices: self.slices, unknown: false }
    }
}

/// What a bound pod takes of its node.
pub fn load_of(pod: &Pod, spec: &PodSpec) -> Load {
    let mut load = Load { slices: containers::pod_slices(spec), ..Load::default() };
    match Placement::of(pod) {
        Ok(placement) => {
            let stages =
                placement.pools.iter().map(|pool| containers::stages_of(spec, &pool.containers));
            load.cards = per_card(&placement, &stages.collect::<Vec<_>>());
        }
        // The node gives such a pod no card.
        Err(PlacementError::Missing) => {}
        Err(_) => load.unknown = true,
    }
    load
}

fn per_card(
    placement: &Placement,
    stages: &[std::ops::RangeInclusive<usize>],
) -> HashMap<String, Bytes> {
    let pools = placement.pools.iter().zip(stages);
    let grants =
        pools.flat_map(|(pool, stages)| pool.cards.iter().map(move |grant| (grant, stages)));
    let peak_on = |uuid: &str| {
        let on_card = grants.clone().filter(|(grant, _)| grant.uuid == uuid);
        fit::peak(on_card.map(|(grant, stages)| (stages, Bytes(grant.booked))))
    };
    grants.clone().map(|(grant, _)| (grant.uuid.clone(), peak_on(&grant.uuid))).collect()
}
