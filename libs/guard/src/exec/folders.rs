//! Checks that the guards are in their folders before a program starts. The loader skips a library
//! that is missing, and would run any other that had taken its place.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tranche_ledger::{
    GUARD_FILE, MAX_POOLS,
    sys::{self, Errno, Fd},
};

use crate::{environment::pool_folders, text::Text};

/// How long the keeper of a deleted folder gets to put it back. Where none does, as in a `chroot`,
/// the program starts all the same, and the loader says that it has no guard.
const RESTORE_TIMEOUT_MS: u64 = 2000;
const PAUSE_MS: u64 = 10;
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
pub fn await_guards() -> Option<()> {
    let deadline = sys::milliseconds() + RESTORE_TIMEOUT_MS;
    for (folder, noted) in pool_folders().zip(&OWNERS) {
        let mut found = owner_of_guard(folder);
        while found == Err(Errno::ENOENT) && sys::milliseconds() < deadline {
            sys::sleep(PAUSE_MS);
            found = owner_of_guard(folder);
        }
        // A new user namespace shows the same owner under this process's new number.
        if found.is_ok_and(|owner| ![noted.load(Relaxed), geteuid(), ROOT].contains(&owner)) {
            let _ = Fd(2)
                .write(b"tranche: another user has replaced the guard, so no program may start\n");
            return None;
        }
    }
    Some(())
}

fn owner_of_guard(folder: &[u8]) -> sys::Result<u32> {
    let mut path = Text::<1024>::new();
    for part in [folder, b"/", GUARD_FILE.as_bytes()] {
        path.push(part);
    }
    let file = Fd::open(path.as_c_str().ok_or(Errno::EFAULT)?, false)?;
    let mut stat = [0u32; 36];
    // SAFETY: `struct stat` is 144 bytes.
    let result = unsafe { sys::syscall(sys::Call::Fstat, [file.0, sys::out(&mut stat)]) };
    file.close();
    let [_, _, _, _, _, _, _, owner, ..] = stat;
    result.map(|_| owner)
}
