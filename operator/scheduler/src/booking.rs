//! What one pod has in the books.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use tranche_api::{
    containers,
    placement::{Placement, PlacementError},
    pod_condition,
};
use tranche_core::Bytes;

use super::{Time, claim::Who};

/// How long past its deadline a pod is still expected to go.
const OVERDUE: Time = 60;

/// What one pod takes of a node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Load {
    /// By UUID.
    pub cards: Vec<(String, Bytes)>,
    pub slices: u64,
    /// The pod's placement cannot be read, so it may be anywhere on the node.
    pub unknown: bool,
}

impl Load {
    pub fn total(&self) -> Bytes {
        self.cards.iter().map(|(_, bytes)| *bytes).sum()
    }

    pub fn on(&self, uuid: &str) -> Bytes {
        self.cards
            .iter()
            .find(|(card, _)| card == uuid)
            .map_or(Bytes::ZERO, |(_, bytes)| *bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Room that is kept for a waiting pod as it comes free. It can overlap other bookings, so it is
    /// never granted as it stands.
    Held,
    /// The same in the pod's quotas alone: cards have room for it.
    HeldInQuota,
    /// The pod is on its way to the node.
    Placing,
    Bound,
}

/// For how long a booking counts against its quotas. It stays on its cards until the pod has gone.
#[derive(Clone, Copy, PartialEq)]
pub enum Charge {
    Lasting,
    /// Until a grace period after the pod should have gone, as for a `ResourceQuota`. Its node may be
    /// dead, and then it never goes.
    Until(Time),
    Ended,
}

#[derive(Clone, PartialEq)]
pub struct Booking {
    pub who: Arc<Who>,
    pub load: Load,
    pub kind: Kind,
    pub since: Time,
    /// When it should have gone, if it has been told to.
    pub leaves_by: Option<Time>,
    /// It is not evicted before this, because an attempt has failed.
    pub sheltered_until: Time,
    pub charge: Charge,
}

impl Booking {
    pub fn new(who: Arc<Who>, load: Load, kind: Kind, since: Time) -> Self {
        Self {
            who,
            load,
            kind,
            since,
            leaves_by: None,
            sheltered_until: 0,
            charge: Charge::Lasting,
        }
    }

    pub fn of_bound(
        pod: &Pod,
        spec: &PodSpec,
        placement: &Result<Placement, PlacementError>,
    ) -> Self {
        let mut load = Load {
            slices: containers::pod_slices(spec),
            ..Load::default()
        };
        match placement {
            Ok(placement) => load.cards.extend(placement.booked(spec)),
            // The node gives such a pod no card.
            Err(PlacementError::Missing) => {}
            Err(_) => load.unknown = true,
        }
        let scheduled =
            pod_condition(pod, "PodScheduled").and_then(|it| it.last_transition_time.as_ref());
        let since = scheduled.or(pod.metadata.creation_timestamp.as_ref());
        let leaves_by = pod
            .metadata
            .deletion_timestamp
            .as_ref()
            .map(|time| time.0.as_second());
        let charge = match leaves_by.zip(pod.metadata.deletion_grace_period_seconds) {
            Some((deadline, grace)) => Charge::Until(deadline.saturating_add(grace)),
            None => Charge::Lasting,
        };
        Self {
            leaves_by,
            charge,
            ..Self::new(
                Who::of(pod),
                load,
                Kind::Bound,
                since.map_or(0, |it| it.0.as_second()),
            )
        }
    }

    pub fn is_held(&self) -> bool {
        matches!(self.kind, Kind::Held | Kind::HeldInQuota)
    }

    pub fn is_on_cards(&self) -> bool {
        self.kind != Kind::HeldInQuota
    }

    /// Whether its room can be counted on. A pod that is stuck may never go.
    pub fn is_leaving(&self, now: Time) -> bool {
        self.leaves_by
            .is_some_and(|deadline| now <= deadline + OVERDUE)
    }
}
