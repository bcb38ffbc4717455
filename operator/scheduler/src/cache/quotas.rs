//! The quotas, and what is booked against each.

use std::collections::{BTreeMap, HashMap};

use tranche_core::Bytes;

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
    fn apply(self, sum: &mut Bytes, amount: Bytes) {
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
    /// `booked`, by when it was placed.
    by_time: BTreeMap<Timestamp, Bytes>,
}

impl QuotaUsage {
    /// That of a quota with this spec, counted from nothing.
    pub(super) fn count(spec: &QuotaSpec, nodes: &Nodes) -> Self {
        let mut usage = Self::default();
        for node in nodes.all() {
            for booking in &node.bookings {
                usage.adjust(spec, node, booking, Adjustment::Add);
            }
        }
        usage
    }

    /// What is booked by pods that stay.
    pub fn staying(&self) -> Bytes {
        self.booked - self.terminating
    }

    pub fn booked_after(&self, time: Timestamp) -> Bytes {
        let later = self.by_time.range(time + 1..);
        later.map(|(_, bytes)| *bytes).sum()
    }

    fn adjust(
        &mut self,
        spec: &QuotaSpec,
        node: &NodeInfo,
        booking: &Booking,
        adjustment: Adjustment,
    ) {
        if booking.is_nominated()
            || booking.quota_charge == QuotaCharge::Ended
            || !spec.covers(&booking.meta)
        {
            return;
        }
        let charge = charge(spec, node, booking);
        adjustment.apply(&mut self.booked, charge);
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
    let cards = booking.requested.cards.iter();
    cards
        .filter(|(uuid, _)| node.is_selected(&spec.cards, uuid))
        .map(|(_, bytes)| *bytes)
        .sum()
}

pub struct Quota {
    pub key: ObjectKey,
    pub spec: QuotaSpec,
    pub usage: QuotaUsage,
}

impl Quota {
    pub fn limit(&self, nodes: &Nodes) -> Bytes {
        match self.spec.limit {
            Some(share) => share.of(nodes.selection(&self.spec.cards).whole()),
            None => Bytes::MAX,
        }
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
}

#[derive(Default)]
pub struct Quotas {
    /// Those whose scope is one namespace, each list in order of name.
    by_namespace: HashMap<String, Vec<Quota>>,
    /// Rises whenever a spec changes.
    pub(super) revision: u64,
}

impl Quotas {
    pub fn all(&self) -> impl Iterator<Item = &Quota> {
        self.by_namespace.values().flatten()
    }

    pub fn covering<'a>(&'a self, pod: &'a PodMeta) -> impl Iterator<Item = &'a Quota> {
        let in_scope = self.by_namespace.get(&pod.key.namespace);
        let in_scope = in_scope.map(Vec::as_slice).unwrap_or_default();
        in_scope.iter().filter(|quota| quota.spec.covers(pod))
    }

    pub(super) fn adjust(&mut self, node: &NodeInfo, booking: &Booking, adjustment: Adjustment) {
        if let Some(in_scope) = self.by_namespace.get_mut(&booking.meta.key.namespace) {
            for Quota { spec, usage, .. } in in_scope {
                usage.adjust(spec, node, booking, adjustment);
            }
        }
    }

    pub(super) fn apply(&mut self, key: ObjectKey, spec: QuotaSpec, nodes: &mut Nodes) {
        let mut old = self.take(&key);
        if old.as_ref().is_none_or(|old| old.spec != spec) {
            self.revision += 1;
        }
        let usage = match old.take_if(|old| old.spec.counts_the_same_as(&spec)) {
            Some(old) => old.usage,
            None => {
                nodes.track_selector(&spec.cards);
                QuotaUsage::count(&spec, nodes)
            }
        };
        let quotas = match &spec.scope {
            QuotaScope::Namespace(name) => self.by_namespace.entry(name.clone()).or_default(),
        };
        let position = quotas.partition_point(|other| other.key.name < key.name);
        quotas.insert(position, Quota { key, spec, usage });
        if let Some(old) = old {
            self.drop_selector_if_unused(&old.spec, nodes);
        }
    }

    pub(super) fn delete(&mut self, key: &ObjectKey, nodes: &mut Nodes) {
        if let Some(old) = self.take(key) {
            self.revision += 1;
            self.drop_selector_if_unused(&old.spec, nodes);
        }
    }

    fn drop_selector_if_unused(&self, old: &QuotaSpec, nodes: &mut Nodes) {
        if self.all().all(|quota| quota.spec.cards != old.cards) {
            nodes.selections.remove(&old.cards);
        }
    }

    fn take(&mut self, key: &ObjectKey) -> Option<Quota> {
        let quotas = self.by_namespace.get_mut(&key.namespace)?;
        let quota = quotas.remove(quotas.iter().position(|quota| quota.key == *key)?);
        if quotas.is_empty() {
            self.by_namespace.remove(&key.namespace);
        }
        Some(quota)
    }
}
