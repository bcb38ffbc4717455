//! The temporary folder that holds a command's pool and libraries.

use std::{
    env,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use tranche_ledger::{GUARD_FILE, LEDGER_FILE, MAX_POOLS, limit::Limit};
use tranche_node_agent::pool_files;

const PREFIX: &str = "tranche-run-";

/// Removed when dropped. If its owner is killed first, the next `tranche run` removes it.
pub struct PoolFolder {
    folder: TempDir,
    /// Locked for as long as the folder is in use.
    _claim: File,
}

impl PoolFolder {
    pub fn create(limit: &Limit) -> Result<Self> {
        let outer = env::var("LD_PRELOAD").unwrap_or_default().matches(GUARD_FILE).count();
        ensure!(outer + 1 < MAX_POOLS, "shares can be nested at most {} deep", MAX_POOLS - 1);
        in_temporary_folder(|parent| Self::create_in(parent, limit))
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    fn create_in(parent: &Path, limit: &Limit) -> Result<Self> {
        remove_abandoned(parent);
        let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?;
        let claim = File::open(&folder)?;
        claim.lock().context("cannot lock")?;
        pool_files::create(folder.path(), limit)?;
        crate::LIBRARIES.unpack(folder.path(), pool_files::write_scratch)?;
        // A process that changes user must still load the guard. Only root's processes can do that,
        // so nobody else's ledger is left open to other users.
        if !rustix::process::geteuid().is_root() {
            fs::set_permissions(folder.path().join(LEDGER_FILE), Permissions::from_mode(0o600))?;
        }
        fs::set_permissions(&folder, Permissions::from_mode(0o711))?;
        Ok(Self { folder, _claim: claim })
    }
}

/// Tries `make` in each of the usual temporary folders from which a library could be preloaded.
pub fn in_temporary_folder<T>(make: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let attempt = |parent: &Path| {
        let parent = parent.canonicalize()?;
        // The loader splits LD_PRELOAD at these, or expands them, and has no way to quote them.
        let plain = !parent.as_os_str().as_encoded_bytes().iter().any(|byte| b": $".contains(byte));
        ensure!(plain && parent.as_os_str().len() < 512, "LD_PRELOAD cannot carry its name");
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
    bail!("no folder can hold the guard ({}); set TMPDIR to one that can", failures.join("; "))
}

fn remove_abandoned(parent: &Path) {
    let is_abandoned = |path: &PathBuf| {
        let ours = |found: fs::Metadata| {
            found.is_dir() && found.uid() == rustix::process::geteuid().as_raw()
        };
        // The guard is written after the lock is taken.
        fs::symlink_metadata(path).is_ok_and(ours)
            && path.join(GUARD_FILE).exists()
            && File::open(path).is_ok_and(|claim| claim.try_lock().is_ok())
            && !is_in_use(path)
    };
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let candidates =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()));
    for path in candidates.map(|entry| entry.path()).filter(is_abandoned) {
        let _ = fs::remove_dir_all(path);
    }
}

/// Whether some process has outlived the folder's owner. What it starts would be left unlimited.
fn is_in_use(folder: &Path) -> bool {
    let name = folder.to_string_lossy();
    let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.any(|process| {
        fs::read_to_string(process.path().join("maps")).is_ok_and(|maps| maps.contains(&*name))
    })
}
