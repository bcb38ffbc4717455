//! Why a pod does not fit, in the words that reach its events.

use tranche_core::fit;

use super::{Books, Claim, UNBOUNDED};

impl Books {
    /// One reason for all of `nodes`: the scheduler lists each distinct reason that it is given.
    pub(super) fn explain(&self, claim: &Claim, nodes: &[String]) -> String {
        let asked = claim.describe();
        let but_for_quota = nodes.iter().filter_map(|node| self.fit(claim, node, UNBOUNDED));
        if let Some(needed) = but_for_quota.map(|fit| fit.booked).min()
            && let Some(quota) = self.quotas.tightest(&claim.pod.namespace, self.fleet.capacity())
        {
            let (name, limit, booked) = (quota.name, quota.limit, quota.booked);
            return format!(
                "the pod needs {needed} of GPU memory and quota {name} has {} left ({booked} of {limit} booked)",
                limit - booked
            );
        }
        let open = || {
            nodes.iter().filter_map(|node| {
                Some((node, self.fleet.site(node).filter(|site| site.is_open())?))
            })
        };
        if let Some((node, site)) =
            open().find(|(_, site)| fit::tightest(&site.cards(), &claim.needs, UNBOUNDED).is_some())
        {
            return format!(
                "the pod needs {} slices and {node} has {} free",
                claim.slices,
                site.free_slices()
            );
        }
        let cards = open().flat_map(|(node, site)| {
            site.cards().into_iter().map(move |card| (card.free, card.capacity, node))
        });
        match cards.max() {
            Some((free, capacity, node)) => format!(
                "the pod needs {asked} of GPU memory and the most free on one card is {free} (of {capacity}, on {node})"
            ),
            None => format!(
                "the pod needs {asked} of GPU memory and no card is on offer (see kubectl get gpunodes)"
            ),
        }
    }
}
