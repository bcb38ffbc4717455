//! From the scheduler's question to the bind.

use std::{sync::Arc, time::Instant};

use tranche_api::placement::Placement;
use tranche_core::fit::{Fit, Mask};

use super::{
    Books, Time,
    booking::{Booking, Kind},
    claim::Claim,
    evict::Eviction,
    fleet::Slot,
    holds::{Rank, Verdict},
    search::Search,
};

/// How long room is kept between the scheduler's question and its bind. A later bind chooses again.
const RESERVATION: Time = 5;

/// How far a pod has got on its way to a node.
pub(super) enum Stage {
    Reserved {
        until: Time,
        claim: Arc<Claim>,
    },
    /// The API server has been asked, and its answer is not known.
    Binding,
    /// The API server agreed, but the watch has yet to show it.
    Accepted {
        at: Instant,
    },
}

/// Why a pod must wait.
#[derive(Debug)]
pub struct Refusal {
    /// In the words that reach its events.
    pub why: String,
    /// What must now be done to make room for it.
    pub eviction: Option<Eviction>,
}

impl From<String> for Refusal {
    fn from(why: String) -> Self {
        Self {
            why,
            eviction: None,
        }
    }
}

impl Books {
    /// The best of these nodes for a pod, and with `all`, the others on which it fits. The best is
    /// kept for it, so that the pods of a burst do not all choose the same gap.
    pub fn reserve(
        &mut self,
        claim: &Arc<Claim>,
        nodes: &[impl AsRef<str>],
        all: bool,
        now: Time,
    ) -> Result<Vec<String>, Refusal> {
        let reserved = self.take_reservation(claim)?;
        self.waiting.asked_about(claim.uid());
        let slots = self.fleet.slots_of(nodes);
        let had = self.lift_hold(claim.uid());
        let verdict = self.decide(claim, &slots, had.as_ref(), now);
        self.releases += u64::from(reserved.is_some());
        let (mut eviction, mut is_settled) = (None, true);
        let hold = match verdict {
            Verdict::Fits(slot, fit) => {
                let (best, fit) = self.preferred(claim, &slots, (slot, fit), now);
                let mut chosen = vec![best];
                if all {
                    let search = self.search(claim);
                    chosen.extend(
                        search
                            .all(&slots)
                            .map(|it| it.0)
                            .filter(|slot| *slot != best),
                    );
                }
                let stage = Stage::Reserved {
                    until: now + RESERVATION,
                    claim: claim.clone(),
                };
                self.book(claim, best, &fit, stage, now);
                self.replace_hold(had, None);
                return Ok(chosen
                    .iter()
                    .map(|slot| self.fleet.sites[*slot].name.clone())
                    .collect());
            }
            Verdict::Evict(plan) if self.waiting.is_unbound(claim.uid()) => {
                let rank = Rank::after_evicting(&self.search(claim));
                let hold = self.hold(claim, plan.slot, &plan.fit, Kind::Held, rank, now);
                self.condemn(&plan.victims, now);
                eviction = Some(Eviction {
                    claimant: claim.who.id.clone(),
                    victims: plan.victims,
                });
                Some(hold)
            }
            // The pod may have been deleted already. If not, it is woken once the watch shows it.
            Verdict::Evict(_) => {
                is_settled = false;
                None
            }
            Verdict::Hold(hold) => Some(hold),
            Verdict::Wait => None,
        };
        let reason = self.explain(claim, &slots, hold.as_ref());
        let why = self.waiting.reasons.tell(claim, reason, now);
        self.replace_hold(had, hold);
        self.note_waiter(claim, &slots, is_settled, now);
        Err(Refusal { why, eviction })
    }

    /// The claim for which room has been reserved, if it still is.
    pub fn reserved_claim(&self, uid: &str) -> Option<Arc<Claim>> {
        match self.placing.get(uid)? {
            Stage::Reserved { claim, .. } => Some(claim.clone()),
            _ => None,
        }
    }

    /// Books the pod on a node until [`Self::bind_ended`], or says why it does not fit.
    pub fn begin_bind(
        &mut self,
        claim: &Claim,
        node: &str,
        now: Time,
    ) -> Result<Placement, String> {
        let slot = self.fleet.slot(node);
        let reserved = self.take_reservation(claim)?;
        self.releases += u64::from(reserved.is_some_and(|(there, _)| Some(there) != slot));
        let had = self.lift_hold(claim.uid());
        self.replace_hold(had, None);
        let found = slot.and_then(|slot| {
            let cards = reserved
                .filter(|(there, _)| *there == slot)
                .map(|(_, cards)| cards);
            self.fit_for_bind(claim, slot, cards, now)
        });
        match slot.zip(found) {
            Some((slot, fit)) => Ok(self.book(claim, slot, &fit, Stage::Binding, now)),
            None => {
                self.releases += 1;
                Err(self.explain(claim, slot.as_slice(), None).text)
            }
        }
    }

    /// The cards that were reserved on the node, if any were and they still do, or else the best.
    fn fit_for_bind(
        &mut self,
        claim: &Claim,
        slot: Slot,
        reserved: Option<Mask>,
        now: Time,
    ) -> Option<Fit> {
        if let Some(cards) = reserved {
            let fit = |books: &Self, _| {
                Search {
                    cards,
                    ..books.search(claim)
                }
                .fit(slot)
            };
            // A reservation has been weighed against the holds already.
            if let Some(fit) = fit(self, false).or_else(|| self.without_holds(|_| true, fit)) {
                return Some(fit);
            }
        }
        let fit = |books: &Self, _| books.search(claim).fit(slot);
        let fit = fit(self, false).or_else(|| self.without_lesser_holds(claim, None, fit))?;
        Some(self.preferred(claim, &[slot], (slot, fit), now).1)
    }

    /// Records the API server's answer to a bind.
    pub fn bind_ended(&mut self, uid: &str, bound: bool) {
        match self
            .placing
            .get_mut(uid)
            .filter(|stage| matches!(stage, Stage::Binding))
        {
            Some(stage) if bound => *stage = Stage::Accepted { at: Instant::now() },
            Some(_) => self.release(uid),
            None => {}
        }
    }

    /// For each node and the pods that the scheduler would evict from it for their CPU or memory,
    /// adds those that must also go to free a card. A node on which that cannot be done is dropped.
    pub fn complete_victims(
        &mut self,
        claim: &Claim,
        plans: &mut Vec<(String, Vec<String>)>,
        now: Time,
    ) {
        let had = self.lift_hold(claim.uid());
        self.without_lesser_holds(claim, had.as_ref(), |books, _| {
            let search = books.search(claim);
            plans.retain_mut(|(node, victims)| {
                let slot = books.fleet.slot(node);
                let plan = slot.and_then(|slot| books.plan_after(&search, slot, victims, now));
                plan.map(|plan| victims.extend(plan.victims.into_iter().map(|it| it.0.uid)))
                    .is_some()
            });
        });
        had.into_iter().for_each(|hold| self.lay_hold(hold));
    }

    pub(super) fn release_placing(&mut self, has_ended: impl Fn(&Stage) -> bool) {
        let ended = self.placing.iter().filter(|(_, stage)| has_ended(stage));
        let uids: Vec<_> = ended.map(|(uid, _)| uid.clone()).collect();
        uids.iter().for_each(|uid| self.release(uid));
    }

    fn book(&mut self, claim: &Claim, slot: Slot, fit: &Fit, stage: Stage, now: Time) -> Placement {
        let placement = claim.placement(&self.fleet.sites[slot], fit);
        self.put(
            slot,
            Booking::new(
                claim.who.clone(),
                claim.load(&placement),
                Kind::Placing,
                now,
            ),
        );
        self.placing.insert(claim.uid().into(), stage);
        self.waiting.stop(claim.uid());
        placement
    }

    /// Gives the node and the cards on which the pod had a reservation. A pod that has got further is
    /// refused, and so is one that could not take its placement.
    fn take_reservation(&mut self, claim: &Claim) -> Result<Option<(Slot, Mask)>, String> {
        let uid = claim.uid();
        if let Err(no_room) = claim.annotation_room {
            self.waiting.stop(uid);
            if self.holds.contains_key(uid)
                || matches!(self.placing.get(uid), Some(Stage::Reserved { .. }))
            {
                self.release(uid);
            }
            return Err(no_room.to_string());
        }
        if matches!(self.placing.get(uid), Some(Stage::Reserved { .. })) {
            self.placing.remove(uid);
            let taken = self.take(uid);
            return Ok(
                taken.map(|(slot, booking)| (slot, self.fleet.sites[slot].cards_of(&booking)))
            );
        }
        if self.slots.contains_key(uid) && !self.holds.contains_key(uid) {
            return Err("the pod is already being bound".into());
        }
        Ok(None)
    }
}
