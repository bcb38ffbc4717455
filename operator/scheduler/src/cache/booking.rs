//! What one pod has on a node, and the state that it is in.

use std::{cmp::Reverse, sync::Arc, time::Instant};

use tranche_core::{Bytes, compute::Compute, fit::PoolRequest};

use crate::types::{
    assignment::{AssignedPool, Assignment, Requested},
    object::{Seconds, Timestamp},
    pod::{BoundPod, PodInfo, PodMeta},
};

/// How long past its deadline a terminating pod is still expected to go.
const TERMINATION_TIMEOUT: Seconds = 60;

/// How far a pod has got, in the order in which it passes through the states. It can skip any of them.
#[derive(Clone)]
pub enum PodState {
    /// The pod waits, and room is kept for it as it comes free. That room can overlap what others have
    /// booked, so it is in none of the cache's totals: a snapshot adds the nominations that it heeds.
    Nominated { rank: Rank, scope: NominationScope },
    /// kube-scheduler has been offered the node, and is expected to ask for the bind.
    Reserved { until: Timestamp, pod: Arc<PodInfo> },
    /// The API server has been asked to bind the pod, and its answer is not known.
    Binding,
    /// The API server agreed, but the watch has yet to show it.
    Assumed { at: Instant },
    /// The watch has shown the pod on the node.
    Bound { resize: Option<Box<Resize>> },
}

/// Where a nomination keeps room.
#[derive(Clone, Copy, PartialEq)]
pub enum NominationScope {
    CardsAndQuotas,
    /// The cards have room for the pod already.
    QuotasOnly,
}

/// What a nomination yields to: a guarantee, then priority, then evictions made, then age.
///
/// Nominations against starvation never tie. Two that did would each keep the other's pod waiting.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub is_guaranteed: bool,
    pub priority: i32,
    pub seniority: Seniority,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seniority {
    Queued(Reverse<QueuePosition>),
    /// Pods for which others were evicted are all equal, so that none takes the room of another.
    AfterEviction,
}

/// Lower is sooner.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePosition {
    pub created: Timestamp,
    /// The order of first refusals, which breaks the ties within a second.
    pub sequence: u64,
}

impl Rank {
    pub fn is_after_eviction(self) -> bool {
        self.seniority == Seniority::AfterEviction
    }
}

/// For how long a booking counts against its quotas. It stays on its cards until the pod has gone.
#[derive(Clone, Copy, PartialEq)]
pub enum QuotaCharge {
    Lasting,
    /// Until a grace period after the pod should have gone, as for a `ResourceQuota`. Its node may be
    /// dead, and then it never goes.
    Until(Timestamp),
    Ended,
}

#[derive(Clone)]
pub struct Booking {
    pub meta: Arc<PodMeta>,
    pub requested: Requested,
    pub state: PodState,
    pub placed_at: Timestamp,
    /// When the pod should have gone, if it has been told to or is about to be evicted.
    pub leaves_by: Option<Timestamp>,
    /// The pod is not evicted before this, because an attempt has failed.
    pub eviction_backoff_until: Timestamp,
    pub quota_charge: QuotaCharge,
    /// Whether the pod is parked, and its node can make no room to wake it.
    pub has_no_room: bool,
}

impl Booking {
    pub fn new(
        meta: Arc<PodMeta>,
        requested: Requested,
        state: PodState,
        placed_at: Timestamp,
    ) -> Self {
        Self {
            meta,
            requested,
            state,
            placed_at,
            leaves_by: None,
            eviction_backoff_until: 0,
            quota_charge: QuotaCharge::Lasting,
            has_no_room: false,
        }
    }

    /// That of a pod which the watch has shown. It keeps what only the cache knew of `earlier`.
    pub fn of_bound(pod: BoundPod, earlier: Option<&Self>) -> Self {
        let resize = Resize::of(&pod, earlier.and_then(Self::resize));
        let state = PodState::Bound {
            resize: resize.map(Box::new),
        };
        let mut booking = Self::new(pod.meta, pod.requested, state, pod.placed_at);
        booking.has_no_room = pod.has_no_room;
        if let Some(deletion) = pod.deletion {
            booking.leaves_by = Some(deletion.deadline);
            if let Some(grace_period) = deletion.grace_period {
                let until = deletion.deadline.saturating_add(grace_period);
                booking.quota_charge = QuotaCharge::Until(until);
            }
        }
        if let Some(earlier) = earlier {
            booking.leaves_by = booking.leaves_by.or(earlier.leaves_by);
            booking.eviction_backoff_until = earlier.eviction_backoff_until;
            if earlier.quota_charge == QuotaCharge::Ended {
                booking.quota_charge = QuotaCharge::Ended;
            }
        }
        booking
    }

    pub fn uid(&self) -> &str {
        &self.meta.key.uid
    }

    /// The rank and the scope of a nomination.
    pub fn nomination(&self) -> Option<(Rank, NominationScope)> {
        match self.state {
            PodState::Nominated { rank, scope } => Some((rank, scope)),
            _ => None,
        }
    }

    pub fn is_nominated(&self) -> bool {
        self.nomination().is_some()
    }

    pub fn is_bound(&self) -> bool {
        matches!(self.state, PodState::Bound { .. })
    }

    /// Whether the pod is bound, and has not been told to go.
    pub fn is_staying(&self) -> bool {
        self.is_bound() && self.leaves_by.is_none()
    }

    /// What it books, unless it is only nominated or has been told to go.
    pub fn staying(&self) -> Bytes {
        if self.is_nominated() || self.leaves_by.is_some() {
            return Bytes::ZERO;
        }
        self.requested.total()
    }

    /// Whether the pod can be counted on to free its room soon. One that is stuck may never go.
    pub fn is_leaving(&self, now: Timestamp) -> bool {
        self.leaves_by
            .is_some_and(|deadline| now <= deadline + TERMINATION_TIMEOUT)
    }

    /// The ReplicaSet or StatefulSet that counts the pod as one of its replicas on the node.
    pub fn replica_of(&self) -> Option<&String> {
        let counts = !self.is_nominated() && self.leaves_by.is_none();
        self.meta.replica_of.as_ref().filter(|_| counts)
    }

    pub fn resize(&self) -> Option<&Resize> {
        match &self.state {
            PodState::Bound { resize } => resize.as_deref(),
            _ => None,
        }
    }
}

/// A bound pod asks for another size, or has yet to give back memory after a shrink.
#[derive(Clone)]
pub struct Resize {
    pub pod: Arc<PodInfo>,
    /// As it is written on this version of the pod.
    pub assignment: Assignment,
    /// When this version was first seen.
    pub seen: Instant,
    /// The reason for waiting that the pod's condition gives.
    pub pending_message: Option<String>,
    /// No patch is made before this, since the last may still be on its way.
    pub retry_at: Timestamp,
    /// The figures in the reason for waiting are not brought up to date before this.
    pub refresh_message_at: Timestamp,
}

impl Resize {
    /// None for a pod that needs nothing.
    fn of(bound: &BoundPod, earlier: Option<&Self>) -> Option<Self> {
        if bound.deletion.is_some() {
            return None;
        }
        let pod = bound.info.clone()?;
        let same_request = earlier.filter(|earlier| earlier.pod.requests == pod.requests);
        let resize = Self {
            assignment: bound.assignment.clone()?,
            seen: Instant::now(),
            pending_message: bound.pending_resize_message.clone(),
            retry_at: 0,
            refresh_message_at: same_request.map_or(0, |earlier| earlier.refresh_message_at),
            pod,
        };
        let is_shrinking = resize
            .assignment
            .cards()
            .any(|card| card.resources.is_shrinking());
        (resize.is_due() || resize.pending_message.is_some() || is_shrinking).then_some(resize)
    }

    /// Whether the pod asks for another size than it has.
    pub fn is_due(&self) -> bool {
        let mut pools = self.assignment.pools.iter();
        pools.any(|pool| self.changed_request(pool).is_some())
            || self.wanted_compute() != self.assignment.compute
    }

    /// What the pod asks of its cards' time. It stays in the class that it was placed with.
    pub fn wanted_compute(&self) -> Option<Compute> {
        let is_latency = self.assignment.compute.unwrap_or_default().is_latency;
        Compute {
            is_latency,
            ..self.pod.compute.unwrap_or_default()
        }
        .if_set()
    }

    /// What the pod asks for a pool, if that is not what the pool has.
    pub fn changed_request(&self, pool: &AssignedPool) -> Option<&PoolRequest> {
        let request = self.pod.request_for(pool)?;
        let limit = request.elastic.map(|elastic| elastic.limit.to_string());
        // A pool's containers were started as elastic or not, for good.
        let may_change = limit.is_some() == pool.limit.is_some();
        let has_changed = request.share.to_string() != pool.share || limit != pool.limit;
        (may_change && has_changed).then_some(request)
    }
}
