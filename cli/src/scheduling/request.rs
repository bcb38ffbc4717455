//! What a pod asks for, and whether that fits on a node: now, or if other pods left.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{AwayCard, names::APART, request::Request};
use tranche_core::{Bytes, Policy, fit};

use super::{
    capacity::{CardCapacity, NodeCapacity},
    eligibility,
};

pub struct PodRequest<'a> {
    pub pod: &'a Pod,
    pub request: Request,
}

impl<'a> PodRequest<'a> {
    /// None if the pod asks for no share, or its annotations are invalid.
    pub fn of(pod: &'a Pod) -> Option<Self> {
        let request = Request::read(&pod.metadata, pod.spec.as_ref()?).ok()?;
        (!request.pools.is_empty()).then_some(Self { pod, request })
    }

    /// How many cards each of the pod's pools is on.
    pub fn card_count(&self) -> usize {
        self.request.pools.first().map_or(1, |pool| pool.need.cards)
    }

    /// What must be free for the pod on each of its cards, if they had this capacity. For an elastic pod
    /// that is its limit.
    pub fn size_on(&self, capacity: Bytes) -> Bytes {
        let needs = self.request.pools.iter().map(|pool| &pool.need);
        fit::peak(needs.map(|need| (&need.stages, need.limit_on(capacity))))
    }

    /// What the pod would book of each of its cards, if they had this capacity.
    pub fn booking_on(&self, capacity: Bytes) -> Bytes {
        let needs = self.request.pools.iter().map(|pool| &pool.need);
        fit::peak(needs.map(|need| (&need.stages, need.share.of(capacity))))
    }

    /// A node whose `Node` the user may not read is taken to be allowed.
    pub fn allows_node(&self, node: &NodeCapacity) -> bool {
        let is_served = node.info.status().is_none_or(|status| {
            (status.elastic_memory || !self.request.is_elastic())
                && (status.compute || self.request.compute.is_none())
        });
        match (&self.pod.spec, &node.info.node) {
            (Some(spec), Some(node)) => is_served && eligibility::allows(spec, node),
            _ => is_served,
        }
    }

    pub fn accepts_card(&self, card: &CardCapacity) -> bool {
        let selector = &self.request.selector;
        selector.accepts_model(&card.card.model) && selector.accepts_uuid(&card.card.uuid)
    }

    /// Whether either pod asks not to share a card with the other.
    pub fn has_anti_affinity(&self, other: &Pod) -> bool {
        let separates = |pod: &Pod| {
            pod.annotations().get(APART).is_some_and(|key| {
                let value = self.pod.labels().get(key.trim());
                value.is_some() && value == other.labels().get(key.trim())
            })
        };
        self.pod.namespace() == other.namespace() && (separates(self.pod) || separates(other))
    }

    pub fn fits(&self, node: &NodeCapacity) -> bool {
        self.fits_without(node, |_| false)
    }

    /// Whether the pod would fit once the pods for which `leaves` is true had left.
    pub fn fits_without(&self, node: &NodeCapacity, leaves: impl Fn(&Pod) -> bool) -> bool {
        self.fits_in(node, |card| {
            let mut taken = card.taken;
            for booking in &card.bookings {
                if leaves(booking.pod) {
                    taken -= booking.size;
                } else if self.has_anti_affinity(booking.pod) {
                    return Bytes::ZERO;
                }
            }
            card.capacity() - taken
        })
    }

    pub fn fits_when_empty(&self, node: &NodeCapacity) -> bool {
        self.fits_in(node, |card| card.capacity())
    }

    /// Whether the pod would fit if the node were empty, and its cards that have failed or are in
    /// maintenance were back.
    pub fn could_ever_fit(&self, node: &NodeCapacity) -> bool {
        let away = node.info.status().map_or(&[][..], |status| &status.away);
        let away: Vec<_> = away.iter().map(AwayCard::card).collect();
        let cards = node.info.gpu_node.cards().iter().chain(&away);
        self.fits(&NodeCapacity {
            cards: cards.map(CardCapacity::empty).collect(),
            ..*node
        })
    }

    fn fits_in(&self, node: &NodeCapacity, free: impl Fn(&CardCapacity) -> Bytes) -> bool {
        let accepted = node.cards.iter().filter(|card| self.accepts_card(card));
        let cards: Vec<_> = accepted
            .map(|card| fit::Card::new(card.capacity(), free(card)))
            .collect();
        self.allows_node(node)
            && fit::best(&cards, &self.request.needs(), &[], Policy::Spread).is_some()
    }

    /// The card that scores highest by `score`, and its node. For a pod that needs several cards,
    /// each node is represented by the worst card of its best set.
    pub fn best_card<'n>(
        &self,
        nodes: impl IntoIterator<Item = &'n NodeCapacity<'n>>,
        score: impl Fn(&CardCapacity) -> Bytes,
    ) -> Option<(&'n NodeCapacity<'n>, &'n CardCapacity<'n>)> {
        let allowed = nodes.into_iter().filter(|node| self.allows_node(node));
        let best_of_each = allowed.filter_map(|node| {
            let accepted = node.cards.iter().filter(|card| self.accepts_card(card));
            let mut cards: Vec<_> = accepted.collect();
            cards.sort_by_key(|card| score(card));
            Some((node, cards.into_iter().nth_back(self.card_count() - 1)?))
        });
        // Unlike `max_by_key`, this takes the first of equals.
        best_of_each.min_by_key(|(_, card)| Reverse(score(card)))
    }
}
