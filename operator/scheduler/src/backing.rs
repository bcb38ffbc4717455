//! Whether guarantees can all be kept. One that divides another is part of it, and is not added to it.

use std::collections::HashMap;

use tranche_core::{Bytes, selector::CardSelector};

use crate::{
    cache::{
        quota::{Quota, Width},
        store::Cache,
    },
    types::specs::QuotaScope,
};

/// Some memory that a quota's guarantee must come from, and all the guarantees that must.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Backing {
    /// The sum of some cards that include the quota's, or else the guarantee of `team`.
    pub capacity: Bytes,
    /// The sum of the guarantees.
    pub guaranteed: Bytes,
    /// The namespace's team, if its namespaces are guaranteed more than it is.
    pub team: Option<String>,
}

impl Backing {
    /// Whether more is guaranteed than there is.
    pub fn is_oversubscribed(&self) -> bool {
        self.guaranteed > self.capacity
    }
}

/// The guarantees for one set of namespaces.
#[derive(Clone, Copy)]
struct Nested<'a> {
    /// One of the quotas that have this scope.
    quota: &'a Quota,
    /// The largest that is for the whole.
    whole: Bytes,
    /// The sum of those that are for a part.
    parts: Bytes,
}

impl<'a> Nested<'a> {
    fn new(quota: &'a Quota) -> Self {
        Self {
            quota,
            whole: Bytes::ZERO,
            parts: Bytes::ZERO,
        }
    }

    fn total(&self) -> Bytes {
        self.whole.max(self.parts)
    }
}

type ByScope<'a> = HashMap<&'a QuotaScope, Nested<'a>>;

/// What is guaranteed on the cards of one selector.
struct Sums<'a> {
    total: Bytes,
    /// For each scope of several namespaces, the sum of the guarantees of narrower scopes within it.
    within: HashMap<&'a QuotaScope, Bytes>,
}

pub struct Backings<'a> {
    cache: &'a Cache,
    /// One for each selector that has a guarantee.
    sums: HashMap<&'a CardSelector, Sums<'a>>,
}

impl<'a> Backings<'a> {
    pub fn new(cache: &'a Cache) -> Self {
        let by_selector = nest_pods(cache);
        let sums = by_selector.keys().map(|selector| {
            let by_scope = nest_cards(cache, selector, &by_selector);
            (*selector, nest_namespaces(cache, &by_scope))
        });
        Self {
            cache,
            sums: sums.collect(),
        }
    }

    /// The smallest oversubscribed memory that includes the quota's, or else its own cards.
    pub fn of(&self, quota: &Quota) -> Option<Backing> {
        quota.spec.guaranteed?;
        let nodes = self.cache.nodes();
        let on_cards = |selector| Backing {
            capacity: nodes.selection(selector).capacity,
            guaranteed: self.sums[selector].total,
            team: None,
        };
        let own = nodes.selection(&quota.spec.cards);
        let oversubscribed = self.sums.keys().filter_map(|selector| {
            let backing = on_cards(selector);
            (backing.is_oversubscribed() && own.is_subset_of(nodes.selection(selector)))
                .then_some(backing)
        });
        let worst = oversubscribed.chain(self.exceeded_team(quota)).min();
        Some(worst.unwrap_or_else(|| on_cards(&quota.spec.cards)))
    }

    fn exceeded_team(&self, quota: &Quota) -> Option<Backing> {
        let quotas = self.cache.quotas();
        let team = quotas.team_of(quotas.namespace(&quota.key.namespace)?)?;
        team.spec.guaranteed?;
        let backing = Backing {
            capacity: team.guarantee(self.cache.nodes()),
            guaranteed: *self.sums[&team.spec.cards].within.get(&team.spec.scope)?,
            team: Some(team.key.name.clone()),
        };
        (backing.capacity > Bytes::ZERO && backing.is_oversubscribed()).then_some(backing)
    }
}

/// Nests the guarantees for some of a scope's pods in those for all of them.
fn nest_pods(cache: &Cache) -> HashMap<&CardSelector, ByScope<'_>> {
    let mut by_selector = HashMap::<_, ByScope>::new();
    let quotas = cache.quotas().all();
    for quota in quotas.filter(|quota| quota.spec.guaranteed.is_some()) {
        let by_scope = by_selector.entry(&quota.spec.cards).or_default();
        let nested = by_scope
            .entry(&quota.spec.scope)
            .or_insert(Nested::new(quota));
        let amount = quota.guarantee(cache.nodes());
        if quota.spec.pods.selects_all() {
            nested.whole = nested.whole.max(amount);
        } else {
            nested.parts += amount;
        }
    }
    by_selector
}

/// Nests the guarantees on some of a selector's cards in those on all of them.
fn nest_cards<'a>(
    cache: &Cache,
    selector: &CardSelector,
    by_selector: &HashMap<&CardSelector, ByScope<'a>>,
) -> ByScope<'a> {
    let cards = cache.nodes().selection(selector);
    let mut by_scope = ByScope::new();
    for (other, guarantees) in by_selector {
        let theirs = cache.nodes().selection(other);
        // A selector of no cards is a subset of every other, and takes nothing from any.
        let is_within = theirs.capacity > Bytes::ZERO && theirs.is_subset_of(cards);
        if *other != selector && !is_within {
            continue;
        }
        for (scope, inner) in guarantees {
            let nested = by_scope.entry(scope).or_insert(Nested::new(inner.quota));
            if theirs.capacity == cards.capacity {
                nested.whole = nested.whole.max(inner.total());
            } else {
                nested.parts += inner.total();
            }
        }
    }
    by_scope
}

/// Nests each scope's guarantees in those of the narrowest scope that has all of its namespaces.
fn nest_namespaces<'a>(cache: &'a Cache, by_scope: &ByScope<'a>) -> Sums<'a> {
    let order = |nested: &Nested<'a>| (nested.quota.width(), &nested.quota.key.name);
    let mut narrowest_first: Vec<_> = by_scope.values().collect();
    narrowest_first.sort_by_key(|nested| order(nested));
    let mut sums = Sums {
        total: Bytes::ZERO,
        within: HashMap::new(),
    };
    for nested in narrowest_first {
        let namespaces = &nested.quota.namespaces;
        let within = sums.within.get(&nested.quota.spec.scope).copied();
        let total = nested.total().max(within.unwrap_or_default());
        let any = namespaces.iter().next();
        let any = any.and_then(|name| cache.quotas().namespace(name));
        let outer = any
            .into_iter()
            .flat_map(|namespace| cache.quotas().of(namespace))
            .filter(|quota| quota.width() > Width::OwnNamespace)
            .filter_map(|quota| by_scope.get(&quota.spec.scope))
            .filter(|outer| order(outer) > order(nested))
            .filter(|outer| outer.quota.namespaces.is_superset(namespaces))
            .min_by_key(|outer| order(outer));
        match outer {
            Some(outer) => *sums.within.entry(&outer.quota.spec.scope).or_default() += total,
            None => sums.total += total,
        }
    }
    sums
}
