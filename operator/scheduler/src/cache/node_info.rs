//! One node: its cards, and who has booked them.

use tranche_core::{Bytes, fit::Mask, selector::CardSelector};

use super::{
    booking::{Booking, NominationScope},
    card_types::{CardTypeIndex, CardTypes},
};
use crate::types::{
    labels::Labels,
    node::{CardReport, NodeSpec, PodUsage},
};

/// A node's position in the cache. It passes to another node once this one has gone.
pub type NodeIndex = usize;

/// The most cards of one node that are used.
pub const MAX_CARDS: usize = Mask::BITS as usize;

/// The totals of one card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CardInfo {
    pub capacity: Bytes,
    /// Booked, or used outside any booking. It can pass the capacity.
    pub taken: Bytes,
    pub card_type: CardTypeIndex,
}

/// What the elastic pods of one card may hold beyond their bookings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bursts {
    /// The sum of the most that each may.
    pub possible: Bytes,
    /// The most that any one may.
    pub largest: Bytes,
    /// The sum of what each was last seen to.
    pub used: Bytes,
}

/// The cards of one node whose pods have asked for a part of their time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ComputeCards {
    pub any: Mask,
    /// Those with a pod in the latency class.
    pub latency: Mask,
}

#[derive(Default)]
pub struct NodeInfo {
    pub name: String,
    /// The UID of the `Node` that `spec` is from.
    pub node_uid: Option<String>,
    pub spec: Option<NodeSpec>,
    /// The UID of the `GpuNode` that `report` is from.
    pub gpu_node_uid: Option<String>,
    pub report: CardReport,
    /// One for each card of the report.
    pub cards: Vec<CardInfo>,
    /// The same, or none while no elastic pod is booked here.
    pub(super) bursts: Vec<Bursts>,
    pub compute_cards: ComputeCards,
    pub bookings: Vec<Booking>,
    pub booked_slices: u64,
    /// How many pods here have a placement that cannot be read.
    pub unknown_placements: usize,
    /// Pods that were deleted without waiting for their processes, and that the agent still reports.
    pub force_deleted: Vec<Booking>,
    /// The nodes' revision at which kube-scheduler can last have learnt of this one.
    pub appeared_at: u64,
}

impl NodeInfo {
    /// Whether a pod that is bound here now would be admitted.
    pub fn is_schedulable(&self) -> bool {
        self.report.is_ready && self.slices() > 0 && self.unknown_placements == 0
    }

    pub fn labels(&self) -> Option<&Labels> {
        self.spec.as_ref().map(|spec| &spec.labels)
    }

    pub fn slices(&self) -> u64 {
        self.spec.as_ref().map_or(0, |spec| spec.slices)
    }

    pub fn claimed_slices(&self) -> Option<u64> {
        self.spec.as_ref()?.claimed_slices
    }

    /// None if the node advertises none, so that the kubelet does not count them.
    pub fn free_claimed_slices(&self, gone: &[&Booking]) -> Option<u64> {
        let freed: u64 = gone.iter().map(|pod| pod.requested.claimed_slices).sum();
        let offered = self.claimed_slices()?.saturating_add(freed);
        Some(
            offered.saturating_sub(
                self.bookings()
                    .map(|pod| pod.requested.claimed_slices)
                    .sum(),
            ),
        )
    }

    pub fn host_memory(&self) -> Bytes {
        self.spec
            .as_ref()
            .map_or(Bytes::ZERO, |spec| spec.host_memory)
    }

    pub fn has_elastic_pods(&self) -> bool {
        !self.bursts.is_empty()
    }

    pub fn bursts(&self, card: usize) -> Bursts {
        self.bursts.get(card).copied().unwrap_or_default()
    }

    pub fn free_slices(&self) -> u64 {
        self.slices().saturating_sub(self.booked_slices)
    }

    pub fn uuid(&self, card: usize) -> &str {
        &self.report.cards[card].uuid
    }

    pub fn card_index(&self, uuid: &str) -> Option<usize> {
        self.report.cards.iter().position(|card| card.uuid == uuid)
    }

    /// What a booking takes of each card that is in service. A nomination keeps all the room that its
    /// pod needs in order to be placed.
    pub fn parts<'a>(&'a self, booking: &'a Booking) -> impl Iterator<Item = (usize, Bytes)> + 'a {
        let cards = match booking.nomination() {
            Some((_, NominationScope::QuotasOnly)) => &[][..],
            Some(_) => booking.requested.room_needed(),
            None => &booking.requested.cards,
        };
        cards
            .iter()
            .filter_map(|(uuid, bytes)| Some((self.card_index(uuid)?, *bytes)))
    }

    pub fn cards_of(&self, booking: &Booking) -> Mask {
        self.parts(booking)
            .fold(0, |mask, (card, _)| mask | 1 << card)
    }

    /// Whether a quota with this selector counts a card, which may be away or unknown.
    pub fn is_selected(&self, selector: &CardSelector, uuid: &str) -> bool {
        if selector.selects_all() {
            return true;
        }
        let mut cards = self.report.cards.iter().chain(&self.report.away);
        let card = cards.find(|card| card.uuid == uuid);
        selector.selects(self.labels(), card.map(|card| card.model.as_str()))
    }

    pub fn booking(&self, uid: &str) -> Option<&Booking> {
        self.bookings.iter().find(|pod| pod.uid() == uid)
    }

    /// The bookings that are in the totals: all but the nominations.
    pub fn bookings(&self) -> impl Iterator<Item = &Booking> {
        self.bookings.iter().filter(|pod| !pod.is_nominated())
    }

    pub fn usage_of(&self, uid: &str) -> Option<&PodUsage> {
        self.report.pods.iter().find(|pod| pod.uid == uid)
    }

    /// Whether nothing is left of the node.
    pub(super) fn is_vacant(&self) -> bool {
        self.node_uid.is_none() && self.gpu_node_uid.is_none() && self.bookings.is_empty()
    }

    pub(super) fn add(&mut self, booking: Booking) {
        self.add_to_totals(&booking);
        self.bookings.push(booking);
    }

    fn add_to_totals(&mut self, booking: &Booking) {
        if !booking.is_nominated() {
            let requested = &booking.requested;
            for (uuid, bytes) in &requested.cards {
                if let Some(card) = self.card_index(uuid) {
                    self.cards[card].taken += *bytes;
                }
            }
            self.booked_slices = self.booked_slices.saturating_add(requested.slices);
            if requested.is_unknown {
                self.unknown_placements += 1;
            }
            let bursts = std::mem::take(&mut self.bursts);
            self.bursts = self.with_bursts_of(bursts, booking);
            self.compute_cards = self.with_compute_of(self.compute_cards, booking);
        }
    }

    fn with_bursts_of(&self, mut bursts: Vec<Bursts>, booking: &Booking) -> Vec<Bursts> {
        for (uuid, limit) in &booking.requested.limits {
            let Some(card) = self.card_index(uuid) else {
                continue;
            };
            bursts.resize(self.cards.len(), Bursts::default());
            let booked = booking.requested.on(uuid);
            let pools = self
                .usage_of(booking.uid())
                .into_iter()
                .flat_map(|pod| &pod.cards);
            let used: Bytes = pools
                .filter(|pool| pool.uuid == *uuid)
                .map(|pool| pool.used)
                .sum();
            let totals = &mut bursts[card];
            totals.possible += *limit - booked;
            totals.largest = totals.largest.max(*limit - booked);
            totals.used += used.min(*limit) - booked;
        }
        bursts
    }

    fn with_compute_of(&self, mut cards: ComputeCards, booking: &Booking) -> ComputeCards {
        if let Some(compute) = booking.requested.compute {
            cards.any |= self.cards_of(booking);
            if compute.is_latency {
                cards.latency |= self.cards_of(booking);
            }
        }
        cards
    }

    pub(super) fn find_compute_cards(&self) -> ComputeCards {
        self.bookings().fold(ComputeCards::default(), |cards, pod| {
            self.with_compute_of(cards, pod)
        })
    }

    pub(super) fn count_bursts(&self) -> Vec<Bursts> {
        self.bookings()
            .fold(Vec::new(), |bursts, pod| self.with_bursts_of(bursts, pod))
    }

    pub(super) fn remove(&mut self, uid: &str) -> Option<Booking> {
        let index = self.bookings.iter().position(|pod| pod.uid() == uid)?;
        let booking = self.bookings.swap_remove(index);
        if !booking.is_nominated() {
            let requested = &booking.requested;
            for (uuid, bytes) in &requested.cards {
                if let Some(card) = self.card_index(uuid) {
                    self.cards[card].taken -= *bytes;
                }
            }
            self.booked_slices = self.booked_slices.saturating_sub(requested.slices);
            if requested.is_unknown {
                self.unknown_placements -= 1;
            }
            if requested.is_elastic() {
                self.bursts = self.count_bursts();
            }
            if requested.compute.is_some() {
                self.compute_cards = self.find_compute_cards();
            }
        }
        Some(booking)
    }

    /// Works the totals out again, after a change of the report.
    pub(super) fn recount(&mut self, card_types: &mut CardTypes) {
        self.report.cards.truncate(MAX_CARDS);
        let cards = self.report.cards.iter().map(|card| CardInfo {
            capacity: card.capacity,
            taken: card.unbooked_use.min(card.capacity),
            card_type: card_types.add(card),
        });
        // The old cards go only once the new ones are in, so that a type which stays keeps its index.
        for old in std::mem::replace(&mut self.cards, cards.collect()) {
            card_types.remove(old.card_type);
        }
        self.bursts.clear();
        self.compute_cards = ComputeCards::default();
        self.booked_slices = 0;
        self.unknown_placements = 0;
        for booking in std::mem::take(&mut self.bookings) {
            self.add(booking);
        }
        let reported = &self.report.pods;
        self.force_deleted
            .retain(|pod| reported.iter().any(|usage| usage.uid == pod.uid()));
    }
}
