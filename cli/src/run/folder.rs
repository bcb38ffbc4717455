//! The temporary folder that holds a command's pool and libraries.

use std::{
    env,
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    process,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, geteuid};
use tempfile::TempDir;
use tranche_ledger::{GUARD_FILE, LEDGER_FILE, LIMIT_FILE, MAX_POOLS, limit::Limit};
use tranche_node_agent::pool_files;

const PREFIX: &str = "tranche-run-";
/// The build of the guard that keeps itself in `LD_PRELOAD`.
const GUARD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard_for_run.so"));
/// Nobody else may open the ledger until it has its own mode.
const WHILE_FILLED: u32 = 0o700;
/// A process that changes user must still load the guard, which then gives it no memory.
const ONCE_FILLED: u32 = 0o711;

/// Removed when dropped. If its keeper is killed first, the next `tranche run` removes it.
pub struct PoolFolder {
    folder: TempDir,
    limit: Limit,
    /// Locked for as long as the folder is in use, which systemd's cleaner respects too.
    claim: File,
    /// Kept open, so that the accounts in it outlast its name.
    ledger: File,
}

impl PoolFolder {
    pub fn create(limit: &Limit) -> Result<Self> {
        let outer = env::var("LD_PRELOAD")
            .unwrap_or_default()
            .matches(GUARD_FILE)
            .count();
        ensure!(
            outer + 1 < MAX_POOLS,
            "shares can be nested at most {} deep",
            MAX_POOLS - 1
        );
        in_temporary_folder(|parent| Self::create_in(parent, limit))
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.claim.as_raw_fd(), self.ledger.as_raw_fd()]
    }

    pub fn missing_files(&self) -> usize {
        let libraries = crate::LIBRARIES.0.iter().map(|(name, _)| *name);
        libraries
            .chain([LIMIT_FILE, LEDGER_FILE])
            .filter(|name| !self.path().join(name).exists())
            .count()
    }

    /// Puts back whatever has been deleted. Old and new processes still share one ledger.
    pub fn restore(&mut self) -> Result<()> {
        let _ = DirBuilder::new().mode(WHILE_FILLED).create(self.path());
        if !is_our_folder(self.path()) {
            self.folder.disable_cleanup(true);
            bail!("another user has taken the name");
        }
        self.folder.disable_cleanup(false);
        if self.claim.metadata()?.nlink() == 0 {
            self.claim = claim(self.path())?;
        }
        let ledger = self.path().join(LEDGER_FILE);
        if !ledger.exists() {
            symlink(
                format!("/proc/{}/fd/{}", process::id(), self.ledger.as_raw_fd()),
                ledger,
            )?;
        }
        pool_files::create_limit(self.path(), &self.limit)?;
        Ok(add_libraries(self.path(), pool_files::write_once)?)
    }

    fn create_in(parent: &Path, limit: &Limit) -> Result<Self> {
        remove_abandoned(parent);
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(WHILE_FILLED))
            .tempdir_in(parent)?;
        let claim = claim(folder.path())?;
        pool_files::create(folder.path(), limit)?;
        let ledger = File::open(folder.path().join(LEDGER_FILE))?;
        // Whoever can write it can cut it short, which kills every process that has it mapped.
        ledger.set_permissions(Permissions::from_mode(0o600))?;
        add_libraries(folder.path(), pool_files::write_scratch)?;
        Ok(Self {
            folder,
            limit: *limit,
            claim,
            ledger,
        })
    }
}

fn claim(folder: &Path) -> Result<File> {
    let claim = File::open(folder)?;
    claim.lock().context("cannot lock")?;
    Ok(claim)
}

/// The guard comes last, because programs that are about to start wait for it alone.
fn add_libraries(folder: &Path, write: fn(&Path, &[u8], u32) -> io::Result<()>) -> io::Result<()> {
    crate::LIBRARIES.unpack(folder, |path, contents, mode| {
        if path.ends_with(GUARD_FILE) {
            Ok(())
        } else {
            write(path, contents, mode)
        }
    })?;
    fs::set_permissions(folder, Permissions::from_mode(ONCE_FILLED))?;
    write(&folder.join(GUARD_FILE), GUARD, 0o555)
}

fn is_our_folder(path: &Path) -> bool {
    fs::symlink_metadata(path)
        .is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw())
}

/// Tries `make` in each of the usual temporary folders from which a library could be preloaded.
pub fn in_temporary_folder<T>(make: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let attempt = |parent: &Path| {
        let parent = parent.canonicalize()?;
        // The loader splits LD_PRELOAD at these, or expands them, and has no way to quote them.
        let plain = !parent
            .as_os_str()
            .as_encoded_bytes()
            .iter()
            .any(|byte| b": $".contains(byte));
        ensure!(
            plain && parent.as_os_str().len() < 512,
            "LD_PRELOAD cannot carry its name"
        );
        ensure!(pool_files::can_execute(&parent), "it is mounted noexec");
        make(&parent)
    };
    let mut failures = Vec::new();
    for parent in [env::temp_dir(), "/dev/shm".into(), "/var/tmp".into()] {
        match attempt(&parent) {
            Ok(made) => return Ok(made),
            Err(error) => failures.push(format!("{parent:?}: {error:#}")),
        }
    }
    bail!(
        "no folder can hold the guard ({}); set TMPDIR to one that can",
        failures.join("; ")
    )
}

fn remove_abandoned(parent: &Path) {
    let is_abandoned = |path: &PathBuf| {
        // The guard is written after the lock is taken.
        is_our_folder(path)
            && path.join(GUARD_FILE).exists()
            && File::open(path).is_ok_and(|claim| claim.try_lock().is_ok())
            && process_in(path).is_none()
    };
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let candidates = entries.filter(|entry| {
        entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(PREFIX.as_bytes())
    });
    for path in candidates.map(|entry| entry.path()).filter(is_abandoned) {
        let _ = fs::remove_dir_all(path);
    }
}

/// Some process that has the folder's guard, or would pass it on. A static program has it only in
/// its environment, and one that has written over its environment has it only in its mappings.
pub fn process_in(folder: &Path) -> Option<Pid> {
    let guard = folder.join(GUARD_FILE);
    let guard = guard.to_string_lossy();
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let pid = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
        let names_guard = |file: &str| {
            fs::read(process.path().join(file))
                .is_ok_and(|text| String::from_utf8_lossy(&text).contains(&*guard))
        };
        (names_guard("environ") || names_guard("maps")).then_some(pid)
    })
}
