//! The thread that gives idle memory back when another process of the pool needs it, or when the
//! pool's limit is lowered.

use std::{
    ffi::{CStr, CString},
    os::unix::ffi::OsStringExt,
    path::Path,
    sync::Once,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tranche_ledger::{Error, LEDGER_FILE, SHRINK_TIMEOUT, Shrinker, limit::Uuid};
use tranche_sys::Errno;

use crate::{config::MAX_DEVICES, device, error::warn, limits, panic_boundary, threads};

/// How often the limit is read.
const LIMIT_POLL_MILLISECONDS: u64 = 500;
/// How long streams get to finish with idle memory. It is only a part of the time for which the
/// other process waits, because unmapping takes time too.
const TRIM_TIMEOUT: Duration = Duration::from_millis(SHRINK_TIMEOUT / 4);

const CANNOT_SHRINK: &str = "this process cannot give its idle GPU memory to the other processes \
    under the same limit, because it could not use their ledger or start a thread";

/// Each card of a pool, with its limit in bytes.
type CardLimits = Vec<(Uuid, u64)>;

/// Whether the process is exiting, after which other libraries may be gone. It is held while trimming.
static IS_EXITING: Mutex<bool> = Mutex::new(false);

/// Starts a thread for each pool that the process is in, unless that has been done. The threads
/// follow every change to a limit from this call on, so it must come before a device starts.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // SAFETY: the library is never unloaded.
        unsafe { libc::atexit(at_exit) };
        for folder in limits::POOL_FOLDERS.iter() {
            if start_for_pool(folder).is_none() {
                warn(CANNOT_SHRINK);
            }
        }
    });
}

extern "C" fn at_exit() {
    // The thread may be waiting for work that will never be done.
    if panic_boundary::is_running()
        && let Some(mut is_exiting) = IS_EXITING.try_lock_for(2 * TRIM_TIMEOUT)
    {
        *is_exiting = true;
    }
}

fn start_for_pool(folder: &'static Path) -> Option<()> {
    let ledger = CString::new(folder.join(LEDGER_FILE).into_os_string().into_vec()).ok()?;
    // The thread may not run for a while, and would take a changed limit for the first one.
    let shrinker = open_shrinker(&ledger).ok()?;
    let limits = Limits {
        folder,
        known: read_limits(folder).unwrap_or_default(),
        must_trim: false,
    };
    threads::spawn("tranche-trim", move || {
        if serve(&ledger, shrinker, limits).is_err() {
            warn(CANNOT_SHRINK);
        }
    })
    .ok()
}

/// Gives nothing while the process has no descriptor to spare.
fn open_shrinker(ledger: &CStr) -> Result<Option<Shrinker>, Error> {
    match Shrinker::open(ledger) {
        Err(Error::System(Errno::EMFILE | Errno::ENFILE)) => Ok(None),
        opened => opened.map(Some),
    }
}

fn read_limits(folder: &Path) -> Option<CardLimits> {
    limits::read(folder).map(|limit| limit.cards().to_vec())
}

fn serve(ledger: &CStr, mut shrinker: Option<Shrinker>, mut limits: Limits) -> Result<(), Error> {
    let on_request = || unless_exiting(|| _ = device::trim_all_within(TRIM_TIMEOUT));
    loop {
        let has_served = match &mut shrinker {
            Some(shrinker) => shrinker.serve(LIMIT_POLL_MILLISECONDS, on_request).is_ok(),
            None => {
                thread::sleep(Duration::from_millis(LIMIT_POLL_MILLISECONDS));
                false
            }
        };
        // The program may have closed the descriptor, as daemons close all that they do not know.
        if !has_served {
            shrinker = open_shrinker(ledger)?;
        }
        limits.follow();
    }
}

/// One pool's limits, as they were last read.
struct Limits {
    folder: &'static Path,
    known: CardLimits,
    /// After a limit is lowered, trimming goes on until the streams have caught up.
    must_trim: bool,
}

impl Limits {
    fn follow(&mut self) {
        let changed = read_limits(self.folder).filter(|limits| *limits != self.known);
        if let Some(changed) = &changed {
            let mut cards = changed.iter().zip(&self.known);
            self.must_trim |= cards.any(|((_, new), (_, old))| new < old);
        }
        if self.must_trim {
            unless_exiting(|| self.must_trim = device::trim_all_within(TRIM_TIMEOUT));
        }
        if let Some(changed) = changed {
            self.known = changed;
            // Applying the same choices again makes their fractions follow the new limit.
            unless_exiting(|| _ = device::configure(0..MAX_DEVICES, |_, _| Ok(())));
        }
    }
}

fn unless_exiting(step: impl FnOnce()) {
    let is_exiting = IS_EXITING.lock();
    if !*is_exiting {
        let _ = panic_boundary::catch_ffi(|| {
            step();
            Ok(())
        });
    }
}
