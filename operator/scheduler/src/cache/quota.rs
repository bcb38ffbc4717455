//! One quota, and what is booked against it.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use tranche_core::{Bytes, QuotaName};

use super::{
    booking::{Booking, QuotaCharge},
    node_info::NodeInfo,
    nodes::Nodes,
};
use crate::types::{
    object::{ObjectKey, Timestamp},
    pod::PodMeta,
    specs::{QuotaScope, QuotaSpec},
};

#[derive(Clone, Copy)]
pub(super) enum Adjustment {
    Add,
    Subtract,
}

impl Adjustment {
    pub fn apply(self, sum: &mut Bytes, amount: Bytes) {
        match self {
            Self::Add => *sum += amount,
            Self::Subtract => *sum -= amount,
        }
    }
}

/// The totals of one quota. Nominations are in none of them.
#[derive(Debug, Default, PartialEq)]
pub struct QuotaUsage {
    pub booked: Bytes,
    /// The part of `booked` whose pods have been told to go.
    pub terminating: Bytes,
    /// What the pods hold, as their nodes report it.
    pub used: Bytes,
    /// What the limits of the elastic pods add up to.
    pub limits: Bytes,
    /// The part of `limits` that is not booked.
    pub possible_bursts: Bytes,
    /// `booked`, by when it was placed.
    by_time: BTreeMap<Timestamp, Bytes>,
}

impl QuotaUsage {
    /// What is booked by pods that stay.
    pub fn staying(&self) -> Bytes {
        self.booked - self.terminating
    }

    pub fn booked_after(&self, time: Timestamp) -> Bytes {
        let later = self.by_time.range(time + 1..);
        later.map(|(_, bytes)| *bytes).sum()
    }

    /// Adds or subtracts the booking of a pod that is in one of the quota's namespaces.
    pub(super) fn adjust(
        &mut self,
        spec: &QuotaSpec,
        node: &NodeInfo,
        booking: &Booking,
        adjustment: Adjustment,
    ) {
        if booking.is_nominated()
            || booking.quota_charge == QuotaCharge::Ended
            || !spec.pods.matches(&booking.meta.labels)
        {
            return;
        }
        let charge = charge(spec, node, booking);
        adjustment.apply(&mut self.booked, charge);
        let limits = sum_on_its_cards(spec, node, &booking.requested.limits);
        adjustment.apply(&mut self.limits, limits);
        adjustment.apply(&mut self.possible_bursts, limits - charge);
        if booking.leaves_by.is_some() {
            adjustment.apply(&mut self.terminating, charge);
        }
        let placed_together = self.by_time.entry(booking.placed_at).or_default();
        adjustment.apply(placed_together, charge);
        if *placed_together == Bytes::ZERO {
            self.by_time.remove(&booking.placed_at);
        }
        let Some(reported) = node.usage_of(booking.uid()) else {
            return;
        };
        for usage in &reported.cards {
            if node.is_selected(&spec.cards, &usage.uuid)
                && let Some(card) = node.card_index(&usage.uuid)
            {
                // A pod can write any figure in its ledger.
                adjustment.apply(&mut self.used, usage.used.min(node.cards[card].capacity));
            }
        }
    }
}

fn charge(spec: &QuotaSpec, node: &NodeInfo, booking: &Booking) -> Bytes {
    if booking.quota_charge == QuotaCharge::Ended {
        return Bytes::ZERO;
    }
    sum_on_its_cards(spec, node, &booking.requested.cards)
}

fn sum_on_its_cards(spec: &QuotaSpec, node: &NodeInfo, cards: &[(String, Bytes)]) -> Bytes {
    cards
        .iter()
        .filter(|(uuid, _)| node.is_selected(&spec.cards, uuid))
        .map(|(_, bytes)| *bytes)
        .sum()
}

/// How much of the cluster a quota spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    OwnNamespace,
    Namespaces(usize),
}

pub struct Quota {
    pub key: ObjectKey,
    pub spec: QuotaSpec,
    /// The names of the namespaces that are in its scope at present.
    pub namespaces: FxHashSet<String>,
    pub usage: QuotaUsage,
}

impl Quota {
    /// One that counts nothing yet.
    pub(super) fn new(key: ObjectKey, spec: QuotaSpec, namespaces: FxHashSet<String>) -> Self {
        Self {
            key,
            spec,
            namespaces,
            usage: QuotaUsage::default(),
        }
    }

    pub fn name(&self) -> QuotaName {
        match self.spec.scope {
            QuotaScope::Namespace(_) => QuotaName::Namespaced(self.key.name.clone()),
            QuotaScope::Cluster(_) => QuotaName::Cluster(self.key.name.clone()),
            QuotaScope::Default => QuotaName::Default,
        }
    }

    pub fn covers(&self, pod: &PodMeta) -> bool {
        self.namespaces.contains(&pod.key.namespace) && self.spec.pods.matches(&pod.labels)
    }

    /// Of two quotas that cover a pod, the narrower one's guarantee is part of the wider one's.
    pub fn width(&self) -> Width {
        match self.spec.scope {
            QuotaScope::Namespace(_) | QuotaScope::Default => Width::OwnNamespace,
            QuotaScope::Cluster(_) => Width::Namespaces(self.namespaces.len()),
        }
    }

    pub fn limit(&self, nodes: &Nodes) -> Bytes {
        match self.spec.limit {
            Some(share) => share.of(nodes.selection(&self.spec.cards).whole()),
            None => Bytes::MAX,
        }
    }

    pub fn elastic_limit(&self, nodes: &Nodes) -> Option<Bytes> {
        let whole = || nodes.selection(&self.spec.cards).whole();
        self.spec.elastic_limit.map(|share| share.of(whole()))
    }

    /// Never more than the limit.
    pub fn guarantee(&self, nodes: &Nodes) -> Bytes {
        let Some(share) = self.spec.guaranteed else {
            return Bytes::ZERO;
        };
        let whole = nodes.selection(&self.spec.cards).whole();
        share.of(whole).min(self.limit(nodes))
    }

    /// What it counts of the booking of a pod that it covers.
    pub fn charge(&self, node: &NodeInfo, booking: &Booking) -> Bytes {
        charge(&self.spec, node, booking)
    }

    /// The same for the limits of an elastic pod.
    pub fn charge_for_limits(&self, node: &NodeInfo, booking: &Booking) -> Bytes {
        if booking.quota_charge == QuotaCharge::Ended {
            return Bytes::ZERO;
        }
        sum_on_its_cards(&self.spec, node, &booking.requested.limits)
    }
}
