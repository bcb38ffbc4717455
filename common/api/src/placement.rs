//! The annotation in which the operator tells the node which cards a pod gets, and how much.
//!
//! It is the only record of a booking. Pods keep it across upgrades.

use std::{collections::BTreeMap, ops::RangeInclusive};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};

use tranche_core::{Bytes, fit};

use crate::{
    containers,
    names::{PLACEMENT, TOUCHED},
    request::Request,
};

const VERSION: u32 = 1;
/// The most that Kubernetes allows of a pod's annotations, keys and values together.
const ANNOTATION_BYTES: usize = 256 << 10;

/// The reason of the condition [`RESIZED`](crate::names::RESIZED) while the new size has been
/// granted, and the node has yet to report it in force.
pub const APPLYING: &str = "Applying";

/// A pod's annotations leave too little room for those that the operator adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the pod's annotations take {taken} bytes, and may take {most} to leave room for {PLACEMENT}; shorten them"
)]
pub struct NoRoomForPlacement {
    taken: usize,
    most: usize,
}

/// Checks that the placement will fit among a pod's annotations, through any resize. A bind does not
/// check that, and a pod with too many bytes of them can never be changed again.
pub fn check_room(metadata: &ObjectMeta, request: &Request) -> Result<(), NoRoomForPlacement> {
    let annotations = metadata.annotations.iter().flatten();
    let theirs = annotations.filter(|(key, _)| ![PLACEMENT, TOUCHED].contains(&key.as_str()));
    let taken: usize = theirs.map(|(key, value)| key.len() + value.len()).sum();
    // The largest placement, of 32 pools on 16 cards each, takes about a quarter.
    if taken < ANNOTATION_BYTES / 2 {
        return Ok(());
    }
    // A UUID has 40 characters, and a share or a time fewer.
    let longest = || "x".repeat(48);
    let grant = Grant {
        uuid: longest(),
        limit: u64::MAX,
        booked: u64::MAX,
    };
    let pools = request.pools.iter().map(|pool| PlacedPool {
        containers: pool.containers.clone(),
        share: longest(),
        cards: vec![grant.clone(); pool.need.cards],
    });
    let largest = Placement {
        revision: u32::MAX,
        ..Placement::new(pools.collect())
    };
    let ours = PLACEMENT.len() + largest.to_annotation().len() + TOUCHED.len() + longest().len();
    let most = ANNOTATION_BYTES.saturating_sub(ours);
    if taken > most {
        Err(NoRoomForPlacement { taken, most })
    } else {
        Ok(())
    }
}

/// Where a pod's pools are.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Placement {
    version: u32,
    /// How many times it has been changed since the pod was bound.
    #[serde(default)]
    pub revision: u32,
    /// Each container is in at most one.
    pub pools: Vec<PlacedPool>,
}

/// One budget, and the containers that draw on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct PlacedPool {
    /// Their names.
    pub containers: Vec<String>,
    /// What it asked for when its limits were set. A resize is due while the pod asks otherwise.
    pub share: String,
    /// The pool's part of each of its cards.
    pub cards: Vec<Grant>,
}

/// A part of one card, in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Grant {
    /// The card.
    pub uuid: String,
    /// What the guard enforces.
    pub limit: u64,
    /// What is kept from other pods. After a cut it stays above the limit until the node has seen
    /// the memory freed.
    pub booked: u64,
}

/// Why a pod has no usable placement.
#[derive(Debug, thiserror::Error)]
pub enum PlacementError {
    /// The operator did not bind it.
    #[error("the pod was not placed by Tranche's scheduler, so it has no card; create it again")]
    Missing,
    /// It is not one of ours.
    #[error("the pod's {PLACEMENT} annotation cannot be read: {0}")]
    Damaged(#[from] serde_json::Error),
    /// A later release wrote it.
    #[error("the pod's placement has version {0}, which needs a later release of Tranche")]
    Newer(u32),
}

impl Placement {
    /// A placement of the current version.
    pub fn new(pools: Vec<PlacedPool>) -> Self {
        Self {
            version: VERSION,
            revision: 0,
            pools,
        }
    }

    /// Reads a pod's annotation.
    pub fn of(pod: &Pod) -> Result<Self, PlacementError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let text = pod
            .annotations()
            .get(PLACEMENT)
            .ok_or(PlacementError::Missing)?;
        match serde_json::from_str::<Versioned>(text)?.version {
            VERSION => Ok(serde_json::from_str(text)?),
            other => Err(PlacementError::Newer(other)),
        }
    }

    /// What a pod with this spec books on each card.
    pub fn booked(&self, spec: &PodSpec) -> BTreeMap<String, Bytes> {
        let stages = self
            .pools
            .iter()
            .map(|pool| containers::stages_of(spec, &pool.containers));
        self.booked_over(&stages.collect::<Vec<_>>())
    }

    /// The same, given the stages of each pool.
    pub fn booked_over(&self, stages: &[RangeInclusive<usize>]) -> BTreeMap<String, Bytes> {
        let pools = self.pools.iter().zip(stages);
        let grants =
            pools.flat_map(|(pool, stages)| pool.cards.iter().map(move |grant| (grant, stages)));
        let peak_on = |uuid: &str| {
            let on_card = grants.clone().filter(|(grant, _)| grant.uuid == uuid);
            fit::peak(on_card.map(|(grant, stages)| (stages, Bytes(grant.booked))))
        };
        grants
            .clone()
            .map(|(grant, _)| (grant.uuid.clone(), peak_on(&grant.uuid)))
            .collect()
    }

    /// The annotation's value.
    pub fn to_annotation(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Placement, PlacementError> {
        let mut pod = Pod::default();
        pod.annotations_mut().insert(PLACEMENT.into(), text.into());
        Placement::of(&pod)
    }

    #[test]
    fn version_1_is_read() {
        let text = r#"{"version":1,"pools":[{"containers":["a"],"share":"4","cards":[{"uuid":"GPU-1","limit":4,"booked":5}]}]}"#;
        let cards = vec![Grant {
            uuid: "GPU-1".into(),
            limit: 4,
            booked: 5,
        }];
        let pool = PlacedPool {
            containers: vec!["a".into()],
            share: "4".into(),
            cards,
        };
        let placement = Placement::new(vec![pool]);
        assert_eq!(read(text).unwrap(), placement);
        assert_eq!(read(&placement.to_annotation()).unwrap(), placement);
    }

    #[test]
    fn another_version_is_not_guessed_at() {
        assert!(matches!(
            read(r#"{"version":2,"pools":7}"#),
            Err(PlacementError::Newer(2))
        ));
    }
}
