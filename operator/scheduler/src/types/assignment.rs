//! Which cards a pod has been given, and what that takes of its node.

use std::time::Duration;

use tranche_core::{Bytes, Resources, compute::Compute, elastic::HostMemory};

/// Where a pod's pools are. The operator stores it as the pod's placement annotation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    /// How many times it has been changed since the pod was bound.
    pub revision: u32,
    /// Each container is in at most one.
    pub pools: Vec<AssignedPool>,
    /// What the pod has been given of its cards' time, if it asks for anything.
    pub compute: Option<Compute>,
}

/// One pool and its cards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AssignedPool {
    /// The names of the containers that draw on it.
    pub containers: Vec<String>,
    /// The share from which its sizes were worked out. A resize is due while the pod asks for another.
    pub share: String,
    /// The same for its limit, if it is elastic.
    pub limit: Option<String>,
    /// How long it stays on its cards while idle.
    pub park_after: Option<Duration>,
    /// Its part of each card.
    pub cards: Vec<AssignedCard>,
}

/// A pool's part of one card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AssignedCard {
    /// The card.
    pub uuid: String,
    /// The pool's sizes there.
    pub resources: Resources,
}

impl Assignment {
    pub(crate) fn is_elastic(&self) -> bool {
        self.pools.iter().any(|pool| pool.limit.is_some())
    }

    /// Each card of each pool.
    pub fn cards(&self) -> impl Iterator<Item = &AssignedCard> {
        self.pools.iter().flat_map(|pool| &pool.cards)
    }
}

/// What one pod takes of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Requested {
    /// What it books of each card, in order of UUID. Pools that take turns count as their largest.
    pub cards: Vec<(String, Bytes)>,
    /// The same for the most that an elastic pod may hold. It is empty for any other pod.
    pub limits: Vec<(String, Bytes)>,
    /// Its request for host memory, with room for an elastic pod to be parked.
    pub host_memory: Bytes,
    /// The slices that the kubelet counts for it.
    pub slices: u64,
    /// The same for a pod with claims.
    pub claimed_slices: u64,
    /// What it has of its cards' time, if it asks for anything.
    pub compute: Option<Compute>,
    /// Its placement cannot be read, so it may be anywhere on the node.
    pub is_unknown: bool,
}

impl Requested {
    /// That of a pod with these bookings and limits, and this much host memory.
    pub fn new(
        cards: Vec<(String, Bytes)>,
        limits: Vec<(String, Bytes)>,
        host_memory: HostMemory,
    ) -> Self {
        Self {
            host_memory: host_memory.with_parked(sum(&limits)),
            cards,
            limits,
            ..Self::default()
        }
    }

    pub(crate) fn is_elastic(&self) -> bool {
        !self.limits.is_empty()
    }

    pub(crate) fn total(&self) -> Bytes {
        sum(&self.cards)
    }

    /// Whether it may use a card, even if it books none of it.
    pub(crate) fn is_on(&self, uuid: &str) -> bool {
        self.on(uuid) + self.limit_on(uuid) > Bytes::ZERO
    }

    pub(crate) fn on(&self, uuid: &str) -> Bytes {
        amount_on(&self.cards, uuid)
    }

    pub(crate) fn limit_on(&self, uuid: &str) -> Bytes {
        amount_on(&self.limits, uuid)
    }

    /// What must be free on each card for the pod to be placed there.
    pub(crate) fn room_needed(&self) -> &[(String, Bytes)] {
        if self.is_elastic() {
            &self.limits
        } else {
            &self.cards
        }
    }

    /// Takes the larger of each amount.
    pub(crate) fn raise_to(&mut self, wanted: &Self) {
        for (uuid, bytes) in &mut self.cards {
            *bytes = wanted.on(uuid).max(*bytes);
        }
        for (uuid, bytes) in &mut self.limits {
            *bytes = wanted.limit_on(uuid).max(*bytes);
        }
        self.host_memory = self.host_memory.max(wanted.host_memory);
    }
}

fn sum(cards: &[(String, Bytes)]) -> Bytes {
    cards.iter().map(|(_, bytes)| *bytes).sum()
}

fn amount_on(cards: &[(String, Bytes)], uuid: &str) -> Bytes {
    let found = cards.iter().find(|(card, _)| card == uuid);
    found.map_or(Bytes::ZERO, |(_, bytes)| *bytes)
}
