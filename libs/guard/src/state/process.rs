//! The parts of a process's state, and the steps that involve more than one of them.

use tranche_sys::Fd;

use super::{
    compute_groups::ComputeGroups,
    first_total::{self, UnmappedRuns},
    managed::ManagedMemory,
    object_table::Key,
    refusal_log::RefusalLog,
    tracker::{Reservation, Tracker},
};
use crate::{pools::MemoryInfo, refusal::Refusal};

pub struct ProcessState {
    pub tracker: Tracker,
    pub compute_groups: ComputeGroups,
    managed: ManagedMemory,
    unmapped_runs: UnmappedRuns,
    refusal_log: RefusalLog,
}

impl ProcessState {
    pub const fn new() -> Self {
        Self {
            tracker: Tracker::new(),
            compute_groups: ComputeGroups::new(),
            managed: ManagedMemory::new(),
            unmapped_runs: UnmappedRuns::new(),
            refusal_log: RefusalLog::new(),
        }
    }

    /// Leaves the charges to the parent process.
    pub fn reset_after_fork(&mut self) {
        self.tracker.reset_after_fork();
        self.managed.reset_after_fork();
    }

    /// Charges for a child of `parent`, which is being asked for through `fd`.
    pub fn reserve(&mut self, fd: Fd, parent: Key, bytes: u64) -> Result<Reservation, Refusal> {
        let reservation = self.tracker.reserve(fd, parent, bytes)?;
        if let Err(refusal) = self.unmapped_runs.extend(&mut self.tracker, parent, bytes) {
            self.tracker.cancel(reservation);
            return Err(refusal);
        }
        Ok(reservation)
    }

    /// Notes that this thread is having memory mapped for CUDA, which `uvm` will then keep.
    pub fn note_mapping(&mut self, uvm: Fd) {
        self.unmapped_runs.end();
        // Other devices may have an ioctl of that number.
        let has_used_the_driver = self.tracker.newest_serial() != 0;
        if has_used_the_driver {
            self.tracker.pools.track_driver_fd(uvm);
        }
    }

    /// Notes that this thread is freeing an object.
    pub fn note_free(&mut self) {
        self.unmapped_runs.end();
    }

    /// Notes a context that has been made under `parent`, unless managed memory does not fit its card.
    pub fn add_context(&mut self, parent: Key) -> Result<(), Refusal> {
        self.managed.add_context(&mut self.tracker, parent)?;
        first_total::note_context(&mut self.tracker, parent);
        Ok(())
    }

    pub fn add_managed_range(&mut self, start: usize, bytes: u64) -> Result<(), Refusal> {
        self.managed.add_range(&mut self.tracker, start, bytes)
    }

    pub fn remove_managed_range(&mut self, start: usize) {
        self.managed.remove_range(&mut self.tracker, start);
    }

    pub fn has_managed_memory(&self) -> bool {
        self.managed.is_in_use()
    }

    /// The figures to report for the card that an object is on.
    pub fn memory_info(&mut self, key: Key) -> MemoryInfo {
        first_total::memory_info(&mut self.tracker, key)
    }

    /// Says on standard error why memory was refused, and counts it in the ledger.
    pub fn report(&mut self, refusal: Refusal) {
        self.refusal_log.report(&mut self.tracker.pools, refusal);
    }
}
