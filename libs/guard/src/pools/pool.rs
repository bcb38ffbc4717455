//! One pool: its limit, and this process's account in its ledger.

use core::ffi::CStr;

use tranche_ledger::{
    Account, Error, Import, LEDGER_FILE, LIMIT_FILE, POD_POOL,
    limit::{self, Limit, Uuid},
    reference_lock::{Probe, ReferenceLocks},
    sys::{self, Errno, Fd},
};

use super::View;
use crate::{report::Refusal, text::Text};

/// How long a limit is used before its file is read again, in milliseconds.
const LIMIT_LIFETIME: u64 = 100;

type Path = Text<1024>;

pub struct Pool {
    pub folder: &'static [u8],
    /// The last limit that could be read. Its columns stay good for releases whatever follows.
    limit: Option<Limit>,
    /// When the limit was last found sound.
    read_at: Option<u64>,
    pub account: Option<Account>,
}

impl Pool {
    pub fn new(folder: &'static [u8]) -> Self {
        Self {
            folder,
            limit: None,
            read_at: None,
            account: None,
        }
    }

    pub fn track_driver_fd(&mut self, driver: Fd) -> Result<(), Error> {
        self.with_account(|account, path| account.track_driver_fd(path, driver))
    }

    pub fn charge(&mut self, card: Uuid, bytes: u64, probe: Probe) -> Result<(), Refusal> {
        self.within_limit(card, |account, path, column, limit| {
            account.charge(path, column, bytes, limit, probe)
        })
    }

    pub fn import(&mut self, card: Uuid, import: Import, probe: Probe) -> Result<(), Refusal> {
        self.within_limit(card, |account, path, column, limit| {
            account.import(path, column, import, limit, probe)
        })
    }

    pub fn end_import(&mut self, import: Import, probe: Probe) {
        let _ = self.with_account(|account, path| account.end_import(path, import, probe));
    }

    pub fn release(&mut self, card: Uuid, bytes: u64) {
        if let (Some(column), Some(account)) = (self.column(card), &mut self.account) {
            account.release(column, bytes);
        }
    }

    pub fn share(
        &mut self,
        card: Uuid,
        bytes: u64,
        beacons: ReferenceLocks,
        probe: Probe,
    ) -> Result<(), Refusal> {
        let column = self.column(card).ok_or(Refusal::ForeignCard { card })?;
        let result =
            self.with_account(|account, path| account.share(path, column, bytes, beacons, probe));
        result.map_err(|error| Refusal::BadLedger {
            folder: self.folder,
            error,
        })
    }

    /// Undoes [`Self::share`].
    pub fn take_back(&mut self, card: Uuid, bytes: u64, beacons: ReferenceLocks, probe: Probe) {
        if let Some(column) = self.column(card) {
            let _ = self
                .with_account(|account, path| account.charge(path, column, bytes, u64::MAX, probe));
            self.release_shared(beacons, probe);
        }
    }

    pub fn add_beacon(&mut self, before: ReferenceLocks, after: ReferenceLocks) {
        if let Some(account) = &mut self.account {
            account.add_beacon(before, after);
        }
    }

    /// If the ledger cannot be used, the charge stays until this process ends.
    pub fn release_shared(&mut self, beacons: ReferenceLocks, probe: Probe) {
        let _ = self.with_account(|account, path| account.release_shared(path, beacons, probe));
    }

    pub fn view(&mut self, card: Uuid, probe: Probe) -> Option<View> {
        let (column, total) = self.find(card).ok()?;
        let used = self.with_account(|account, path| account.used(path, column, probe));
        Some(View {
            total,
            free: used.map_or(0, |used| total.saturating_sub(used)),
        })
    }

    pub fn exempts_managed_memory(&mut self) -> bool {
        self.current_limit()
            .is_some_and(|limit| limit.managed_exempt)
    }

    /// Gives `charge` the card's column and limit.
    fn within_limit(
        &mut self,
        card: Uuid,
        charge: impl FnOnce(&mut Account, &CStr, usize, u64) -> Result<(), Error>,
    ) -> Result<(), Refusal> {
        let (column, limit) = self.find(card)?;
        let result = self.with_account(|account, path| charge(account, path, column, limit));
        result.map_err(|error| match error {
            Error::OverLimit { used } => Refusal::OverLimit {
                folder: self.folder,
                column,
                used,
                limit,
            },
            error => Refusal::BadLedger {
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

    pub fn column(&self, card: Uuid) -> Option<usize> {
        Some(self.limit.as_ref()?.find(card)?.0)
    }

    /// A card's column and limit.
    fn find(&mut self, card: Uuid) -> Result<(usize, u64), Refusal> {
        let folder = self.folder;
        self.current_limit()
            .ok_or(Refusal::BadLimit { folder })?
            .find(card)
            .ok_or(Refusal::ForeignCard { card })
    }

    fn current_limit(&mut self) -> Option<&Limit> {
        let now = sys::milliseconds();
        if self
            .read_at
            .is_none_or(|then| now.wrapping_sub(then) >= LIMIT_LIFETIME)
        {
            match self.read_limit() {
                Ok(Some(limit)) => (self.limit, self.read_at) = (Some(limit), Some(now)),
                // Running short of descriptors says nothing about the file.
                Err(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) => {}
                // A cleaner of temporary files has been by, and `tranche run` will put the file back.
                Err(Errno::ENOENT) if self.folder != POD_POOL.as_bytes() => {}
                _ => self.read_at = None,
            }
        }
        self.read_at.and(self.limit.as_ref())
    }

    fn read_limit(&self) -> sys::Result<Option<Limit>> {
        let fd = Fd::open(
            self.path(LIMIT_FILE).as_c_str().ok_or(Errno::ENOENT)?,
            false,
        )?;
        let limit = fd.read_at(0, &mut [0; limit::MAX_SIZE]).map(Limit::parse);
        fd.close();
        limit
    }

    fn path(&self, file: &str) -> Path {
        let mut path = Path::new();
        [self.folder, b"/", file.as_bytes()]
            .into_iter()
            .for_each(|part| path.push(part));
        path
    }
}
