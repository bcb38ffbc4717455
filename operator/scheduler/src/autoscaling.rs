//! What node autoscalers should see. They run the scheduler's own filters, and ask no extender, so to
//! them a node is one heap of slices and there are no quotas.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
};

use tranche_core::{Bytes, Share};
use tranche_runtime::ObjectRef;

use super::{Books, Time, fleet::Slot, search::Search, site::Site, waiting::Gate};

/// The label by which both autoscalers know a kind of node.
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

/// A pod that fits no card, though a node has enough slices free.
#[derive(Debug, PartialEq)]
pub struct Stranded {
    /// The pod.
    pub pod: ObjectRef,
    /// The instance types that it could not use even if they were empty.
    pub useless_types: BTreeSet<String>,
}

impl Books {
    /// Each pod that has only our gate left, and whether its quotas now have room for it.
    ///
    /// Pods that are past the gate count as placed, and the rest go through in order of priority and age.
    pub fn gated(&self, now: Time) -> Vec<(&ObjectRef, bool)> {
        let at_gate = self
            .waiting
            .claims()
            .filter(|(_, gate)| *gate == Gate::Ours);
        let namespaces: HashSet<_> = at_gate.map(|(claim, _)| &claim.who.id.namespace).collect();
        let mut queue: Vec<_> = self
            .waiting
            .claims()
            .filter(|(claim, gate)| {
                namespaces.contains(&claim.who.id.namespace)
                    && matches!(gate, Gate::Open | Gate::Ours)
                    && !self.slots.contains_key(claim.uid())
            })
            .collect();
        queue.sort_by_key(|(claim, gate)| {
            (
                Reverse(claim.who.priority),
                *gate == Gate::Ours,
                claim.created,
                &claim.who.id.name,
            )
        });

        let slots: Vec<_> = (0..self.fleet.sites.len()).collect();
        let (mut promised, mut stalled, mut verdicts) = (
            HashMap::<&ObjectRef, Bytes>::new(),
            HashSet::new(),
            Vec::new(),
        );
        for (claim, gate) in queue {
            let quotas: Vec<_> = self
                .quotas
                .covering(&claim.who)
                .map(|quota| &quota.id)
                .collect();
            let size = claim.least_in(&self.fleet);
            if gate == Gate::Ours {
                if stalled.contains(&quotas) {
                    verdicts.push((&claim.who.id, false));
                    continue;
                }
                let mut search = self.search(claim);
                for terms in &mut search.terms {
                    terms.taken += promised.get(&terms.quota.id).copied().unwrap_or_default();
                }
                let passes =
                    has_quota(&search, &slots, size) || self.plan(&search, &slots, now).is_some();
                verdicts.push((&claim.who.id, passes));
                if !passes {
                    // One that its quotas could never take holds up nobody.
                    search
                        .terms
                        .iter_mut()
                        .for_each(|terms| terms.taken = Bytes::ZERO);
                    if !has_quota(&search, &slots, size) {
                        continue;
                    }
                    stalled.insert(quotas.clone());
                }
            }
            quotas
                .into_iter()
                .for_each(|quota| *promised.entry(quota).or_default() += size);
        }
        verdicts
    }

    /// Up to `most` of the pods that an autoscaler would wrongly think to fit. It sees the others for
    /// what they are.
    pub fn stranded(&self, most: usize) -> Vec<Stranded> {
        let sites = &self.fleet.sites;
        let mut free: Vec<_> = sites.iter().map(Site::free_slices).collect();
        let mut roomiest = free.iter().copied().max().unwrap_or(0);
        let mut found = Vec::new();
        for (claim, slots) in self.refused_in_order() {
            if found.len() == most {
                break;
            }
            if claim.slices > roomiest
                || self
                    .holds
                    .get(claim.uid())
                    .is_some_and(|rank| rank.has_evicted())
            {
                continue;
            }
            let slots = slots();
            let Some(slot) = slots.iter().find(|slot| free[**slot] >= claim.slices) else {
                continue;
            };
            free[*slot] -= claim.slices;
            roomiest = free.iter().copied().max().unwrap_or(0);
            let mut search = self.search(claim);
            // The pod's own hold is no reason for it to wait.
            let own = self
                .slots
                .get(claim.uid())
                .and_then(|at| Some((&sites[*at], sites[*at].booking(claim.uid())?)));
            for terms in &mut search.terms {
                terms.taken -= own.map_or(Bytes::ZERO, |(site, hold)| terms.quota.part(site, hold));
            }
            if search.over_quota(&slots).is_none() {
                (search.on_empty_nodes, search.heed_slices) = (true, false);
                found.push(Stranded {
                    pod: claim.who.id.clone(),
                    useless_types: useless_types(&search),
                });
            }
        }
        found
    }
}

/// Whether the pod's quotas would let it run, if there were room on the cards.
fn has_quota(search: &Search, slots: &[Slot], size: Bytes) -> bool {
    let mut search = Search {
        on_empty_nodes: true,
        heed_slices: false,
        ..search.clone()
    };
    if search.all(slots).next().is_some() {
        return true;
    }
    // With no card that could take it, it needs a new node, which would also raise a fraction.
    let terms = std::mem::take(&mut search.terms);
    search.all(slots).next().is_none()
        && terms
            .iter()
            .filter(|it| it.quota.rules.gpus.selects_all())
            .all(|it| {
                let grows = matches!(it.quota.rules.limit, Some(Share::Fraction(1..)));
                it.taken + size <= it.limit || (grows && it.taken == Bytes::ZERO)
            })
}

/// One node of each type is tried.
fn useless_types(on_empty_nodes: &Search) -> BTreeSet<String> {
    let open = on_empty_nodes
        .fleet
        .sites
        .iter()
        .enumerate()
        .filter(|(_, site)| site.is_open());
    let types: HashMap<_, _> = open
        .filter_map(|(slot, site)| Some((site.labels.as_ref()?.get(INSTANCE_TYPE)?, slot)))
        .collect();
    let useless = types
        .into_iter()
        .filter(|(_, slot)| on_empty_nodes.fit(*slot).is_none());
    useless.map(|(kind, _)| kind.clone()).collect()
}
