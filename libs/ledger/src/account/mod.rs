//! Charges and queries. Neither waits for another process of this release, so a stopped process
//! holds up nobody, and the kernel cannot see a deadlock with the program's own locks.

pub mod shared;
pub mod shrinker;
mod slots;
#[cfg(test)]
mod tests;

use core::{
    cell::Cell,
    ffi::CStr,
    ptr::NonNull,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use self::slots::Tethers;
use crate::{
    layout::{Ledger, MUTEX_BYTE, PEAK_STEP, SIGNATURE, SIZE},
    reference_lock::Probe,
    sys::{self, Errno, Fd, FileId, Lock, Locking},
};

/// Testing a lock takes longer the more locks its file has. After a query has found this many
/// holders alive, the process's queries test none for [`REST`] milliseconds.
const MANY_HOLDERS: usize = 32;
const REST: u64 = 100;
/// A query stops testing once it has found this many slots alive, or beacons lit, which keeps its
/// cost linear. The next one carries on from there.
const MOST_SLOTS: usize = 256;
const MOST_BEACONS: usize = 64;

/// How far a count goes to find the dead.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effort {
    Bounded,
    Full,
}

/// Why a ledger did not do what was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The charge does not fit beside what the pool holds.
    OverLimit {
        /// What the pool holds on that card.
        used: u64,
    },
    /// The file is not a ledger of this version, or is no longer the one that was opened.
    Damaged,
    /// Every slot is taken, or every record of a shared block.
    Full,
    /// A system call failed.
    System(Errno),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::System(errno)
    }
}

/// A process's slot in a ledger.
///
/// A process opens one account in a ledger and serialises its use. A forked child must open its own,
/// and forget the one it inherited. The parent's charges then last until the parent has gone and the
/// child has let go of the driver, just as the driver keeps its memory until then.
pub struct Account {
    ledger: NonNull<Ledger>,
    /// Programs close descriptors that are not theirs, so this one is checked before each use. The
    /// slot's lock does not depend on it: the mapping keeps that alive.
    fd: Fd,
    file: FileId,
    slot: usize,
    tethers: Option<Tethers>,
    /// Whether it is inside [`Self::excluding_older_guards`].
    excludes_older: Cell<bool>,
    /// When a query last found [`MANY_HOLDERS`].
    resting_since: Option<u64>,
}

// SAFETY: the mappings hold only atomics, and belong to the process, not to a thread.
unsafe impl Send for Account {}

/// What a pool holds on a card, leaving out the dead.
#[derive(Default)]
struct Count {
    bytes: u64,
    /// How many tests of a lock found its holder alive.
    holders: usize,
}

impl Account {
    /// Takes a free slot in the ledger at `path`.
    pub fn open(path: &CStr) -> Result<Self, Error> {
        let fd = Fd::open(path, true)?.above_standard_streams()?;
        let (file, ledger) = map_ledger(fd).inspect_err(|_| fd.close())?;
        let mut account = Self {
            ledger,
            fd,
            file,
            slot: usize::MAX,
            tethers: None,
            excludes_older: Cell::new(false),
            resting_since: None,
        };
        account.slot = account.excluding_older_guards(|| account.claim_slot())?;
        account.tethers = Tethers::new(path, file, account.slot);
        Ok(account)
    }

    /// Adds `bytes` to a card's column, unless the pool would then hold more than `limit`.
    pub fn charge(
        &mut self,
        path: &CStr,
        column: usize,
        bytes: u64,
        limit: u64,
        probe: Probe,
    ) -> Result<(), Error> {
        self.keep_open(path)?;
        if !self.charge_if_plainly_fits(column, bytes, limit) {
            self.excluding_older_guards(|| {
                self.add_in_turn(column, bytes, limit, || match self.sum(column) {
                    sum if fits(sum, bytes, limit) => Ok(sum),
                    _ => Ok(self.count(column, probe, Effort::Full)?.bytes),
                })
            })?;
        }
        self.note_peak(column, limit, probe);
        Ok(())
    }

    /// Records that a program has been refused `bytes` while the pool held `used`.
    pub fn note_refusal(&self, column: usize, bytes: u64, used: u64) {
        if let Some(history) = self.ledger().history.get(column) {
            history.last_refusal[0].store(bytes, SeqCst);
            history.last_refusal[1].store(used, SeqCst);
            history.refusals.fetch_add(1, SeqCst);
        }
    }

    /// Takes back some of this account's charges.
    pub fn release(&self, column: usize, bytes: u64) {
        if let Some(figure) = self.own(column) {
            figure.store(figure.load(SeqCst).saturating_sub(bytes), SeqCst);
        }
    }

    /// What the pool's living processes hold on a card. In a pool with many processes or shared
    /// blocks, it can for a moment include some that have just gone. A charge never does.
    pub fn used(&mut self, path: &CStr, column: usize, probe: Probe) -> Result<u64, Error> {
        if self
            .resting_since
            .is_some_and(|then| sys::milliseconds().wrapping_sub(then) < REST)
        {
            return Ok(self.sum(column));
        }
        self.keep_open(path)?;
        let count = self.count(column, probe, Effort::Bounded)?;
        self.resting_since = (count.holders >= MANY_HOLDERS).then(sys::milliseconds);
        Ok(count.bytes)
    }

    fn ledger(&self) -> &Ledger {
        // SAFETY: the mapping is `SIZE` bytes, aligned to a page, and lasts until `drop`. It holds
        // only atomics, for which any bits are valid, whatever other processes write.
        unsafe { self.ledger.as_ref() }
    }

    fn own(&self, column: usize) -> Option<&AtomicU64> {
        self.ledger().slots.get(self.slot)?.get(column)
    }

    /// Makes a charge that fits even beside the figures of the dead.
    fn charge_if_plainly_fits(&self, column: usize, bytes: u64, limit: u64) -> bool {
        if self
            .add_in_turn(column, bytes, limit, || Ok(self.sum(column)))
            .is_err()
        {
            return false;
        }
        // An older guard that has not seen this charge has either finished its own, or has its lock.
        let stands = self.fd.lock(Locking::TestAsProcess, Lock::Read, MUTEX_BYTE) == Ok(false)
            && self.sum(column) <= limit;
        if !stands {
            self.release(column, bytes);
        }
        stands
    }

    /// Every charge is in its slot before it advances the turn. So whoever advances it next has
    /// counted that charge, and a try fails only because another process has succeeded.
    fn add_in_turn(
        &self,
        column: usize,
        bytes: u64,
        limit: u64,
        count: impl Fn() -> Result<u64, Error>,
    ) -> Result<(), Error> {
        let (figure, turn) = (self.own(column).ok_or(Error::Damaged)?, &self.ledger().turn);
        loop {
            let seen = turn.load(SeqCst);
            let used = count()?;
            if fits(used, bytes, limit) {
                figure.fetch_add(bytes, SeqCst);
                if turn
                    .compare_exchange(seen, seen.wrapping_add(1), SeqCst, SeqCst)
                    .is_ok()
                {
                    return Ok(());
                }
                figure.fetch_sub(bytes, SeqCst);
            } else if turn.load(SeqCst) == seen || !fits(self.sum(column), bytes, limit) {
                return Err(Error::OverLimit { used });
            }
        }
    }

    /// At least what the pool holds. Slots come first, since a charge moves from a slot to a record.
    fn sum(&self, column: usize) -> u64 {
        let figures = self
            .ledger()
            .seen()
            .iter()
            .filter_map(|slot| slot.get(column));
        let in_slots = figures
            .map(|figure| figure.load(SeqCst))
            .fold(0, u64::saturating_add);
        in_slots.saturating_add(self.sum_of_blocks(column))
    }

    /// The same, once the dead have been found, and cleared away where possible.
    fn count(&self, column: usize, probe: Probe, effort: Effort) -> Result<Count, Error> {
        let slots = self.count_slots(column, probe, effort)?;
        let blocks = self.count_blocks(column, probe, effort)?;
        Ok(Count {
            bytes: slots.bytes.saturating_add(blocks.bytes),
            holders: slots.holders + blocks.holders,
        })
    }

    fn note_peak(&self, column: usize, limit: u64, probe: Probe) {
        if let Some(history) = self.ledger().history.get(column)
            && self.sum(column) > history.peak.load(SeqCst)
            && let Ok(Count { bytes, .. }) = self.count(column, probe, Effort::Bounded)
        {
            let rounded = bytes.checked_next_multiple_of(PEAK_STEP).unwrap_or(limit);
            history.peak.fetch_max(rounded.min(limit), SeqCst);
        }
    }

    /// Keeps guards of release 0.1 out, with a read lock that any number of processes can hold. They
    /// meet later ones under a `tranche run` of another release, or if an agent is replaced between
    /// two containers of a pod.
    fn excluding_older_guards<T>(
        &self,
        step: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.excludes_older.get() {
            return step();
        }
        loop {
            match self.fd.lock(Locking::TryAsProcess, Lock::Read, MUTEX_BYTE) {
                Ok(_) => break,
                Err(Errno::EAGAIN) => sys::sleep(1),
                Err(errno) => return Err(errno.into()),
            }
        }
        self.excludes_older.set(true);
        let result = step();
        self.excludes_older.set(false);
        let _ = self
            .fd
            .lock(Locking::TryAsProcess, Lock::Unlock, MUTEX_BYTE);
        result
    }

    /// Changes the slot or record that `byte` stands for, unless another process is changing it.
    fn try_changing<T>(
        &self,
        byte: u64,
        step: impl FnOnce() -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        self.excluding_older_guards(|| {
            match self.fd.lock(Locking::TryAsDescription, Lock::Write, byte) {
                Err(Errno::EAGAIN) => return Ok(None),
                locked => locked?,
            };
            let result = step();
            let _ = self.fd.lock(Locking::TryAsDescription, Lock::Unlock, byte);
            result
        })
    }

    fn is_open(&self) -> bool {
        self.fd.stat().is_ok_and(|(file, _)| file == self.file)
    }

    fn keep_open(&mut self, path: &CStr) -> Result<(), Error> {
        if !self.is_open() {
            self.fd = Fd::open(path, true)?.above_standard_streams()?;
            if !self.is_open() {
                self.fd.close();
                return Err(Error::Damaged);
            }
        }
        Ok(())
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if self.is_open() {
            self.fd.close();
        }
        // SAFETY: every reference into the mapping borrows `self`.
        unsafe { sys::unmap(self.ledger.cast(), SIZE) };
    }
}

fn map_ledger(fd: Fd) -> Result<(FileId, NonNull<Ledger>), Error> {
    let (file, size) = fd.stat()?;
    if size < SIZE as u64 || fd.read_at(0, &mut [0; SIGNATURE.len()])? != SIGNATURE {
        return Err(Error::Damaged);
    }
    Ok((file, sys::map(Some(fd), SIZE)?.cast()))
}

/// Every entry with its index, starting at `cursor` and going round.
fn going_round<'a, T>(
    entries: &'a [T],
    cursor: &AtomicU64,
) -> impl Iterator<Item = (usize, &'a T)> + use<'a, T> {
    let first = usize::try_from(cursor.load(SeqCst)).unwrap_or(0);
    let entries = entries.iter().enumerate();
    entries.clone().skip(first).chain(entries.take(first))
}

fn fits(used: u64, bytes: u64, limit: u64) -> bool {
    used.checked_add(bytes).is_some_and(|total| total <= limit)
}
