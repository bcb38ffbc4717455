//! Who holds a device's memory. It is found by looking through the blocks, when someone asks.

use std::{cmp::Reverse, fs::File};

use super::{registry::started, state::Device};
use crate::{holder::Holder, watchers};

/// A live block, as the Python package reads it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LiveBlock {
    pub address: u64,
    pub size: u64,
    /// The number of a [`Holder`].
    pub holder: u64,
}

impl Device {
    /// The live bytes of each holder that has any, most first.
    pub fn live_by_holder(&self) -> Vec<(Holder, u64)> {
        let mut totals = Holder::ALL.map(|holder| (holder, 0));
        self.control(|backend| {
            backend.each_block(&mut |_, size, label| {
                totals[Holder::shown_for(label) as usize].1 += size;
            });
        });
        totals.sort_by_key(|(_, live)| Reverse(*live));
        totals.into_iter().filter(|(_, live)| *live > 0).collect()
    }

    /// Its live blocks, largest first.
    pub fn live_blocks(&self) -> Vec<LiveBlock> {
        let mut blocks = Vec::new();
        self.control(|backend| {
            backend.each_block(&mut |address, size, label| {
                blocks.push(LiveBlock {
                    address,
                    size,
                    holder: Holder::shown_for(label) as u64,
                });
            });
        });
        blocks.sort_unstable_by_key(|block| (Reverse(block.size), block.address));
        blocks
    }
}

/// Starts to follow every allocation and free on every device, and returns the watcher's number.
pub fn watch(log_file: Option<File>) -> usize {
    let number = watchers::add(log_file);
    for device in started() {
        device.control(|backend| {
            backend.vacate_caches();
            watchers::note_live(device.ordinal, backend.usage().live);
        });
    }
    number
}
