//! The first step of a search: a cheap score for each node that may have room.

use tranche_core::{
    Bytes, Policy,
    fit::{self, DeviceRequest, Mask},
};

use super::{
    fleet::Slot,
    grid::{Cell, mib},
    search::{Search, Terms},
};

/// Lower is better: first by what is left on the cards, and then on the node, so that packing keeps
/// whole nodes free too.
pub type Score = (u64, u64);

/// What a pod's largest pool comes to on one kind of card.
struct Demand<'a> {
    /// More than any card has, if the kind will not do.
    size_mib: u32,
    capacity_mib: u32,
    /// The cards of each quota that has no room for it.
    barred: Vec<&'a [Mask]>,
}

impl<'a> Search<'a> {
    pub fn scores<'s>(&'s self, slots: &'s [Slot]) -> impl Iterator<Item = (Slot, Score)> + 's {
        let (claim, grid) = (self.claim, &self.fleet.grid);
        let largest = claim
            .needs
            .iter()
            .max_by_key(|need| need.share.of(Bytes::gib(80)));
        let demands = largest
            .iter()
            .flat_map(|need| (0..grid.kinds.len()).map(|it| self.demand(need, it)));
        let demands: Vec<_> = demands.collect();
        let possible = demands.iter().filter(|it| it.size_mib <= it.capacity_mib);
        let smallest = possible.map(|it| it.size_mib).min();
        let (least, wanted) = (mib(claim.least(Bytes::ZERO)), claim.cards());
        let slices = if self.heed_slices { claim.slices } else { 0 };
        let slots = if smallest.is_some() { slots } else { &[] };
        slots.iter().filter_map(move |&slot| {
            let row = grid.row(slot, slices);
            let deciding = row.get(row.len().checked_sub(wanted)?)?;
            let all_free = grid.free_mib(slot);
            if !self.on_empty_nodes && (deciding.free_mib < smallest? || all_free < least) {
                return None;
            }
            let (mut missing, mut left) = (wanted, 0);
            let cards = self.cards_at(slot);
            for at in 0..row.len() {
                let cell = row[if self.policy == Policy::Pack {
                    at
                } else {
                    row.len() - 1 - at
                }];
                let demand = &demands[usize::from(cell.kind)];
                let free = if self.on_empty_nodes {
                    demand.capacity_mib
                } else {
                    cell.free_mib
                };
                if demand.size_mib <= free
                    && self.may_accept(cell)
                    && fit::has(cards, cell.card.into())
                    && !demand
                        .barred
                        .iter()
                        .any(|masks| fit::has(masks[slot], cell.card.into()))
                {
                    (missing, left) = (missing - 1, left + u64::from(free - demand.size_mib));
                    if missing == 0 {
                        let [left, all_free] =
                            [left, all_free.into()].map(|it| self.policy.rank(Bytes(it)));
                        return Some((slot, (left, all_free)));
                    }
                }
            }
            None
        })
    }

    /// Whether the pod's wishes may allow a card.
    pub fn may_accept(&self, cell: Cell) -> bool {
        self.kinds[usize::from(cell.kind)]
            && (self.uuid_digests.is_empty() || self.uuid_digests.contains(&cell.uuid_digest))
    }

    fn demand(&self, need: &DeviceRequest, kind: usize) -> Demand<'a> {
        let capacity = self.fleet.grid.kinds[kind].1;
        let size = need
            .size_on(capacity)
            .filter(|_| self.kinds[kind])
            .unwrap_or(Bytes::MAX);
        let is_everywhere = |terms: &Terms| terms.quota.rules.gpus.selects_all();
        let bars = |terms: &&Terms| {
            // Where every card counts, all that the pod books does.
            let in_all = if is_everywhere(terms) {
                self.claim.least(Bytes::ZERO).max(size)
            } else {
                size
            };
            in_all > terms.room(Bytes::ZERO) || size > terms.most_of(capacity)
        };
        let barring = self.terms.iter().filter(bars);
        let capacity_mib = mib(capacity);
        if size > capacity || barring.clone().any(is_everywhere) {
            return Demand {
                size_mib: u32::MAX,
                capacity_mib,
                barred: Vec::new(),
            };
        }
        Demand {
            size_mib: mib(size),
            capacity_mib,
            barred: barring.map(|it| it.masks).collect(),
        }
    }
}
