//! What a pod asks of the books.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use tranche_api::{
    containers,
    names::APART,
    placement::{self, Grant, NoRoomForPlacement, PlacedPool, Placement},
    request::{Problems, Request},
};
use tranche_core::{
    Bytes,
    fit::{DeviceRequest, Fit},
};
use tranche_runtime::ObjectRef;

use super::{Time, booking::Load, fleet::Fleet, site::Site};

/// What quotas, budgets and other pods know a pod by.
#[derive(Debug, PartialEq)]
pub(super) struct Who {
    pub id: ObjectRef,
    pub labels: BTreeMap<String, String>,
    pub priority: i32,
    pub apart: Option<String>,
    /// The UID of the ReplicaSet or StatefulSet that made it.
    pub replica_of: Option<String>,
}

impl Who {
    pub fn of(pod: &Pod) -> Arc<Self> {
        let replica_set = pod.owner_references().iter().find(|owner| {
            owner.controller == Some(true) && ["ReplicaSet", "StatefulSet"].contains(&&*owner.kind)
        });
        Arc::new(Self {
            id: ObjectRef::of(pod),
            labels: pod.labels().clone(),
            priority: pod
                .spec
                .as_ref()
                .and_then(|spec| spec.priority)
                .unwrap_or(0),
            apart: pod.annotations().get(APART).map(|key| key.trim().into()),
            replica_of: replica_set.map(|owner| owner.uid.clone()),
        })
    }

    /// Whether either of two pods asks not to share a card with the other.
    pub fn shuns(&self, other: &Self) -> bool {
        let alike = |key| {
            self.labels
                .get(key)
                .is_some_and(|it| other.labels.get(key) == Some(it))
        };
        self.apart.iter().chain(&other.apart).any(alike) && self.id.namespace == other.id.namespace
    }
}

/// What one version of a pod asks for.
pub struct Claim {
    pub(super) who: Arc<Who>,
    pub(super) version: String,
    pub(super) request: Request,
    pub(super) needs: Vec<DeviceRequest>,
    pub(super) slices: u64,
    pub(super) may_evict: bool,
    pub(super) created: Time,
    /// Whether its annotations have room for a placement.
    pub(super) annotation_room: Result<(), NoRoomForPlacement>,
}

impl Claim {
    /// Reads a pod.
    pub fn of(pod: &Pod) -> Result<Arc<Self>, Problems> {
        let none = PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&none);
        let request = Request::read(&pod.metadata, spec)?;
        Ok(Arc::new(Self {
            who: Who::of(pod),
            version: pod.resource_version().unwrap_or_default(),
            needs: request.needs(),
            annotation_room: placement::check_room(&pod.metadata, &request),
            request,
            slices: containers::pod_slices(spec),
            may_evict: spec.preemption_policy.as_deref() != Some("Never"),
            created: pod
                .creation_timestamp()
                .map_or(0, |time| time.0.as_second()),
        }))
    }

    /// The pod's `resourceVersion`.
    pub fn version(&self) -> &str {
        &self.version
    }

    pub(super) fn uid(&self) -> &str {
        &self.who.id.uid
    }

    /// How many cards each of its pools is on.
    pub(super) fn cards(&self) -> usize {
        self.needs.first().map_or(1, |need| need.cards)
    }

    /// The least that it would book on cards of this capacity.
    pub(super) fn least(&self, capacity: Bytes) -> Bytes {
        let pools = self
            .needs
            .iter()
            .map(|need| (&need.stages, need.share.of(capacity)));
        tranche_core::fit::peak(pools).times(self.cards())
    }

    /// The same on the smallest cards that there have been, and never nothing.
    pub(super) fn least_in(&self, fleet: &Fleet) -> Bytes {
        let smallest = fleet.grid.kinds.iter().map(|(_, capacity)| *capacity).min();
        self.least(smallest.unwrap_or_default()).max(Bytes(1))
    }

    /// The shares, for a message.
    pub(super) fn describe(&self) -> String {
        let shares: Vec<_> = self
            .needs
            .iter()
            .map(|need| need.share.to_string())
            .collect();
        match self.cards() {
            1 => format!("{} of GPU memory", shares.join(" + ")),
            cards => format!(
                "{} of GPU memory on each of {cards} cards",
                shares.join(" + ")
            ),
        }
    }

    pub(super) fn placement(&self, site: &Site, fit: &Fit) -> Placement {
        let grant = |&(card, Bytes(size)): &(usize, Bytes)| Grant {
            uuid: site.cards[card].uuid.clone(),
            limit: size,
            booked: size,
        };
        let pools = self
            .request
            .pools
            .iter()
            .zip(&fit.pools)
            .map(|(pool, cards)| PlacedPool {
                containers: pool.containers.clone(),
                share: pool.need.share.to_string(),
                cards: cards.iter().map(grant).collect(),
            });
        Placement::new(pools.collect())
    }

    pub(super) fn load(&self, placement: &Placement) -> Load {
        let stages = placement.pools.iter().map(|pool| {
            self.need_of(pool)
                .map_or(0..=usize::MAX, |need| need.stages.clone())
        });
        let cards = placement
            .booked_over(&stages.collect::<Vec<_>>())
            .into_iter()
            .collect();
        Load {
            cards,
            slices: self.slices,
            unknown: false,
        }
    }

    /// What it now asks for a pool that it was given.
    pub(super) fn need_of(&self, placed: &PlacedPool) -> Option<&DeviceRequest> {
        let pool = self
            .request
            .pools
            .iter()
            .find(|pool| pool.containers == placed.containers);
        pool.map(|pool| &pool.need)
    }
}
