//! Which cards a pod has been given, and what that takes of its node.

use std::time::Duration;

use tranche_core::{Bytes, Resources};

/// Where a pod's pools are. The operator stores it as the pod's placement annotation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    /// How many times it has been changed since the pod was bound.
    pub revision: u32,
    /// Each container is in at most one.
    pub pools: Vec<AssignedPool>,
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
    /// The slices that the kubelet counts for it.
    pub slices: u64,
    /// Its placement cannot be read, so it may be anywhere on the node.
    pub is_unknown: bool,
}

impl Requested {
    pub(crate) fn total(&self) -> Bytes {
        self.cards.iter().map(|(_, bytes)| *bytes).sum()
    }

    pub(crate) fn on(&self, uuid: &str) -> Bytes {
        let found = self.cards.iter().find(|(card, _)| card == uuid);
        found.map_or(Bytes::ZERO, |(_, bytes)| *bytes)
    }
}
