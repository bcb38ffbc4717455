//! Making room by eviction: reclaiming what has been borrowed, and preempting by priority.

use tranche_api::names::events;
use tranche_core::{
    Bytes,
    fit::{Fit, Mask},
    victims::{self, Candidate, Cost, Outcome},
};
use tranche_runtime::ObjectRef;

use super::{
    Books, Time,
    booking::{Booking, Kind},
    budgets::Budget,
    fleet::Slot,
    quotas::Quota,
    search::{Search, Without},
};

/// The priority of `system-cluster-critical`. Such pods are never evicted.
const CRITICAL: i32 = 2_000_000_000;
/// How many nodes with room to make are compared. The scheduler samples 100 for its own preemption.
const NODES: usize = 100;
/// How many sets of victims are judged for each card, and for the whole fleet.
const CARD_STEPS: u32 = 256;
const FLEET_STEPS: u32 = 5_000;
/// How long a pod that could not be evicted is left alone.
const SHELTER: Time = 30;

/// Why a pod is evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It is borrowing what a team within its guarantee needs.
    Reclaimed,
    /// A pod of higher priority needs its room.
    Preempted,
    /// Its node's driver is to be replaced.
    DriverUpgrade,
}

impl Cause {
    /// Each of them.
    pub const ALL: [Self; 3] = [Self::Reclaimed, Self::Preempted, Self::DriverUpgrade];

    /// The reason of the pod's event.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Reclaimed => events::RECLAIMED,
            Self::Preempted => events::PREEMPTED,
            Self::DriverUpgrade => events::DRIVER_UPGRADE,
        }
    }
}

/// Pods to evict, all or none, for a pod whose room is being held.
#[derive(Clone, Debug)]
pub struct Eviction {
    /// The pod that waits.
    pub claimant: ObjectRef,
    /// Those that are to go.
    pub victims: Vec<(ObjectRef, Cause)>,
}

pub(super) struct Plan {
    pub slot: Slot,
    pub fit: Fit,
    /// None, if enough pods are leaving anyway.
    pub victims: Vec<(ObjectRef, Cause)>,
    cost: Cost,
}

/// How far into another team's bookings a plan may go.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// The team keeps all of its guarantee.
    Borrowed,
    /// It may also lose one pod that is over half borrowed. Otherwise a small guarantee would shield a
    /// pod of any size.
    MostlyBorrowed,
}

impl Reach {
    /// Whether a team that borrows this much may lose pods of this sum, given the largest of them.
    fn allows(self, borrowed: Bytes, sum: Bytes, largest: Bytes) -> bool {
        sum <= borrowed || (self == Self::MostlyBorrowed && (sum - borrowed).times(2) < largest)
    }
}

/// A pod that may be evicted, and what bounds that.
struct Prospect<'a> {
    booking: &'a Booking,
    cause: Cause,
    /// Each guarantee that protects it, how much is booked beyond that, and this pod's part.
    guarantees: Vec<(&'a Quota, Bytes, Bytes)>,
    budget: Option<&'a Budget>,
}

/// The state of a search over nodes.
struct Progress {
    reach: Reach,
    best: Option<Plan>,
    nodes: usize,
    steps: u32,
}

impl Books {
    /// The least harmful way to make room for a pod that fits nowhere.
    pub(super) fn plan(&self, search: &Search, slots: &[Slot], now: Time) -> Option<Plan> {
        let lowest = self.priorities.keys().next();
        let outranks = lowest.is_some_and(|lowest| *lowest < search.claim.who.priority);
        if !search.claim.may_evict || !(outranks || search.may_be_guaranteed()) {
            return None;
        }
        self.plan_among(search, slots, &[], now)
    }

    /// The same on one node, from which these pods are to go in any case.
    pub(super) fn plan_after(
        &self,
        search: &Search,
        slot: Slot,
        going: &[String],
        now: Time,
    ) -> Option<Plan> {
        self.plan_among(search, &[slot], going, now)
    }

    /// A guarantee is cut into only for another guarantee, and only if no other victims will do.
    fn plan_among(
        &self,
        search: &Search,
        slots: &[Slot],
        going: &[String],
        now: Time,
    ) -> Option<Plan> {
        let plan_within = |reach| {
            let mut progress = Progress {
                reach,
                best: None,
                nodes: NODES,
                steps: FLEET_STEPS,
            };
            for slot in slots {
                self.plan_on(search, *slot, going, now, &mut progress);
                let is_free = progress
                    .best
                    .as_ref()
                    .is_some_and(|plan| plan.victims.is_empty());
                if is_free || progress.nodes == 0 || progress.steps == 0 {
                    break;
                }
            }
            progress.best
        };
        match plan_within(Reach::Borrowed) {
            None if search.may_be_guaranteed() => plan_within(Reach::MostlyBorrowed),
            plan => plan,
        }
    }

    /// Counts the victims as leaving from now on, so that no other plan counts on them or evicts more.
    pub(super) fn condemn(&mut self, victims: &[(ObjectRef, Cause)], now: Time) {
        for (victim, _) in victims {
            if let Some(who) = self.edit(&victim.uid, |booking| booking.leaves_by = Some(now)) {
                self.budgets.spend(&who);
            }
        }
    }

    /// Takes back an eviction from `victims[first]` on, and gives up the room that was held.
    /// `refused` is the one that the API server would not evict.
    pub fn eviction_failed(
        &mut self,
        eviction: &Eviction,
        first: usize,
        refused: usize,
        now: Time,
    ) {
        for (at, (victim, _)) in eviction.victims.iter().enumerate().skip(first) {
            let reprieve = |booking: &mut Booking| {
                booking.leaves_by = None;
                booking.sheltered_until = if at == refused { now + SHELTER } else { 0 };
            };
            if let Some(who) = self.edit(&victim.uid, reprieve) {
                self.budgets.refund(&who);
            }
        }
        self.lift_hold(&eviction.claimant.uid);
        self.releases += 1;
    }

    fn plan_on(
        &self,
        search: &Search,
        slot: Slot,
        going: &[String],
        now: Time,
        progress: &mut Progress,
    ) {
        let site = &self.fleet.sites[slot];
        if !site.is_open() {
            return;
        }
        // Lowering a limit evicts nobody.
        let over = search
            .terms
            .iter()
            .filter(|terms| terms.quota.tally.booked > terms.limit);
        let cards = over.fold(Mask::MAX, |cards, terms| cards & !terms.masks[slot]);
        let goes = |pod: &&Booking| pod.is_leaving(now) || going.contains(&pod.who.id.uid);
        let leaving: Vec<_> = site.bookings.iter().filter(goes).collect();
        if !leaving.is_empty() || !going.is_empty() {
            let without = Without {
                pods: &leaving,
                in_quotas: true,
            };
            if let Some(fit) = (Search {
                cards,
                ..search.clone()
            })
            .fit_without(slot, without)
            {
                progress.best = Some(Plan {
                    slot,
                    fit,
                    victims: Vec::new(),
                    cost: Cost::NOTHING,
                });
                return;
            }
        }
        let (reach, mut has_room) = (progress.reach, false);
        for guaranteed in [true, false] {
            let applies = if guaranteed {
                search.may_be_guaranteed()
            } else {
                reach == Reach::Borrowed
            };
            if !applies {
                continue;
            }
            let staying = site.bookings.iter().filter(|pod| !goes(pod));
            let all: Vec<_> = staying
                .filter_map(|pod| self.prospect(search, guaranteed, reach, slot, pod, now))
                .collect();
            if all.is_empty() {
                continue;
            }
            let search = Search {
                cards,
                guaranteed,
                ..search.clone()
            };
            let mut try_on = |set: Mask| {
                let there = all.iter().filter(|it| site.cards_of(it.booking) & set != 0);
                choose(
                    &search,
                    slot,
                    &leaving,
                    &there.collect::<Vec<_>>(),
                    progress,
                )
            };
            let sets = search.card_sets(slot);
            // Room in a quota can be made on another card than the pod's.
            has_room |= sets.iter().filter(|set| try_on(**set)).count() > 0
                || (sets != [Mask::MAX] && !search.terms.is_empty() && try_on(Mask::MAX));
        }
        progress.nodes -= usize::from(has_room && progress.best.is_some());
    }

    /// `guaranteed` says whether the claimant is to end up within its guarantees.
    fn prospect<'a>(
        &'a self,
        search: &Search,
        guaranteed: bool,
        reach: Reach,
        slot: Slot,
        booking: &'a Booking,
        now: Time,
    ) -> Option<Prospect<'a>> {
        let (site, who) = (&self.fleet.sites[slot], &booking.who);
        let outranked = who.priority < search.claim.who.priority;
        let settled = booking.kind == Kind::Bound && booking.leaves_by.is_none();
        if !(outranked || guaranteed)
            || !settled
            || who.priority >= CRITICAL
            || now < booking.sheltered_until
        {
            return None;
        }
        let ours = || {
            search
                .terms
                .iter()
                .filter(|it| it.guarantee > Bytes::ZERO && it.masks[slot] != 0)
        };
        let least = site
            .rooms
            .iter()
            .map(|room| search.claim.least(room.capacity))
            .min()?;
        let (mut guarantees, mut shared) = (Vec::new(), 0);
        for quota in self.quotas.covering(who) {
            let (guarantee, part) = (quota.guarantee(&self.fleet), quota.part(site, booking));
            if guarantee == Bytes::ZERO || part == Bytes::ZERO {
                continue;
            }
            if ours().any(|terms| std::ptr::eq(terms.quota, quota)) {
                // Within a team, priority decides. Otherwise the team must be short of room.
                shared += 1;
                (outranked || quota.tally.standing() + least > guarantee).then_some(())?;
            } else {
                // Room that is only held for a team is not yet its to lose.
                let borrowed = quota.tally.standing() - quota.tally.held - guarantee;
                reach.allows(borrowed, part, part).then_some(())?;
                guarantees.push((quota, borrowed, part));
            }
        }
        let is_teammate = guarantees.is_empty() && shared == ours().count();
        let cause = if guaranteed && !is_teammate {
            Cause::Reclaimed
        } else {
            Cause::Preempted
        };
        let mut budgets = self.budgets.covering(who);
        let budget = budgets.next();
        // The API server evicts no pod that has two budgets.
        let is_free = budget.is_none_or(|budget| budget.allowed > 0) && budgets.next().is_none();
        (is_free && (outranked || cause == Cause::Reclaimed)).then_some(Prospect {
            booking,
            cause,
            guarantees,
            budget,
        })
    }
}

/// Improves the plan with victims from among `prospects`, if it can. Says whether all of them together
/// have enough room.
fn choose(
    search: &Search,
    slot: Slot,
    leaving: &[&Booking],
    prospects: &[&Prospect],
    progress: &mut Progress,
) -> bool {
    let fit = |set: &[usize]| {
        let victims = set.iter().map(|at| prospects[*at].booking);
        let pods: Vec<_> = leaving.iter().copied().chain(victims).collect();
        search.fit_without(
            slot,
            Without {
                pods: &pods,
                in_quotas: true,
            },
        )
    };
    if prospects.is_empty() || fit(&(0..prospects.len()).collect::<Vec<_>>()).is_none() {
        return false;
    }
    let reach = progress.reach;
    let judge = |set: &[usize]| match is_allowed(set.iter().map(|at| prospects[*at]), reach) {
        false => Outcome::Forbidden,
        true if fit(set).is_some() => Outcome::Enough,
        true => Outcome::TooLittle,
    };
    let candidate = |it: &&Prospect| Candidate {
        priority: it.booking.who.priority,
        size: it.booking.load.total(),
        since: it.booking.since,
    };
    let candidates: Vec<_> = prospects.iter().map(candidate).collect();
    let (to_beat, mut steps) = (progress.best.as_ref().map(|plan| plan.cost), CARD_STEPS);
    if let Some((set, cost)) = victims::cheapest(&candidates, to_beat, &mut steps, judge)
        && let Some(fit) = fit(&set)
    {
        let victims = set
            .iter()
            .map(|at| (prospects[*at].booking.who.id.clone(), prospects[*at].cause));
        progress.best = Some(Plan {
            slot,
            fit,
            victims: victims.collect(),
            cost,
        });
    }
    progress.steps = progress.steps.saturating_sub(CARD_STEPS - steps);
    true
}

/// Whether evicting all of these breaks no budget and takes no more of any team than is in reach.
fn is_allowed<'a>(set: impl Iterator<Item = &'a Prospect<'a>> + Clone, reach: Reach) -> bool {
    let guarantees = || set.clone().flat_map(|victim| &victim.guarantees);
    let budgets = || set.clone().filter_map(|victim| victim.budget);
    guarantees().all(|(quota, borrowed, _)| {
        let parts = guarantees().filter(|other| std::ptr::eq(other.0, *quota));
        let parts = parts.map(|(_, _, part)| *part);
        reach.allows(
            *borrowed,
            parts.clone().sum(),
            parts.max().unwrap_or_default(),
        )
    }) && budgets().all(|budget| {
        budgets()
            .filter(|other| std::ptr::eq(*other, budget))
            .count()
            <= budget.allowed
    })
}
