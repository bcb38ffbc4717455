//! Choosing among the places in which a pod fits. Nothing here makes a pod wait.
//!
//! A pod first keeps off cards that others need, then away from its fellow replicas, and only then
//! follows its policy.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tranche_core::{
    Bytes,
    fit::{self, Fit, Mask},
};

use super::{
    Books, Time,
    booking::Booking,
    claim::Claim,
    fleet::Slot,
    search::{Search, Without},
};

/// How many places a pod passes over for the sake of others.
const DETOURS: usize = 4;
/// How many kinds of waiting pod are considered for each place.
const WAITERS: usize = 32;
/// How many nodes that already have a replica are compared.
const NODES: usize = 64;

/// How many replicas each ReplicaSet or StatefulSet has on each node.
#[derive(Default)]
pub struct Replicas(HashMap<String, BTreeMap<Slot, usize>>);

impl Replicas {
    pub fn add(&mut self, slot: Slot, booking: &Booking) {
        if let Some(owner) = staying_replica_of(booking) {
            *self
                .0
                .entry(owner.clone())
                .or_default()
                .entry(slot)
                .or_default() += 1;
        }
    }

    pub fn remove(&mut self, slot: Slot, booking: &Booking) {
        let Some(owner) = staying_replica_of(booking) else {
            return;
        };
        let Some(nodes) = self.0.get_mut(owner) else {
            return;
        };
        match nodes.get_mut(&slot) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = nodes.remove(&slot),
        }
        if nodes.is_empty() {
            self.0.remove(owner);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn beside(&self, claim: &Claim) -> Option<&BTreeMap<Slot, usize>> {
        self.0.get(claim.who.replica_of.as_ref()?)
    }
}

fn staying_replica_of(booking: &Booking) -> Option<&String> {
    booking
        .who
        .replica_of
        .as_ref()
        .filter(|_| !booking.is_held() && booking.leaves_by.is_none())
}

impl Books {
    /// The place that a pod should take on these nodes, given the one that its policy has found.
    pub(super) fn preferred(
        &self,
        claim: &Claim,
        slots: &[Slot],
        found: (Slot, Fit),
        now: Time,
    ) -> (Slot, Fit) {
        let first = match self.replicas.beside(claim) {
            Some(_) => self
                .best_for_replica(&self.search(claim), slots)
                .unwrap_or(found),
            None => found,
        };
        let mut needed = self.needed_by_others(claim, &first, now);
        if needed == 0 {
            return first;
        }
        let (mut search, mut slot) = (self.search(claim), first.0);
        for _ in 0..DETOURS {
            search.avoided.push((slot, needed));
            let Some(next) = self.best_for_replica(&search, slots) else {
                break;
            };
            (slot, needed) = (next.0, self.needed_by_others(claim, &next, now));
            if needed == 0 {
                return next;
            }
        }
        first
    }

    /// The policy's choice among the nodes that have none of the pod's fellow replicas. Failing that,
    /// the cards that have fewest, on the node that has fewest.
    fn best_for_replica(&self, search: &Search, slots: &[Slot]) -> Option<(Slot, Fit)> {
        let Some(nodes) = self.replicas.beside(search.claim) else {
            return search.best(slots);
        };
        let (mut shared, others): (Vec<_>, Vec<_>) =
            slots.iter().partition(|slot| nodes.contains_key(slot));
        search.best(&others).or_else(|| {
            shared.sort_by_key(|slot| nodes[slot]);
            let places = search.scores(&shared).filter_map(|(slot, _)| {
                let (on_card, fit) = self.beside_fewest_replicas(search, slot)?;
                Some((
                    (on_card, nodes[&slot], search.policy.rank(fit.leftover)),
                    slot,
                    fit,
                ))
            });
            let (_, slot, fit) = places.take(NODES).min_by_key(|(rank, ..)| *rank)?;
            Some((slot, fit))
        })
    }

    /// The pod's place on a node, and the most of its fellow replicas that any of those cards has.
    fn beside_fewest_replicas(&self, search: &Search, slot: Slot) -> Option<(usize, Fit)> {
        let (site, owner) = (
            &self.fleet.sites[slot],
            search.claim.who.replica_of.as_ref(),
        );
        let mut counts = vec![0; site.rooms.len()];
        let fellows = site
            .bookings
            .iter()
            .filter(|pod| staying_replica_of(pod) == owner);
        for (card, _) in fellows.flat_map(|pod| site.loads(pod)) {
            counts[card] += 1;
        }
        let levels: BTreeSet<usize> = counts.iter().copied().collect();
        levels.into_iter().find_map(|most| {
            let within = counts
                .iter()
                .enumerate()
                .filter(|(_, count)| **count <= most);
            let cards = within.fold(0, |cards, (card, _)| cards | 1 << card);
            Some((
                most,
                Search {
                    cards,
                    ..search.clone()
                }
                .fit(slot)?,
            ))
        })
    }

    /// The cards of a place that a deleted pod may still be using, or else all of them if they would
    /// keep out a waiting pod.
    fn needed_by_others(&self, claim: &Claim, (slot, fit): &(Slot, Fit), now: Time) -> Mask {
        let site = &self.fleet.sites[*slot];
        let in_use = site
            .lingering
            .iter()
            .fold(0, |cards, pod| cards | site.cards_of(pod));
        match in_use & fit.cards() {
            0 if self.would_keep_out_a_waiter(claim, *slot, fit, now) => fit.cards(),
            cards => cards,
        }
    }

    /// Whether a waiting pod fits on the node once those that are leaving have left, but not beside
    /// this one.
    fn would_keep_out_a_waiter(&self, claim: &Claim, slot: Slot, fit: &Fit, now: Time) -> bool {
        if self.waiting.waiters.is_empty() {
            return false;
        }
        let site = &self.fleet.sites[slot];
        let leaving: Vec<_> = site
            .bookings
            .iter()
            .filter(|pod| pod.is_leaving(now))
            .collect();
        let without = Without {
            pods: &leaving,
            in_quotas: true,
        };
        let freed = |card: usize| -> Bytes {
            leaving
                .iter()
                .map(|pod| pod.load.on(&site.cards[card].uuid))
                .sum()
        };
        // Each of the pod's cards, with what will be free on it.
        let ours = (0..site.rooms.len()).filter(|card| fit::has(fit.cards(), *card));
        let ours: Vec<_> = ours
            .map(|card| {
                (
                    card,
                    site.rooms[card].capacity - (site.rooms[card].taken - freed(card)),
                )
            })
            .collect();
        let competes = |other: &Claim| {
            ours.iter().any(|&(card, free)| {
                let capacity = site.rooms[card].capacity;
                other
                    .needs
                    .iter()
                    .any(|need| need.share.of(capacity) <= free)
                    && other.least(capacity) > free - fit.on(card)
            })
        };

        let mut tried = Vec::new();
        for waiter in self.waiting.waiters.values() {
            let other = &*waiter.claim;
            let kind = (&other.who.id.namespace, &other.needs);
            if !competes(other)
                || !waiter.may_use(slot, &self.fleet)
                || other.uid() == claim.uid()
                || tried.contains(&kind)
            {
                continue;
            }
            let search = self.search(other);
            if let Some(theirs) = search.fit_without(slot, without)
                && ours
                    .iter()
                    .any(|&(card, free)| theirs.on(card) + fit.on(card) > free)
                && (Search {
                    cards: !fit.cards(),
                    ..search
                })
                .fit_without(slot, without)
                .is_none()
            {
                return true;
            }
            tried.push(kind);
            if tried.len() == WAITERS {
                break;
            }
        }
        false
    }
}
