//! One pool: its limit, and this process's account in its ledger.

use core::ffi::CStr;

use tranche_ledger::{
    Account, COMPUTE_FILE, Error, GRANT_FILE, Import, LEDGER_FILE, LIMIT_FILE, POD_POOL,
    ShrinkRequest,
    activity::Activity,
    compute::{self, CardTime, ComputeFile},
    limit::{self, Limit, Uuid},
    reference_lock::{Probe, ReferenceLocks},
};
use tranche_sys::{self as sys, Access, Errno, Fd};

use super::elastic::{ElasticPool, Membership};
use crate::{refusal::Reason, text::Text};

/// How long a limit is used before its file is read again.
const LIMIT_LIFETIME_MS: u64 = 100;

type Path = Text<1024>;

/// A card's size as this process is to see it, as in `cuMemGetInfo`.
#[derive(Clone, Copy)]
pub struct MemoryInfo {
    pub total: u64,
    pub free: u64,
}

impl MemoryInfo {
    pub const ZERO: Self = Self { total: 0, free: 0 };

    /// The lower of each figure.
    pub fn min(self, other: Self) -> Self {
        Self {
            total: self.total.min(other.total),
            free: self.free.min(other.free),
        }
    }
}

pub struct Pool {
    folder: &'static [u8],
    /// The last limit that could be read. Its cards' indices stay good for releases whatever follows.
    limit: Option<Limit>,
    /// When the limit was last found sound.
    read_at: Option<u64>,
    /// The last compute file that could be read.
    compute: ComputeFile,
    /// Opened when it is first needed.
    account: Option<Account>,
    /// The same, in an elastic pool.
    membership: Option<Membership>,
}

impl Pool {
    pub fn new(folder: &'static [u8]) -> Self {
        Self {
            folder,
            limit: None,
            read_at: None,
            compute: ComputeFile::default(),
            account: None,
            membership: None,
        }
    }

    pub fn folder(&self) -> &'static [u8] {
        self.folder
    }

    pub fn track_driver_fd(&mut self, driver: Fd) -> Result<(), Error> {
        self.with_account(|account, path| account.track_driver_fd(path, driver))
    }

    pub fn charge(&mut self, card: Uuid, bytes: u64, probe: Probe) -> Result<(), Reason> {
        let charge = |account: &mut Account, path: &CStr, card_index, limit| {
            account.charge(path, card_index, bytes, limit, probe)
        };
        let undo = |account: &Account, card_index| account.release(card_index, bytes);
        self.within_limit(card, bytes, probe, charge, undo)
    }

    /// Charges whatever the limit and the grant, as far as the ledger can be used.
    #[cold]
    pub fn charge_regardless(&mut self, card: Uuid, bytes: u64, probe: Probe) {
        if let Some(card_index) = self.card_index(card) {
            let prepaid = self.with_elastic(probe, |pool| pool.draw_on_prepaid(card_index, bytes));
            let due = bytes.saturating_sub(prepaid.unwrap_or(0));
            let _ = self.with_account(|account, path| {
                account.charge(path, card_index, due, u64::MAX, probe)
            });
        }
    }

    pub fn import(&mut self, card: Uuid, import: Import, probe: Probe) -> Result<(), Reason> {
        let charge = |account: &mut Account, path: &CStr, card_index, limit| {
            account.import(path, card_index, import, limit, probe)
        };
        // `end_import` follows, and takes the charge back.
        self.within_limit(card, import.bytes, probe, charge, |_, _| {})
    }

    pub fn end_import(&mut self, import: Import, probe: Probe) {
        let _ = self.with_account(|account, path| account.end_import(path, import, probe));
    }

    pub fn release(&mut self, card: Uuid, bytes: u64) {
        if let Some(card_index) = self.card_index(card)
            && let Some(account) = &self.account
        {
            account.release(card_index, bytes);
        }
    }

    pub fn share(
        &mut self,
        card: Uuid,
        bytes: u64,
        locks: ReferenceLocks,
        probe: Probe,
    ) -> Result<(), Reason> {
        let card_index = self.card_index(card).ok_or(Reason::UnlistedCard { card })?;
        let result =
            self.with_account(|account, path| account.share(path, card_index, bytes, locks, probe));
        result.map_err(|error| Reason::BadLedger {
            folder: self.folder,
            error,
        })
    }

    /// Undoes [`Self::share`].
    pub fn unshare(&mut self, card: Uuid, bytes: u64, locks: ReferenceLocks, probe: Probe) {
        if let Some(card_index) = self.card_index(card) {
            let _ = self.with_account(|account, path| {
                account.charge(path, card_index, bytes, u64::MAX, probe)
            });
            self.release_shared(locks, probe);
        }
    }

    pub fn replace_locks(&mut self, before: ReferenceLocks, after: ReferenceLocks) {
        if let Some(account) = &mut self.account {
            account.replace_locks(before, after);
        }
    }

    /// If the ledger cannot be used, the charge stays until this process ends.
    pub fn release_shared(&mut self, locks: ReferenceLocks, probe: Probe) {
        let _ = self.with_account(|account, path| account.release_shared(path, locks, probe));
    }

    pub fn memory_info(&mut self, card: Uuid, probe: Probe) -> Option<MemoryInfo> {
        let (card_index, total) = self.find(card).ok()?;
        let alone = self
            .account
            .as_ref()
            .and_then(|account| account.used_if_alone(card_index));
        if let Some(used) = alone
            && !self.limit.as_ref()?.is_elastic
        {
            let free = total.saturating_sub(used);
            return Some(MemoryInfo { total, free });
        }
        Some(self.shared_memory_info(card_index, total, probe))
    }

    /// Not inlined, so that the usual case needs little stack. Programs ask for the figures in their loops.
    #[inline(never)]
    fn shared_memory_info(&mut self, card_index: usize, total: u64, probe: Probe) -> MemoryInfo {
        let used = self.with_account(|account, path| account.used(path, card_index, probe));
        let parked = self.with_elastic(probe, |pool| pool.parked(card_index));
        let room = total.saturating_sub(parked.unwrap_or(0));
        MemoryInfo {
            total,
            free: used.map_or(0, |used| room.saturating_sub(used)),
        }
    }

    /// The pool's part of a card's time, if its compute file lists the card.
    pub fn card_time(&mut self, card: Uuid) -> Option<CardTime> {
        let path = self.path(COMPUTE_FILE);
        match Fd::open(path.as_c_str()?, Access::ReadOnly) {
            Ok(fd) => {
                let file = fd
                    .read_at(0, &mut [0; compute::MAX_SIZE])
                    .map(ComputeFile::parse);
                fd.close();
                self.compute = file.ok().flatten().unwrap_or(self.compute);
            }
            // Only the agent ends a pool's limits by removing the file. A cleaner may remove any other.
            Err(Errno::ENOENT) if self.folder == POD_POOL.as_bytes() => {
                self.compute = ComputeFile::default()
            }
            Err(_) => {}
        }
        *self.compute.cards.get(self.card_index(card)?)?
    }

    /// A pod can get a compute file at any time, when a neighbour comes. Other pools start with theirs.
    pub fn may_get_compute_file(&self) -> bool {
        let path = self.path(COMPUTE_FILE);
        self.folder == POD_POOL.as_bytes()
            || path.as_c_str().is_some_and(|path| !sys::is_absent(path))
    }

    /// Adds a context's work. Gives the sums of this interval before that, and those of the last.
    pub fn add_activity(
        &self,
        card: Uuid,
        interval: u64,
        switches: u32,
        is_busy: bool,
    ) -> Option<(Activity, Activity)> {
        let (account, card_index) = self.account.as_ref().zip(self.card_index(card))?;
        let so_far = account.add_activity(card_index, interval, switches, is_busy);
        Some((
            so_far,
            account.activity(card_index, interval.wrapping_sub(1)),
        ))
    }

    pub fn record_refusal(&self, card_index: usize, bytes: u64, used: u64) {
        if let Some(account) = &self.account {
            account.record_refusal(card_index, bytes, used);
        }
    }

    pub fn request_shrink(&self) -> Option<ShrinkRequest> {
        self.account.as_ref().map(Account::request_shrink)
    }

    pub fn is_shrink_pending(&self, request: ShrinkRequest) -> bool {
        self.account
            .as_ref()
            .is_some_and(|account| account.is_shrink_pending(request))
    }

    pub fn exempts_managed_memory(&mut self) -> bool {
        self.current_limit()
            .is_some_and(|limit| limit.managed_exempt)
    }

    pub fn is_elastic(&mut self) -> bool {
        if self.limit.is_none() {
            self.current_limit();
        }
        self.limit.as_ref().is_some_and(|limit| limit.is_elastic)
    }

    /// Fails for a pool that is not elastic.
    #[inline]
    pub fn with_elastic<T>(
        &mut self,
        probe: Probe,
        step: impl FnOnce(&mut ElasticPool<'_>) -> T,
    ) -> Result<T, Error> {
        if !self.is_elastic() {
            return Err(Error::Damaged);
        }
        self.with_grant(probe, step)
    }

    fn with_grant<T>(
        &mut self,
        probe: Probe,
        step: impl FnOnce(&mut ElasticPool<'_>) -> T,
    ) -> Result<T, Error> {
        let (mut step, mut result) = (Some(step), None);
        self.lend(probe, &mut |pool| {
            result = step.take().map(|step| step(pool))
        })?;
        result.ok_or(Error::Damaged)
    }

    /// There is one copy of it, and other pools do not need its stack.
    #[inline(never)]
    fn lend(
        &mut self,
        probe: Probe,
        step: &mut dyn FnMut(&mut ElasticPool<'_>),
    ) -> Result<(), Error> {
        if self.membership.is_none() {
            let member = self.with_account(|account, _| account.join())?;
            self.membership = Some(Membership::new(member));
        }
        let (ledger_path, grant_path) = (self.path(LEDGER_FILE), self.path(GRANT_FILE));
        step(&mut ElasticPool {
            folder: self.folder,
            membership: self.membership.as_mut().ok_or(Error::Damaged)?,
            account: self.account.as_mut().ok_or(Error::Damaged)?,
            ledger_path: ledger_path.as_c_str().ok_or(Errno::ENOENT)?,
            grant_path: grant_path.as_c_str().ok_or(Errno::ENOENT)?,
            probe,
        });
        Ok(())
    }

    /// Gives `charge` the card's index, and the most that the pool may hold there.
    fn within_limit(
        &mut self,
        card: Uuid,
        bytes: u64,
        probe: Probe,
        charge: impl FnOnce(&mut Account, &CStr, usize, u64) -> Result<(), Error>,
        undo: impl FnOnce(&Account, usize),
    ) -> Result<(), Reason> {
        let (card_index, limit) = self.find(card)?;
        if self.is_elastic() {
            let folder = self.folder;
            return self
                .with_grant(probe, |pool| {
                    pool.charge((card_index, limit), bytes, charge, undo)
                })
                .map_err(|error| Reason::BadLedger { folder, error })?;
        }
        let result = self.with_account(|account, path| charge(account, path, card_index, limit));
        result.map_err(|error| match error {
            Error::OverLimit { used } => Reason::OverLimit {
                folder: self.folder,
                card_index,
                used,
                limit,
                is_elastic: false,
            },
            error => Reason::BadLedger {
                folder: self.folder,
                error,
            },
        })
    }

    fn with_account<T>(
        &mut self,
        step: impl FnOnce(&mut Account, &CStr) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let path = self.path(LEDGER_FILE);
        let path = path.as_c_str().ok_or(Errno::ENOENT)?;
        let account = match &mut self.account {
            Some(account) => account,
            none => none.insert(Account::open(path)?),
        };
        step(account, path)
    }

    pub fn card_index(&self, card: Uuid) -> Option<usize> {
        let (card_index, _) = self.limit.as_ref()?.find(card)?;
        Some(card_index)
    }

    /// A card's index and limit.
    fn find(&mut self, card: Uuid) -> Result<(usize, u64), Reason> {
        let folder = self.folder;
        self.current_limit()
            .ok_or(Reason::BadLimit { folder })?
            .find(card)
            .ok_or(Reason::UnlistedCard { card })
    }

    fn current_limit(&mut self) -> Option<&Limit> {
        let now = sys::monotonic_ms();
        if self
            .read_at
            .is_none_or(|then| now.wrapping_sub(then) >= LIMIT_LIFETIME_MS)
        {
            match self.read_limit() {
                Ok(Some(limit)) => {
                    self.limit = Some(limit);
                    self.read_at = Some(now);
                }
                // Running short of descriptors says nothing about the file.
                Err(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) => {}
                // A cleaner of temporary files has been by, and `tranche run` will put the file back.
                Err(Errno::ENOENT) if self.folder != POD_POOL.as_bytes() => {}
                _ => self.read_at = None,
            }
        }
        self.read_at.and(self.limit.as_ref())
    }

    #[inline(never)]
    fn read_limit(&self) -> sys::Result<Option<Limit>> {
        let path = self.path(LIMIT_FILE);
        let fd = Fd::open(path.as_c_str().ok_or(Errno::ENOENT)?, Access::ReadOnly)?;
        let limit = fd.read_at(0, &mut [0; limit::MAX_SIZE]).map(Limit::parse);
        fd.close();
        limit
    }

    fn path(&self, file: &str) -> Path {
        Path::concat(&[self.folder, b"/", file.as_bytes()])
    }
}
