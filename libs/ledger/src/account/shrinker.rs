//! Asking the other processes of a pool for the memory that they hold and do not use.
//!
//! A process that can give such memory back is a *lender*, and holds a process lock on a seat in
//! the ledger. One that is about to be refused raises the ledger's count of requests. Each lender
//! then gives back what it can, and writes that count in its seat.

use core::{
    ffi::CStr,
    ptr::NonNull,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::{Account, Error, map_ledger};
use crate::{
    layout::Ledger,
    sys::{self, Errno, Fd, FileId, Lock, Locking},
};

/// How long a process waits for lenders that give nothing back, in milliseconds.
pub const SHRINK_TIMEOUT: u64 = 2000;

/// The number of a request. Numbers go round, and are compared by their difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(u16);

impl Request {
    fn of(count: u32) -> Self {
        Self((count & 0xFFFF).try_into().unwrap_or(0))
    }
}

impl Account {
    /// Asks every lender to give back its idle memory.
    pub fn request_shrink(&self) -> Request {
        let count = self.ledger().requests.fetch_add(1, Relaxed).wrapping_add(1);
        sys::wake_all(&self.ledger().requests);
        Request::of(count)
    }

    /// Whether a lender other than this process has yet to answer.
    pub fn is_shrink_pending(&self, request: Request) -> bool {
        self.ledger().seats().any(|(byte, answered)| {
            request.0.wrapping_sub(answered.load(Acquire)).cast_signed() > 0
                && self.fd.lock(Locking::TestAsProcess, Lock::Write, byte) == Ok(true)
        })
    }
}

/// A process's place among the lenders of a pool, for as long as the process lives.
///
/// Its descriptor is never closed: that would drop the lock that the guard may hold on the ledger.
pub struct Shrinker {
    ledger: NonNull<Ledger>,
    fd: Fd,
    file: FileId,
    seat: usize,
    answered: u32,
}

// SAFETY: the mapping holds only atomics, and belongs to the process, not to a thread.
unsafe impl Send for Shrinker {}

impl Shrinker {
    /// Takes a seat in the ledger at `path`.
    pub fn open(path: &CStr) -> Result<Self, Error> {
        let fd = Fd::open(path, true)?.above_standard_streams()?;
        let (file, ledger) = map_ledger(fd)?;
        let mut lender = Self {
            ledger,
            fd,
            file,
            seat: 0,
            answered: 0,
        };
        lender.answered = lender.ledger().requests.load(Relaxed);
        lender.keep_seat()?;
        Ok(lender)
    }

    /// Waits up to so many milliseconds for a request. If one comes, it calls `give_back` and answers.
    pub fn serve(&mut self, milliseconds: u64, give_back: impl FnOnce()) -> Result<(), Error> {
        sys::wait_while(&self.ledger().requests, self.answered, milliseconds);
        let asked = self.ledger().requests.load(Relaxed);
        if asked != self.answered {
            give_back();
            self.answered = asked;
        }
        self.keep_seat()
    }

    /// The kernel drops a process lock whenever the process closes any descriptor of the file.
    fn keep_seat(&mut self) -> Result<(), Error> {
        if self.fd.stat()?.0 != self.file {
            return Err(Error::Damaged);
        }
        let ledger = self.ledger();
        for seat in [self.seat].into_iter().chain(0..ledger.answers.len()) {
            match self.fd.lock(
                Locking::TryAsProcess,
                Lock::Write,
                Ledger::seat_offset(seat),
            ) {
                Err(Errno::EAGAIN) => continue,
                result => result?,
            };
            let answer = ledger.answers.get(seat).ok_or(Error::Damaged)?;
            answer.store(Request::of(self.answered).0, Release);
            ledger
                .seats_seen
                .fetch_max(u32::try_from(seat + 1).unwrap_or(0), Relaxed);
            self.seat = seat;
            return Ok(());
        }
        Err(Error::Full)
    }

    fn ledger(&self) -> &Ledger {
        // SAFETY: as in `Account::ledger`, and this mapping is never undone.
        unsafe { self.ledger.as_ref() }
    }
}
