//! The temporary folder that holds a command's limit file, ledger and libraries.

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
use rustix::process::geteuid;
use tempfile::TempDir;
use tranche_ledger::{
    COMPUTE_FILE, GUARD_FILE, LEDGER_FILE, LIMIT_FILE, MAX_CARDS, MAX_POOLS, compute::ComputeFile,
    limit::Limit, reader::GpuUsage,
};
use tranche_node_agent::host::pool_files;

use crate::{
    libraries::{GUARD_FOR_RUN, LIBRARIES},
    temp_dir::create_in_temp_dir,
};

const NAME_PREFIX: &str = "tranche-run-";
/// The folder's mode while it is filled: no other user may open the ledger before it has its own mode.
const PRIVATE_MODE: u32 = 0o700;
/// Its mode afterwards. A process that changes user must still load the guard, which then gives it
/// no memory.
const SEARCHABLE_MODE: u32 = 0o711;

/// The folder is removed when this is dropped. If the watcher is killed before that, the next
/// `tranche run` removes it.
pub struct PoolFolder {
    folder: TempDir,
    limit: Limit,
    compute: ComputeFile,
    /// A lock on the folder, held for as long as it is in use. systemd-tmpfiles respects it too.
    lock: File,
    ledger: OpenLedger,
}

/// A ledger that is kept open, so that its contents survive its deletion.
pub struct OpenLedger(File);

impl OpenLedger {
    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// The figures for each card of the limit, unless the ledger is damaged.
    pub fn read(&self) -> Option<[GpuUsage; MAX_CARDS]> {
        pool_files::read_ledger(Path::new(&format!("/proc/self/fd/{}", self.descriptor())))
    }

    /// A path by which this user's other processes can open it.
    fn path_for_others(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.descriptor()).into()
    }
}

/// Fails if this process is already in as many pools as a guard can hold it to.
pub fn check_nesting() -> Result<()> {
    let preload = env::var("LD_PRELOAD").unwrap_or_default();
    let outer_pools = preload.matches(GUARD_FILE).count();
    ensure!(
        outer_pools + 1 < MAX_POOLS,
        "`tranche run` can be nested at most {} deep",
        MAX_POOLS - 1
    );
    Ok(())
}

impl PoolFolder {
    pub fn create(limit: &Limit, compute: ComputeFile) -> Result<Self> {
        create_in_temp_dir(|parent| Self::create_in(parent, limit, compute))
    }

    fn create_in(parent: &Path, limit: &Limit, compute: ComputeFile) -> Result<Self> {
        remove_abandoned(parent);
        let folder = tempfile::Builder::new()
            .prefix(NAME_PREFIX)
            .permissions(Permissions::from_mode(PRIVATE_MODE))
            .tempdir_in(parent)?;
        let lock = lock_folder(folder.path())?;
        pool_files::create(folder.path(), limit)?;
        pool_files::write_compute(folder.path(), &compute)?;
        let ledger = File::open(folder.path().join(LEDGER_FILE))?;
        // Whoever can write the ledger can truncate it, which kills every process that has it mapped.
        ledger.set_permissions(Permissions::from_mode(0o600))?;
        add_libraries(folder.path(), pool_files::write_scratch)?;
        Ok(Self {
            folder,
            limit: *limit,
            compute,
            lock,
            ledger: OpenLedger(ledger),
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    pub fn ledger(&self) -> &OpenLedger {
        &self.ledger
    }

    /// Takes over the sizes that `tranche resize` has written into the limit file.
    pub fn follow_resize(&mut self) {
        let uuids = |limit: &Limit| Vec::from_iter(limit.cards().iter().map(|(uuid, _)| *uuid));
        // Once a cleaner has deleted the folder, another user could make one with its name.
        if is_our_folder(self.path())
            && let Some(limit) = pool_files::read_limit(self.path())
            && uuids(&limit) == uuids(&self.limit)
        {
            self.limit = limit;
        }
    }

    /// The descriptors that must stay open while the folder is in use.
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.lock.as_raw_fd(), self.ledger.descriptor()]
    }

    pub fn count_missing_files(&self) -> usize {
        let libraries = LIBRARIES.0.iter().map(|(name, _)| *name);
        libraries
            .chain([LIMIT_FILE, LEDGER_FILE])
            .chain((self.compute != ComputeFile::default()).then_some(COMPUTE_FILE))
            .filter(|name| !self.path().join(name).exists())
            .count()
    }

    /// Puts back whatever has been deleted. Old and new processes still share one ledger.
    pub fn restore(&mut self) -> Result<()> {
        let _ = DirBuilder::new().mode(PRIVATE_MODE).create(self.path());
        let is_ours = is_our_folder(self.path());
        self.folder.disable_cleanup(!is_ours);
        if !is_ours {
            bail!("another user has created a file with the folder's name");
        }
        if self.lock.metadata()?.nlink() == 0 {
            self.lock = lock_folder(self.path())?;
        }
        let ledger = self.path().join(LEDGER_FILE);
        if !ledger.exists() {
            symlink(self.ledger.path_for_others(), ledger)?;
        }
        pool_files::create_limit(self.path(), &self.limit)?;
        pool_files::write_compute(self.path(), &self.compute)?;
        Ok(add_libraries(self.path(), pool_files::write_once)?)
    }
}

fn lock_folder(folder: &Path) -> Result<File> {
    let file = File::open(folder)?;
    file.lock().context("cannot lock the folder")?;
    Ok(file)
}

/// The guard is written last, because programs that are about to start wait only for it.
fn add_libraries(folder: &Path, write: fn(&Path, &[u8], u32) -> io::Result<()>) -> io::Result<()> {
    LIBRARIES.unpack(folder, |path, contents, mode| {
        if path.ends_with(GUARD_FILE) {
            Ok(())
        } else {
            write(path, contents, mode)
        }
    })?;
    fs::set_permissions(folder, Permissions::from_mode(SEARCHABLE_MODE))?;
    write(&folder.join(GUARD_FILE), GUARD_FOR_RUN, 0o555)
}

pub fn is_our_folder(path: &Path) -> bool {
    fs::symlink_metadata(path)
        .is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == geteuid().as_raw())
}

/// Removes the folders of earlier runs whose watchers were killed.
fn remove_abandoned(parent: &Path) {
    let Ok(entries) = fs::read_dir(parent) else {
        return;
    };
    for entry in entries.flatten() {
        let name = entry.file_name();
        let has_prefix = name.as_encoded_bytes().starts_with(NAME_PREFIX.as_bytes());
        if has_prefix && is_abandoned(&entry.path()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn is_abandoned(folder: &Path) -> bool {
    // A folder that is still being created has no guard yet: that is written after the lock is taken.
    is_our_folder(folder)
        && folder.join(GUARD_FILE).exists()
        && File::open(folder).is_ok_and(|file| file.try_lock().is_ok())
        && find_process_using(folder).is_none()
}

/// Some process that has loaded the folder's guard, or would pass it on. A static program names the
/// guard only in its environment, and one that has overwritten its environment only in its mappings.
pub fn find_process_using(folder: &Path) -> Option<u32> {
    let guard = folder.join(GUARD_FILE);
    let guard = guard.to_string_lossy();
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        let names_guard = |file: &str| {
            fs::read(process.path().join(file))
                .is_ok_and(|text| String::from_utf8_lossy(&text).contains(&*guard))
        };
        (names_guard("environ") || names_guard("maps")).then_some(pid)
    })
}
