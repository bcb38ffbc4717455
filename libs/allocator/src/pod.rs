//! The limits that this process runs under, and lending idle memory to the others that share them.

use std::{
    ffi::{CString, OsStr},
    fs,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    sync::{LazyLock, Once},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tranche_ledger::{
    GUARD_FILE, LEDGER_FILE, LIMIT_FILE, POD_LIBRARIES, POD_POOL, SHRINK_TIMEOUT, Shrinker,
    limit::{Limit, Uuid},
};

use crate::{config::MAX_DEVICES, device, error::warn, panic_boundary};

/// How often a limit is looked at, in milliseconds.
const WATCH: u64 = 500;
/// How long streams get to finish with memory that is to be lent. Unmapping it takes time too.
const PATIENCE: Duration = Duration::from_millis(SHRINK_TIMEOUT / 4);

/// The folders of this process's shares. Each guard that it has loaded stands for one.
static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let mut folders = Vec::new();
    tranche_sys::loader::each_image(|image| {
        let path = Path::new(OsStr::from_bytes(image.name()));
        match path.parent().filter(|_| path.ends_with(GUARD_FILE)) {
            Some(folder) if folder == Path::new(POD_LIBRARIES) => folders.push(POD_POOL.into()),
            folder => folders.extend(folder.map(PathBuf::from)),
        }
    });
    folders
});

/// Whether the process is ending, after which other libraries may be gone. Held while lending.
static ENDING: Mutex<bool> = Mutex::new(false);

/// The lowest limit on a card.
pub fn limit(card: [u8; 16]) -> Option<u64> {
    let on_card =
        |folder: &PathBuf| Some(read_limit(folder)?.find(Uuid(u128::from_be_bytes(card)))?.1);
    FOLDERS.iter().filter_map(on_card).min()
}

/// Starts a thread for each share, unless that has been done.
pub fn start_lending() {
    extern "C" fn at_exit() {
        // The thread may be waiting for work that will never be done.
        if let Some(mut ending) = panic_boundary::is_running()
            .then(|| ENDING.try_lock_for(2 * PATIENCE))
            .flatten()
        {
            *ending = true;
        }
    }
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // SAFETY: the library is never unloaded.
        unsafe { libc::atexit(at_exit) };
        for folder in FOLDERS.iter() {
            let ledger = CString::new(folder.join(LEDGER_FILE).into_os_string().into_vec());
            let lender = Shrinker::open(&ledger.unwrap_or_default()).ok();
            if !lender.is_some_and(|lender| spawn("tranche-lender", move || lend(folder, lender))) {
                warn("this process cannot give idle GPU memory to the others of its share");
            }
        }
    });
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> bool {
    // SAFETY: zeroes are a valid set, and this thread's own mask is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.is_ok()
    }
}

fn lend(folder: &Path, mut lender: Shrinker) {
    let cards = || read_limit(folder).map(|limit| limit.cards().to_vec());
    let (mut known, mut owes) = (cards().unwrap_or_default(), false);
    while lender
        .serve(WATCH, || unless_ending(|| _ = device::lend(PATIENCE)))
        .is_ok()
    {
        let changed = cards().filter(|now| *now != known);
        owes |= changed
            .iter()
            .flatten()
            .zip(&known)
            .any(|((_, now), (_, before))| now < before);
        if owes {
            unless_ending(|| owes = device::lend(PATIENCE));
        }
        if let Some(now) = changed {
            known = now;
            // Fractions follow the limit.
            unless_ending(|| _ = device::configure(0..MAX_DEVICES, |_, _| Ok(())));
        }
    }
}

fn unless_ending(step: impl FnOnce()) {
    let ending = ENDING.lock();
    let _ = panic_boundary::catch_ffi(|| Ok((!*ending).then(step)));
}

fn read_limit(folder: &Path) -> Option<Limit> {
    Limit::parse(&fs::read(folder.join(LIMIT_FILE)).ok()?)
}
