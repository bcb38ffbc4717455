//! The limits that a process is already under: those of `tranche run`, and its pod's.

use std::{
    env,
    ffi::{CString, OsStr, OsString},
    fs, io,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::{Path, PathBuf},
    ptr,
};

use anyhow::{Context, Result};
use tranche_ledger::{GUARD_FILE, LEDGER_FILE, POD_LIBRARIES, POD_POOL};

const PRELOAD: &str = "LD_PRELOAD";

/// A name for the innermost pool that this process is in. The driver shows it that pool in place of
/// the card, so it shares its bookings only with the processes that give the same name.
pub fn own_pool() -> Option<String> {
    let preload = env::var_os(PRELOAD).unwrap_or_default();
    if let Some(folder) = libraries(preload.as_bytes()).filter_map(run_folder).last() {
        return Some(folder.to_string_lossy().into());
    }
    // Every pod sees its pool at the same path.
    let ledger = fs::metadata(Path::new(POD_POOL).join(LEDGER_FILE)).ok()?;
    Some(format!("{POD_POOL} {} {}", ledger.dev(), ledger.ino()))
}

/// The folder of each `tranche run` that a process is under, outermost first. It is None if this
/// user may not inspect the process.
pub fn run_folders_of(pid: u32) -> Option<Vec<PathBuf>> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let preload = environment
        .split(|byte| *byte == 0)
        .find_map(|variable| variable.strip_prefix(b"LD_PRELOAD="));
    let folders = libraries(preload.unwrap_or_default()).filter_map(run_folder);
    Some(folders.map(PathBuf::from).collect())
}

/// Under `tranche run`, starts this program again without that guard, so that it sees the whole
/// cards. It is for commands that take no GPU memory, and returns only if there is no such guard.
pub fn leave_run_limits() -> Result<()> {
    let preload = env::var_os(PRELOAD).unwrap_or_default();
    let (guards, others): (Vec<_>, Vec<_>) =
        libraries(preload.as_bytes()).partition(|library| run_folder(library).is_some());
    if guards.is_empty() {
        return Ok(());
    }
    let variables = env::vars_os()
        .filter(|(name, _)| name != PRELOAD)
        .chain([(PRELOAD.into(), OsString::from_vec(others.join(&b':')))])
        .map(|(name, value)| [name, value].join(OsStr::new("=")));
    let (arguments, variables) = (c_strings(env::args_os())?, c_strings(variables)?);
    let program = CString::new(env::current_exe()?.into_os_string().into_vec())?;
    let pointers = |strings: &[CString]| -> Vec<_> {
        let pointers = strings.iter().map(|string| string.as_ptr());
        pointers.chain([ptr::null()]).collect()
    };
    let (argv, envp) = (pointers(&arguments), pointers(&variables));
    // The guard would put itself back if the C library's `execve` were called.
    // SAFETY: both lists end in a null pointer, and their strings outlive the call.
    unsafe {
        libc::syscall(
            libc::SYS_execve,
            program.as_ptr(),
            argv.as_ptr(),
            envp.as_ptr(),
        )
    };
    Err(io::Error::last_os_error()).context("cannot look at the cards from outside the limit")
}

fn c_strings(strings: impl Iterator<Item = OsString>) -> Result<Vec<CString>> {
    strings
        .map(|string| Ok(CString::new(string.into_vec())?))
        .collect()
}

fn libraries(preload: &[u8]) -> impl Iterator<Item = &[u8]> {
    preload.split(|byte| b": ".contains(byte))
}

fn run_folder(library: &[u8]) -> Option<&Path> {
    let library = Path::new(OsStr::from_bytes(library));
    let is_run_guard = library.ends_with(GUARD_FILE) && !library.starts_with(POD_LIBRARIES);
    library.parent().filter(|_| is_run_guard)
}
