//! Deciding whether a charge fits a limit, and what a pool holds.

use core::{ffi::CStr, sync::atomic::Ordering::SeqCst};

use tranche_sys::{self as sys, Fd};

use super::{
    scan::{Scan, Usage},
    shared_blocks::SharedBlocks,
    slot::OwnSlot,
};
use crate::{
    activity::Activity,
    error::Error,
    layout::{Ledger, PEAK_STEP},
    reference_lock::{Probe, ReferenceLock, ReferenceLocks},
    shrinker::ShrinkRequest,
};

/// Testing a lock takes longer the more locks its file has. After a query has found this many
/// holders, the process's queries test none for [`SCAN_BACKOFF_MS`].
const MANY_HOLDERS: usize = 32;
pub(super) const SCAN_BACKOFF_MS: u64 = 100;

/// One process's hold on a block that another has created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Import {
    /// The reference lock by which the block's creator knows it.
    pub origin: ReferenceLock,
    /// The block's size.
    pub bytes: u64,
    /// The descriptor of the control device through which it is held.
    pub holder: Fd,
    /// What tells this hold from the others of that descriptor.
    pub holder_id: u64,
}

/// What one process holds, as a ledger records it.
///
/// A process opens one account in a ledger and serialises its use. A forked child must open its own,
/// and forget the one it inherited. The parent's charges then last until the parent has gone and the
/// child has closed the driver's files, just as the driver keeps its memory until then.
///
/// Methods take the ledger's `path` so that they can open it again if the program has closed it.
pub struct Account {
    pub(super) slot: OwnSlot,
    /// When a query last found [`MANY_HOLDERS`].
    pub(super) backoff_since: Option<u64>,
}

impl Account {
    /// Takes a free slot in the ledger at `path`.
    pub fn open(path: &CStr) -> Result<Self, Error> {
        Ok(Self {
            slot: OwnSlot::claim(path)?,
            backoff_since: None,
        })
    }

    /// Notes a descriptor of the driver's, before the process takes memory through it.
    pub fn track_driver_fd(&mut self, path: &CStr, driver: Fd) -> Result<(), Error> {
        self.slot.file.keep_open(path)?;
        self.slot.track_driver_fd(driver)
    }

    /// Adds `bytes` on a card, unless the pool would then hold more than `limit`.
    pub fn charge(
        &mut self,
        path: &CStr,
        card_index: usize,
        bytes: u64,
        limit: u64,
        probe: Probe,
    ) -> Result<(), Error> {
        self.slot.file.keep_open(path)?;
        if !self.try_charge_without_scan(card_index, bytes, limit) {
            let count_used = || {
                let bound = self.ledger().upper_bound(card_index);
                if fits(bound, bytes, limit) {
                    return Ok(bound);
                }
                Ok(self.scan(card_index, probe, Scan::Full)?.bytes)
            };
            self.slot.file.excluding_older_guards(|| {
                self.add_in_sequence(card_index, bytes, limit, count_used)
            })?;
        }
        self.record_peak(card_index, limit, probe);
        Ok(())
    }

    /// Takes back some of this account's charges.
    pub fn release(&self, card_index: usize, bytes: u64) {
        self.slot.subtract(card_index, bytes);
    }

    /// What the pool's living processes hold on a card. In a pool with many processes or shared
    /// blocks, it can for a moment include some that have just gone. A charge never does.
    pub fn used(&mut self, path: &CStr, card_index: usize, probe: Probe) -> Result<u64, Error> {
        if let Some(since) = self.backoff_since
            && sys::monotonic_ms().wrapping_sub(since) < SCAN_BACKOFF_MS
        {
            return Ok(self.ledger().upper_bound(card_index));
        }
        self.slot.file.keep_open(path)?;
        let usage = self.scan(card_index, probe, Scan::Bounded)?;
        self.backoff_since = (usage.holders >= MANY_HOLDERS).then(sys::monotonic_ms);
        Ok(usage.bytes)
    }

    /// The same with no system call, if no other process holds anything and so none can have gone.
    pub fn used_if_alone(&self, card_index: usize) -> Option<u64> {
        let own = self.slot.figure(card_index)?.load(SeqCst);
        (own == self.ledger().upper_bound(card_index)).then_some(own)
    }

    /// Records that a program has been refused `bytes` while the pool held `used`.
    pub fn record_refusal(&self, card_index: usize, bytes: u64, used: u64) {
        if let Some(statistics) = self.ledger().statistics.get(card_index) {
            statistics.last_asked.store(bytes, SeqCst);
            statistics.last_held.store(used, SeqCst);
            statistics.refusals.fetch_add(1, SeqCst);
        }
    }

    /// Adds one context's work to an interval. Gives the sums of the contexts that came before it.
    pub fn add_activity(
        &self,
        card_index: usize,
        interval: u64,
        switches: u32,
        is_busy: bool,
    ) -> Activity {
        let words = self.ledger().activity.get(card_index);
        words.map_or_else(Activity::default, |words| {
            Activity::add(words, interval, switches, is_busy)
        })
    }

    /// The sums of an interval that has just ended.
    pub fn activity(&self, card_index: usize, interval: u64) -> Activity {
        let words = self.ledger().activity.get(card_index);
        let words = words.map(|words| words.each_ref().map(|word| word.load(SeqCst)));
        Activity::of(words.unwrap_or_default(), interval)
    }

    /// Asks every shrinker of the pool to give back its idle memory.
    pub fn request_shrink(&self) -> ShrinkRequest {
        ShrinkRequest::send(self.ledger())
    }

    /// Whether a shrinker in another process has yet to answer.
    pub fn is_shrink_pending(&self, request: ShrinkRequest) -> bool {
        request.is_pending(&self.slot.file)
    }

    /// Moves a charge out of this account, into a record that can outlive it.
    pub fn share(
        &mut self,
        path: &CStr,
        card_index: usize,
        bytes: u64,
        locks: ReferenceLocks,
        probe: Probe,
    ) -> Result<(), Error> {
        self.slot.file.keep_open(path)?;
        self.shared_blocks().create(card_index, bytes, locks, probe)
    }

    /// Gives one of this account's shared blocks a further reference lock.
    pub fn replace_locks(&mut self, before: ReferenceLocks, after: ReferenceLocks) {
        self.shared_blocks().replace_locks(before, after);
    }

    /// Releases one of this account's shared blocks. It stays charged for as long as others hold it.
    pub fn release_shared(
        &mut self,
        path: &CStr,
        locks: ReferenceLocks,
        probe: Probe,
    ) -> Result<(), Error> {
        self.slot.file.keep_open(path)?;
        self.shared_blocks().release_own(locks, probe)
    }

    /// Charges for a block that was created outside the pool: once, however many of the pool's
    /// processes hold it. Whatever the result, [`Self::end_import`] must follow.
    pub fn import(
        &mut self,
        path: &CStr,
        card_index: usize,
        import: Import,
        limit: u64,
        probe: Probe,
    ) -> Result<(), Error> {
        self.slot.file.keep_open(path)?;
        if self.shared_blocks().any_has_lock(import.origin) {
            return Ok(());
        }
        let locks = self.locks_of(import);
        if locks.by_handle.hold(import.holder, import.holder_id)
            && self.shared_blocks().is_recorded(locks)?
        {
            // The block may have had no holder a moment ago, when another process counted.
            return self.charge(path, card_index, 0, limit, probe);
        }
        self.charge(path, card_index, import.bytes, limit, probe)?;
        self.share(path, card_index, import.bytes, locks, probe)
            .inspect_err(|_| self.release(card_index, import.bytes))
    }

    /// Undoes [`Self::import`].
    pub fn end_import(&mut self, path: &CStr, import: Import, probe: Probe) -> Result<(), Error> {
        let locks = self.locks_of(import);
        locks.by_handle.release(import.holder, import.holder_id);
        self.slot.file.keep_open(path)?;
        if self.shared_blocks().is_own(locks) {
            return self.release_shared(path, locks, probe);
        }
        self.shared_blocks().remove_if_unheld(locks, probe)
    }

    /// The fast path: makes a charge that fits even beside the figures of dead processes.
    pub(super) fn try_charge_without_scan(
        &self,
        card_index: usize,
        bytes: u64,
        limit: u64,
    ) -> bool {
        let upper_bound = || self.ledger().upper_bound(card_index);
        if self
            .add_in_sequence(card_index, bytes, limit, || Ok(upper_bound()))
            .is_err()
        {
            return false;
        }
        // An older guard that has not seen this charge has either finished its own, or has its lock.
        let stands = !self.slot.file.older_guard_may_be_changing() && upper_bound() <= limit;
        if !stands {
            self.release(card_index, bytes);
        }
        stands
    }

    /// Every charge is in its slot before it advances the sequence. So whoever advances it next has
    /// counted that charge, and a try fails only because another process has succeeded.
    pub(super) fn add_in_sequence(
        &self,
        card_index: usize,
        bytes: u64,
        limit: u64,
        count_used: impl Fn() -> Result<u64, Error>,
    ) -> Result<(), Error> {
        let figure = self.slot.figure(card_index).ok_or(Error::Damaged)?;
        let sequence = &self.ledger().charge_sequence;
        loop {
            let seen = sequence.load(SeqCst);
            let used = count_used()?;
            if fits(used, bytes, limit) {
                figure.fetch_add(bytes, SeqCst);
                let next = seen.wrapping_add(1);
                if sequence
                    .compare_exchange(seen, next, SeqCst, SeqCst)
                    .is_ok()
                {
                    return Ok(());
                }
                figure.fetch_sub(bytes, SeqCst);
            } else if sequence.load(SeqCst) == seen
                || !fits(self.ledger().upper_bound(card_index), bytes, limit)
            {
                return Err(Error::OverLimit { used });
            }
        }
    }

    /// What the pool holds on a card. Slots come first, since a charge moves from a slot to a record.
    fn scan(&self, card_index: usize, probe: Probe, scan: Scan) -> Result<Usage, Error> {
        let slots = self.slot.scan_slots(card_index, probe, scan)?;
        let blocks = self.shared_blocks().scan(card_index, probe, scan)?;
        Ok(Usage {
            bytes: slots.bytes.saturating_add(blocks.bytes),
            holders: slots.holders + blocks.holders,
        })
    }

    fn record_peak(&self, card_index: usize, limit: u64, probe: Probe) {
        if let Some(statistics) = self.ledger().statistics.get(card_index)
            && self.ledger().upper_bound(card_index) > statistics.peak.load(SeqCst)
            && let Ok(usage) = self.scan(card_index, probe, Scan::Bounded)
        {
            let rounded = usage
                .bytes
                .checked_next_multiple_of(PEAK_STEP)
                .unwrap_or(limit);
            statistics.peak.fetch_max(rounded.min(limit), SeqCst);
        }
    }

    /// The locks of the record that this pool keeps for another pool's block.
    fn locks_of(&self, import: Import) -> ReferenceLocks {
        let name = import.origin.0 ^ import.bytes.rotate_left(24);
        ReferenceLocks {
            by_handle: ReferenceLock::private(self.slot.file.id(), name),
            ..ReferenceLocks::NONE
        }
    }

    fn shared_blocks(&self) -> SharedBlocks<'_> {
        SharedBlocks::new(&self.slot)
    }

    pub(super) fn ledger(&self) -> &Ledger {
        self.slot.ledger()
    }
}

fn fits(used: u64, bytes: u64, limit: u64) -> bool {
    used.checked_add(bytes).is_some_and(|total| total <= limit)
}
