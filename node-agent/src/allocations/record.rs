//! What the agent knows of a pod that the kubelet has admitted. These types are stored as JSON, and
//! every later release must read them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Instant, SystemTime},
};

use serde::{Deserialize, Serialize};
use tranche_api::{StuckResize, placement::PlacedCard};
use tranche_core::Bytes;

use crate::edits::PreloadSource;

/// The numbers of the device plugin's slices that a container holds.
pub type Slices = BTreeSet<u64>;

/// By the pod's UID.
pub type PodRecords = HashMap<String, PodRecord>;

/// What names an allocation.
#[derive(Debug, PartialEq)]
pub struct ContainerKey {
    pub pod_uid: String,
    pub container: String,
}

/// What one container was told that it would get.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Allocation {
    #[serde(rename = "at")]
    pub allocated_at: SystemTime,
    pub slices: Slices,
    /// Its pool's number in the placement.
    pub pool: usize,
    pub cards: Vec<PlacedCard>,
    /// Why it must never start.
    #[serde(rename = "refusal")]
    pub rejection: Option<String>,
    /// The build from which it gets the guard and the other libraries. It is empty if that has been
    /// lost.
    #[serde(rename = "guard")]
    pub digest: String,
    /// Whether it gets its pool's own file for the driver's control device.
    pub own_control_device: bool,
    /// Whether it gets its cards from the agent's CDI specification.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub uses_cdi: bool,
    /// The driver's release, if its files are mounted one by one.
    pub mounted_driver: Option<String>,
    /// Where its own list of libraries to preload is, if it has one.
    #[serde(rename = "podList", default, skip_serializing_if = "Option::is_none")]
    pub preload_source: Option<PreloadSource>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct PodRecord {
    pub namespace: String,
    pub name: String,
    /// The most that it may hold on each card, in bytes, by the card's UUID.
    pub booked: BTreeMap<String, u64>,
    /// That of the placement from which the sizes come.
    #[serde(default)]
    pub revision: u32,
    /// Whether its cards were found to have room for it, as its first container started.
    #[serde(default)]
    pub admitted: bool,
    /// How many refusals its events have reported.
    #[serde(default, rename = "refusalsTold")]
    pub refusals_reported: u64,
    /// Whether the driver's own limit was set on its cgroup before its first container started.
    #[serde(
        default,
        rename = "driverLimit",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub is_limited_by_driver: bool,
    /// What this agent has set that limit to, in bytes, by the card's UUID.
    #[serde(skip)]
    pub driver_limits: BTreeMap<String, u64>,
    /// When the API server was seen to be done with it.
    #[serde(skip)]
    pub ended_at: Option<Instant>,
    /// Its latest placement, if that could not be applied.
    #[serde(skip)]
    pub stuck_resize: Option<StuckResize>,
    /// Whether a later release wrote its file, which is then left for that release.
    #[serde(skip)]
    pub is_of_later_version: bool,
    /// By the container's name.
    pub containers: BTreeMap<String, Allocation>,
}

impl PodRecord {
    /// Whether its booking counts.
    pub fn is_live(&self) -> bool {
        self.admitted && self.ended_at.is_none()
    }

    /// Whether its containers got their shares through claims.
    pub fn uses_claims(&self) -> bool {
        let mut allocations = self.containers.values();
        self.is_complete() && allocations.all(|allocation| allocation.slices.is_empty())
    }

    pub fn booked_on(&self, card: &str) -> Bytes {
        Bytes(self.booked.get(card).copied().unwrap_or(0))
    }

    /// Whether one of its pools is elastic.
    pub fn is_elastic(&self) -> bool {
        self.parts().any(PlacedCard::is_elastic)
    }

    /// Whether it may hold more of a card than it has booked.
    pub fn is_elastic_on(&self, card: &str) -> bool {
        self.parts()
            .any(|part| part.uuid == card && part.is_elastic())
    }

    /// What it is guaranteed of a card, which a shrink puts below what it has booked.
    pub fn share_on(&self, card: &str) -> Bytes {
        let Some(booked) = self.booked.get(card) else {
            return Bytes::ZERO;
        };
        let mut shrunk_by = Bytes::ZERO;
        let mut largest_share = Bytes::ZERO;
        for part in self.pools().into_values().flatten() {
            if part.uuid == card {
                shrunk_by += Bytes(part.booked) - Bytes(part.share());
                largest_share = largest_share.max(Bytes(part.share()));
            }
        }
        (Bytes(*booked) - shrunk_by).max(largest_share)
    }

    /// The most that it may take of a card.
    pub fn limit_on(&self, card: &str) -> Bytes {
        let parts = self.pools().into_values().flatten();
        let on_card = parts.filter(|part| part.uuid == card);
        let bursts = on_card.map(|part| Bytes(part.limit) - Bytes(part.share()));
        self.share_on(card) + bursts.sum()
    }

    fn parts(&self) -> impl Iterator<Item = &PlacedCard> {
        self.containers.values().flat_map(|it| &it.cards)
    }

    /// The cards of each of its pools that a container has been given, by the pool's number.
    pub fn pools(&self) -> BTreeMap<usize, &[PlacedCard]> {
        self.containers
            .values()
            .map(|allocation| (allocation.pool, allocation.cards.as_slice()))
            .collect()
    }

    /// Whether the libraries of each of its containers are known.
    pub(super) fn is_complete(&self) -> bool {
        let mut allocations = self.containers.values();
        !self.containers.is_empty() && allocations.all(|allocation| !allocation.digest.is_empty())
    }

    pub(super) fn end(&mut self) {
        self.ended_at.get_or_insert_with(Instant::now);
    }

    /// Raises its bookings to those of its own next revision, and changes no limit.
    pub(super) fn book_at_least(&mut self, next: &Self) {
        for (card, bytes) in &next.booked {
            let booked = self.booked.entry(card.clone()).or_default();
            *booked = (*booked).max(*bytes);
        }
        for (own, next) in self.containers.values_mut().zip(next.containers.values()) {
            for (own, next) in own.cards.iter_mut().zip(&next.cards) {
                own.booked = own.booked.max(next.booked);
            }
        }
    }
}
