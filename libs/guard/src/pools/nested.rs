//! Doing each thing in all of a process's pools, or in none.

use core::{
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use tranche_ledger::{
    Import, MAX_POOLS, POD_POOL, POD_ROOT, ShrinkRequest,
    activity::Activity,
    compute::CardTime,
    limit::Uuid,
    reference_lock::{Probe, ReferenceLocks},
};
use tranche_sys::{self as sys, Fd, FileId};

use super::{
    elastic::ElasticPool,
    pool::{MemoryInfo, Pool},
};
use crate::{
    environment,
    refusal::{Reason, Refusal},
    text::Text,
};

/// The descriptor that the program last used to reach the driver's control device. It is kept
/// outside [`Pools`] so that calls which change nothing else need not take the lock.
static CONTROL_FD: AtomicUsize = AtomicUsize::new(Fd::INVALID.0);

pub fn note_control_fd(fd: Fd) {
    CONTROL_FD.store(fd.0, Relaxed);
}

fn control_fd() -> Fd {
    Fd(CONTROL_FD.load(Relaxed))
}

/// A request for each pool, in the order of [`Pools::list`].
pub type ShrinkRequests = [Option<ShrinkRequest>; MAX_POOLS];

pub struct Pools {
    /// Empty until the pools are first needed.
    list: [Option<Pool>; MAX_POOLS],
    control_device: Option<FileId>,
    /// The last two descriptors of the driver's that every account has tracked.
    tracked_fds: [Option<Fd>; 2],
    /// Whether the driver is parking or restoring the process. A refusal would then ruin it.
    pub is_moving: bool,
}

impl Pools {
    pub const fn new() -> Self {
        Self {
            list: [const { None }; MAX_POOLS],
            control_device: None,
            tracked_fds: [None; 2],
            is_moving: false,
        }
    }

    /// Leaves the accounts to the parent process.
    pub fn reset_after_fork(&mut self) {
        for pool in &mut self.list {
            mem::forget(pool.take());
        }
        self.is_moving = false;
        self.forget_tracked_fds();
    }

    /// Call this when the driver has just answered on its control device.
    pub fn note_control_device(&mut self) {
        self.control_device = control_fd().file_id();
        self.forget_tracked_fds();
    }

    /// Call this when a number may have passed to another of the driver's descriptors.
    pub fn forget_tracked_fds(&mut self) {
        self.tracked_fds = [None; 2];
    }

    /// Call this before memory is taken through a descriptor of the driver's.
    pub fn track_driver_fd(&mut self, driver: Fd) {
        if !self.tracked_fds.contains(&Some(driver))
            && self.discover().is_ok()
            && self
                .iter_mut()
                .all(|pool| pool.track_driver_fd(driver).is_ok())
        {
            self.tracked_fds = [Some(driver), self.tracked_fds[0]];
        }
    }

    pub fn charge(&mut self, card: Uuid, bytes: u64) -> Result<(), Refusal> {
        self.discover().map_err(|reason| reason.refusing(bytes))?;
        let probe = self.probe();
        if self.is_moving {
            for pool in self.iter_mut() {
                pool.charge_regardless(card, bytes, probe);
            }
            return Ok(());
        }
        self.all_or_none(
            |pool| pool.charge(card, bytes, probe),
            |pool| pool.release(card, bytes),
        )
        .map_err(|reason| reason.refusing(bytes))
    }

    pub fn release(&mut self, card: Uuid, bytes: u64) {
        for pool in self.iter_mut() {
            pool.release(card, bytes);
        }
    }

    /// Counts a refusal in the ledger of the pool whose limit or grant was in the way, if one was.
    pub fn record_refusal(&mut self, refusal: Refusal) {
        let probe = self.probe();
        match refusal.reason {
            Reason::OverLimit {
                folder,
                card_index,
                used,
                ..
            } => {
                if let Some(pool) = self.iter_mut().find(|pool| pool.folder() == folder) {
                    pool.record_refusal(card_index, refusal.bytes, used);
                }
            }
            Reason::OverGrant(shortage) => {
                self.with_elastic(|pool| pool.record_refusal(shortage.card_index, refusal.bytes));
            }
            Reason::PastFirstTotal { card, .. } => {
                if let Some(pool) = self.iter_mut().next()
                    && let Some(info) = pool.memory_info(card, probe)
                    && let Some(card_index) = pool.card_index(card)
                {
                    pool.record_refusal(card_index, refusal.bytes, info.total - info.free);
                }
            }
            _ => {}
        }
    }

    /// Makes a charge one that can outlive this process.
    pub fn share(&mut self, card: Uuid, bytes: u64, locks: ReferenceLocks) -> Result<(), Refusal> {
        let probe = self.probe();
        self.all_or_none(
            |pool| pool.share(card, bytes, locks, probe),
            |pool| pool.unshare(card, bytes, locks, probe),
        )
        .map_err(|reason| reason.refusing(bytes))
    }

    pub fn replace_locks(&mut self, before: ReferenceLocks, after: ReferenceLocks) {
        for pool in self.iter_mut() {
            pool.replace_locks(before, after);
        }
    }

    /// Ends this process's hold on a shared charge.
    pub fn release_shared(&mut self, locks: ReferenceLocks) {
        let probe = self.probe();
        for pool in self.iter_mut() {
            pool.release_shared(locks, probe);
        }
    }

    /// Charges for a block in each pool that does not count it yet. Whatever the result,
    /// [`Self::end_import`] must follow.
    pub fn import(&mut self, card: Uuid, import: Import) -> Result<(), Reason> {
        self.discover()?;
        self.track_driver_fd(import.holder);
        let probe = self.probe();
        self.iter_mut()
            .try_for_each(|pool| pool.import(card, import, probe))
    }

    pub fn end_import(&mut self, import: Import) {
        let probe = self.probe();
        for pool in self.iter_mut() {
            pool.end_import(import, probe);
        }
    }

    /// The lowest of the pools' figures.
    pub fn memory_info(&mut self, card: Uuid) -> MemoryInfo {
        let _ = self.discover();
        let probe = self.probe();
        self.iter_mut()
            .map(|pool| pool.memory_info(card, probe).unwrap_or(MemoryInfo::ZERO))
            .reduce(MemoryInfo::min)
            .unwrap_or(MemoryInfo::ZERO)
    }

    /// Asks the shrinkers of each pool for their idle memory.
    pub fn request_shrink(&self) -> ShrinkRequests {
        self.list
            .each_ref()
            .map(|pool| pool.as_ref()?.request_shrink())
    }

    /// Whether some shrinker has yet to answer.
    pub fn is_shrink_pending(&self, requests: &ShrinkRequests) -> bool {
        let mut asked = self.list.iter().flatten().zip(requests);
        asked.any(|(pool, request)| request.is_some_and(|request| pool.is_shrink_pending(request)))
    }

    pub fn exempts_managed_memory(&mut self) -> bool {
        self.discover().is_ok() && self.iter_mut().all(Pool::exempts_managed_memory)
    }

    pub fn may_get_compute_file(&mut self) -> bool {
        self.discover().is_ok() && self.iter_mut().any(|pool| pool.may_get_compute_file())
    }

    /// This process's part of a card's time. An inner pool can narrow the window, but only the outermost
    /// sets the slice. Otherwise `tranche run` in a pod would win time from the pod's neighbours.
    pub fn card_time(&mut self, card: Uuid) -> Option<CardTime> {
        let mut pools = self.iter_mut();
        let outermost = pools.next()?.card_time(card);
        pools
            .filter_map(|pool| pool.card_time(card))
            .fold(outermost, |outer, inner| {
                let outer = outer.unwrap_or(CardTime::USUAL);
                let window = inner.window.within(outer.window);
                Some(CardTime { window, ..outer })
            })
    }

    /// As [`Pool::add_activity`], in the outermost pool.
    pub fn add_activity(
        &mut self,
        card: Uuid,
        interval: u64,
        switches: u32,
        is_busy: bool,
    ) -> Option<(Activity, Activity)> {
        self.iter_mut()
            .next()?
            .add_activity(card, interval, switches, is_busy)
    }

    pub fn is_elastic(&mut self) -> bool {
        self.discover().is_ok() && self.iter_mut().any(Pool::is_elastic)
    }

    /// Runs `step` on the elastic pool, if there is one. Only a pod's pool can be elastic.
    pub fn with_elastic<T>(&mut self, step: impl FnOnce(&mut ElasticPool<'_>) -> T) -> Option<T> {
        self.discover().ok()?;
        let probe = self.probe();
        let mut pools = self.iter_mut();
        let pool = pools.find_map(|pool| pool.is_elastic().then_some(pool))?;
        pool.with_elastic(probe, step).ok()
    }

    /// Runs `step` in each pool. If it fails in one, `undo` runs in those before it.
    #[inline]
    fn all_or_none(
        &mut self,
        step: impl Fn(&mut Pool) -> Result<(), Reason>,
        undo: impl Fn(&mut Pool),
    ) -> Result<(), Reason> {
        let mut done = 0;
        let result = self.iter_mut().try_for_each(|pool| {
            step(pool)?;
            done += 1;
            Ok(())
        });
        if result.is_err() {
            self.iter_mut().take(done).for_each(undo);
        }
        result
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut Pool> {
        self.list.iter_mut().flatten()
    }

    fn is_empty(&self) -> bool {
        self.list.iter().all(Option::is_none)
    }

    fn probe(&self) -> Probe {
        Probe {
            fd: control_fd(),
            device: self.control_device,
        }
    }

    /// Finds the process's pools, unless that has been done.
    fn discover(&mut self) -> Result<(), Reason> {
        if !self.is_empty() {
            return Ok(());
        }
        let root = Text::<16>::concat(&[POD_ROOT.as_bytes()]);
        let is_in_pod = root.as_c_str().is_none_or(|root| !sys::is_absent(root));
        let pod_folder = is_in_pod.then_some(POD_POOL.as_bytes());
        for folder in pod_folder.into_iter().chain(environment::pool_folders()) {
            // A pool that is named twice is charged once.
            let is_free_or_same = |entry: &&mut Option<Pool>| {
                entry.as_ref().is_none_or(|pool| pool.folder() == folder)
            };
            let Some(entry) = self.list.iter_mut().find(is_free_or_same) else {
                *self = Self::new();
                return Err(Reason::NestedTooDeep);
            };
            *entry = Some(Pool::new(folder));
        }
        if self.is_empty() {
            return Err(Reason::NoPool);
        }
        Ok(())
    }
}
