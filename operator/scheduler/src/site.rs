//! One node: its cards, and who has booked them.

use std::{collections::BTreeMap, hash::BuildHasher};

use rustc_hash::FxBuildHasher;
use tranche_api::{Card, GpuSelector, PodUse, StuckResize};
use tranche_core::{Bytes, fit::Mask};

use super::booking::Booking;

/// Where one card stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    pub capacity: Bytes,
    /// Booked, held, or used by no pod. It can pass the capacity.
    pub taken: Bytes,
    /// Its number among the fleet's kinds of card.
    pub kind: u16,
    pub uuid_digest: u64,
}

impl Room {
    pub fn free(&self) -> Bytes {
        self.capacity - self.taken
    }
}

pub fn digest(name: &str) -> u64 {
    FxBuildHasher.hash_one(name)
}

#[derive(Default)]
pub struct Site {
    pub name: String,
    /// The UIDs of the `GpuNode` and the `Node` that were last seen.
    pub sources: [String; 2],
    pub labels: Option<BTreeMap<String, String>>,
    pub cards: Vec<Card>,
    /// One for each card.
    pub rooms: Vec<Room>,
    /// Cards that are expected back. Nothing is placed on them, but quotas count them.
    pub away: Vec<Card>,
    pub uses: Vec<PodUse>,
    pub stuck_resizes: Vec<StuckResize>,
    /// Pods that were deleted without waiting for their processes, and that the node still reports.
    pub lingering: Vec<Booking>,
    pub ready: bool,
    /// The cards that another device plugin offers too.
    pub contested: Vec<String>,
    /// The cards that are `Unhealthy` or `Lost`.
    pub failed: Vec<String>,
    /// Whether the node has been cordoned for its driver to be replaced.
    pub awaits_upgrade: bool,
    /// The keys of the node's taints.
    pub taints: Vec<String>,
    /// As the kubelet reports them. None while it has no word from the device plugin.
    pub slices: u64,
    /// The fleet's revision when the scheduler can last have learnt of this node.
    pub appeared: u64,
    pub bookings: Vec<Booking>,
    pub booked_slices: u64,
    unknown_loads: u32,
}

impl Site {
    /// Whether a pod that is bound here now would be admitted.
    pub fn is_open(&self) -> bool {
        self.ready && self.slices > 0 && self.unknown_loads == 0
    }

    pub fn is_vacant(&self) -> bool {
        self.sources.iter().all(String::is_empty) && self.bookings.is_empty()
    }

    pub fn free_slices(&self) -> u64 {
        self.slices.saturating_sub(self.booked_slices)
    }

    pub fn card(&self, uuid: &str) -> Option<usize> {
        let digest = digest(uuid);
        let mut both = self.rooms.iter().zip(&self.cards);
        both.position(|(room, card)| room.uuid_digest == digest && card.uuid == uuid)
    }

    /// What a booking takes of each card that is here.
    pub fn loads<'a>(&'a self, booking: &'a Booking) -> impl Iterator<Item = (usize, Bytes)> + 'a {
        let cards = booking.load.cards.iter().filter(|_| booking.is_on_cards());
        cards.filter_map(|(uuid, bytes)| Some((self.card(uuid)?, *bytes)))
    }

    pub fn cards_of(&self, booking: &Booking) -> Mask {
        self.loads(booking)
            .fold(0, |mask, (card, _)| mask | 1 << card)
    }

    pub fn is_selected(&self, selector: &GpuSelector, uuid: &str) -> bool {
        selector.selects_all() || {
            let here = self.card(uuid).map(|card| &self.cards[card]);
            let card = here.or_else(|| self.away.iter().find(|card| card.uuid == uuid));
            let model = card.map(|card| card.model.as_str());
            selector.selects(self.labels.as_ref(), model)
        }
    }

    pub fn booking(&self, uid: &str) -> Option<&Booking> {
        self.bookings
            .iter()
            .find(|booking| booking.who.id.uid == uid)
    }

    pub fn use_of(&self, uid: &str) -> Option<&PodUse> {
        self.uses.iter().find(|pod| pod.uid == uid)
    }

    pub fn add(&mut self, booking: Booking) {
        self.count(&booking, |sum, more| sum.saturating_add(more));
        self.unknown_loads += u32::from(booking.load.unknown);
        self.bookings.push(booking);
    }

    pub fn remove(&mut self, uid: &str) -> Option<Booking> {
        let at = self
            .bookings
            .iter()
            .position(|booking| booking.who.id.uid == uid)?;
        let booking = self.bookings.swap_remove(at);
        self.count(&booking, |sum, less| sum.saturating_sub(less));
        self.unknown_loads -= u32::from(booking.load.unknown);
        Some(booking)
    }

    /// Works the rooms out again, after a change of the cards.
    pub fn survey(&mut self, mut kind_of: impl FnMut(&Card) -> Option<u16>) {
        let room = |card: &Card| {
            let (capacity, kind) = (card.capacity(), kind_of(card)?);
            let taken = Bytes(card.unbooked_use_bytes).min(capacity);
            Some(Room {
                capacity,
                taken,
                kind,
                uuid_digest: digest(&card.uuid),
            })
        };
        self.rooms = self
            .cards
            .iter()
            .take(Mask::BITS as usize)
            .map_while(room)
            .collect();
        self.cards.truncate(self.rooms.len());
        (self.booked_slices, self.unknown_loads) = (0, 0);
        std::mem::take(&mut self.bookings)
            .into_iter()
            .for_each(|booking| self.add(booking));
    }

    fn count(&mut self, booking: &Booking, apply: impl Fn(u64, u64) -> u64) {
        if !booking.is_on_cards() {
            return;
        }
        for (uuid, bytes) in &booking.load.cards {
            if let Some(card) = self.card(uuid) {
                self.rooms[card].taken = Bytes(apply(self.rooms[card].taken.0, bytes.0));
            }
        }
        self.booked_slices = apply(self.booked_slices, booking.load.slices);
    }
}
