//! A pod can write to its ledger, so each ledger has a file system with room for nothing more.
//!
//! It is in memory, and its pages are charged to whoever first touches them. A reboot takes it,
//! along with the processes that it spoke of.

use std::{
    ffi::CString,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use tempfile::NamedTempFile;
use tranche_ledger::{ELASTIC_SIZE, LEDGER_FILE, layout};

use super::{
    pool_files::{can_hold_devices, make_folder, write_once},
    root::HostRoot,
};

const EXTENSION: &str = "ledger";

/// The ledger of the pool with this folder.
pub fn path(pool: &Path) -> PathBuf {
    pool.with_extension(EXTENSION).join(LEDGER_FILE)
}

/// Where a pool keeps its own device file: in its folder, unless the node mounts the state folder
/// `root` with `nodev`.
pub fn device_folder(pool: &Path, root: &Path, host: &HostRoot) -> PathBuf {
    if can_hold_devices(&host.view(root)) {
        pool.into()
    } else {
        pool.with_extension(EXTENSION)
    }
}

/// Gives a pool its ledger, unless it has one.
pub fn create(pool: &Path, is_elastic: bool) -> io::Result<()> {
    let size = if is_elastic {
        ELASTIC_SIZE
    } else {
        layout::SIZE
    };
    // A container gets the ledger mounted over this.
    write_once(&pool.join(LEDGER_FILE), &[], 0o444)?;
    let volume = pool.with_extension(EXTENSION);
    make_folder(&volume)?;
    if fs::metadata(&volume)?.dev() == fs::metadata(pool)?.dev() {
        let options = CString::new(format!("size={size},nr_inodes=4,mode=755"))?;
        let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
        mount("tranche", &volume, "tmpfs", flags, options.as_c_str())?;
    }
    if !path(pool).exists() {
        let mut file = NamedTempFile::new_in(&volume)?;
        file.write_all(layout::SIGNATURE)?;
        file.as_file().set_len(size as u64)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(0o666))?;
        file.persist(path(pool))?;
    }
    Ok(())
}

/// Whether a path is named as a ledger's file system is.
pub fn is_volume(path: &Path) -> bool {
    let number = path
        .file_stem()
        .and_then(|stem| stem.to_str()?.parse::<usize>().ok());
    number.is_some()
        && path
            .extension()
            .is_some_and(|extension| extension == EXTENSION)
}

/// Unmounts the ledgers in a pod's folder.
pub fn remove_all(pod: &Path) {
    let Ok(entries) = fs::read_dir(pod) else {
        return;
    };
    let paths = entries.flatten().map(|entry| entry.path());
    for volume in paths.filter(|path| is_volume(path)) {
        while unmount(&volume, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
    }
}
