//! A pod: who it is, what it asks for, and how far it has got.

use std::{collections::BTreeSet, sync::Arc};

use tranche_core::{
    Bytes, Resources,
    compute::Compute,
    elastic::HostMemory,
    fit::{self, PoolRequest},
    selector::DeviceSelector,
    unschedulable::{Demand, Unschedulable},
};

use super::{
    assignment::{AssignedPool, Assignment, Requested},
    labels::Labels,
    object::{ObjectKey, Seconds, Timestamp},
};

/// What quotas, disruption budgets and other pods know a pod by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodMeta {
    /// Its name.
    pub key: ObjectKey,
    /// Its labels.
    pub labels: Labels,
    /// Its Kubernetes priority.
    pub priority: i32,
    /// A label key. The pod shares no card with another of its namespace that has the same value.
    pub anti_affinity: Option<String>,
    /// The UID of the ReplicaSet or StatefulSet that made it.
    pub replica_of: Option<String>,
}

impl PodMeta {
    /// Whether either of two pods asks not to share a card with the other.
    pub(crate) fn must_be_apart_from(&self, other: &Self) -> bool {
        let has_same_value = |key| {
            let value = self.labels.get(key);
            value.is_some() && value == other.labels.get(key)
        };
        let mut keys = self.anti_affinity.iter().chain(&other.anti_affinity);
        keys.any(has_same_value) && self.key.namespace == other.key.namespace
    }
}

/// What one version of a pod asks for.
#[derive(Clone, Debug, Default)]
pub struct PodInfo {
    /// Who asks.
    pub meta: Arc<PodMeta>,
    /// Its `resourceVersion`.
    pub version: String,
    /// When it was created.
    pub created: Timestamp,
    /// What each of its pools needs.
    pub requests: Vec<PoolRequest>,
    /// The containers of each pool, in the same order.
    pub containers: Vec<Vec<String>>,
    /// The cards that it accepts.
    pub selector: DeviceSelector,
    /// The slices that the kubelet counts for it.
    pub slices: u64,
    /// The same for a pod with claims.
    pub claimed_slices: u64,
    /// What it asks of its cards' time, if anything.
    pub compute: Option<Compute>,
    /// The host memory that it asks for.
    pub host_memory: HostMemory,
    /// False if its `preemptionPolicy` is `Never`.
    pub may_preempt: bool,
    /// What keeps it from being bound to any node, whatever room there is.
    pub defect: Option<Unschedulable>,
}

impl PodInfo {
    pub(crate) fn uid(&self) -> &str {
        &self.meta.key.uid
    }

    /// How many cards each of its pools is on.
    pub(crate) fn card_count(&self) -> usize {
        self.requests.first().map_or(1, |request| request.cards)
    }

    /// The least that it would book on cards of this capacity.
    pub(crate) fn least_booking(&self, capacity: Bytes) -> Bytes {
        let pools = self
            .requests
            .iter()
            .map(|request| (&request.stages, request.share.of(capacity)));
        fit::peak(pools).times(self.card_count())
    }

    /// The least that must be free for it on cards of this capacity. For an elastic pod that is its limits.
    pub(crate) fn least_room(&self, capacity: Bytes) -> Bytes {
        let pools = self.requests.iter();
        let pools = pools.map(|request| (&request.stages, request.limit_on(capacity)));
        fit::peak(pools).times(self.card_count())
    }

    pub(crate) fn is_elastic(&self) -> bool {
        fit::is_elastic(&self.requests)
    }

    pub(crate) fn demand(&self) -> Demand {
        Demand::new(&self.requests, self.selector.restricts_cards())
    }

    /// What it now asks for a pool that it was given.
    pub(crate) fn request_for(&self, pool: &AssignedPool) -> Option<&PoolRequest> {
        let index = self
            .containers
            .iter()
            .position(|containers| *containers == pool.containers)?;
        self.requests.get(index)
    }

    /// What it takes of its node with this assignment.
    pub fn requested(&self, assignment: &Assignment) -> Requested {
        // A pool for which the pod no longer asks is taken to last for the pod's whole life.
        let whole_life = 0..=usize::MAX;
        let mut parts = Vec::new();
        for pool in &assignment.pools {
            let request = self.request_for(pool);
            let stages = request.map_or(&whole_life, |request| &request.stages);
            parts.extend(pool.cards.iter().map(|card| (card, stages)));
        }
        let uuids: BTreeSet<_> = assignment.cards().map(|card| &card.uuid).collect();
        let peaks = |size: fn(&Resources) -> Bytes| {
            let peak_on = |uuid: &&String| {
                let on_card = parts.iter().filter(|(card, _)| card.uuid == **uuid);
                let sizes = on_card.map(|(card, stages)| (*stages, size(&card.resources)));
                ((*uuid).clone(), fit::peak(sizes))
            };
            uuids.iter().map(peak_on).collect()
        };
        let limits = if assignment.is_elastic() {
            peaks(|sizes| sizes.limit.max(sizes.booked))
        } else {
            Vec::new()
        };
        Requested {
            slices: self.slices,
            claimed_slices: self.claimed_slices,
            compute: assignment.compute,
            ..Requested::new(peaks(|sizes| sizes.booked), limits, self.host_memory)
        }
    }
}

/// A pod that has no node.
#[derive(Clone, Debug)]
pub struct PendingPod {
    /// Who it is.
    pub meta: Arc<PodMeta>,
    /// Its `resourceVersion`.
    pub version: String,
    /// What it asks for, unless that cannot be read.
    pub info: Option<Arc<PodInfo>>,
    /// What keeps kube-scheduler from looking at it.
    pub gate: Gate,
    /// Whether kube-scheduler has tried it and failed, for any reason.
    pub has_failed_scheduling: bool,
}

/// A pod's scheduling gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// It has none.
    Open,
    /// It has Tranche's quota gate alone.
    Quota,
    /// It has someone else's.
    Other,
}

/// A pod that has a node, and has not finished.
#[derive(Clone, Debug)]
pub struct BoundPod {
    /// Who it is.
    pub meta: Arc<PodMeta>,
    /// Its `resourceVersion`.
    pub version: String,
    /// What it now asks for, unless that cannot be read.
    pub info: Option<Arc<PodInfo>>,
    /// The node's name.
    pub node: String,
    /// Its cards, unless it has no placement that can be read.
    pub assignment: Option<Assignment>,
    /// What it takes of the node.
    pub requested: Requested,
    /// When it was bound.
    pub placed_at: Timestamp,
    /// Set once it has been told to go.
    pub deletion: Option<Deletion>,
    /// The message of its resize condition, while that is false.
    pub pending_resize_message: Option<String>,
    /// Whether it is parked, and its node can make no room to wake it.
    pub has_no_room: bool,
}

/// The terms on which a pod is being deleted.
#[derive(Clone, Copy, Debug)]
pub struct Deletion {
    /// Its `deletionTimestamp`: when it should have gone.
    pub deadline: Timestamp,
    /// Its `deletionGracePeriodSeconds`.
    pub grace_period: Option<Seconds>,
}
