//! The figures for quotas' statuses and for metrics.

use std::collections::HashMap;

use tranche_core::{Bytes, selector::CardSelector};

use crate::{
    cache::{nodes::Nodes, quotas::Quota, store::Cache},
    queue::waiting::Queue,
    types::{
        object::{ObjectKey, Seconds, Timestamp},
        specs::QuotaScope,
    },
};

/// How much the scheduler has in hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    /// How many pods have booked GPU memory, or are nominated for some.
    pub bookings: usize,
    /// How many wait to be placed, for any reason.
    pub waiting_pods: usize,
    /// The longest that one of them has waited for GPU memory.
    pub longest_wait: Seconds,
}

/// Where one quota stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuotaReport {
    /// The quota.
    pub key: ObjectKey,
    /// Its limit as an amount, if it has one.
    pub limit: Option<Bytes>,
    /// Its guarantee as an amount.
    pub guarantee: Bytes,
    /// The sum of its pods' shares.
    pub booked: Bytes,
    /// What its pods hold, as their nodes last reported it.
    pub used: Bytes,
    /// How many of its pods wait to be placed, for any reason.
    pub waiting_pods: usize,
    /// Whether the cards can meet its guarantee, if it has one.
    pub backing: Option<Backing>,
}

/// Some cards that include a quota's, and the guarantees that only they can meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Backing {
    /// The sum of the cards.
    pub capacity: Bytes,
    /// The sum of the guarantees.
    pub guaranteed: Bytes,
}

impl Backing {
    /// Whether more is guaranteed than the cards have.
    pub fn is_oversubscribed(&self) -> bool {
        self.guaranteed > self.capacity
    }
}

pub fn stats(cache: &Cache, queue: &Queue, now: Timestamp) -> Stats {
    let earliest = queue.queued().map(|queued| queued.queued_at).min();
    Stats {
        bookings: cache.indexes().node_of.len(),
        waiting_pods: queue.unschedulable().count(),
        longest_wait: earliest.map_or(0, |queued_at| now - queued_at),
    }
}

pub fn quota_reports(cache: &Cache, queue: &Queue) -> Vec<QuotaReport> {
    let nodes = cache.nodes();
    let mut waiting = HashMap::<&ObjectKey, usize>::new();
    for quota in queue
        .unschedulable()
        .flat_map(|pod| cache.quotas().covering(pod))
    {
        *waiting.entry(&quota.key).or_default() += 1;
    }
    let backings = backings(cache);
    let report = |quota: &Quota| QuotaReport {
        key: quota.key.clone(),
        limit: quota.spec.limit.map(|_| quota.limit(nodes)),
        guarantee: quota.guarantee(nodes),
        booked: quota.usage.booked,
        used: quota.usage.used,
        waiting_pods: waiting.get(&quota.key).copied().unwrap_or(0),
        backing: quota
            .spec
            .guaranteed
            .map(|_| worst_backing(&quota.spec.cards, &backings, nodes)),
    };
    cache.quotas().all().map(report).collect()
}

/// The smallest oversubscribed set of cards that includes the selector's, or else its own.
fn worst_backing(
    selector: &CardSelector,
    backings: &HashMap<&CardSelector, Backing>,
    nodes: &Nodes,
) -> Backing {
    let own = nodes.selection(selector);
    let oversubscribed = backings.iter().filter(|(other, backing)| {
        backing.is_oversubscribed() && own.is_subset_of(nodes.selection(other))
    });
    let worst = oversubscribed.map(|(_, backing)| *backing).min();
    worst.unwrap_or(backings[selector])
}

/// One team's guarantees. Those that divide another are part of it, and are not added to it.
#[derive(Default)]
struct NestedGuarantees {
    /// The largest that is for the whole.
    whole: Bytes,
    /// The sum of those that are for a part.
    parts: Bytes,
}

impl NestedGuarantees {
    fn total(&self) -> Bytes {
        self.whole.max(self.parts)
    }
}

type GuaranteesByTeam<'a> = HashMap<&'a QuotaScope, NestedGuarantees>;

/// One for each selector that has a guarantee.
fn backings(cache: &Cache) -> HashMap<&CardSelector, Backing> {
    let nodes = cache.nodes();
    // First the guarantees for some of a team's pods are nested in those for all of them.
    let mut by_selector = HashMap::<&CardSelector, GuaranteesByTeam>::new();
    for quota in cache
        .quotas()
        .all()
        .filter(|quota| quota.spec.guaranteed.is_some())
    {
        let teams = by_selector.entry(&quota.spec.cards).or_default();
        let team = teams.entry(&quota.spec.scope).or_default();
        let amount = quota.guarantee(nodes);
        if quota.spec.pods.selects_all() {
            team.whole = team.whole.max(amount);
        } else {
            team.parts += amount;
        }
    }
    // Then those on some of a selector's cards are nested in those on all of them.
    let backing = |selector: &CardSelector| {
        let cards = nodes.selection(selector);
        let mut teams = GuaranteesByTeam::new();
        for (other, guarantees) in &by_selector {
            let theirs = nodes.selection(other);
            // A selector of no cards is a subset of every other, and takes nothing from any.
            let is_within = theirs.capacity > Bytes::ZERO && theirs.is_subset_of(cards);
            if *other != selector && !is_within {
                continue;
            }
            for (scope, nested) in guarantees {
                let team = teams.entry(scope).or_default();
                if theirs.capacity == cards.capacity {
                    team.whole = team.whole.max(nested.total());
                } else {
                    team.parts += nested.total();
                }
            }
        }
        Backing {
            capacity: cards.capacity,
            guaranteed: teams.values().map(NestedGuarantees::total).sum(),
        }
    };
    by_selector
        .keys()
        .map(|selector| (*selector, backing(selector)))
        .collect()
}
