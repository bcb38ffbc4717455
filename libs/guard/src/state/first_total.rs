//! CUDA reads a card's total once. This keeps the rest true to that figure after the limit is raised.

use tranche_ledger::MAX_CARDS;
use tranche_sys as sys;

use super::{
    object_table::{Key, Role},
    tracker::Tracker,
};
use crate::{
    pools::MemoryInfo,
    refusal::{Reason, Refusal},
    units::MIB,
};

/// PyTorch's expandable segments grow by pieces of this size.
const SEGMENT_PIECE: u64 = 20 * MIB;

/// The figures to report for the card that an object is on.
pub fn memory_info(tracker: &mut Tracker, key: Key) -> MemoryInfo {
    let Some(device) = tracker.device_of(key) else {
        return MemoryInfo::ZERO;
    };
    let mut info = tracker.pools.memory_info(device.card);
    if let Role::Device {
        first_total,
        has_context,
    } = device.role
    {
        if first_total == 0 {
            let first_total = info.total;
            tracker.set_role(
                device,
                Role::Device {
                    first_total,
                    has_context,
                },
            );
        } else if has_context {
            // NVML is spared this. It makes no context, and asks for both figures each time.
            info.free = info.free.min(first_total);
        }
    }
    info
}

/// Notes that a CUDA context has been made under `parent`.
pub fn note_context(tracker: &mut Tracker, parent: Key) {
    if let Some(device) = tracker.device_of(parent)
        && let Role::Device { first_total, .. } = device.role
    {
        tracker.set_role(
            device,
            Role::Device {
                first_total,
                has_context: true,
            },
        );
    }
}

/// For each thread that has them, the pieces that it has made in a row and has yet to map.
///
/// An expandable segment has addresses for little more than the total, and PyTorch crashes if a
/// tensor fills them all. It counts on running out of memory first. It makes all of a tensor's
/// pieces before it maps one, which is how such a tensor is told from several smaller ones.
pub struct UnmappedRuns([Option<Run>; MAX_CARDS]);

#[derive(Clone, Copy)]
struct Run {
    thread: usize,
    bytes: u64,
}

impl UnmappedRuns {
    pub const fn new() -> Self {
        Self([None; MAX_CARDS])
    }

    /// Adds a piece to this thread's run, unless the run would pass the first total. An allocation
    /// of any other size ends the run.
    pub fn extend(
        &mut self,
        tracker: &mut Tracker,
        parent: Key,
        bytes: u64,
    ) -> Result<(), Refusal> {
        let run_bytes = self.end().saturating_add(bytes);
        if bytes == SEGMENT_PIECE
            && let Some(device) = tracker.device_of(parent)
            && let Role::Device { first_total, .. } = device.role
        {
            let card = device.card;
            let passes_first_total = first_total != 0 && run_bytes > first_total;
            if passes_first_total && tracker.pools.memory_info(card).total > first_total {
                return Err(Reason::PastFirstTotal { card, first_total }.refusing(bytes));
            }
            self.store(run_bytes);
        }
        Ok(())
    }

    /// Ends this thread's run, and gives its size.
    pub fn end(&mut self) -> u64 {
        let thread = sys::thread_id();
        let own = self
            .0
            .iter_mut()
            .find_map(|entry| entry.take_if(|run| run.thread == thread));
        own.map_or(0, |run| run.bytes)
    }

    fn store(&mut self, bytes: u64) {
        // If every entry is taken, by threads that have ended halfway, the first is reused.
        let index = self.0.iter().position(Option::is_none).unwrap_or(0);
        if let Some(entry) = self.0.get_mut(index) {
            let thread = sys::thread_id();
            *entry = Some(Run { thread, bytes });
        }
    }
}
