//! Keeping room for a waiting pod: while pods are evicted for it, or while later pods starve it.

use std::{cmp::Reverse, sync::Arc};

use tranche_core::{
    Bytes,
    fit::{Fit, Mask},
};

use super::{
    Books, Time,
    booking::{Booking, Kind, Load},
    claim::Claim,
    evict::Plan,
    fleet::Slot,
    search::{Search, Without},
};

/// How long a pod waits before later ones must leave room for it.
pub const STARVATION: Time = 10;
/// The most pods for which room is held against starvation at once.
const MOST: usize = 256;
/// How many nodes are compared for such a hold.
const NODES: usize = 64;

/// What a hold yields to: a guarantee, then priority, then evictions made, then age.
///
/// Holds against starvation never tie. Two that did would each keep the other's pod from starting.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    guaranteed: bool,
    priority: i32,
    turn: Turn,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    /// When the pod was created, and within that second, its ticket.
    InLine(Reverse<(Time, u64)>),
    /// Those that have evicted are all equal, so that none takes what another has made.
    Evicted,
}

impl Rank {
    pub fn has_evicted(self) -> bool {
        self.turn == Turn::Evicted
    }

    /// That of a pod for which others are leaving.
    pub fn after_evicting(search: &Search) -> Self {
        let (guaranteed, priority) = (search.may_be_guaranteed(), search.claim.who.priority);
        Self {
            guaranteed,
            priority,
            turn: Turn::Evicted,
        }
    }
}

/// A hold that has been taken out of the books.
#[derive(Clone)]
pub struct Hold {
    pub slot: Slot,
    booking: Booking,
    rank: Rank,
}

impl Hold {
    pub fn is_for_eviction(&self) -> bool {
        self.rank.has_evicted()
    }
}

pub enum Verdict {
    Fits(Slot, Fit),
    /// The plan has victims.
    Evict(Plan),
    Hold(Hold),
    Wait,
}

impl Books {
    /// What can be done for a pod on these nodes. `had` is the hold that it had, now lifted.
    pub(super) fn decide(
        &mut self,
        claim: &Claim,
        slots: &[Slot],
        had: Option<&Hold>,
        now: Time,
    ) -> Verdict {
        if let Some((slot, fit)) = self.search(claim).best(slots) {
            return Verdict::Fits(slot, fit);
        }
        if let Some(hold) = had.filter(|hold| hold.is_for_eviction() && slots.contains(&hold.slot))
            && let Some(fit) = self.fit_in_hold(claim, hold)
        {
            return Verdict::Fits(hold.slot, fit);
        }
        // Taken before any hold is lifted, since that is how the pod will be weighed against others.
        let rank = self.rank_in_line(&self.search(claim));
        // The node on which it already waits comes first, so that it is not moved without need.
        let first = had
            .map(|hold| hold.slot)
            .filter(|slot| slots.contains(slot));
        let ordered: Vec<_> = first
            .into_iter()
            .chain(slots.iter().copied().filter(|it| Some(*it) != first))
            .collect();
        self.without_lesser_holds(claim, had, |books, lifted| {
            let search = books.search(claim);
            if let Some((slot, fit)) = lifted.then(|| search.best(slots)).flatten() {
                return Verdict::Fits(slot, fit);
            }
            match books.plan(&search, &ordered, now) {
                Some(plan) if plan.victims.is_empty() => {
                    let evicted =
                        had.is_some_and(Hold::is_for_eviction) || search.may_be_guaranteed();
                    let rank = if evicted {
                        Rank::after_evicting(&search)
                    } else {
                        rank
                    };
                    Verdict::Hold(books.hold(claim, plan.slot, &plan.fit, Kind::Held, rank, now))
                }
                Some(plan) => Verdict::Evict(plan),
                None => {
                    let had = had.filter(|hold| Some(hold.slot) == first);
                    books
                        .relief(search, &ordered, had, rank, now)
                        .map_or(Verdict::Wait, Verdict::Hold)
                }
            }
        })
    }

    /// The pod's place on the cards that are held for it. Its equals have made their plans around that
    /// hold, so the pod need not wait until their victims have left too.
    fn fit_in_hold(&mut self, claim: &Claim, hold: &Hold) -> Option<Fit> {
        let cards = self.fleet.sites[hold.slot].cards_of(&hold.booking);
        let fit = |books: &Self, _| {
            Search {
                cards,
                ..books.search(claim)
            }
            .fit(hold.slot)
        };
        self.without_holds(|theirs| theirs <= hold.rank, fit)
    }

    pub(super) fn rank_in_line(&self, search: &Search) -> Rank {
        let turn = Turn::InLine(Reverse(self.waiting.place_in_line(search.claim)));
        Rank {
            turn,
            ..Rank::after_evicting(search)
        }
    }

    /// The pod's rank, given the hold that it had.
    pub(super) fn rank(&self, claim: &Claim, had: Option<&Hold>) -> Rank {
        let search = self.search(claim);
        match had {
            Some(hold) if hold.is_for_eviction() => Rank::after_evicting(&search),
            _ => self.rank_in_line(&search),
        }
    }

    /// Runs `look` with the holds that the pod outranks out of the books, and tells it if there are any.
    pub(super) fn without_lesser_holds<T>(
        &mut self,
        claim: &Claim,
        had: Option<&Hold>,
        look: impl FnOnce(&Self, bool) -> T,
    ) -> T {
        let rank = self.rank(claim, had);
        self.without_holds(|theirs| theirs < rank, look)
    }

    pub(super) fn without_holds<T>(
        &mut self,
        which: impl Fn(Rank) -> bool,
        look: impl FnOnce(&Self, bool) -> T,
    ) -> T {
        let uids = self
            .holds
            .iter()
            .filter(|(_, rank)| which(**rank))
            .map(|(uid, _)| uid.clone());
        let uids: Vec<_> = uids.collect();
        let lifted: Vec<_> = uids.iter().filter_map(|uid| self.lift_hold(uid)).collect();
        let seen = look(self, !lifted.is_empty());
        lifted.into_iter().for_each(|hold| self.lay_hold(hold));
        seen
    }

    pub(super) fn hold(
        &self,
        claim: &Claim,
        slot: Slot,
        fit: &Fit,
        kind: Kind,
        rank: Rank,
        now: Time,
    ) -> Hold {
        // With slices, a hold that overlaps the pods of one card would keep others off the next.
        let load = Load {
            slices: 0,
            ..claim.load(&claim.placement(&self.fleet.sites[slot], fit))
        };
        let booking = Booking::new(Arc::clone(&claim.who), load, kind, now);
        Hold {
            slot,
            booking,
            rank,
        }
    }

    pub(super) fn lift_hold(&mut self, uid: &str) -> Option<Hold> {
        let rank = self.holds.remove(uid)?;
        self.take(uid).map(|(slot, booking)| Hold {
            slot,
            booking,
            rank,
        })
    }

    pub(super) fn lay_hold(&mut self, hold: Hold) {
        self.holds
            .insert(hold.booking.who.id.uid.clone(), hold.rank);
        self.put(hold.slot, hold.booking);
    }

    /// Lays a pod's new hold, if it has one, in place of one that has been lifted.
    pub(super) fn replace_hold(&mut self, had: Option<Hold>, new: Option<Hold>) {
        let room = |hold: &Hold| {
            (
                hold.slot,
                hold.rank,
                hold.booking.kind,
                hold.booking.load.clone(),
            )
        };
        let freed = had.filter(|had| new.as_ref().map(room) != Some(room(had)));
        new.into_iter().for_each(|hold| self.lay_hold(hold));
        if let Some(freed) = freed {
            self.releases += 1;
            self.fleet.tidy(freed.slot);
        }
    }

    /// A hold for a pod that would fit but for those that have overtaken it.
    ///
    /// They are the pods placed in the last three quarters of its wait. Short ones drain away under
    /// the hold. One that stays drops out of that span in time, and the hold then ends or moves,
    /// rather than keep a card idle for ever.
    fn relief(
        &self,
        mut search: Search,
        slots: &[Slot],
        had: Option<&Hold>,
        rank: Rank,
        now: Time,
    ) -> Option<Hold> {
        let since = self.waiting.since(search.claim.uid())?;
        let waited = now - since;
        if waited < STARVATION || (had.is_none() && self.holds.len() >= MOST) {
            return None;
        }
        let after = since + waited / 4;
        let mut relieved = false;
        for terms in &mut search.terms {
            let passed = terms.quota.tally.placed_after(after);
            terms.taken -= passed;
            relieved |= passed > Bytes::ZERO;
        }
        if let Some((slot, fit)) = relieved.then(|| search.best(slots)).flatten() {
            return Some(self.hold(search.claim, slot, &fit, Kind::HeldInQuota, rank, now));
        }
        let nearest = |search: &mut Search, slot: Slot, sets: &dyn Fn(&Search) -> Vec<Mask>| {
            let site = &self.fleet.sites[slot];
            let overtook = |pod: &&Booking| pod.since > after && !pod.is_held();
            let pods: Vec<_> = site.bookings.iter().filter(overtook).collect();
            let sets = if pods.is_empty() {
                Vec::new()
            } else {
                sets(search)
            };
            let fits = sets.into_iter().filter_map(|cards| {
                search.cards = cards;
                let fit = search.fit_without(
                    slot,
                    Without {
                        pods: &pods,
                        in_quotas: false,
                    },
                )?;
                let missing = fit
                    .pools
                    .iter()
                    .flatten()
                    .map(|(card, size)| *size - site.rooms[*card].free());
                Some((missing.sum::<Bytes>(), slot, fit))
            });
            fits.min_by_key(|(missing, ..)| *missing)
        };
        let kept = had.and_then(|hold| {
            let cards = self.fleet.sites[hold.slot].cards_of(&hold.booking);
            nearest(&mut search, hold.slot, &|_| vec![cards])
        });
        let (_, slot, fit) = kept.or_else(|| {
            let each = slots
                .iter()
                .filter_map(|slot| nearest(&mut search, *slot, &|it| it.card_sets(*slot)));
            each.take(NODES).min_by_key(|(missing, ..)| *missing)
        })?;
        Some(self.hold(search.claim, slot, &fit, Kind::Held, rank, now))
    }
}
