//! Looking for a pod's place. Every node gets a cheap score, and only one that beats the best so far
//! is worked out in full.

use tranche_core::{
    Bytes, Policy, Share,
    fit::{self, Fit, Headroom, Mask},
};

use super::{
    Books,
    booking::Booking,
    claim::Claim,
    fleet::{Fleet, Slot},
    grid::short,
    quotas::Quota,
    site::{Room, Site, digest},
};

/// A quota that covers the pod.
#[derive(Clone)]
pub struct Terms<'a> {
    pub quota: &'a Quota,
    pub masks: &'a [Mask],
    pub limit: Bytes,
    pub guarantee: Bytes,
    /// What counts against the limit.
    pub taken: Bytes,
}

impl Terms<'_> {
    /// The most that the pod may book in all, by the limit and by `perPod.max`.
    pub fn room(&self, relief: Bytes) -> Bytes {
        let room = self.limit - (self.taken - relief);
        match self.quota.rules.max {
            Some(Share::Amount(most)) => room.min(most),
            _ => room,
        }
    }

    /// The most that it may book of one card.
    pub fn most_of(&self, capacity: Bytes) -> Bytes {
        self.quota
            .rules
            .max
            .map_or(Bytes::MAX, |most| most.of(capacity))
    }
}

/// Pods to be thought of as gone from a node.
#[derive(Clone, Copy, Default)]
pub struct Without<'a> {
    pub pods: &'a [&'a Booking],
    /// Whether their quotas get their room back too.
    pub in_quotas: bool,
}

#[derive(Clone)]
pub struct Search<'a> {
    pub fleet: &'a Fleet,
    pub claim: &'a Claim,
    pub policy: Policy,
    pub terms: Vec<Terms<'a>>,
    /// The cards of each node that may be used.
    pub cards: Mask,
    /// Cards of single nodes that may not.
    pub avoided: Vec<(Slot, Mask)>,
    /// Whether the pod must stay within its guarantees.
    pub guaranteed: bool,
    /// Whether to think of every node as having no pods.
    pub on_empty_nodes: bool,
    pub heed_slices: bool,
    /// Whether each of the fleet's kinds of card will do.
    pub kinds: Vec<bool>,
    /// Of the cards that the pod names.
    pub uuid_digests: Vec<u8>,
}

impl Books {
    pub(super) fn search<'a>(&'a self, claim: &'a Claim) -> Search<'a> {
        let (fleet, wishes) = (&self.fleet, &claim.request.selector);
        let terms = self.quotas.covering(&claim.who).map(|quota| Terms {
            quota,
            masks: &fleet.selection(&quota.rules.gpus).masks,
            limit: quota.limit(fleet),
            guarantee: quota.guarantee(fleet),
            taken: quota.tally.taken(),
        });
        Search {
            fleet,
            claim,
            policy: wishes.policy.unwrap_or(self.policy),
            terms: terms.collect(),
            cards: Mask::MAX,
            avoided: Vec::new(),
            guaranteed: false,
            on_empty_nodes: false,
            heed_slices: true,
            kinds: fleet
                .grid
                .kinds
                .iter()
                .map(|(model, _)| wishes.accepts_model(model))
                .collect(),
            uuid_digests: wishes
                .uuids
                .wanted
                .iter()
                .map(|uuid| short(digest(uuid)))
                .collect(),
        }
    }
}

impl Search<'_> {
    /// The policy's choice among these nodes.
    pub fn best(&self, slots: &[Slot]) -> Option<(Slot, Fit)> {
        let mut best: Option<(_, Slot, Fit)> = None;
        for (slot, score) in self.scores(slots) {
            if best.as_ref().is_none_or(|best| score < best.0)
                && let Some(fit) = self.fit(slot)
            {
                best = Some((score, slot, fit));
            }
        }
        best.map(|(_, slot, fit)| (slot, fit))
    }

    /// Each of these nodes on which the pod fits.
    pub fn all<'s>(&'s self, slots: &'s [Slot]) -> impl Iterator<Item = (Slot, Fit)> + 's {
        self.scores(slots)
            .filter_map(|(slot, _)| Some((slot, self.fit(slot)?)))
    }

    pub fn fit(&self, slot: Slot) -> Option<Fit> {
        self.fit_without(slot, Without::default())
    }

    pub fn fit_without(&self, slot: Slot, without: Without) -> Option<Fit> {
        let (site, claim) = (&self.fleet.sites[slot], self.claim);
        let gone_slices: u64 = without.pods.iter().map(|pod| pod.load.slices).sum();
        let slices_needed = site.booked_slices.saturating_sub(gone_slices) + claim.slices;
        if !site.is_open() || (self.heed_slices && slices_needed > site.slices) {
            return None;
        }
        let mut taken: Vec<_> = site.rooms.iter().map(|room| self.taken(room)).collect();
        for (card, bytes) in without.pods.iter().flat_map(|pod| site.loads(pod)) {
            taken[card] -= bytes;
        }
        let usable = self.usable(slot, without);
        let card = |(at, room): (usize, &Room)| {
            let selecting = self
                .terms
                .iter()
                .filter(|terms| fit::has(terms.masks[slot], at));
            let most = selecting.map(|terms| terms.most_of(room.capacity)).min();
            let free = (room.capacity - taken[at]).min(most.unwrap_or(Bytes::MAX));
            let is_usable = fit::has(usable, at) && self.accepts(site, at);
            fit::Card {
                capacity: room.capacity,
                free: if is_usable { free } else { Bytes::ZERO },
            }
        };
        let cards: Vec<_> = site.rooms.iter().enumerate().map(card).collect();
        let allowance = |terms: &Terms| {
            let gone = without
                .pods
                .iter()
                .filter(|pod| without.in_quotas && terms.quota.covers(&pod.who));
            let part = |pod: &&Booking| terms.quota.part(site, pod);
            let mut room = terms.room(gone.clone().map(part).sum());
            if self.guaranteed && terms.guarantee > Bytes::ZERO {
                let evicted = gone.filter(|pod| pod.leaves_by.is_none()).map(part).sum();
                room = room.min(terms.guarantee - (terms.quota.tally.standing() - evicted));
            }
            Headroom {
                cards: terms.masks[slot],
                room,
            }
        };
        let allowances: Vec<_> = self.terms.iter().map(allowance).collect();
        fit::best(&cards, &claim.needs, &allowances, self.policy)
    }

    /// Whether the pod's wishes allow a card.
    pub fn accepts(&self, site: &Site, card: usize) -> bool {
        self.kinds[usize::from(site.rooms[card].kind)] && {
            let wishes = &self.claim.request.selector;
            wishes.uuids.is_empty() || wishes.accepts_uuid(&site.cards[card].uuid)
        }
    }

    /// The sets of a node's cards on which to look for room in turn: each card alone, if one will do.
    pub fn card_sets(&self, slot: Slot) -> Vec<Mask> {
        let site = &self.fleet.sites[slot];
        if self.claim.needs.len() > 1 || self.claim.cards() > 1 {
            return vec![Mask::MAX];
        }
        (0..site.rooms.len())
            .filter(|card| self.accepts(site, *card))
            .map(|card| 1 << card)
            .collect()
    }

    /// Whether one of the pod's guarantees has room for it.
    pub fn may_be_guaranteed(&self) -> bool {
        let least = self.claim.least_in(self.fleet);
        self.terms
            .iter()
            .any(|terms| terms.quota.tally.standing() + least <= terms.guarantee)
    }

    /// The cards of a node that may be used.
    pub fn cards_at(&self, slot: Slot) -> Mask {
        let avoided = self.avoided.iter().filter(|(there, _)| *there == slot);
        avoided.fold(self.cards, |cards, (_, avoided)| cards & !avoided)
    }

    fn taken(&self, room: &Room) -> Bytes {
        if self.on_empty_nodes {
            Bytes::ZERO
        } else {
            room.taken
        }
    }

    fn usable(&self, slot: Slot, without: Without) -> Mask {
        let (site, mut usable) = (&self.fleet.sites[slot], self.cards_at(slot));
        if self.guaranteed {
            let guaranteeing = self
                .terms
                .iter()
                .filter(|terms| terms.guarantee > Bytes::ZERO);
            usable &= guaranteeing.fold(0, |cards, terms| cards | terms.masks[slot]);
        }
        let stays = |pod: &&Booking| !without.pods.iter().any(|gone| std::ptr::eq(*gone, *pod));
        let shunned = site
            .bookings
            .iter()
            .filter(|pod| self.claim.who.shuns(&pod.who));
        let shunned = shunned.filter(|_| !self.on_empty_nodes).filter(stays);
        shunned.fold(usable, |usable, pod| usable & !site.cards_of(pod))
    }
}
