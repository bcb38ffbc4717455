//! Whether a pod fits on one node, and on which of its cards.
//!
//! This works out what each card and each quota has for the pod. `tranche_core::fit` then arranges the
//! pod's pools within that.

use tranche_core::{
    Bytes, Policy, Resources,
    fit::{self, Fit, Headroom, Mask, PoolRequest},
};

use crate::{
    cache::{
        booking::Booking,
        node_info::{NodeIndex, NodeInfo},
        quota::Width,
    },
    elastic::{self, Bound},
    quota::{self, QuotaHeadroom},
    snapshot::{NodeView, Snapshot},
    types::{
        assignment::{AssignedCard, AssignedPool, Assignment},
        pod::PodInfo,
    },
};

/// A node, and the cards that a pod would have there.
pub struct Spot {
    pub node: NodeIndex,
    pub fit: Fit,
}

impl Spot {
    pub fn assignment(&self, snapshot: &Snapshot, pod: &PodInfo) -> Assignment {
        let node = &snapshot.nodes()[self.node];
        let assigned_card = |request: &PoolRequest, &(card, size): &(usize, Bytes)| AssignedCard {
            uuid: node.uuid(card).into(),
            resources: Resources::new(size, request.limit_on(node.cards[card].capacity)),
        };
        let pools = pod
            .requests
            .iter()
            .zip(&pod.containers)
            .zip(&self.fit.pools);
        let pools = pools.map(|((request, containers), cards)| AssignedPool {
            containers: containers.clone(),
            share: request.share.to_string(),
            limit: request.elastic.map(|elastic| elastic.limit.to_string()),
            park_after: request.elastic.and_then(|elastic| elastic.park_after),
            cards: cards
                .iter()
                .map(|card| assigned_card(request, card))
                .collect(),
        });
        Assignment {
            revision: 0,
            pools: pools.collect(),
            compute: pod.compute,
        }
    }
}

/// What a search takes to be on the nodes.
#[derive(Clone, Copy, PartialEq)]
pub enum Occupancy {
    Actual,
    /// The cards as they are, with no bound on slices.
    IgnoringSlices,
    /// No pods and no bound on slices. Quotas still count what they have.
    Empty,
}

/// The pods whose cards a search keeps off.
#[derive(Clone, Copy, PartialEq)]
pub enum Neighbours {
    None,
    InLatencyClass,
    /// Those with any compute annotation.
    WithCompute,
}

impl Neighbours {
    pub fn cards(self, node: &NodeInfo) -> Mask {
        match self {
            Self::None => 0,
            Self::InLatencyClass => node.compute_cards.latency,
            Self::WithCompute => node.compute_cards.any,
        }
    }
}

/// Pods to be thought of as gone from a node.
#[derive(Clone, Copy)]
pub enum Without<'a> {
    /// They free their cards, but their quotas get nothing back.
    OnCards(&'a [&'a Booking]),
    /// They free their cards and their quotas.
    Everywhere(&'a [&'a Booking]),
}

impl<'a> Without<'a> {
    fn on_cards(self) -> &'a [&'a Booking] {
        match self {
            Self::OnCards(pods) | Self::Everywhere(pods) => pods,
        }
    }

    fn in_quotas(self) -> &'a [&'a Booking] {
        match self {
            Self::OnCards(_) => &[],
            Self::Everywhere(pods) => pods,
        }
    }
}

/// A pod, and the terms on which room is sought for it.
#[derive(Clone)]
pub struct Search<'a> {
    pub snapshot: &'a Snapshot<'a>,
    pub pod: &'a PodInfo,
    pub policy: Policy,
    pub quotas: Vec<QuotaHeadroom<'a>>,
    /// The cards of each node that may be used.
    pub allowed_cards: Mask,
    /// Cards of single nodes that may not.
    pub avoided_cards: Vec<(NodeIndex, Mask)>,
    pub avoided_neighbours: Neighbours,
    /// Whether the pod accepts each type of card, by the type's index.
    pub accepted_types: Vec<bool>,
    /// Set if the pod must stay within its guarantees of this width. Narrower ones do not bind it, and
    /// wider ones that are exceeded already only need to be exceeded no further.
    pub within_guarantees: Option<Width>,
    pub occupancy: Occupancy,
    /// Whether the pod must leave each elastic pod of its cards enough to reach its limit.
    pub keeps_limits_reachable: bool,
    pub is_elastic: bool,
    pub ignored_bound: Option<Bound>,
}

impl<'a> Search<'a> {
    pub fn new(snapshot: &'a Snapshot<'a>, pod: &'a PodInfo) -> Self {
        let card_types = snapshot.nodes().card_types.by_index();
        let accepted_types = card_types.map(|entry| {
            entry.is_some_and(|card_type| pod.selector.accepts_model(&card_type.model))
        });
        let is_elastic = pod.is_elastic();
        // Such pods would have to take turns, for memory or for time, if they were packed together.
        let default_policy = if is_elastic || pod.compute.is_some() {
            Policy::Spread
        } else {
            snapshot.cache.settings().default_policy
        };
        Self {
            snapshot,
            pod,
            policy: pod.selector.policy.unwrap_or(default_policy),
            quotas: quota::headrooms(snapshot, &pod.meta),
            allowed_cards: Mask::MAX,
            avoided_cards: Vec::new(),
            avoided_neighbours: Neighbours::None,
            accepted_types: accepted_types.collect(),
            within_guarantees: None,
            occupancy: Occupancy::Actual,
            keeps_limits_reachable: false,
            is_elastic,
            ignored_bound: None,
        }
    }

    pub fn on_cards(&self, allowed_cards: Mask) -> Self {
        Self {
            allowed_cards,
            ..self.clone()
        }
    }

    pub fn with_occupancy(&self, occupancy: Occupancy) -> Self {
        Self {
            occupancy,
            ..self.clone()
        }
    }

    pub fn with_quotas(&self, quotas: Vec<QuotaHeadroom<'a>>) -> Self {
        Self {
            quotas,
            ..self.clone()
        }
    }

    pub fn without_quotas(&self) -> Self {
        self.with_quotas(Vec::new())
    }

    /// The policy's choice of cards on a node, if the pod fits there.
    pub fn fit(&self, node: NodeIndex) -> Option<Spot> {
        self.fit_without(node, Without::OnCards(&[]))
    }

    pub fn fit_without(&self, index: NodeIndex, without: Without) -> Option<Spot> {
        let node = self.snapshot.node(index);
        if !node.is_schedulable() || !self.has_slices(&node, without.on_cards()) {
            return None;
        }
        if self.heeds(Bound::Agent) && !node.report.serves_elastic_pods {
            return None;
        }
        if self.pod.compute.is_some()
            && !node.report.divides_compute
            && self.ignored_bound < Some(Bound::Agent)
        {
            return None;
        }
        let cards = self.cards_on(index, node, without.on_cards());
        let headrooms: Vec<_> = self
            .quotas
            .iter()
            .map(|quota| Headroom {
                cards: quota.masks[index],
                room: self.room_in(quota, &node, without.in_quotas()),
                room_for_limits: self.room_for_limits_in(quota, &node, without.in_quotas()),
            })
            .collect();
        let fit = fit::best(&cards, &self.pod.requests, &headrooms, self.policy)?;
        if self.heeds(Bound::HostMemory) {
            let free = match self.occupancy {
                Occupancy::Empty => node.host_memory(),
                _ => elastic::free_host_memory(node, without.on_cards()),
            };
            if self.pod.host_memory.with_parked(fit.limits) > free {
                return None;
            }
        }
        Some(Spot { node: index, fit })
    }

    fn heeds(&self, bound: Bound) -> bool {
        self.is_elastic && self.ignored_bound < Some(bound)
    }

    /// What the pod must leave unbooked on a card.
    pub fn kept_for_bursts(&self, node: &NodeInfo, card: usize) -> Bytes {
        if self.keeps_limits_reachable {
            node.bursts(card).largest
        } else {
            Bytes::ZERO
        }
    }

    /// Whether the pod's selector allows a card.
    pub fn accepts(&self, node: &NodeInfo, card: usize) -> bool {
        let selector = &self.pod.selector;
        self.accepted_types[node.cards[card].card_type]
            && (selector.uuids.is_empty() || selector.accepts_uuid(node.uuid(card)))
    }

    /// Whether the kubelet would count enough free slices, once these pods have gone.
    pub fn has_slices(&self, node: &NodeInfo, gone: &[&Booking]) -> bool {
        let freed: u64 = gone.iter().map(|pod| pod.requested.slices).sum();
        let needed = node.booked_slices.saturating_sub(freed) + self.pod.slices;
        let claimed = self.pod.claimed_slices;
        let has_claimed = || {
            node.free_claimed_slices(gone)
                .is_none_or(|free| claimed <= free)
        };
        self.occupancy != Occupancy::Actual
            || (needed <= node.slices() && (claimed == 0 || has_claimed()))
    }

    pub fn allowed_on(&self, node: NodeIndex) -> Mask {
        let avoided = self
            .avoided_cards
            .iter()
            .filter(|(index, _)| *index == node);
        let neighbours = self.avoided_neighbours.cards(&self.snapshot.nodes()[node]);
        avoided.fold(self.allowed_cards & !neighbours, |cards, (_, avoided)| {
            cards & !avoided
        })
    }

    /// The sets of a node's cards on which to look for room in turn: each card alone, if one will do.
    pub fn card_sets(&self, node: NodeIndex) -> Vec<Mask> {
        if self.pod.requests.len() > 1 || self.pod.card_count() > 1 {
            return vec![Mask::MAX];
        }
        let node = &self.snapshot.nodes()[node];
        (0..node.cards.len())
            .filter(|card| self.accepts(node, *card))
            .map(|card| 1 << card)
            .collect()
    }

    /// The least that the pod would book on the cluster's smallest cards, and never nothing.
    pub fn least_booking(&self) -> Bytes {
        let smallest = self.snapshot.nodes().card_types.smallest_capacity();
        let least = self.pod.least_booking(smallest);
        least.max(Bytes(1))
    }

    /// Whether one of the pod's guarantees has room for it.
    pub fn may_be_guaranteed(&self) -> bool {
        self.guarantees_with_room().next().is_some()
    }

    pub fn guarantees_with_room(&self) -> impl Iterator<Item = &QuotaHeadroom<'a>> {
        let smallest = self.snapshot.nodes().card_types.smallest_capacity();
        let least = self.pod.least_room(smallest).max(Bytes(1));
        let quotas = self.quotas.iter();
        quotas.filter(move |quota| self.guarantee_taken(quota) + least <= quota.guarantee)
    }

    /// For an elastic pod, its team's limits count. Otherwise pods that book nothing could clear any
    /// number of cards.
    pub fn guarantee_taken(&self, headroom: &QuotaHeadroom) -> Bytes {
        let bursts = headroom.quota.usage.possible_bursts;
        headroom.guarantee_taken() + if self.is_elastic { bursts } else { Bytes::ZERO }
    }

    /// The pod's guarantees, less those that are narrower than the ones that it must stay within.
    pub fn guarantees(&self) -> impl Iterator<Item = &QuotaHeadroom<'a>> + Clone {
        self.quotas.iter().filter(|headroom| {
            headroom.has_guarantee() && Some(headroom.quota.width()) >= self.within_guarantees
        })
    }

    /// What the pod may book of each card of a node.
    fn cards_on(&self, index: NodeIndex, node: NodeView, gone: &[&Booking]) -> Vec<fit::Card> {
        let mut taken = vec![Bytes::ZERO; node.cards.len()];
        if self.occupancy != Occupancy::Empty {
            for (card, total) in taken.iter_mut().enumerate() {
                *total = node.taken(card);
            }
            for (card, bytes) in gone.iter().flat_map(|pod| node.parts(pod)) {
                taken[card] -= bytes;
            }
        }
        let usable = self.usable_cards(index, node, gone);
        let cards = node.cards.iter().enumerate().map(|(card, info)| {
            let capacity = info.capacity;
            if !fit::has(usable, card) || !self.accepts(&node, card) {
                return fit::Card::new(capacity, Bytes::ZERO);
            }
            let quotas = self.quotas.iter();
            let quotas = quotas.filter(|quota| fit::has(quota.masks[index], card));
            let unbooked = capacity - taken[card];
            let maxima = quotas.clone().map(|quota| quota.max_on_card(capacity));
            let free = maxima.fold(unbooked - self.kept_for_bursts(&node, card), Bytes::min);
            let mut offer = fit::Card::new(capacity, free);
            if self.is_elastic {
                let maxima = quotas.map(|quota| quota.max_limit_on_card(capacity));
                offer.free_for_limits = maxima.fold(unbooked, Bytes::min);
                offer.demand = taken[card] + elastic::expected_burst(&node, card);
            }
            if self.heeds(Bound::Oversubscription) && self.occupancy != Occupancy::Empty {
                let most = self.snapshot.cache.settings().max_oversubscription;
                let room = elastic::room_for_limits(&node, card, taken[card], gone, most);
                offer.free_for_limits = offer.free_for_limits.min(room);
            }
            offer
        });
        cards.collect()
    }

    /// The allowed cards, less those outside the pod's guarantees, those of quotas that refuse its
    /// compute, and those of pods that it avoids.
    fn usable_cards(&self, index: NodeIndex, node: NodeView, gone: &[&Booking]) -> Mask {
        let mut usable = self.allowed_on(index);
        for quota in &self.quotas {
            if quota.refusal_of_compute(self.pod.compute).is_some() {
                usable &= !quota.masks[index];
            }
        }
        if let Some(width) = self.within_guarantees {
            let guaranteeing = self
                .guarantees()
                .filter(|headroom| headroom.quota.width() == width);
            usable &= guaranteeing.fold(0, |cards, quota| cards | quota.masks[index]);
        }
        if self.occupancy != Occupancy::Empty {
            for other in node.occupants() {
                if self.pod.meta.must_be_apart_from(&other.meta)
                    && !gone.iter().any(|pod| std::ptr::eq(*pod, other))
                {
                    usable &= !node.cards_of(other);
                }
            }
        }
        usable
    }

    /// What the pod may book against a quota, once these pods have gone.
    fn room_in(&self, headroom: &QuotaHeadroom, node: &NodeInfo, gone: &[&Booking]) -> Bytes {
        let quota = headroom.quota;
        let covered = || gone.iter().filter(|pod| quota.covers(&pod.meta));
        let room = headroom.room(covered().map(|pod| quota.charge(node, pod)).sum());
        let taken = headroom.guarantee_taken();
        let most = match self.within_guarantees {
            Some(width) if headroom.has_guarantee() && quota.width() == width => headroom.guarantee,
            Some(width) if headroom.has_guarantee() && quota.width() > width => {
                headroom.guarantee.max(taken)
            }
            _ => return room,
        };
        // Pods that are terminating already are not counted against the guarantee.
        let evicted = covered().filter(|pod| pod.leaves_by.is_none());
        let freed = evicted.map(|pod| quota.charge(node, pod)).sum();
        room.min(most - (taken - freed))
    }

    /// The same for the limits of an elastic pod.
    fn room_for_limits_in(
        &self,
        headroom: &QuotaHeadroom,
        node: &NodeInfo,
        gone: &[&Booking],
    ) -> Bytes {
        if !self.is_elastic {
            return Bytes::MAX;
        }
        let quota = headroom.quota;
        let covered = gone.iter().filter(|pod| quota.covers(&pod.meta));
        let room =
            headroom.room_for_limits(covered.map(|pod| quota.charge_for_limits(node, pod)).sum());
        if headroom.has_guarantee() && self.within_guarantees == Some(quota.width()) {
            return room.min(headroom.guarantee - self.guarantee_taken(headroom));
        }
        room
    }
}
