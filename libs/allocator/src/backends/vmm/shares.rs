//! Which ranges of addresses other processes have been given handles for.

use std::ops::Range;

use rustc_hash::FxHashMap;

struct Share {
    serial: u64,
    /// The live blocks for which it was given out.
    blocks: usize,
}

/// A range keeps its serial number for as long as a block that it was shared for is live, and so
/// keeps all its pages mapped. The number is never used again.
#[derive(Default)]
pub struct Shares {
    by_range: FxHashMap<Range<u64>, Share>,
    by_block: FxHashMap<u64, Vec<Range<u64>>>,
    last_serial: u64,
}

impl Shares {
    /// Returns the serial number of a range that lies on just the pages of this block.
    pub fn add(&mut self, block: u64, range: Range<u64>) -> u64 {
        let share = self.by_range.entry(range.clone()).or_insert_with(|| {
            self.last_serial += 1;
            Share {
                serial: self.last_serial,
                blocks: 0,
            }
        });
        let ranges = self.by_block.entry(block).or_default();
        if !ranges.contains(&range) {
            ranges.push(range);
            share.blocks += 1;
        }
        share.serial
    }

    pub fn serial_of(&self, range: &Range<u64>) -> Option<u64> {
        self.by_range.get(range).map(|share| share.serial)
    }

    #[inline]
    pub fn note_free(&mut self, block: u64) {
        if !self.by_block.is_empty() {
            self.remove(block);
        }
    }

    #[cold]
    fn remove(&mut self, block: u64) {
        for range in self.by_block.remove(&block).unwrap_or_default() {
            if let Some(share) = self.by_range.get_mut(&range) {
                share.blocks -= 1;
                if share.blocks == 0 {
                    self.by_range.remove(&range);
                }
            }
        }
    }
}
