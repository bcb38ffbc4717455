//! Who has booked what. Cards and quotas are checked and booked in one step, under one lock.
//!
//! Nothing here does I/O. The books are told of changes, and answer with the writes to make.

mod autoscaling;
mod booking;
mod budgets;
mod claim;
mod evict;
mod explain;
mod figures;
mod fleet;
mod grid;
mod holds;
mod place;
mod preferences;
mod quotas;
mod reasons;
mod resize;
mod screen;
mod search;
mod site;
mod status;
mod waiting;
mod wake;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use k8s_openapi::api::{
    core::v1::{Node, Pod},
    policy::v1::PodDisruptionBudget,
};
use kube::{Resource, ResourceExt};
use tranche_api::{
    AwayCard, DriverChange, GpuMemoryQuota, GpuNode, WithheldCard, containers, has_ended,
    names::{CONTESTED_TAINT, SLICES, STARTUP_TAINT},
    placement::Placement,
};
use tranche_core::{Bytes, Policy};
use tranche_runtime::{Change, ObjectRef};

pub use self::{
    autoscaling::{INSTANCE_TYPE, Stranded},
    claim::Claim,
    evict::{Cause, Eviction},
    place::Refusal,
    resize::{Amendment, News},
    wake::WakeFailure,
};
use self::{
    booking::{Booking, Charge, Kind},
    budgets::Budgets,
    claim::Who,
    fleet::{Fleet, Slot},
    holds::Rank,
    place::Stage,
    preferences::Replicas,
    quotas::{Quotas, Sign},
    resize::Resize,
    site::Site,
    waiting::Waiting,
};

/// Seconds since 1970, as the times of pods are given.
pub type Time = i64;

/// One leader's view of the cluster. Its maps are by the pod's UID.
#[derive(Default)]
pub struct Books {
    policy: Policy,
    fleet: Fleet,
    quotas: Quotas,
    budgets: Budgets,
    waiting: Waiting,
    /// The node of each booking.
    slots: HashMap<String, Slot>,
    placing: HashMap<String, Stage>,
    holds: HashMap<String, Rank>,
    resizes: HashMap<String, Resize>,
    replicas: Replicas,
    /// When each pod that is being deleted stops counting against its quotas.
    charge_ends: BTreeSet<(Time, String)>,
    /// How many bound pods have each priority.
    priorities: BTreeMap<i32, usize>,
    /// Rises whenever a booking may have made way for another.
    releases: u64,
}

impl Books {
    /// Empty books. The policy is for pods that name none.
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            ..Self::default()
        }
    }

    /// Takes in a change to a pod that names our scheduler.
    pub fn pod_changed(&mut self, change: Change<Pod>) {
        match change {
            Change::Apply(pod) => self.observe(&pod),
            Change::Delete(pod) => {
                self.note_lingering(&pod.uid);
                self.forget(&pod.uid);
            }
            // A pod can be bound and deleted while the watch is broken, and so never be seen.
            Change::InitDone { began } => {
                self.release_placing(
                    |stage| matches!(stage, Stage::Accepted { at } if *at < began),
                );
            }
        }
    }

    /// Takes in a change to a node's cards.
    pub fn cards_changed(&mut self, change: Change<GpuNode>) {
        self.site_changed(change, 0, |site, node| {
            site.ready = node.as_ref().is_some_and(GpuNode::is_ready);
            // A status that cannot be read closes the node, and says nothing of its cards.
            let is_unreadable = node.as_ref().is_some_and(|node| node.status.is_none());
            let status = node.and_then(|node| node.status).unwrap_or_default();
            if is_unreadable {
                site.away.append(&mut site.cards);
            } else {
                site.away = status.away.iter().map(AwayCard::card).collect();
            }
            (site.cards, site.uses) = (status.cards, status.pods);
            site.stuck_resizes = status.stuck_resizes;
            site.lingering
                .retain(|pod| site.uses.iter().any(|used| used.uid == pod.who.id.uid));
            let failed = status.withheld.iter().filter(|card| card.has_failed());
            site.failed = failed.map(|card| card.uuid.clone()).collect();
            let contested = status
                .withheld
                .into_iter()
                .filter(|it| it.reason == WithheldCard::CONTESTED);
            site.contested = contested.map(|card| card.uuid).collect();
        });
    }

    /// Takes in a change to a node.
    pub fn node_changed(&mut self, change: Change<Node>) {
        self.site_changed(change, 1, |site, node| {
            let slices = node
                .as_ref()
                .and_then(|it| it.status.as_ref()?.allocatable.as_ref()?.get(SLICES));
            site.slices = slices.map_or(0, containers::whole_number);
            let taints = node
                .iter()
                .flat_map(|it| &it.spec)
                .flat_map(|spec| spec.taints.iter().flatten());
            site.taints = taints.map(|taint| taint.key.clone()).collect();
            let is_cordoned =
                node.as_ref().and_then(|it| it.spec.as_ref()?.unschedulable) == Some(true);
            site.labels = node.map(|node| node.metadata.labels.unwrap_or_default());
            site.awaits_upgrade = is_cordoned
                && site.labels.as_ref().and_then(DriverChange::of) == Some(DriverChange::Upgrade);
        });
    }

    /// Takes in a change to a quota.
    pub fn quota_changed(&mut self, change: Change<GpuMemoryQuota>) {
        self.quotas.changed(change, &mut self.fleet);
    }

    /// Takes in a change to a disruption budget.
    pub fn budget_changed(&mut self, change: Change<PodDisruptionBudget>) {
        self.budgets.changed(change);
    }

    /// The taints to add (true) or remove, each after its node's name.
    ///
    /// Nothing else can keep a pod that asks another plugin for a whole card off one with shares.
    pub fn stale_taints(&self) -> Vec<(String, &'static str, bool)> {
        let mut stale = Vec::new();
        for site in self.fleet.sites.iter().filter(|site| site.labels.is_some()) {
            let has = |key| site.taints.iter().any(|taint| taint == key);
            let has_shares = |uuid: &String| {
                site.bookings
                    .iter()
                    .any(|it| !it.is_held() && it.load.on(uuid).0 > 0)
            };
            let is_contested = site.contested.iter().any(has_shares);
            // An agent that is not ready may not have looked yet.
            let is_sure = is_contested
                || site.ready
                || !site.contested.is_empty()
                || site.bookings.is_empty();
            if is_sure && is_contested != has(CONTESTED_TAINT) {
                stale.push((site.name.clone(), CONTESTED_TAINT, is_contested));
            }
            if site.is_open() && has(STARTUP_TAINT) {
                stale.push((site.name.clone(), STARTUP_TAINT, false));
            }
        }
        stale
    }

    /// The pods that have yet to be told to leave nodes whose drivers are to be replaced.
    pub fn in_way_of_upgrades(&self) -> Vec<ObjectRef> {
        let sites = self.fleet.sites.iter().filter(|site| site.awaits_upgrade);
        let staying = sites
            .flat_map(|site| &site.bookings)
            .filter(|it| it.kind == Kind::Bound && it.leaves_by.is_none());
        staying.map(|booking| booking.who.id.clone()).collect()
    }

    /// The pods that have yet to be told to leave a card that has failed, each with that card's UUID.
    pub fn on_failed_cards(&self) -> Vec<(ObjectRef, String)> {
        let mut found = Vec::new();
        for site in &self.fleet.sites {
            for uuid in &site.failed {
                let staying = site.bookings.iter().filter(|booking| {
                    booking.kind == Kind::Bound
                        && booking.leaves_by.is_none()
                        && booking.load.on(uuid) > Bytes::ZERO
                });
                found.extend(staying.map(|booking| (booking.who.id.clone(), uuid.clone())));
            }
        }
        found
    }

    /// The pods for which an earlier leader may have a bind or a raise on its way, with their versions.
    pub fn exposed(&self) -> Vec<(ObjectRef, String)> {
        let resizing = self.resizes.values().filter(|resize| resize.is_due());
        let resizing = resizing.map(|resize| (&resize.claim.who.id, &resize.claim.version));
        self.waiting
            .placeable()
            .chain(resizing)
            .map(|(id, it)| (id.clone(), it.clone()))
            .collect()
    }

    /// Whether one of those is still as it was.
    pub fn is_exposed(&self, uid: &str, version: &str) -> bool {
        self.seen_at(uid, version).is_some()
            || self
                .resizes
                .get(uid)
                .is_some_and(|resize| resize.claim.version == version)
    }

    /// When the watch showed an unbound pod in this version, unless it has shown another since.
    pub fn seen_at(&self, uid: &str, version: &str) -> Option<Instant> {
        self.waiting
            .version(uid)
            .filter(|(known, _)| *known == version)
            .map(|(_, seen)| seen)
    }

    /// Whether nothing is booked, held or noted for any pod.
    pub fn is_blank(&self) -> bool {
        let untaken = |site: &Site| {
            let mut cards = site.rooms.iter().zip(&site.cards);
            site.booked_slices == 0
                && cards.all(|(room, card)| room.taken.0 <= card.unbooked_use_bytes)
        };
        let kept = self.slots.len() + self.placing.len() + self.holds.len() + self.resizes.len();
        kept + self.priorities.len() + self.charge_ends.len() == 0
            && self.replicas.is_empty()
            && self.waiting.is_empty()
            && self.fleet.sites.iter().all(untaken)
            && self
                .quotas
                .all()
                .map(|it| it.tally.taken() + it.tally.leaving + it.tally.used)
                .all(|it| it.0 == 0)
    }

    /// Rises whenever a pod that did not fit may have come to.
    fn revision(&self) -> u64 {
        self.releases
            + self.fleet.revision
            + self.quotas.revision
            + self.budgets.revision
            + self.waiting.revision
    }

    fn observe(&mut self, pod: &Pod) {
        let (uid, Some(spec)) = (pod.uid().unwrap_or_default(), &pod.spec) else {
            return;
        };
        if has_ended(pod) {
            return self.forget(&uid);
        }
        let Some(node) = spec.node_name.as_ref().filter(|node| !node.is_empty()) else {
            return match pod.metadata.deletion_timestamp {
                Some(_) => self.forget(&uid),
                None => self.waiting.observe(pod),
            };
        };
        // A new list repeats this version, and a raise of it may be on its way.
        let version = pod.resource_version();
        if self
            .resizes
            .get(&uid)
            .is_some_and(|it| version.as_ref() == Some(&it.claim.version))
        {
            return;
        }
        self.waiting.forget(&uid);
        self.placing.remove(&uid);
        self.holds.remove(&uid);
        let placement = Placement::of(pod);
        let (slot, mut booking) = (
            self.fleet.enter(node),
            Booking::of_bound(pod, spec, &placement),
        );
        let before = self.take(&uid);
        if let Some((old_slot, old)) = &before {
            booking.leaves_by = booking.leaves_by.or(old.leaves_by);
            booking.sheltered_until = old.sheltered_until;
            if old.charge == Charge::Ended {
                booking.charge = Charge::Ended;
            }
            let same = (*old_slot, &old.load, &old.who, old.leaves_by.is_some())
                == (
                    slot,
                    &booking.load,
                    &booking.who,
                    booking.leaves_by.is_some(),
                );
            self.releases += u64::from(!same);
        }
        self.put(slot, booking);
        before
            .into_iter()
            .for_each(|(old_slot, _)| self.fleet.tidy(old_slot));
        let earlier = self.resizes.remove(&uid);
        if let Some(resize) = placement.ok().and_then(|it| Resize::of(pod, it, earlier)) {
            self.resizes.insert(uid, resize);
        }
    }

    fn site_changed<K: Resource>(
        &mut self,
        change: Change<K>,
        source: usize,
        set: impl FnOnce(&mut Site, Option<K>),
    ) {
        let (id, object) = match change {
            Change::Apply(object) => (ObjectRef::of(&object), Some(object)),
            Change::Delete(id) => (id, None),
            Change::InitDone { .. } => return,
        };
        let slot = self.fleet.enter(&id.name);
        if object.is_some() || self.fleet.sites[slot].sources[source] == id.uid {
            // Which quotas a booking counts against depends on its node and its cards.
            self.charge_all(slot, Sign::Minus);
            self.fleet.update(slot, |site| {
                site.sources[source] = if object.is_some() {
                    id.uid
                } else {
                    String::new()
                };
                set(site, object);
            });
            self.charge_all(slot, Sign::Plus);
        }
        self.fleet.tidy(slot);
    }

    fn charge_all(&mut self, slot: Slot, sign: Sign) {
        let site = &self.fleet.sites[slot];
        site.bookings
            .iter()
            .for_each(|booking| self.quotas.charge(site, booking, sign));
    }

    /// Gives quotas back what is booked for pods that are stuck in their deletion.
    fn end_charges(&mut self, now: Time) {
        while self
            .charge_ends
            .first()
            .is_some_and(|(until, _)| *until < now)
            && let Some((_, uid)) = self.charge_ends.pop_first()
        {
            self.edit(&uid, |booking| booking.charge = Charge::Ended);
            self.releases += 1;
        }
    }

    /// A kubelet marks a pod as ended before it lets it go. One that goes while it is still booked was
    /// deleted by force, and may be running.
    fn note_lingering(&mut self, uid: &str) {
        if let Some(slot) = self.slots.get(uid) {
            let site = &mut self.fleet.sites[*slot];
            if let Some(booking) = site.booking(uid).filter(|_| site.use_of(uid).is_some()) {
                site.lingering.push(booking.clone());
            }
        }
    }

    fn forget(&mut self, uid: &str) {
        self.waiting.forget(uid);
        self.resizes.remove(uid);
        self.release(uid);
    }

    fn release(&mut self, uid: &str) {
        self.placing.remove(uid);
        self.holds.remove(uid);
        if let Some((slot, _)) = self.take(uid) {
            self.releases += 1;
            self.fleet.tidy(slot);
        }
    }

    /// Changes a booking, and says whose it is.
    fn edit(&mut self, uid: &str, change: impl FnOnce(&mut Booking)) -> Option<Arc<Who>> {
        let (slot, mut booking) = self.take(uid)?;
        change(&mut booking);
        let who = booking.who.clone();
        self.put(slot, booking);
        Some(who)
    }

    fn put(&mut self, slot: Slot, booking: Booking) {
        self.quotas
            .charge(&self.fleet.sites[slot], &booking, Sign::Plus);
        if booking.kind == Kind::Bound {
            *self.priorities.entry(booking.who.priority).or_default() += 1;
        }
        if let Charge::Until(until) = booking.charge {
            self.charge_ends.insert((until, booking.who.id.uid.clone()));
        }
        self.replicas.add(slot, &booking);
        self.slots.insert(booking.who.id.uid.clone(), slot);
        self.fleet.add(slot, booking);
    }

    fn take(&mut self, uid: &str) -> Option<(Slot, Booking)> {
        let slot = self.slots.remove(uid)?;
        let booking = self.fleet.remove(slot, uid)?;
        self.quotas
            .charge(&self.fleet.sites[slot], &booking, Sign::Minus);
        if let Charge::Until(until) = booking.charge {
            self.charge_ends.remove(&(until, uid.into()));
        }
        self.replicas.remove(slot, &booking);
        let priority = booking.who.priority;
        if let Some(count) = self
            .priorities
            .get_mut(&priority)
            .filter(|_| booking.kind == Kind::Bound)
        {
            *count -= 1;
            if *count == 0 {
                self.priorities.remove(&priority);
            }
        }
        Some((slot, booking))
    }
}
