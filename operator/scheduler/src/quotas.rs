//! The quotas, and what is booked against each.

use std::collections::{BTreeMap, HashMap};

use tranche_api::{GpuMemoryQuota, GpuMemoryQuotaStatus, Rules};
use tranche_core::Bytes;
use tranche_runtime::{Change, ObjectRef};

use super::{
    Time,
    booking::{Booking, Charge},
    claim::Who,
    fleet::Fleet,
    site::Site,
};

#[derive(Clone, Copy)]
pub enum Sign {
    Plus,
    Minus,
}

#[derive(Default)]
pub struct Tally {
    pub booked: Bytes,
    pub held: Bytes,
    /// The part of `booked` whose pods have been told to go.
    pub leaving: Bytes,
    pub used: Bytes,
    /// `booked`, by when it was placed.
    by_time: BTreeMap<Time, Bytes>,
}

impl Tally {
    /// What counts against the limit.
    pub fn taken(&self) -> Bytes {
        self.booked + self.held
    }

    /// What counts against the guarantee.
    pub fn standing(&self) -> Bytes {
        self.taken() - self.leaving
    }

    pub fn placed_after(&self, time: Time) -> Bytes {
        self.by_time
            .range(time + 1..)
            .map(|(_, bytes)| *bytes)
            .sum()
    }
}

pub struct Quota {
    pub id: ObjectRef,
    pub rules: Rules,
    /// Why its spec cannot be read.
    pub problem: Option<String>,
    pub generation: i64,
    pub status: Option<GpuMemoryQuotaStatus>,
    pub tally: Tally,
}

impl Quota {
    pub fn limit(&self, fleet: &Fleet) -> Bytes {
        let cards = fleet.selection(&self.rules.gpus).whole();
        self.rules.limit.map_or(Bytes::MAX, |share| share.of(cards))
    }

    /// Never more than the limit.
    pub fn guarantee(&self, fleet: &Fleet) -> Bytes {
        self.rules.guaranteed.map_or(Bytes::ZERO, |share| {
            share
                .of(fleet.selection(&self.rules.gpus).whole())
                .min(self.limit(fleet))
        })
    }

    pub fn covers(&self, who: &Who) -> bool {
        self.id.namespace == who.id.namespace && self.rules.covers(&who.labels)
    }

    /// How much of a booking is on the cards that count.
    pub fn part(&self, site: &Site, booking: &Booking) -> Bytes {
        if booking.charge == Charge::Ended {
            return Bytes::ZERO;
        }
        let cards = booking.load.cards.iter();
        cards
            .filter(|(uuid, _)| site.is_selected(&self.rules.gpus, uuid))
            .map(|card| card.1)
            .sum()
    }

    fn charge(&mut self, site: &Site, booking: &Booking, sign: Sign) {
        if !self.covers(&booking.who) || booking.charge == Charge::Ended {
            return;
        }
        let part = self.part(site, booking);
        let apply = |sum: &mut Bytes, amount| match sign {
            Sign::Plus => *sum += amount,
            Sign::Minus => *sum -= amount,
        };
        let tally = &mut self.tally;
        if booking.is_held() {
            return apply(&mut tally.held, part);
        }
        apply(&mut tally.booked, part);
        if booking.leaves_by.is_some() {
            apply(&mut tally.leaving, part);
        }
        let at_once = tally.by_time.entry(booking.since).or_default();
        apply(at_once, part);
        if *at_once == Bytes::ZERO {
            tally.by_time.remove(&booking.since);
        }
        let grants = site
            .use_of(&booking.who.id.uid)
            .into_iter()
            .flat_map(|pod| &pod.grants);
        for grant in grants.filter(|grant| site.is_selected(&self.rules.gpus, &grant.uuid)) {
            // A pod can write any figure in its ledger.
            let card = site
                .card(&grant.uuid)
                .map_or(Bytes::ZERO, |card| site.rooms[card].capacity);
            apply(&mut tally.used, Bytes(grant.used_bytes).min(card));
        }
    }
}

#[derive(Default)]
pub struct Quotas {
    /// Each in order of name.
    by_namespace: HashMap<String, Vec<Quota>>,
    /// Rises whenever a rule changes.
    pub revision: u64,
}

impl Quotas {
    pub fn all(&self) -> impl Iterator<Item = &Quota> {
        self.by_namespace.values().flatten()
    }

    pub fn covering<'a>(&'a self, who: &'a Who) -> impl Iterator<Item = &'a Quota> {
        let near = self
            .by_namespace
            .get(&who.id.namespace)
            .into_iter()
            .flatten();
        near.filter(|quota| quota.rules.covers(&who.labels))
    }

    pub fn charge(&mut self, site: &Site, booking: &Booking, sign: Sign) {
        for quota in self
            .by_namespace
            .get_mut(&booking.who.id.namespace)
            .into_iter()
            .flatten()
        {
            quota.charge(site, booking, sign);
        }
    }

    pub fn changed(&mut self, change: Change<GpuMemoryQuota>, fleet: &mut Fleet) {
        let before = match change {
            Change::Apply(object) => self.observe(object, fleet),
            Change::Delete(id) => self.remove(&id).map(|quota| quota.rules),
            Change::InitDone { .. } => None,
        };
        if let Some(before) = before {
            self.revision += 1;
            if self.all().all(|quota| quota.rules.gpus != before.gpus) {
                fleet.unfollow(&before.gpus);
            }
        }
    }

    /// Gives the rules that it had before, if they have changed.
    fn observe(&mut self, object: GpuMemoryQuota, fleet: &mut Fleet) -> Option<Rules> {
        let (id, read) = (ObjectRef::of(&object), Rules::read(&object.spec));
        let mut quota = Quota {
            problem: read.as_ref().err().map(|problems| problems.0.join("; ")),
            rules: read.unwrap_or_else(|_| Rules::closed()),
            generation: object.metadata.generation.unwrap_or(0),
            status: object.status,
            tally: Tally::default(),
            id,
        };
        let (rules, tally) = self
            .remove(&quota.id)
            .map(|old| (old.rules, old.tally))
            .unzip();
        let same_scope = |old: &Rules| old.pods == quota.rules.pods && old.gpus == quota.rules.gpus;
        match tally.filter(|_| rules.as_ref().is_some_and(same_scope)) {
            Some(tally) => quota.tally = tally,
            None => {
                self.revision += 1;
                fleet.follow(&quota.rules.gpus);
                for site in &fleet.sites {
                    site.bookings
                        .iter()
                        .for_each(|it| quota.charge(site, it, Sign::Plus));
                }
            }
        }
        let changed = rules.filter(|old| *old != quota.rules);
        let near = self
            .by_namespace
            .entry(quota.id.namespace.clone())
            .or_default();
        near.insert(
            near.partition_point(|other| other.id.name < quota.id.name),
            quota,
        );
        changed
    }

    fn remove(&mut self, id: &ObjectRef) -> Option<Quota> {
        let near = self.by_namespace.get_mut(&id.namespace)?;
        let quota = near.remove(near.iter().position(|quota| quota.id == *id)?);
        if near.is_empty() {
            self.by_namespace.remove(&id.namespace);
        }
        Some(quota)
    }
}
