//! Making room by eviction: reclaiming what has been borrowed, and preempting by priority.
//!
//! This decides which pods may be evicted. `victims` picks the least harmful set of them.

use std::collections::BTreeSet;

use tranche_core::{Bytes, fit::Mask};

use crate::{
    cache::{booking::Booking, node_info::NodeIndex, pdbs::Pdb, quota::Quota},
    search::{Search, Spot, Without},
    types::object::{ObjectKey, PodUid, Seconds, Timestamp},
    victims::{self, Cost, Outcome, Victim},
};

/// The priority of `system-cluster-critical`. Such pods are never evicted.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
/// How many nodes with room to make are compared. kube-scheduler samples 100 for its own preemption.
const MAX_NODES: usize = 100;
/// How many sets of victims are evaluated for each card, and for the whole cluster.
const MAX_STEPS_PER_CARD: u32 = 256;
const MAX_STEPS: u32 = 5_000;

/// Why a pod is evicted for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionCause {
    /// It is borrowing what a team within its guarantee needs.
    Reclaimed,
    /// The same, and it must go whatever its disruption budget allows.
    ReclaimedOverBudget,
    /// A pod of higher priority needs its room.
    Preempted,
}

/// Pods to evict, all or none, for a pod that has been nominated for their room.
#[derive(Clone, Debug)]
pub struct Eviction {
    /// The pod that waits.
    pub preemptor: ObjectKey,
    /// Those that are to go.
    pub victims: Vec<(ObjectKey, EvictionCause)>,
}

pub struct Plan {
    pub spot: Spot,
    /// None, if enough pods are leaving anyway.
    pub victims: Vec<(ObjectKey, EvictionCause)>,
    cost: Cost,
}

/// The least harmful way to make room for a pod that fits nowhere.
pub fn plan(search: &Search, nodes: &[NodeIndex], now: Timestamp) -> Option<Plan> {
    let lowest = search.snapshot.cache.indexes().priorities.keys().next();
    let outranks_some = lowest.is_some_and(|lowest| *lowest < search.pod.meta.priority);
    if !search.pod.may_preempt || !(outranks_some || search.may_be_guaranteed()) {
        return None;
    }
    plan_after(search, nodes, &[], now)
}

/// The same, given that the pods in `going` are to be evicted in any case.
///
/// A guarantee is cut into only for another guarantee, and only if no other victims will do.
pub fn plan_after(
    search: &Search,
    nodes: &[NodeIndex],
    going: &[PodUid],
    now: Timestamp,
) -> Option<Plan> {
    plan_with(search, nodes, going, Budgets::Respected, now)
}

/// The same for a pod that has `waited` for so long that its guarantee overrides disruption budgets.
pub fn plan_over_budgets(
    search: &Search,
    nodes: &[NodeIndex],
    waited: Seconds,
    now: Timestamp,
) -> Option<Plan> {
    let is_due = search.guarantees_with_room().any(|headroom| {
        let after = headroom.quota.spec.override_budgets_after;
        after.is_some_and(|after| waited >= after)
    });
    if !(is_due && search.pod.may_preempt) {
        return None;
    }
    plan_with(search, nodes, &[], Budgets::Overridden, now)
}

fn plan_with(
    search: &Search,
    nodes: &[NodeIndex],
    going: &[PodUid],
    budgets: Budgets,
    now: Timestamp,
) -> Option<Plan> {
    let plan_within = |reach| {
        let planner = Planner {
            search,
            going,
            now,
            reach,
            budgets,
            best: None,
            nodes_left: MAX_NODES,
            steps_left: MAX_STEPS,
        };
        planner.run(nodes)
    };
    match plan_within(Reach::Borrowed) {
        None if search.may_be_guaranteed() => plan_within(Reach::MostlyBorrowed),
        plan => plan,
    }
}

/// Whether disruption budgets protect pods that have borrowed. They always protect against priority.
#[derive(Clone, Copy, PartialEq)]
enum Budgets {
    Respected,
    Overridden,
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
struct Candidate<'a> {
    booking: &'a Booking,
    cause: EvictionCause,
    protections: Vec<Protection<'a>>,
    pdb: Option<&'a Pdb>,
}

/// A guarantee that covers a candidate, and not the pod that waits.
struct Protection<'a> {
    quota: &'a Quota,
    /// What the team has booked beyond it.
    borrowed: Bytes,
    /// What the quota counts of the candidate.
    charge: Bytes,
}

/// One search over the nodes.
struct Planner<'a> {
    search: &'a Search<'a>,
    going: &'a [PodUid],
    now: Timestamp,
    reach: Reach,
    budgets: Budgets,
    best: Option<Plan>,
    nodes_left: usize,
    steps_left: u32,
}

impl Planner<'_> {
    fn run(mut self, nodes: &[NodeIndex]) -> Option<Plan> {
        for node in nodes {
            self.try_node(*node);
            let evicts_nobody = self
                .best
                .as_ref()
                .is_some_and(|plan| plan.victims.is_empty());
            if evicts_nobody || self.nodes_left == 0 || self.steps_left == 0 {
                break;
            }
        }
        self.best
    }

    fn try_node(&mut self, index: NodeIndex) {
        let node = &self.search.snapshot.nodes()[index];
        if !node.is_schedulable() {
            return;
        }
        // Lowering a limit evicts nobody.
        let quotas = self.search.quotas.iter();
        let allowed_cards = quotas
            .filter(|headroom| headroom.quota.usage.booked > headroom.limit)
            .fold(Mask::MAX, |cards, headroom| cards & !headroom.masks[index]);
        let mut search = self.search.on_cards(allowed_cards);

        let (leaving, staying): (Vec<_>, Vec<_>) = node
            .bookings()
            .partition(|pod| pod.is_leaving(self.now) || self.going.contains(&pod.meta.key.uid));
        if (!leaving.is_empty() || !self.going.is_empty())
            && let Some(spot) = search.fit_without(index, Without::Everywhere(&leaving))
        {
            self.best = Some(Plan {
                spot,
                victims: Vec::new(),
                cost: Cost::NOTHING,
            });
            return;
        }

        // First by the pod's guarantees, from the widest, and then by its priority alone.
        let with_room = search.guarantees_with_room();
        let widths: BTreeSet<_> = with_room.map(|headroom| headroom.quota.width()).collect();
        let mut has_room = false;
        for width in widths.into_iter().rev() {
            search.within_guarantees = Some(width);
            has_room |= self.try_cards(&search, index, &leaving, &staying);
        }
        if self.reach == Reach::Borrowed {
            search.within_guarantees = None;
            has_room |= self.try_cards(&search, index, &leaving, &staying);
        }
        if has_room && self.best.is_some() {
            self.nodes_left -= 1;
        }
    }

    /// Tries each set of a node's cards. Says whether evicting every candidate would make room on any.
    fn try_cards(
        &mut self,
        search: &Search,
        index: NodeIndex,
        leaving: &[&Booking],
        staying: &[&Booking],
    ) -> bool {
        let node = &search.snapshot.nodes()[index];
        let candidates: Vec<_> = staying
            .iter()
            .filter_map(|pod| candidate(search, index, pod, self.reach, self.budgets, self.now))
            .collect();
        if candidates.is_empty() {
            return false;
        }
        let mut try_on = |cards: Mask| {
            let on_cards: Vec<_> = candidates
                .iter()
                .filter(|candidate| node.cards_of(candidate.booking) & cards != 0)
                .collect();
            self.try_victims(search, index, leaving, &on_cards)
        };
        let card_sets = search.card_sets(index);
        let mut has_room = false;
        for cards in &card_sets {
            has_room |= try_on(*cards);
        }
        // Room in a quota can be made on another card than the pod's.
        has_room || (card_sets != [Mask::MAX] && !search.quotas.is_empty() && try_on(Mask::MAX))
    }

    /// Improves the plan with some of these candidates, if it can. Says whether all of them together
    /// have enough room.
    fn try_victims(
        &mut self,
        search: &Search,
        index: NodeIndex,
        leaving: &[&Booking],
        candidates: &[&Candidate],
    ) -> bool {
        let fit_without = |set: &[usize]| {
            let evicted = set.iter().map(|chosen| candidates[*chosen].booking);
            let gone: Vec<_> = leaving.iter().copied().chain(evicted).collect();
            search.fit_without(index, Without::Everywhere(&gone))
        };
        let everyone: Vec<_> = (0..candidates.len()).collect();
        if candidates.is_empty() || fit_without(&everyone).is_none() {
            return false;
        }
        let reach = self.reach;
        let evaluate = |set: &[usize]| {
            if !may_evict_together(set.iter().map(|chosen| candidates[*chosen]), reach) {
                Outcome::Forbidden
            } else if fit_without(set).is_some() {
                Outcome::Enough
            } else {
                Outcome::TooLittle
            }
        };
        let harms: Vec<_> = candidates
            .iter()
            .map(|Candidate { booking, .. }| Victim {
                priority: booking.meta.priority,
                size: booking.requested.total(),
                placed_at: booking.placed_at,
            })
            .collect();
        let to_beat = self.best.as_ref().map(|plan| plan.cost);
        let mut steps = MAX_STEPS_PER_CARD;
        if let Some((set, cost)) = victims::cheapest(&harms, to_beat, &mut steps, evaluate)
            && let Some(spot) = fit_without(&set)
        {
            let chosen = set.iter().map(|chosen| candidates[*chosen]);
            let victims = chosen.map(|victim| (victim.booking.meta.key.clone(), victim.cause));
            self.best = Some(Plan {
                spot,
                victims: victims.collect(),
                cost,
            });
        }
        self.steps_left = self.steps_left.saturating_sub(MAX_STEPS_PER_CARD - steps);
        true
    }
}

/// The terms on which a pod may be evicted for the one of the search, if it may.
fn candidate<'a>(
    search: &Search<'a>,
    index: NodeIndex,
    booking: &'a Booking,
    reach: Reach,
    budgets: Budgets,
    now: Timestamp,
) -> Option<Candidate<'a>> {
    let cache = search.snapshot.cache;
    let node = &cache.nodes()[index];
    let meta = &booking.meta;
    let is_outranked = meta.priority < search.pod.meta.priority;
    let is_reclaiming = search.within_guarantees.is_some();
    if !(is_outranked || is_reclaiming)
        || !booking.is_staying()
        || meta.priority >= CRITICAL_PRIORITY
        || now < booking.eviction_backoff_until
    {
        return None;
    }

    // A pod that has booked nothing has borrowed nothing.
    if booking.requested.is_elastic() && booking.requested.total() == Bytes::ZERO && !is_outranked {
        return None;
    }

    let own_guarantees = || {
        search
            .guarantees()
            .filter(|headroom| headroom.masks[index] != 0)
    };
    let cards = node.cards.iter();
    let least = cards
        .map(|card| search.pod.least_booking(card.capacity))
        .min()?;
    let mut protections = Vec::new();
    let mut shared_guarantees = 0;
    for quota in cache.quotas().covering(meta) {
        let guarantee = quota.guarantee(cache.nodes());
        let charge = quota.charge(node, booking);
        if guarantee == Bytes::ZERO || charge == Bytes::ZERO {
            continue;
        }
        if let Some(shared) = own_guarantees().find(|own| std::ptr::eq(own.quota, quota)) {
            // Within a team, priority decides. Otherwise the team must be short of room.
            if !is_outranked && shared.guarantee_taken() + least <= guarantee {
                return None;
            }
            shared_guarantees += 1;
        } else {
            // Room for which a team's pods are only nominated is not yet its to lose.
            let borrowed = quota.usage.staying() - guarantee;
            if !reach.allows(borrowed, charge, charge) {
                return None;
            }
            protections.push(Protection {
                quota,
                borrowed,
                charge,
            });
        }
    }

    let is_teammate = protections.is_empty() && shared_guarantees == own_guarantees().count();
    let mut cause = if is_reclaiming && !is_teammate {
        EvictionCause::Reclaimed
    } else if is_outranked {
        EvictionCause::Preempted
    } else {
        return None;
    };
    let mut pdbs = cache.pdbs().covering(meta);
    let mut pdb = pdbs.next();
    if budgets == Budgets::Overridden && cause == EvictionCause::Reclaimed && pdb.is_some() {
        cause = EvictionCause::ReclaimedOverBudget;
        pdb = None;
    } else if pdb.is_some_and(|pdb| pdb.allowed == 0) || pdbs.next().is_some() {
        // The API server evicts no pod that has two budgets.
        return None;
    }
    Some(Candidate {
        booking,
        cause,
        protections,
        pdb,
    })
}

/// Whether evicting all of these breaks no budget, and takes no more of any team than is in reach.
fn may_evict_together<'a>(
    set: impl Iterator<Item = &'a Candidate<'a>> + Clone,
    reach: Reach,
) -> bool {
    let protections = || set.clone().flat_map(|victim| &victim.protections);
    let is_in_reach = |protection: &Protection| {
        let charges = protections()
            .filter(|other| std::ptr::eq(other.quota, protection.quota))
            .map(|other| other.charge);
        let largest = charges.clone().max().unwrap_or_default();
        reach.allows(protection.borrowed, charges.sum(), largest)
    };
    let pdbs = || set.clone().filter_map(|victim| victim.pdb);
    let is_within_budget =
        |pdb: &Pdb| pdbs().filter(|other| std::ptr::eq(*other, pdb)).count() <= pdb.allowed;
    protections().all(is_in_reach) && pdbs().all(is_within_budget)
}
