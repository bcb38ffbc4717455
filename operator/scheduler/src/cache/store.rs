//! The cache itself, and every change that can be made to it.

use std::time::Instant;

use tranche_core::fit::Mask;

use super::{
    booking::{Booking, PodState, QuotaCharge, Resize},
    indexes::Indexes,
    node_info::{NodeIndex, NodeInfo},
    nodes::Nodes,
    pdbs::Pdbs,
    quota::Adjustment,
    quotas::Quotas,
};
use crate::types::{
    assignment::Requested,
    labels::Labels,
    node::{CardReport, NodeSpec},
    object::{ObjectKey, Timestamp},
    pod::BoundPod,
    specs::{PdbSpec, QuotaSpec, Settings},
};

/// What became of a bind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindOutcome {
    /// The pod has its node.
    Bound,
    /// It does not, and this bind can no longer give it one.
    Failed,
}

/// Room that is kept for a waiting pod. The booking's state is [`PodState::Nominated`].
#[derive(Clone)]
pub struct Nomination {
    pub node: NodeIndex,
    pub booking: Booking,
}

impl Nomination {
    pub fn is_after_eviction(&self) -> bool {
        let nomination = self.booking.nomination();
        nomination.is_some_and(|(rank, _)| rank.is_after_eviction())
    }
}

#[derive(Default)]
pub struct Cache {
    settings: Settings,
    nodes: Nodes,
    quotas: Quotas,
    pdbs: Pdbs,
    indexes: Indexes,
    /// Rises whenever a booking may have made way for another.
    releases: u64,
}

/// Reading.
impl Cache {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    pub fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    pub fn quotas(&self) -> &Quotas {
        &self.quotas
    }

    pub fn pdbs(&self) -> &Pdbs {
        &self.pdbs
    }

    pub fn indexes(&self) -> &Indexes {
        &self.indexes
    }

    /// Rises whenever a pod that did not fit may have come to.
    pub fn revision(&self) -> u64 {
        self.releases + self.nodes.revision + self.quotas.revision + self.pdbs.revision
    }

    pub fn booking(&self, uid: &str) -> Option<(NodeIndex, &Booking)> {
        let node = *self.indexes.node_of.get(uid)?;
        Some((node, self.nodes[node].booking(uid)?))
    }

    pub fn state(&self, uid: &str) -> Option<&PodState> {
        let (_, booking) = self.booking(uid)?;
        Some(&booking.state)
    }

    pub fn nomination(&self, uid: &str) -> Option<Nomination> {
        let (node, booking) = self.booking(uid)?;
        booking.is_nominated().then(|| Nomination {
            node,
            booking: booking.clone(),
        })
    }

    pub fn resize(&self, uid: &str) -> Option<&Resize> {
        let (_, booking) = self.booking(uid)?;
        booking.resize()
    }

    pub fn resizes(&self) -> impl Iterator<Item = &Resize> {
        let uids = self.indexes.resizing.iter();
        uids.filter_map(|uid| self.resize(uid))
    }
}

/// What the watches show.
impl Cache {
    pub fn apply_node(&mut self, key: ObjectKey, spec: NodeSpec) {
        let index = self.nodes.index_or_insert(&key.name);
        self.update_node(index, |node| {
            node.node_uid = Some(key.uid);
            node.spec = Some(spec);
        });
    }

    pub fn delete_node(&mut self, key: &ObjectKey) {
        if let Some(index) = self.nodes.index_of(&key.name)
            && self.nodes[index].node_uid.as_ref() == Some(&key.uid)
        {
            self.update_node(index, |node| {
                node.node_uid = None;
                node.spec = None;
            });
        }
    }

    pub fn apply_gpu_node(&mut self, key: ObjectKey, report: Option<CardReport>) {
        let index = self.nodes.index_or_insert(&key.name);
        self.update_node(index, |node| {
            node.gpu_node_uid = Some(key.uid);
            // A status that cannot be read closes the node, and says nothing of its cards.
            node.report = report.unwrap_or_else(|| CardReport {
                away: [&node.report.away[..], &node.report.cards].concat(),
                ..CardReport::default()
            });
        });
    }

    pub fn delete_gpu_node(&mut self, key: &ObjectKey) {
        if let Some(index) = self.nodes.index_of(&key.name)
            && self.nodes[index].gpu_node_uid.as_ref() == Some(&key.uid)
        {
            self.update_node(index, |node| {
                node.gpu_node_uid = None;
                node.report = CardReport::default();
            });
        }
    }

    pub fn apply_namespace(&mut self, key: ObjectKey, labels: Labels) {
        self.quotas.apply_namespace(key, labels, &self.nodes);
    }

    pub fn delete_namespace(&mut self, key: ObjectKey) {
        self.quotas.delete_namespace(key, &self.nodes);
    }

    pub fn apply_quota(&mut self, key: ObjectKey, spec: QuotaSpec) {
        self.quotas.apply(key, spec, &mut self.nodes);
    }

    pub fn delete_quota(&mut self, key: &ObjectKey) {
        self.quotas.delete(key, &mut self.nodes);
    }

    pub fn apply_pdb(&mut self, spec: PdbSpec) {
        self.pdbs.apply(spec);
    }

    pub fn delete_pdb(&mut self, key: &ObjectKey) {
        self.pdbs.delete(key);
    }

    pub fn apply_bound_pod(&mut self, pod: BoundPod) {
        // A new list repeats this version, and a patch that grows it may be on its way.
        let resize = self.resize(&pod.meta.key.uid);
        if resize.is_some_and(|resize| resize.pod.version == pod.version) {
            return;
        }
        let node = self.nodes.index_or_insert(&pod.node);
        let earlier = self.booking(&pod.meta.key.uid);
        let booking = Booking::of_bound(pod, earlier.map(|(_, earlier)| earlier));
        let has_changed = earlier.is_some_and(|(earlier_node, earlier)| {
            earlier_node != node
                || earlier.requested != booking.requested
                || earlier.meta != booking.meta
                || earlier.leaves_by.is_some() != booking.leaves_by.is_some()
        });
        if has_changed {
            self.releases += 1;
        }
        self.replace(node, booking);
    }

    /// A kubelet marks a pod as ended before it lets it go. One that goes while it is still booked was
    /// deleted by force, and may be running.
    pub fn delete_pod(&mut self, uid: &str) {
        if let Some((node, booking)) = self.booking(uid)
            && self.nodes[node].usage_of(uid).is_some()
        {
            let booking = booking.clone();
            self.nodes
                .change_bookings(node, |node| node.force_deleted.push(booking));
        }
        self.release(uid);
    }

    /// A pod can be bound and deleted while the watch is broken, and so never be seen. If it was
    /// assumed before a list began and is still only assumed after it, that is what happened.
    pub fn release_assumed_before(&mut self, list_began: Instant) {
        self.release_in_flight(
            |state| matches!(state, PodState::Assumed { at } if *at < list_began),
        );
    }
}

/// What the scheduler decides.
impl Cache {
    /// Books a pod, in place of its nomination if it has one.
    pub fn book(&mut self, node: NodeIndex, booking: Booking) {
        if self.replace(node, booking).is_some() {
            self.releases += 1;
        }
    }

    pub fn release(&mut self, uid: &str) {
        if let Some((node, _)) = self.remove(uid) {
            self.releases += 1;
            self.nodes.remove_if_vacant(node);
        }
    }

    /// Takes a pod's reservation out, and gives its node and cards. The pod usually books the same room
    /// again at once. If it does not, the caller must call [`Self::note_release`].
    pub fn take_reservation(&mut self, uid: &str) -> Option<(NodeIndex, Mask)> {
        if !matches!(self.state(uid)?, PodState::Reserved { .. }) {
            return None;
        }
        let (node, booking) = self.remove(uid)?;
        let cards = self.nodes[node].cards_of(&booking);
        self.nodes.remove_if_vacant(node);
        Some((node, cards))
    }

    /// Has the waiting pods looked at again.
    pub fn note_release(&mut self) {
        self.releases += 1;
    }

    /// Gives a pod that has booked nothing a nomination, in place of any that it had.
    pub fn nominate(&mut self, nomination: Nomination) {
        let Nomination { node, booking } = nomination;
        let has_changed = self.booking(booking.uid()).is_some_and(|(old_node, old)| {
            old_node != node
                || old.nomination() != booking.nomination()
                || old.requested != booking.requested
        });
        if has_changed {
            self.releases += 1;
        }
        self.replace(node, booking);
    }

    pub fn clear_nomination(&mut self, uid: &str) {
        if self.indexes.nominated.contains(uid) {
            self.release(uid);
        }
    }

    /// The watch may have shown the pod already, and then the answer no longer matters.
    pub fn finish_bind(&mut self, uid: &str, outcome: BindOutcome) {
        if !matches!(self.state(uid), Some(PodState::Binding)) {
            return;
        }
        match outcome {
            BindOutcome::Bound => self.update(uid, |booking| {
                booking.state = PodState::Assumed { at: Instant::now() };
            }),
            BindOutcome::Failed => self.release(uid),
        }
    }

    /// Takes a pod that is being bound back to this reservation. Its room stays booked.
    pub fn undo_bind(&mut self, uid: &str, reservation: PodState) {
        if matches!(self.state(uid), Some(PodState::Binding)) {
            self.update(uid, |booking| booking.state = reservation);
        }
    }

    /// Counts a pod as leaving from now on, so that no other plan counts on evicting it or evicts more.
    pub fn mark_for_eviction(&mut self, uid: &str, now: Timestamp) {
        if let Some((_, booking)) = self.booking(uid) {
            let meta = booking.meta.clone();
            self.pdbs.count_eviction(&meta);
            self.update(uid, |booking| booking.leaves_by = Some(now));
        }
    }

    /// Undoes that, for an eviction that did not happen.
    pub fn unmark_for_eviction(&mut self, uid: &str, backoff_until: Timestamp) {
        if let Some((_, booking)) = self.booking(uid) {
            let meta = booking.meta.clone();
            self.pdbs.uncount_eviction(&meta);
            self.update(uid, |booking| {
                booking.leaves_by = None;
                booking.eviction_backoff_until = backoff_until;
            });
        }
    }

    /// Raises what a bound pod books of each card to `wanted`, and lowers nothing. That lasts until the
    /// watch shows another version of the pod.
    pub fn book_growth(&mut self, uid: &str, wanted: &Requested) {
        self.update(uid, |booking| booking.requested.raise_to(wanted));
    }

    /// Sets the times before which a resize is not patched again.
    pub fn defer_resize(&mut self, uid: &str, retry_at: Timestamp, refresh_message_at: Timestamp) {
        self.update(uid, |booking| {
            if let PodState::Bound {
                resize: Some(resize),
            } = &mut booking.state
            {
                resize.retry_at = retry_at;
                resize.refresh_message_at = refresh_message_at;
            }
        });
    }

    /// Ends the reservations that no bind followed, and the quota charges of pods that are stuck in
    /// their deletion.
    pub fn expire(&mut self, now: Timestamp) {
        self.release_in_flight(
            |state| matches!(state, PodState::Reserved { until, .. } if *until <= now),
        );
        let ends = self.indexes.charge_ends.iter();
        let overdue: Vec<_> = ends
            .take_while(|(until, _)| *until < now)
            .cloned()
            .collect();
        for (_, uid) in overdue {
            self.update(&uid, |booking| booking.quota_charge = QuotaCharge::Ended);
            self.releases += 1;
        }
    }
}

/// Every change of a booking comes down to `insert` and `remove`, which keep the totals in step.
impl Cache {
    fn insert(&mut self, node: NodeIndex, booking: Booking) {
        self.quotas
            .adjust(&self.nodes[node], &booking, Adjustment::Add);
        self.indexes.add(node, &booking);
        self.nodes.change_bookings(node, |node| node.add(booking));
    }

    fn remove(&mut self, uid: &str) -> Option<(NodeIndex, Booking)> {
        let node = *self.indexes.node_of.get(uid)?;
        let booking = self.nodes.change_bookings(node, |node| node.remove(uid))?;
        self.indexes.remove(node, &booking);
        self.quotas
            .adjust(&self.nodes[node], &booking, Adjustment::Subtract);
        Some((node, booking))
    }

    /// Gives the booking that the pod had before.
    fn replace(&mut self, node: NodeIndex, booking: Booking) -> Option<Booking> {
        let old = self.remove(booking.uid());
        self.insert(node, booking);
        let (old_node, old) = old?;
        self.nodes.remove_if_vacant(old_node);
        Some(old)
    }

    fn update(&mut self, uid: &str, change: impl FnOnce(&mut Booking)) {
        if let Some((node, mut booking)) = self.remove(uid) {
            change(&mut booking);
            self.insert(node, booking);
        }
    }

    fn release_in_flight(&mut self, has_ended: impl Fn(&PodState) -> bool) {
        let in_flight = self.indexes.in_flight.iter();
        let ended = in_flight.filter(|uid| self.state(uid).is_some_and(&has_ended));
        for uid in ended.cloned().collect::<Vec<_>>() {
            self.release(&uid);
        }
    }

    /// Which quotas a booking counts against depends on its node's labels and cards.
    fn update_node(&mut self, index: NodeIndex, change: impl FnOnce(&mut NodeInfo)) {
        self.adjust_quotas(index, Adjustment::Subtract);
        self.nodes.update(index, change);
        self.adjust_quotas(index, Adjustment::Add);
        self.nodes.remove_if_vacant(index);
    }

    fn adjust_quotas(&mut self, index: NodeIndex, adjustment: Adjustment) {
        let node = &self.nodes[index];
        for booking in &node.bookings {
            self.quotas.adjust(node, booking, adjustment);
        }
    }
}
