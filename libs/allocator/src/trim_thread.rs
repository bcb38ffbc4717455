//! The thread that gives idle memory back when another process of the pool needs it, or when the
//! pool's limit is lowered.

use std::{ffi::CString, os::unix::ffi::OsStringExt, path::Path, sync::Once, time::Duration};

use parking_lot::Mutex;
use tranche_ledger::{LEDGER_FILE, SHRINK_TIMEOUT, Shrinker, limit::Uuid};

use crate::{config::MAX_DEVICES, device, error::warn, limits, panic_boundary, threads};

/// How often the limit is read.
const LIMIT_POLL_MILLISECONDS: u64 = 500;
/// How long streams get to finish with idle memory. It is only a part of the time for which the
/// other process waits, because unmapping takes time too.
const TRIM_TIMEOUT: Duration = Duration::from_millis(SHRINK_TIMEOUT / 4);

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
                warn(
                    "this process cannot give its idle GPU memory to the other processes under \
                     the same limit, because it could not open their ledger or start a thread",
                );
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
    let shrinker = Shrinker::open(&ledger).ok()?;
    // The thread may not run for a while, and would take a changed limit for the first one.
    let first_limits = read_limits(folder).unwrap_or_default();
    threads::spawn("tranche-trim", move || {
        serve(folder, shrinker, first_limits)
    })
    .ok()
}

fn read_limits(folder: &Path) -> Option<CardLimits> {
    limits::read(folder).map(|limit| limit.cards().to_vec())
}

fn serve(folder: &Path, mut shrinker: Shrinker, mut known_limits: CardLimits) {
    let on_request = || unless_exiting(|| _ = device::trim_all_within(TRIM_TIMEOUT));
    // After a limit is lowered, trimming goes on until the streams have caught up.
    let mut must_trim = false;
    while shrinker.serve(LIMIT_POLL_MILLISECONDS, on_request).is_ok() {
        let new_limits = read_limits(folder).filter(|limits| *limits != known_limits);
        if let Some(new_limits) = &new_limits {
            let mut cards = new_limits.iter().zip(&known_limits);
            must_trim |= cards.any(|((_, new), (_, old))| new < old);
        }
        if must_trim {
            unless_exiting(|| must_trim = device::trim_all_within(TRIM_TIMEOUT));
        }
        if let Some(new_limits) = new_limits {
            known_limits = new_limits;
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
