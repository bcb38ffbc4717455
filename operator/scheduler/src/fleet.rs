//! All the nodes, and which of their cards each quota selects.

use std::collections::HashMap;

use rustc_hash::FxHashMap;
use tranche_api::GpuSelector;
use tranche_core::{
    Bytes,
    fit::{self, Mask},
};

use super::{
    booking::Booking,
    grid::Grid,
    site::{Site, digest},
};

/// A node's place in the fleet. It passes to another node once this one has gone.
pub type Slot = usize;

/// The most that one card counts for, so that a node cannot overflow a sum by boasting.
const LARGEST_CARD: Bytes = Bytes(1 << 44);

/// The cards that one selector picks.
#[derive(Default)]
pub struct Selection {
    /// By slot.
    pub masks: Vec<Mask>,
    /// Their sum. A node's count while its agent restarts, so that quotas hold steady.
    pub capacity: Bytes,
    /// The sum of those that it would pick, if they were not away.
    away: Bytes,
}

impl Selection {
    /// What a quota's fractions are of.
    pub fn whole(&self) -> Bytes {
        self.capacity + self.away
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.masks
            .iter()
            .zip(&other.masks)
            .all(|(ours, theirs)| ours & !theirs == 0)
    }

    fn capacity_at(&self, slot: Slot, site: &Site) -> Bytes {
        let picked = site
            .rooms
            .iter()
            .enumerate()
            .filter(|(at, _)| fit::has(self.masks[slot], *at));
        picked
            .map(|(_, room)| room.capacity.min(LARGEST_CARD))
            .sum()
    }

    fn away_at(selector: &GpuSelector, site: &Site) -> Bytes {
        let away = site.away.iter().take(Mask::BITS as usize);
        let picked = away.filter(|card| selector.selects(site.labels.as_ref(), Some(&card.model)));
        picked.map(|card| card.capacity().min(LARGEST_CARD)).sum()
    }

    fn add(&mut self, selector: &GpuSelector, slot: Slot, site: &Site) {
        self.masks.resize(self.masks.len().max(slot + 1), 0);
        let picked = site
            .cards
            .iter()
            .enumerate()
            .filter(|(_, card)| selector.selects(site.labels.as_ref(), Some(&card.model)));
        self.masks[slot] = picked.fold(0, |mask, (at, _)| mask | 1 << at);
        self.capacity += self.capacity_at(slot, site);
        self.away += Self::away_at(selector, site);
    }
}

#[derive(Default)]
pub struct Fleet {
    pub sites: Vec<Site>,
    vacant: Vec<Slot>,
    slots: FxHashMap<String, Slot>,
    /// The same, by a digest of the name, which is quicker to look thousands up in.
    slots_by_digest: FxHashMap<u64, Slot>,
    pub grid: Grid,
    selections: HashMap<GpuSelector, Selection>,
    /// Rises whenever what is on offer changes.
    pub revision: u64,
}

impl Fleet {
    pub fn slot(&self, node: &str) -> Option<Slot> {
        self.slots.get(node).copied()
    }

    /// The slots of those nodes that are known, in order. Two names with one digest would offer a pod
    /// the wrong node, which the scheduler would refuse.
    pub fn slots_of(&self, nodes: &[impl AsRef<str>]) -> Vec<Slot> {
        let mut is_named = vec![false; self.sites.len()];
        for slot in nodes
            .iter()
            .filter_map(|node| self.slots_by_digest.get(&digest(node.as_ref())))
        {
            is_named[*slot] = true;
        }
        (0..is_named.len()).filter(|slot| is_named[*slot]).collect()
    }

    pub fn add(&mut self, slot: Slot, booking: Booking) {
        self.sites[slot].add(booking);
        self.grid.copy(slot, &self.sites[slot]);
    }

    pub fn remove(&mut self, slot: Slot, uid: &str) -> Option<Booking> {
        let booking = self.sites[slot].remove(uid);
        self.grid.copy(slot, &self.sites[slot]);
        booking
    }

    /// A node's slot, which is made if there is none.
    pub fn enter(&mut self, node: &str) -> Slot {
        self.slot(node).unwrap_or_else(|| {
            let slot = self.vacant.pop().unwrap_or_else(|| {
                self.sites.push(Site::default());
                self.selections
                    .values_mut()
                    .for_each(|selection| selection.masks.push(0));
                self.sites.len() - 1
            });
            self.sites[slot].name = node.into();
            self.slots.insert(node.into(), slot);
            self.slots_by_digest.insert(digest(node), slot);
            slot
        })
    }

    /// Frees the slot of a node of which nothing is left.
    pub fn tidy(&mut self, slot: Slot) {
        if self.sites[slot].is_vacant() && self.slots.remove(&self.sites[slot].name).is_some() {
            self.slots_by_digest.remove(&digest(&self.sites[slot].name));
            self.sites[slot] = Site::default();
            self.vacant.push(slot);
        }
    }

    pub fn update(&mut self, slot: Slot, change: impl FnOnce(&mut Site)) {
        let site = &mut self.sites[slot];
        for (selector, selection) in &mut self.selections {
            selection.capacity -= selection.capacity_at(slot, site);
            selection.away -= Selection::away_at(selector, site);
        }
        let offer = |site: &Site| {
            (
                site.rooms.clone(),
                site.away.clone(),
                site.labels.clone(),
                site.ready,
                site.slices,
            )
        };
        let (before, sources) = (offer(site), site.sources.clone());
        change(site);
        site.survey(|card| self.grid.kind(&card.model, card.capacity()));
        self.grid.copy(slot, site);
        for (selector, selection) in &mut self.selections {
            selection.add(selector, slot, site);
        }
        if site.sources != sources {
            site.appeared = self.revision + 1;
        }
        self.revision += u64::from(site.sources != sources || offer(site) != before);
    }

    /// The cards of a selector that is being [followed](Self::follow).
    pub fn selection(&self, selector: &GpuSelector) -> &Selection {
        &self.selections[selector]
    }

    pub fn follow(&mut self, selector: &GpuSelector) {
        self.selections.entry(selector.clone()).or_insert_with(|| {
            let mut selection = Selection::default();
            self.sites
                .iter()
                .enumerate()
                .for_each(|(slot, site)| selection.add(selector, slot, site));
            selection
        });
    }

    pub fn unfollow(&mut self, selector: &GpuSelector) {
        self.selections.remove(selector);
    }
}
