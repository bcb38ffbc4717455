//! The annotation in which the operator tells the node which cards a pod gets, and how much of each.
//!
//! It is the only stored record of a booking. Pods keep it across upgrades, so every later release
//! must read every version of it.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use tranche_core::{Bytes, compute::Compute, fit};

use crate::{
    containers,
    names::{PLACEMENT, TOUCHED},
    request::Request,
};

const FIRST_VERSION: u32 = 1;
/// The version of a placement with an elastic pool. An agent that knows only the first version would
/// let the pod hold its whole limit, and then evict it for holding more than it has booked.
const ELASTIC_VERSION: u32 = 2;
/// The most bytes that Kubernetes allows in a pod's annotations, keys and values together.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

/// A pod's annotations leave too little room for those that the operator adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the pod's annotations take {taken} bytes, but may take only {most}, to leave room for {PLACEMENT}; shorten them"
)]
pub struct NoRoomForPlacement {
    /// The bytes that the pod's own annotations take.
    pub taken: usize,
    /// The most that they may take.
    pub most: usize,
}

/// Checks that the placement will fit among a pod's annotations, however the pod is resized.
///
/// The API server does not check their size when it binds a pod, and afterwards it refuses every
/// update of a pod whose annotations are too large.
pub fn check_room(metadata: &ObjectMeta, request: &Request) -> Result<(), NoRoomForPlacement> {
    let annotations = metadata.annotations.iter().flatten();
    let taken: usize = annotations
        .filter(|(key, _)| ![PLACEMENT, TOUCHED].contains(&key.as_str()))
        .map(|(key, value)| key.len() + value.len())
        .sum();
    // The largest placement, of 32 pools on 16 cards each, takes about a third of the maximum.
    if taken < MAX_ANNOTATION_BYTES / 2 {
        return Ok(());
    }
    let most = MAX_ANNOTATION_BYTES.saturating_sub(most_bytes_added(request));
    if taken > most {
        return Err(NoRoomForPlacement { taken, most });
    }
    Ok(())
}

/// An upper bound on the size of the annotations that the operator writes on such a pod.
fn most_bytes_added(request: &Request) -> usize {
    // A UUID has 40 characters, and a share or a timestamp has fewer.
    let longest = || "x".repeat(48);
    let part = PlacedCard {
        uuid: longest(),
        limit: u64::MAX,
        booked: u64::MAX,
        share: None,
    };
    let pools = request.pools.iter().map(|pool| PlacedPool {
        containers: pool.containers.clone(),
        share: longest(),
        limit: pool.need.elastic.map(|_| longest()),
        park_after_seconds: pool.need.elastic.map(|_| u64::MAX),
        cards: vec![
            PlacedCard {
                share: pool.need.elastic.map(|_| u64::MAX),
                ..part.clone()
            };
            pool.need.cards
        ],
    });
    let largest = Placement {
        revision: u32::MAX,
        compute: request.compute.map(|compute| Compute {
            weight: Some(u8::MAX),
            limit_percent: Some(u8::MAX),
            ..compute
        }),
        ..Placement::new(pools.collect())
    };
    PLACEMENT.len() + largest.to_annotation().len() + TOUCHED.len() + longest().len()
}

/// The cards that a pod's pools are on.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Placement {
    version: u32,
    /// How many times the placement has been changed since the pod was bound.
    #[serde(default)]
    pub revision: u32,
    /// The pod's pools. Each container is in at most one.
    pub pools: Vec<PlacedPool>,
    /// What the pod has been given of its cards' time. Absent if it asks for nothing. It needs no version
    /// of its own, because an agent that ignores it breaks no booking.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute: Option<Compute>,
}

/// One memory budget, and the containers that share it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlacedPool {
    /// The containers' names.
    pub containers: Vec<String>,
    /// The size that the pod asked for when the limits were set. While the pod asks for another
    /// size, a resize is pending.
    pub share: String,
    /// The same for the limit that the pod asked for. Only an elastic pool has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<String>,
    /// How long an elastic pool stays on its cards while idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub park_after_seconds: Option<u64>,
    /// The pool's part of each of its cards.
    pub cards: Vec<PlacedCard>,
}

impl PlacedPool {
    /// Whether the pool may hold more than its share, and may be parked. This never changes.
    pub fn is_elastic(&self) -> bool {
        self.limit.is_some()
    }

    /// How long the pool stays on its cards while idle, even if no other pod needs the room.
    pub fn park_after(&self) -> Option<Duration> {
        self.park_after_seconds.map(Duration::from_secs)
    }
}

/// A pool's part of one card, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct PlacedCard {
    /// The card's UUID.
    pub uuid: String,
    /// The most that the pool may hold, which its programs see as the card's size.
    pub limit: u64,
    /// The memory that other pods cannot book. After the pod shrinks, this stays above the share
    /// until the node reports that the memory has been freed.
    pub booked: u64,
    /// What an elastic pool is guaranteed. Any other pool is guaranteed its limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<u64>,
}

impl PlacedCard {
    /// What the pool is guaranteed.
    pub fn share(&self) -> u64 {
        self.share.unwrap_or(self.limit)
    }

    /// Whether it belongs to an elastic pool.
    pub fn is_elastic(&self) -> bool {
        self.share.is_some()
    }
}

/// Why a pod has no usable placement.
#[derive(Debug, thiserror::Error)]
pub enum PlacementError {
    /// The operator did not bind the pod.
    #[error("the pod was not placed by Tranche's scheduler, so it has no card; create it again")]
    Missing,
    /// The annotation is not a valid placement.
    #[error("the pod's {PLACEMENT} annotation cannot be read: {0}")]
    Damaged(#[from] serde_json::Error),
    /// A later release wrote the annotation.
    #[error("the pod's placement has version {0}, which needs a later release of Tranche")]
    Newer(u32),
}

impl Placement {
    /// A placement of the earliest version that can describe these pools.
    pub fn new(pools: Vec<PlacedPool>) -> Self {
        let is_elastic = pools.iter().any(PlacedPool::is_elastic);
        Self {
            version: if is_elastic {
                ELASTIC_VERSION
            } else {
                FIRST_VERSION
            },
            revision: 0,
            pools,
            compute: None,
        }
    }

    /// Whether one of its pools is elastic.
    pub fn is_elastic(&self) -> bool {
        self.pools.iter().any(PlacedPool::is_elastic)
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
            FIRST_VERSION | ELASTIC_VERSION => Ok(serde_json::from_str(text)?),
            other => Err(PlacementError::Newer(other)),
        }
    }

    /// What a pod with this spec books on each card.
    pub fn booked(&self, spec: &PodSpec) -> BTreeMap<String, Bytes> {
        self.booked_over(&self.stages(spec))
    }

    /// What the pod books on each card, given the stages in which each pool is in use.
    pub fn booked_over(&self, stages: &[RangeInclusive<usize>]) -> BTreeMap<String, Bytes> {
        self.peaks(stages, |part| part.booked)
    }

    /// The most that a pod with this spec may hold on each card, or has booked there if that is more.
    pub fn limits(&self, spec: &PodSpec) -> BTreeMap<String, Bytes> {
        self.peaks(&self.stages(spec), |part| part.limit.max(part.booked))
    }

    fn stages(&self, spec: &PodSpec) -> Vec<RangeInclusive<usize>> {
        let pools = self.pools.iter();
        pools
            .map(|pool| containers::stages_of(spec, &pool.containers))
            .collect()
    }

    fn peaks(
        &self,
        stages: &[RangeInclusive<usize>],
        size: fn(&PlacedCard) -> u64,
    ) -> BTreeMap<String, Bytes> {
        let pools = self.pools.iter().zip(stages);
        let parts =
            pools.flat_map(|(pool, stages)| pool.cards.iter().map(move |part| (part, stages)));
        let peak_on = |uuid: &str| {
            let on_card = parts.clone().filter(|(part, _)| part.uuid == uuid);
            fit::peak(on_card.map(|(part, stages)| (stages, Bytes(size(part)))))
        };
        parts
            .clone()
            .map(|(part, _)| (part.uuid.clone(), peak_on(&part.uuid)))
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
        let cards = vec![PlacedCard {
            uuid: "GPU-1".into(),
            limit: 4,
            booked: 5,
            share: None,
        }];
        let pool = PlacedPool {
            containers: vec!["a".into()],
            share: "4".into(),
            cards,
            ..PlacedPool::default()
        };
        let placement = Placement::new(vec![pool]);
        assert_eq!(read(text).unwrap(), placement);
        assert_eq!(read(&placement.to_annotation()).unwrap(), placement);
    }

    #[test]
    fn only_a_placement_with_an_elastic_pool_is_written_as_version_2() {
        let fixed = r#"{"version":1,"revision":0,"pools":[{"containers":["a"],"share":"4","cards":[{"uuid":"GPU-1","limit":4,"booked":4}]}]}"#;
        let elastic = r#"{"version":2,"revision":0,"pools":[{"containers":["a"],"share":"0","limit":"9","parkAfterSeconds":600,"cards":[{"uuid":"GPU-1","limit":9,"booked":0,"share":0}]}]}"#;
        for (text, share) in [(fixed, 4), (elastic, 0)] {
            let pools = read(text).unwrap().pools;
            assert_eq!(pools[0].cards[0].share(), share);
            let expected: serde_json::Value = serde_json::from_str(text).unwrap();
            assert_eq!(Placement::new(pools).to_annotation(), expected.to_string());
        }
    }

    #[test]
    fn another_version_is_not_guessed_at() {
        assert!(matches!(
            read(r#"{"version":3,"pools":7}"#),
            Err(PlacementError::Newer(3))
        ));
    }
}
