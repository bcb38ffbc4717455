//! The pools that this process is in. A charge must fit every one of them.
//!
//! A pod's pool is at a fixed path, so nothing in the environment can take a process out of it.
//! `tranche run` adds a pool by putting a guard from that pool's folder in `LD_PRELOAD`.

use core::{
    ffi::{CStr, c_char},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

use tranche_ledger::{
    Account, Error, GUARD_FILE, LEDGER_FILE, LIMIT_FILE, MAX_POOLS, POD_LIBRARIES, POD_POOL,
    POD_ROOT,
    limit::{self, Limit, Uuid},
    sys::{self, Errno, Fd},
};

use crate::{report::Refusal, text::Text};

/// How long a limit is used before its file is read again, in milliseconds.
const LIMIT_LIFETIME: u64 = 100;

type Path = Text<4096>;

/// A copy of `LD_PRELOAD` as it was at the start. Null until it is known to name a guard.
static PRELOAD: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
}

/// Keeps `LD_PRELOAD`, which programs unset or write over. Only the first call counts.
pub extern "C" fn note_environment() {
    if !PRELOAD.load(Ordering::Acquire).is_null() {
        return;
    }
    // SAFETY: the name ends in NUL.
    let value = unsafe { getenv(c"LD_PRELOAD".as_ptr()) };
    if value.is_null() {
        return;
    }
    // SAFETY: `getenv` gives a C string.
    let value = unsafe { CStr::from_ptr(value) }.to_bytes_with_nul();
    if folders(value).next().is_some()
        && let Ok(copy) = sys::map(None, value.len())
    {
        // SAFETY: the new mapping is as long as the value, and nothing else refers to it.
        unsafe { ptr::copy_nonoverlapping(value.as_ptr(), copy.as_ptr(), value.len()) };
        PRELOAD.store(copy.as_ptr(), Ordering::Release);
    }
}

/// The pools that a value of `LD_PRELOAD` names.
fn folders(preload: &[u8]) -> impl Iterator<Item = &[u8]> {
    preload
        .split(|byte| b": \0".contains(byte))
        .filter_map(|library| library.strip_suffix(GUARD_FILE.as_bytes())?.strip_suffix(b"/"))
        .filter(|folder| *folder != POD_LIBRARIES.as_bytes())
}

/// A card's size as this process is to see it.
#[derive(Clone, Copy)]
pub struct View {
    pub total: u64,
    pub free: u64,
}

impl View {
    pub const NOTHING: Self = Self { total: 0, free: 0 };
}

pub struct Pools {
    list: [Option<Pool>; MAX_POOLS],
}

impl Pools {
    pub const fn new() -> Self {
        Self { list: [const { None }; MAX_POOLS] }
    }

    pub fn charge(&mut self, card: Uuid, bytes: u64) -> Result<(), Refusal> {
        self.discover()?;
        let mut charged = 0;
        let result =
            self.all().try_for_each(|pool| pool.charge(card, bytes).map(|()| charged += 1));
        if result.is_err() {
            self.all().take(charged).for_each(|pool| pool.release(card, bytes));
        }
        result
    }

    pub fn release(&mut self, card: Uuid, bytes: u64) {
        self.all().for_each(|pool| pool.release(card, bytes));
    }

    pub fn view(&mut self, card: Uuid) -> View {
        let _ = self.discover();
        let views = self.all().map(|pool| pool.view(card).unwrap_or(View::NOTHING));
        let lower =
            |a: View, b: View| View { total: a.total.min(b.total), free: a.free.min(b.free) };
        views.reduce(lower).unwrap_or(View::NOTHING)
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Pool> {
        self.list.iter_mut().flatten()
    }

    fn discover(&mut self) -> Result<(), Refusal> {
        if self.all().next().is_some() {
            return Ok(());
        }
        // Another library's constructor may get here before ours has run.
        note_environment();
        let preload = PRELOAD.load(Ordering::Acquire);
        // SAFETY: the copy ends in NUL, and is never changed or unmapped.
        let preload =
            if preload.is_null() { c"" } else { unsafe { CStr::from_ptr(preload.cast()) } };
        let in_pod = Path::of(format_args!("{POD_ROOT}"))
            .as_c_str()
            .is_some_and(|root| !sys::is_absent(root));
        let named =
            in_pod.then_some(POD_POOL.as_bytes()).into_iter().chain(folders(preload.to_bytes()));
        for folder in named {
            // A pool that is named twice is charged once.
            match self
                .list
                .iter_mut()
                .find(|place| place.as_ref().is_none_or(|pool| pool.folder == folder))
            {
                Some(place) => {
                    *place = Some(Pool { folder, limit: None, read_at: None, account: None })
                }
                None => {
                    *self = Self::new();
                    return Err(Refusal::NestedTooDeep);
                }
            }
        }
        self.all().next().map(drop).ok_or(Refusal::NoPool)
    }
}

struct Pool {
    folder: &'static [u8],
    /// The last limit that could be read. Its columns stay good for releases whatever follows.
    limit: Option<Limit>,
    /// When the limit was last found sound.
    read_at: Option<u64>,
    account: Option<Account>,
}

impl Pool {
    fn charge(&mut self, card: Uuid, bytes: u64) -> Result<(), Refusal> {
        let (column, limit) = self.find(card)?;
        let folder = self.folder;
        self.with_account(|account, path| account.charge(path, column, bytes, limit)).map_err(
            |error| match error {
                Error::OverLimit { used } => Refusal::OverLimit { used, limit },
                error => Refusal::BadLedger { folder, error },
            },
        )
    }

    fn release(&mut self, card: Uuid, bytes: u64) {
        if let (Some(account), Some(limit)) = (&mut self.account, &self.limit)
            && let Some((column, _)) = limit.find(card)
        {
            account.release(column, bytes);
        }
    }

    fn view(&mut self, card: Uuid) -> Option<View> {
        let (column, total) = self.find(card).ok()?;
        let used = self.with_account(|account, path| account.used(path, column));
        Some(View { total, free: used.map_or(0, |used| total.saturating_sub(used)) })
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

    /// A card's column and limit.
    fn find(&mut self, card: Uuid) -> Result<(usize, u64), Refusal> {
        let now = sys::milliseconds();
        if self.read_at.is_none_or(|then| now.wrapping_sub(then) >= LIMIT_LIFETIME) {
            match self.read_limit() {
                Ok(Some(limit)) => (self.limit, self.read_at) = (Some(limit), Some(now)),
                // Running short of descriptors says nothing about the file.
                Err(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) => {}
                _ => self.read_at = None,
            }
        }
        let limit = self
            .read_at
            .and(self.limit.as_ref())
            .ok_or(Refusal::BadLimit { folder: self.folder })?;
        limit.find(card).ok_or(Refusal::ForeignCard { card })
    }

    fn read_limit(&self) -> sys::Result<Option<Limit>> {
        let fd = Fd::open(self.path(LIMIT_FILE).as_c_str().ok_or(Errno::ENOENT)?, false)?;
        let limit = fd.read_start(&mut [0; limit::MAX_SIZE]).map(Limit::parse);
        fd.close();
        limit
    }

    fn path(&self, file: &str) -> Path {
        let mut path = Path::new();
        [self.folder, b"/", file.as_bytes()].into_iter().for_each(|part| path.push(part));
        path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_guard_in_the_variable_names_a_pool() {
        let value = b"/a/libtranche_guard.so:libm.so.6 /.tranche/lib/libtranche_guard.so /b/libtranche_guard.so";
        assert_eq!(folders(value).collect::<Vec<_>>(), [b"/a", b"/b"]);
    }
}
