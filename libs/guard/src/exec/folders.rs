//! Checks that the guards are in their folders before a program starts. The loader skips a library
//! that is missing, and would run any other that had taken its place.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tranche_ledger::{GUARD_FILE, MAX_POOLS};
use tranche_sys::{self as sys, Access, Errno, Fd};

use crate::{environment::pool_folders, text::Text};

/// How long `tranche run` gets to put a deleted folder back. Where it does not, as in a `chroot`,
/// the program starts all the same, and the loader says that it has no guard.
const RESTORE_TIMEOUT_MS: u64 = 2000;
const POLL_INTERVAL_MS: u64 = 10;
const ROOT: u32 = 0;

/// Who owned each guard when this process loaded it.
static OWNERS: [AtomicU32; MAX_POOLS] = [const { AtomicU32::new(ROOT) }; MAX_POOLS];

unsafe extern "C" {
    safe fn geteuid() -> u32;
}

pub fn note_owners() {
    for (folder, noted) in pool_folders().zip(&OWNERS) {
        noted.store(owner_of_guard(folder).unwrap_or(ROOT), Relaxed);
    }
}

/// Waits for any guard that has been deleted. It fails if one has become another user's.
pub fn wait_for_guards() -> Option<()> {
    let deadline = sys::monotonic_ms() + RESTORE_TIMEOUT_MS;
    for (folder, noted) in pool_folders().zip(&OWNERS) {
        let mut found = owner_of_guard(folder);
        while found == Err(Errno::ENOENT) && sys::monotonic_ms() < deadline {
            sys::sleep_ms(POLL_INTERVAL_MS);
            found = owner_of_guard(folder);
        }
        // A new user namespace shows the same owner under this process's new number.
        if found.is_ok_and(|owner| ![noted.load(Relaxed), geteuid(), ROOT].contains(&owner)) {
            let _ = Fd::STDERR.write(
                b"tranche: another user has replaced the guard library in LD_PRELOAD, so no program \
                  can be started. Start the command again with `tranche run`.\n",
            );
            return None;
        }
    }
    Some(())
}

fn owner_of_guard(folder: &[u8]) -> sys::Result<u32> {
    let path = Text::<1024>::concat(&[folder, b"/", GUARD_FILE.as_bytes()]);
    let file = Fd::open(path.as_c_str().ok_or(Errno::EFAULT)?, Access::ReadOnly)?;
    let stat = file.stat();
    file.close();
    Ok(stat?.owner)
}
