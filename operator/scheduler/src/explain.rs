//! Why a pod does not fit, in the words that reach its events.

use std::collections::BTreeSet;

use tranche_core::{Bytes, Share, fit::Fit};

use super::{
    Books, Claim,
    fleet::Slot,
    grid::Cell,
    holds::Hold,
    reasons::{Lack, Reason},
    search::{Search, Terms},
};

impl Terms<'_> {
    pub fn describe_left(&self) -> String {
        let (name, tally, limit) = (&self.quota.id.name, &self.quota.tally, self.limit);
        let held = match tally.held {
            Bytes::ZERO => String::new(),
            held => format!(", {held} held for waiting pods"),
        };
        format!(
            "quota {name} has {} left ({} of {limit} booked{held})",
            limit - self.taken,
            tally.booked
        )
    }
}

impl Books {
    /// One reason for all of the nodes: the scheduler lists each distinct reason that it is given.
    pub(super) fn explain(&self, claim: &Claim, slots: &[Slot], hold: Option<&Hold>) -> Reason {
        let asked = claim.describe();
        if let Some(hold) = hold.filter(|hold| hold.is_for_eviction()) {
            let node = &self.fleet.sites[hold.slot].name;
            let text = format!(
                "the pod needs {asked}, which is held for it on {node} while other pods leave"
            );
            return Reason {
                lack: Lack::Time,
                text,
            };
        }
        let search = self.search(claim);
        let mut reason = search.over_quota(slots).unwrap_or_else(|| {
            let mut search = search.clone();
            search.terms.clear();
            search.no_room(slots)
        });
        if hold.is_some() {
            reason.text += "; later pods are leaving room for it";
        }
        reason
    }
}

impl Search<'_> {
    /// Blames a quota if the pod would fit without any, or if no amount of room on cards would help.
    pub fn over_quota(&self, slots: &[Slot]) -> Option<Reason> {
        let first = self.terms.first()?;
        let mut free = self.clone();
        free.terms.clear();
        let (slot, fit) = free.smallest(slots).or_else(|| {
            (free.on_empty_nodes, free.heed_slices) = (true, false);
            let mut bounded = free.clone();
            bounded.terms.clone_from(&self.terms);
            let fits = bounded.all(slots).next().is_some();
            (!fits).then(|| free.smallest(slots)).flatten()
        })?;
        let bars = |terms: &&Terms| {
            let mut alone = free.clone();
            alone.terms.push((*terms).clone());
            alone.fit(slot).is_none()
        };
        let terms = self
            .terms
            .iter()
            .filter(bars)
            .min_by_key(|terms| terms.room(Bytes::ZERO));
        let (terms, needed) = (terms.unwrap_or(first), fit.booked);
        let (lack, why) = match terms.quota.rules.max {
            Some(most) if needed <= terms.limit - terms.taken => (
                Lack::Permission,
                format!("quota {} allows a pod at most {most}", terms.quota.id.name),
            ),
            _ => (Lack::Quota, terms.describe_left()),
        };
        Some(Reason {
            lack,
            text: format!("the pod needs {needed} of GPU memory and {why}"),
        })
    }

    /// Where the pod would book least.
    fn smallest(&self, slots: &[Slot]) -> Option<(Slot, Fit)> {
        if self
            .claim
            .needs
            .iter()
            .all(|need| matches!(need.share, Share::Amount(_)))
        {
            return self.all(slots).next();
        }
        let kinds = &self.fleet.grid.kinds;
        let capacities: BTreeSet<_> = kinds.iter().map(|(_, capacity)| *capacity).collect();
        capacities.into_iter().find_map(|most| {
            let mut narrow = self.clone();
            narrow
                .kinds
                .iter_mut()
                .zip(kinds)
                .for_each(|(will_do, kind)| *will_do &= kind.1 <= most);
            narrow.all(slots).next()
        })
    }

    /// The node with most room on the fullest of the cards that the pod would take, and that card.
    /// Failing that, the most cards that will do on any one node.
    fn roomiest(&self, slots: &[Slot]) -> Result<(Slot, usize), usize> {
        let (wanted, avoids) = (
            self.claim.cards(),
            !self.claim.request.selector.uuids.avoided.is_empty(),
        );
        let (mut best, mut most_cards) = (None, 0);
        for &slot in slots {
            let row = self.fleet.grid.row(slot, 0);
            let is_roomier = |cell: &Cell| best.is_none_or(|(most, _)| cell.free_mib > most);
            if best.is_some() && !row.iter().nth_back(wanted - 1).is_some_and(is_roomier) {
                continue;
            }
            let mut accepted = row.iter().filter(|cell| {
                self.may_accept(**cell)
                    && (!avoids || self.accepts(&self.fleet.sites[slot], cell.card.into()))
            });
            most_cards = most_cards.max(accepted.clone().count());
            if let Some(cell) = accepted
                .nth_back(wanted - 1)
                .filter(|cell| is_roomier(cell))
            {
                best = Some((cell.free_mib, (slot, cell.card.into())));
            }
        }
        best.map(|(_, place)| place).ok_or(most_cards)
    }

    /// The largest card that the pod accepts, if one of its pools is larger. Cards that are away count,
    /// and so do nodes that the scheduler has passed over: both may be usable later.
    fn largest_if_too_small(&self) -> Option<Bytes> {
        let wishes = &self.claim.request.selector;
        let size = self
            .claim
            .needs
            .iter()
            .map(|need| need.share.of(Bytes::ZERO))
            .max()?;
        let mut largest = Bytes::ZERO;
        for card in self
            .fleet
            .sites
            .iter()
            .flat_map(|site| site.cards.iter().chain(&site.away))
        {
            if card.capacity() > largest
                && wishes.accepts_model(&card.model)
                && wishes.accepts_uuid(&card.uuid)
            {
                largest = card.capacity();
            }
            if largest >= size {
                return None;
            }
        }
        Some(largest)
    }

    fn no_room(mut self, slots: &[Slot]) -> Reason {
        let (claim, fleet) = (self.claim, self.fleet);
        let (asked, wanted) = (claim.describe(), claim.cards());
        let of_its_kind = if claim.request.selector.is_choosy() {
            " that it accepts"
        } else {
            ""
        };
        let reason = |lack, why: &str| Reason {
            lack,
            text: format!("the pod needs {asked} and {why}"),
        };
        let (slot, card) = match self.roomiest(slots) {
            Ok(place) => place,
            Err(0)
                if slots
                    .iter()
                    .any(|slot| !fleet.grid.row(*slot, 0).is_empty()) =>
            {
                return reason(
                    Lack::Cards,
                    "no card on offer has its gpu-model and gpu-uuids (see kubectl get gpunodes -o yaml)",
                );
            }
            Err(0) => {
                return reason(
                    Lack::Cards,
                    "no card is on offer (see kubectl get gpunodes)",
                );
            }
            Err(most) => {
                return reason(
                    Lack::Cards,
                    &format!("no node has more than {most}{of_its_kind}"),
                );
            }
        };
        let (node, room) = (&fleet.sites[slot].name, fleet.sites[slot].rooms[card]);
        let (free, capacity) = (room.free(), room.capacity);
        if claim
            .needs
            .iter()
            .all(|need| need.share.of(Bytes::ZERO) <= free)
        {
            self.heed_slices = false;
            if let Some(site) = self.all(slots).next().map(|(slot, _)| &fleet.sites[slot]) {
                let (node, free) = (&site.name, site.free_slices());
                let text = format!(
                    "the pod needs {} slices and {node} has {free} free",
                    claim.slices
                );
                return Reason {
                    lack: Lack::Room,
                    text,
                };
            }
            if let [need] = claim.needs.as_slice()
                && need.size_on(capacity).is_some_and(|size| size <= free)
            {
                let why = "each card with room has a pod that it must be apart from";
                return reason(Lack::Room, why);
            }
        }
        let place = if wanted == 1 {
            "one card".into()
        } else {
            format!("each of {wanted} cards")
        };
        let most_free =
            format!("the most free on {place}{of_its_kind} is {free} (of {capacity}, on {node})");
        match self.largest_if_too_small() {
            Some(largest) => reason(
                Lack::Cards,
                &format!(
                    "{most_free}; no card is that large (the largest{of_its_kind} has {largest})"
                ),
            ),
            None => reason(Lack::Room, &most_free),
        }
    }
}
