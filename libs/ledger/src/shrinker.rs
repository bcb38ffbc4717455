//! Asking the other processes of a pool for the memory that they hold and do not use.
//!
//! As in Linux, what can give such memory back is a *shrinker*. It holds a process lock on a
//! shrinker slot in the ledger. A process that is about to be refused raises the ledger's count of
//! requests. Each shrinker then gives back what it can, and writes that count in its slot.

use core::{
    ffi::CStr,
    iter,
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use tranche_sys::{self as sys, Errno, Fd, FutexScope, LockOwner, LockType};

use crate::{
    error::Error,
    file::{LedgerFile, Mapping, open_descriptor},
    layout::Ledger,
};

/// How long a process waits for shrinkers that give nothing back, in milliseconds.
pub const SHRINK_TIMEOUT: u64 = 2000;

/// The number of a request. Numbers wrap around, and are compared by their difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShrinkRequest(u16);

impl ShrinkRequest {
    /// Asks every shrinker to give back its idle memory.
    pub(crate) fn send(ledger: &Ledger) -> Self {
        let count = ledger.shrink_requests.fetch_add(1, Relaxed).wrapping_add(1);
        sys::futex_wake_all(&ledger.shrink_requests, FutexScope::Shared);
        Self::from_count(count)
    }

    /// Whether a shrinker in another process has yet to answer.
    pub(crate) fn is_pending(self, file: &LedgerFile) -> bool {
        let ledger = file.ledger();
        let used = ledger.shrinker_slots_used.load(SeqCst) as usize;
        let is_taken = |slot| {
            let byte = Ledger::shrinker_byte(slot);
            file.fd
                .lock_conflicts(LockOwner::Process, LockType::Write, byte)
                == Ok(true)
        };
        let mut slots = ledger.shrinker_slots.iter().take(used).enumerate();
        slots.any(|(slot, answered)| self.is_after(answered.load(Acquire)) && is_taken(slot))
    }

    fn from_count(count: u32) -> Self {
        Self((count & 0xFFFF).try_into().unwrap_or(0))
    }

    fn is_after(self, number: u16) -> bool {
        self.0.wrapping_sub(number).cast_signed() > 0
    }
}

/// A process's registration as a shrinker of a pool, for as long as the process lives.
///
/// Its descriptor is never closed: that would drop the lock that the guard may hold on the ledger.
pub struct Shrinker {
    mapping: Mapping,
    fd: Fd,
    slot: usize,
    /// The ledger's count of requests when this shrinker last answered.
    answered: u32,
}

impl Shrinker {
    /// Takes a shrinker slot in the ledger at `path`.
    pub fn open(path: &CStr) -> Result<Self, Error> {
        let fd = open_descriptor(path)?;
        let mapping = Mapping::new(fd)?;
        let answered = mapping.ledger().shrink_requests.load(Relaxed);
        let mut shrinker = Self {
            mapping,
            fd,
            slot: 0,
            answered,
        };
        shrinker.publish_answer()?;
        Ok(shrinker)
    }

    /// Waits up to `timeout_ms` for a request. If one comes, it calls `shrink` and then answers.
    pub fn serve(&mut self, timeout_ms: u64, shrink: impl FnOnce()) -> Result<(), Error> {
        let requests = &self.mapping.ledger().shrink_requests;
        sys::futex_wait(
            requests,
            FutexScope::Shared,
            self.answered,
            Some(timeout_ms),
        );
        let asked = requests.load(Relaxed);
        if asked != self.answered {
            shrink();
            self.answered = asked;
        }
        self.publish_answer()
    }

    /// Locks a slot again each time, because the kernel drops a process lock whenever the process
    /// closes any descriptor of the file.
    fn publish_answer(&mut self) -> Result<(), Error> {
        if self.fd.stat()?.id != self.mapping.file_id {
            return Err(Error::Damaged);
        }
        let ledger = self.mapping.ledger();
        for slot in iter::once(self.slot).chain(0..ledger.shrinker_slots.len()) {
            match self.fd.try_lock(
                LockOwner::Process,
                LockType::Write,
                Ledger::shrinker_byte(slot),
            ) {
                Err(Errno::EAGAIN) => continue,
                locked => locked?,
            }
            let answer = ledger.shrinker_slots.get(slot).ok_or(Error::Damaged)?;
            answer.store(ShrinkRequest::from_count(self.answered).0, Release);
            let used = u32::try_from(slot + 1).unwrap_or(0);
            ledger.shrinker_slots_used.fetch_max(used, Relaxed);
            self.slot = slot;
            return Ok(());
        }
        Err(Error::Full)
    }
}
