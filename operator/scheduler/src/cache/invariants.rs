//! Checking every total and index against a recount.

use tranche_core::Bytes;

use super::{
    indexes::Indexes,
    node_info::NodeInfo,
    outline::Outline,
    quota::{Adjustment, QuotaUsage},
    selection::Selection,
    store::Cache,
};
use crate::types::specs::QuotaScope;

impl Cache {
    /// Says what is wrong, if anything is. It goes through the whole cache.
    pub fn check_invariants(&self) -> Result<(), String> {
        let nodes = self.nodes();
        let mut indexes = Indexes::default();
        for (index, node) in nodes.all().iter().enumerate() {
            check_totals(node)?;
            if nodes.outline(index) != Outline::of(node).as_ref() {
                return Err(format!(
                    "the outline of node {:?} is out of date",
                    node.name
                ));
            }
            if node.is_vacant() == (nodes.index_of(&node.name) == Some(index)) {
                return Err(format!(
                    "node {:?} is leaked or has lost its name",
                    node.name
                ));
            }
            for booking in &node.bookings {
                if indexes.node_of.contains_key(booking.uid()) {
                    return Err(format!("pod {} has two bookings", booking.uid()));
                }
                indexes.add(index, booking);
            }
        }
        if indexes != *self.indexes() {
            return Err("the indexes do not match the bookings".into());
        }

        for (index, card_type) in nodes.card_types.by_index().enumerate() {
            let cards = nodes.all().iter().flat_map(|node| &node.cards);
            let count = cards.filter(|card| card.card_type == index).count();
            if count != card_type.map_or(0, |card_type| card_type.count) {
                return Err(format!("card type {index} is miscounted"));
            }
        }

        for (selector, selection) in &nodes.selections {
            let is_used = self.quotas().uses_selector(selector);
            if !is_used || *selection != Selection::of(selector, nodes.all()) {
                return Err(format!("the selection of {selector:?} is leaked or wrong"));
            }
        }
        self.check_namespaces()?;
        for quota in self.quotas().all() {
            let mut recounted = QuotaUsage::default();
            for node in nodes.all() {
                for booking in node.bookings.iter().filter(|pod| quota.covers(&pod.meta)) {
                    recounted.adjust(&quota.spec, node, booking, Adjustment::Add);
                }
            }
            if quota.usage != recounted {
                return Err(format!(
                    "quota {:?} has {:?}, and its pods come to {recounted:?}",
                    quota.key, quota.usage
                ));
            }
        }
        Ok(())
    }

    fn check_namespaces(&self) -> Result<(), String> {
        let quotas = self.quotas();
        for (name, namespace) in quotas.namespaces() {
            let bookings = self.nodes().all().iter().flat_map(|node| &node.bookings);
            let own = bookings.filter(|pod| pod.meta.key.namespace == *name);
            let staying: Bytes = own.clone().map(|pod| pod.staying()).sum();
            if namespace.is_vacant()
                || (own.count(), staying) != (namespace.bookings, namespace.staying)
            {
                return Err(format!("namespace {name:?} is leaked or miscounted"));
            }
            for quota in quotas.all() {
                if let QuotaScope::Cluster(selector) = &quota.spec.scope {
                    let matches = namespace
                        .labels()
                        .is_some_and(|labels| selector.matches(labels));
                    if matches != quota.namespaces.contains(name)
                        || matches != namespace.cluster_quotas.contains(&quota.key)
                    {
                        return Err(format!("{} is wrong about {name:?}", quota.name()));
                    }
                }
            }
        }
        Ok(())
    }
}

fn check_totals(node: &NodeInfo) -> Result<(), String> {
    let requests = || node.bookings().map(|pod| &pod.requested);
    for (card, info) in node.report.cards.iter().zip(&node.cards) {
        let booked = requests().map(|requested| requested.on(&card.uuid)).sum();
        if info.taken != card.unbooked_use.min(card.capacity) + booked {
            return Err(format!("the total of card {} is wrong", card.uuid));
        }
    }
    let slices: u64 = requests().map(|requested| requested.slices).sum();
    let unknown = requests().filter(|requested| requested.is_unknown).count();
    if slices != node.booked_slices
        || unknown != node.unknown_placements
        || node.bursts != node.count_bursts()
        || node.compute_cards != node.find_compute_cards()
    {
        return Err(format!("the totals of node {} are wrong", node.name));
    }
    Ok(())
}
