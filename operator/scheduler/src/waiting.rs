//! The pods that have no node, and their places in line.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{names::QUOTA_GATE, pod_condition};
use tranche_runtime::ObjectRef;

use super::{
    Books, Time,
    claim::{Claim, Who},
    fleet::{Fleet, Slot},
    reasons::Reasons,
    wake::{Call, REVIEW},
};

/// What keeps the scheduler from looking at a pod.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    Open,
    /// Our gate alone.
    Ours,
    Others,
}

/// A pod as the watch last showed it.
struct Unbound {
    who: Arc<Who>,
    version: String,
    seen: Instant,
    /// None if it cannot be read.
    claim: Option<Arc<Claim>>,
    gate: Gate,
    is_refused: bool,
}

/// A pod that the books have refused.
pub(super) struct Waiter {
    pub claim: Arc<Claim>,
    /// A bit for each slot: the nodes that passed the scheduler's own filters.
    offered: Vec<u64>,
    /// The fleet's revision then. Nodes that have appeared since may pass too.
    offered_at: u64,
    pub asked: Time,
    pub woken: Option<Time>,
    /// The revision of the books at which it was last looked at.
    pub reviewed: Option<u64>,
    pub review_by: Time,
}

impl Waiter {
    pub fn may_use(&self, slot: Slot, fleet: &Fleet) -> bool {
        self.offered
            .get(slot / 64)
            .is_some_and(|bits| bits >> (slot % 64) & 1 == 1)
            || fleet.sites[slot].appeared > self.offered_at
    }

    pub fn eligible(&self, fleet: &Fleet) -> Vec<Slot> {
        (0..fleet.sites.len())
            .filter(|slot| self.may_use(*slot, fleet))
            .collect()
    }
}

/// A pod's first refusal. Its time behind a gate is no part of its wait.
#[derive(Clone, Copy)]
struct Ticket {
    /// Higher than that of each pod that was refused earlier.
    number: u64,
    since: Time,
}

#[derive(Default)]
pub struct Waiting {
    unbound: HashMap<String, Unbound>,
    pub(super) waiters: HashMap<String, Waiter>,
    tickets: HashMap<String, Ticket>,
    last_ticket: u64,
    /// The waiters that have just been woken, until the scheduler asks about them.
    pub(super) calls: HashMap<String, Call>,
    /// How many pods to wake beyond those that fit together, since others did not answer.
    pub(super) spare_calls: usize,
    pub(super) reasons: Reasons,
    /// Rises whenever a call ends.
    pub(super) revision: u64,
}

impl Waiting {
    pub(super) fn observe(&mut self, pod: &Pod) {
        let version = pod.resource_version().unwrap_or_default();
        let gate = match pod
            .spec
            .as_ref()
            .and_then(|it| it.scheduling_gates.as_deref())
            .unwrap_or_default()
        {
            [] => Gate::Open,
            [only] if only.name == QUOTA_GATE => Gate::Ours,
            _ => Gate::Others,
        };
        let reason = pod_condition(pod, "PodScheduled").and_then(|it| it.reason.as_deref());
        let is_refused = gate == Gate::Ours || reason.is_some_and(|it| it != "SchedulingGated");
        let claim = Claim::of(pod).ok();
        let who = claim
            .as_ref()
            .map_or_else(|| Who::of(pod), |claim| claim.who.clone());
        let (uid, seen) = (who.id.uid.clone(), Instant::now());
        self.unbound.insert(
            uid,
            Unbound {
                who,
                version,
                seen,
                claim,
                gate,
                is_refused,
            },
        );
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = (&Claim, Gate)> {
        self.unbound
            .values()
            .filter_map(|pod| Some((pod.claim.as_deref()?, pod.gate)))
    }

    pub fn forget(&mut self, uid: &str) {
        self.unbound.remove(uid);
        self.stop(uid);
    }

    pub fn stop(&mut self, uid: &str) {
        self.waiters.remove(uid);
        self.tickets.remove(uid);
        self.reasons.forget(uid);
        self.end_call(uid);
    }

    /// Notes that the scheduler has asked about a pod.
    pub fn asked_about(&mut self, uid: &str) {
        if self
            .waiters
            .get(uid)
            .is_some_and(|waiter| waiter.woken.is_some())
        {
            self.spare_calls = 0;
        }
        self.end_call(uid);
    }

    pub(super) fn end_call(&mut self, uid: &str) {
        if self.calls.remove(uid).is_some() {
            self.revision += 1;
        }
    }

    pub fn since(&self, uid: &str) -> Option<Time> {
        self.tickets.get(uid).map(|ticket| ticket.since)
    }

    pub fn earliest(&self) -> Option<Time> {
        self.tickets.values().map(|ticket| ticket.since).min()
    }

    /// Lower is sooner. Pods' times are whole seconds, so the tickets break ties.
    pub(super) fn place_in_line(&self, claim: &Claim) -> (Time, u64) {
        (
            claim.created,
            self.tickets
                .get(claim.uid())
                .map_or(u64::MAX, |ticket| ticket.number),
        )
    }

    pub fn is_unbound(&self, uid: &str) -> bool {
        self.unbound.contains_key(uid)
    }

    /// The pods that the scheduler has given up on for now, for any reason.
    pub(super) fn refused(&self) -> impl Iterator<Item = &Who> {
        self.unbound
            .values()
            .filter(|pod| pod.is_refused)
            .map(|pod| &*pod.who)
    }

    /// The pods that a scheduler may have been asked to place, each with its version.
    pub fn placeable(&self) -> impl Iterator<Item = (&ObjectRef, &String)> {
        self.unbound
            .values()
            .filter(|pod| pod.gate == Gate::Open)
            .map(|pod| (&pod.who.id, &pod.version))
    }

    pub fn version(&self, uid: &str) -> Option<(&String, Instant)> {
        self.unbound.get(uid).map(|pod| (&pod.version, pod.seen))
    }

    pub fn is_empty(&self) -> bool {
        self.unbound.is_empty()
            && self.waiters.is_empty()
            && self.tickets.is_empty()
            && self.calls.is_empty()
            && self.reasons.is_empty()
    }
}

impl Books {
    /// The pods that the books have refused and not woken since, each with a way to get its nodes.
    pub(super) fn refused_in_order(
        &self,
    ) -> impl Iterator<Item = (&Claim, impl Fn() -> Vec<Slot>)> {
        let mut waiters: Vec<_> = self
            .waiting
            .waiters
            .values()
            .filter(|it| it.woken.is_none())
            .collect();
        waiters.sort_by_key(|it| {
            (
                Reverse(it.claim.who.priority),
                it.claim.created,
                it.claim.uid(),
            )
        });
        waiters
            .into_iter()
            .map(|waiter| (&*waiter.claim, || waiter.eligible(&self.fleet)))
    }

    pub(super) fn note_waiter(
        &mut self,
        claim: &Arc<Claim>,
        slots: &[Slot],
        is_settled: bool,
        now: Time,
    ) {
        self.waiting.last_ticket += 1;
        let ticket = Ticket {
            number: self.waiting.last_ticket,
            since: now,
        };
        self.waiting
            .tickets
            .entry(claim.uid().into())
            .or_insert(ticket);
        let mut offered = vec![0; self.fleet.sites.len().div_ceil(64)];
        slots
            .iter()
            .for_each(|slot| offered[slot / 64] |= 1 << (slot % 64));
        let waiter = Waiter {
            claim: claim.clone(),
            offered,
            offered_at: self.fleet.revision,
            asked: now,
            woken: None,
            reviewed: is_settled.then(|| self.revision()),
            review_by: now + REVIEW,
        };
        self.waiting.waiters.insert(claim.uid().into(), waiter);
    }
}
