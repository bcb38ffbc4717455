//! Who has booked what. Cards and quotas are checked and booked in one step, under one lock.

mod claim;
mod explain;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Pod;
use tranche_api::{
    GpuMemoryQuotaStatus, has_ended,
    placement::{Grant, PlacedPool, Placement},
};
use tranche_core::{
    Bytes,
    fit::{self, Fit},
};

pub use self::claim::Claim;
use super::{
    fleet::{Fleet, Load},
    quotas::Quotas,
    waiting::Waiting,
};
use crate::follow::{Change, Id};

/// How long room is held between the scheduler's question and its bind. A later bind chooses again.
const RESERVATION: Duration = Duration::from_secs(5);
const UNBOUNDED: Bytes = Bytes(u64::MAX);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Reserved {
        until: Instant,
    },
    /// The API server has been asked, and its answer is not known.
    Binding,
    /// The API server agreed, but the watch has yet to show it.
    Accepted {
        at: Instant,
    },
    Bound,
}

struct Booking {
    namespace: String,
    node: String,
    load: Load,
    stage: Stage,
}

#[derive(Default)]
pub struct Books {
    pub fleet: Fleet,
    pub quotas: Quotas,
    pub waiting: Waiting,
    /// By the pod's UID.
    bookings: HashMap<String, Booking>,
    releases: u64,
}

impl Books {
    /// The nodes on which the pod fits, tightest first, or why there are none. The first is held for
    /// it, so that the pods of a burst do not all choose the same gap.
    pub fn reserve<'a>(
        &mut self,
        claim: &Claim,
        nodes: &'a [String],
        now: Instant,
    ) -> Result<Vec<&'a String>, String> {
        self.drop_reservation(claim)?;
        let allowance = self.allowance(claim);
        let mut fits: Vec<_> = nodes
            .iter()
            .filter_map(|node| Some((self.fit(claim, node, allowance)?, node)))
            .collect();
        fits.sort_by_key(|(fit, node)| (fit.leftover, *node));
        let (fit, node) = fits.first().ok_or_else(|| self.explain(claim, nodes))?;
        self.book(claim, node, fit, Stage::Reserved { until: now + RESERVATION });
        Ok(fits.into_iter().map(|(_, node)| node).collect())
    }

    /// Books the pod on a node until [`Self::bind_ended`], or says why it does not fit.
    pub fn begin_bind(&mut self, claim: &Claim, node: &str) -> Result<Placement, String> {
        self.drop_reservation(claim)?;
        let fit = self
            .fit(claim, node, self.allowance(claim))
            .ok_or_else(|| self.explain(claim, &[node.into()]))?;
        Ok(self.book(claim, node, &fit, Stage::Binding))
    }

    pub fn bind_ended(&mut self, uid: &str, bound: bool) {
        match self.bookings.get_mut(uid).filter(|booking| booking.stage == Stage::Binding) {
            Some(booking) if bound => booking.stage = Stage::Accepted { at: Instant::now() },
            Some(_) => self.release(uid),
            None => {}
        }
    }

    /// Whether the pod would fit a node if these pods left it.
    pub fn fits_without(&mut self, claim: &Claim, node: &str, victims: &[&str]) -> bool {
        let taken: Vec<_> =
            victims.iter().filter_map(|uid| Some((*uid, self.take(uid)?))).collect();
        let fits = self.fit(claim, node, self.allowance(claim)).is_some();
        taken.into_iter().for_each(|(uid, booking)| self.put(uid, booking));
        fits
    }

    pub fn pod_changed(&mut self, change: Change<Pod>) {
        match change {
            Change::Present(pod) => self.observe(&pod),
            Change::Gone(pod) => self.forget(&pod.uid),
            // A pod can be bound and deleted while the watch is broken, and so never be seen.
            Change::Listed { began } => {
                self.release_all(|stage| matches!(stage, Stage::Accepted { at } if at < began))
            }
        }
    }

    /// Up to `most` waiting pods that have come to fit.
    pub fn due_to_wake(&mut self, most: usize, now: Instant) -> Vec<Id> {
        self.release_all(|stage| matches!(stage, Stage::Reserved { until } if until <= now));
        let revision = self.releases + self.fleet.revision + self.quotas.revision;
        let mut waiting = std::mem::take(&mut self.waiting);
        let due = waiting.due(revision, most, |claim| {
            let allowance = self.allowance(claim);
            !self.bookings.contains_key(&claim.pod.uid)
                && self.fleet.names().any(|node| self.fit(claim, node, allowance).is_some())
        });
        self.waiting = waiting;
        due
    }

    pub fn stale_quotas(&self) -> Vec<(Id, GpuMemoryQuotaStatus)> {
        self.quotas.stale(self.fleet.capacity(), &self.waiting.count_by_namespace())
    }

    fn observe(&mut self, pod: &Pod) {
        let (id, Some(spec)) = (Id::of(pod), &pod.spec) else { return };
        if has_ended(pod) {
            return self.forget(&id.uid);
        }
        let Some(node) = spec.node_name.clone().filter(|node| !node.is_empty()) else {
            return self.waiting.observe(pod);
        };
        self.waiting.forget(&id.uid);
        let booking = Booking {
            namespace: id.namespace,
            node,
            load: claim::load_of(pod, spec),
            stage: Stage::Bound,
        };
        let before = self.take(&id.uid);
        self.releases += u64::from(
            before.is_some_and(|before| before.node != booking.node || before.load != booking.load),
        );
        self.put(&id.uid, booking);
    }

    fn allowance(&self, claim: &Claim) -> Bytes {
        let quota = self.quotas.tightest(&claim.pod.namespace, self.fleet.capacity());
        quota.map_or(UNBOUNDED, |quota| quota.limit - quota.booked)
    }

    fn fit(&self, claim: &Claim, node: &str, allowance: Bytes) -> Option<Fit> {
        let site = self
            .fleet
            .site(node)
            .filter(|site| site.is_open() && site.free_slices() >= claim.slices)?;
        fit::tightest(&site.cards(), &claim.needs, allowance)
    }

    fn book(&mut self, claim: &Claim, node: &str, fit: &Fit, stage: Stage) -> Placement {
        let site = self.fleet.site(node);
        let pools =
            fit.pools.iter().zip(&claim.containers).map(|(&(card, Bytes(size)), containers)| {
                let grant = site.map(|site| Grant {
                    uuid: site.uuid(card).into(),
                    limit: size,
                    booked: size,
                });
                PlacedPool { containers: containers.clone(), cards: grant.into_iter().collect() }
            });
        let placement = Placement::new(pools.collect());
        let (namespace, load) = (claim.pod.namespace.clone(), claim.load(&placement));
        self.put(&claim.pod.uid, Booking { namespace, node: node.into(), load, stage });
        placement
    }

    fn drop_reservation(&mut self, claim: &Claim) -> Result<(), String> {
        match self.bookings.get(&claim.pod.uid).map(|booking| booking.stage) {
            None => Ok(()),
            Some(Stage::Reserved { .. }) => {
                self.release(&claim.pod.uid);
                Ok(())
            }
            Some(_) => Err("the pod is already being bound".into()),
        }
    }

    fn forget(&mut self, uid: &str) {
        self.waiting.forget(uid);
        self.release(uid);
    }

    fn release_all(&mut self, ended: impl Fn(Stage) -> bool) {
        let uids = self
            .bookings
            .iter()
            .filter(|(_, booking)| ended(booking.stage))
            .map(|(uid, _)| uid.clone());
        uids.collect::<Vec<_>>().iter().for_each(|uid| self.release(uid));
    }

    fn release(&mut self, uid: &str) {
        self.releases += u64::from(self.take(uid).is_some());
    }

    fn put(&mut self, uid: &str, booking: Booking) {
        self.fleet.add(&booking.node, &booking.load);
        self.quotas.add(&booking.namespace, booking.load.total());
        self.bookings.insert(uid.into(), booking);
    }

    fn take(&mut self, uid: &str) -> Option<Booking> {
        let booking = self.bookings.remove(uid)?;
        self.fleet.remove(&booking.node, &booking.load);
        self.quotas.remove(&booking.namespace, booking.load.total());
        Some(booking)
    }
}
