//! A small copy of what a search reads first of every card. A fleet's nodes are scattered in memory,
//! and going through them takes ten times as long as going through this.

use tranche_core::Bytes;

use super::{
    fleet::Slot,
    site::{Room, Site},
};

/// One card. Its figure is rounded down, so it can only rule a card out.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    pub free_mib: u32,
    /// An index into [`Grid::kinds`].
    pub kind: u16,
    /// Its index on the node.
    pub card: u8,
    pub uuid_digest: u8,
}

/// One node.
#[derive(Clone, Copy, Default)]
struct Head {
    /// None of a node that is closed.
    cards: u8,
    free_slices: u32,
    free_mib: u32,
}

#[derive(Default)]
pub struct Grid {
    /// Each model and capacity that has been seen.
    pub kinds: Vec<(String, Bytes)>,
    heads: Vec<Head>,
    /// `width` for each slot.
    cells: Vec<Cell>,
    width: usize,
}

pub fn mib(bytes: Bytes) -> u32 {
    bytes.whole_mib().try_into().unwrap_or(u32::MAX)
}

pub fn short(digest: u64) -> u8 {
    (digest >> 56) as u8
}

impl Grid {
    /// The cards of a node, fullest first, unless it is closed or has fewer slices free.
    pub fn row(&self, slot: Slot, slices: u64) -> &[Cell] {
        match self
            .heads
            .get(slot)
            .filter(|head| u64::from(head.free_slices) >= slices)
        {
            Some(head) => &self.cells[slot * self.width..][..head.cards.into()],
            None => &[],
        }
    }

    /// What is free on all of a node's cards, rounded down. It must have a row.
    pub fn free_mib(&self, slot: Slot) -> u32 {
        self.heads[slot].free_mib
    }

    /// The number of a kind of card. There is none for a card past the 65,536th kind.
    pub fn kind(&mut self, model: &str, capacity: Bytes) -> Option<u16> {
        let known = self
            .kinds
            .iter()
            .position(|kind| kind.1 == capacity && kind.0 == model);
        let number = u16::try_from(known.unwrap_or(self.kinds.len())).ok()?;
        self.kinds
            .extend(known.is_none().then(|| (model.into(), capacity)));
        Some(number)
    }

    pub fn copy(&mut self, slot: Slot, site: &Site) {
        if site.rooms.len() > self.width {
            let (old, width) = (std::mem::take(&mut self.cells), site.rooms.len());
            self.cells.resize(self.heads.len() * width, Cell::default());
            for (row, cells) in old.chunks(self.width.max(1)).enumerate() {
                self.cells[row * width..][..cells.len()].copy_from_slice(cells);
            }
            self.width = width;
        }
        if slot >= self.heads.len() {
            self.heads.resize(slot + 1, Head::default());
            self.cells
                .resize(self.heads.len() * self.width, Cell::default());
        }
        self.heads[slot] = Head {
            cards: site
                .rooms
                .len()
                .try_into()
                .ok()
                .filter(|_| site.is_open())
                .unwrap_or(0),
            free_slices: site.free_slices().try_into().unwrap_or(u32::MAX),
            free_mib: mib(site.rooms.iter().map(Room::free).sum()),
        };
        let row = &mut self.cells[slot * self.width..][..site.rooms.len()];
        for ((cell, room), card) in row.iter_mut().zip(&site.rooms).zip(0..) {
            let (free_mib, uuid_digest) = (mib(room.free()), short(room.uuid_digest));
            *cell = Cell {
                free_mib,
                kind: room.kind,
                card,
                uuid_digest,
            };
        }
        row.sort_by_key(|cell| cell.free_mib);
    }
}
