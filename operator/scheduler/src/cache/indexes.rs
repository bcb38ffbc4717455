//! Ways to find bookings without going through every node.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    booking::{Booking, PodState, QuotaCharge},
    node_info::NodeIndex,
};
use crate::types::object::{PodUid, Timestamp};

#[derive(Default, PartialEq)]
pub struct Indexes {
    /// The node of each booking.
    pub node_of: HashMap<PodUid, NodeIndex>,
    pub nominated: BTreeSet<PodUid>,
    /// The pods that are reserved, being bound or assumed.
    pub in_flight: BTreeSet<PodUid>,
    pub resizing: BTreeSet<PodUid>,
    /// When each terminating pod stops counting against its quotas.
    pub charge_ends: BTreeSet<(Timestamp, PodUid)>,
    /// How many bound pods have each priority.
    pub priorities: BTreeMap<i32, usize>,
    /// How many replicas each ReplicaSet or StatefulSet has on each node.
    pub replicas: HashMap<String, BTreeMap<NodeIndex, usize>>,
}

impl Indexes {
    pub(super) fn add(&mut self, node: NodeIndex, booking: &Booking) {
        let uid = booking.uid();
        self.node_of.insert(uid.into(), node);
        if let Some(set) = self.set_for(&booking.state) {
            set.insert(uid.into());
        }
        if let QuotaCharge::Until(until) = booking.quota_charge {
            self.charge_ends.insert((until, uid.into()));
        }
        if booking.is_bound() {
            *self.priorities.entry(booking.meta.priority).or_default() += 1;
        }
        if let Some(owner) = booking.replica_of() {
            let nodes = self.replicas.entry(owner.clone()).or_default();
            *nodes.entry(node).or_default() += 1;
        }
    }

    pub(super) fn remove(&mut self, node: NodeIndex, booking: &Booking) {
        let uid = booking.uid();
        self.node_of.remove(uid);
        if let Some(set) = self.set_for(&booking.state) {
            set.remove(uid);
        }
        if let QuotaCharge::Until(until) = booking.quota_charge {
            self.charge_ends.remove(&(until, uid.into()));
        }
        if booking.is_bound() {
            decrement(&mut self.priorities, booking.meta.priority);
        }
        if let Some(owner) = booking.replica_of()
            && let Some(nodes) = self.replicas.get_mut(owner)
        {
            decrement(nodes, node);
            if nodes.is_empty() {
                self.replicas.remove(owner);
            }
        }
    }

    fn set_for(&mut self, state: &PodState) -> Option<&mut BTreeSet<PodUid>> {
        match state {
            PodState::Nominated { .. } => Some(&mut self.nominated),
            PodState::Reserved { .. } | PodState::Binding | PodState::Assumed { .. } => {
                Some(&mut self.in_flight)
            }
            PodState::Bound { resize: Some(_) } => Some(&mut self.resizing),
            PodState::Bound { resize: None } => None,
        }
    }
}

/// A count that reaches zero is dropped.
fn decrement<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) {
    match counts.get_mut(&key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => _ = counts.remove(&key),
    }
}
