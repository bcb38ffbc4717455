//! Making and reading the files of a pool, for a pod or for `tranche run`.

use std::{
    ffi::CString,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt, PermissionsExt},
    },
    path::Path,
};

use rustix::fs::{Advice, CWD, FileType, Mode, StatVfsMountFlags, fadvise, mknodat, statvfs};
use tempfile::NamedTempFile;
use tranche_ledger::{
    COMPUTE_FILE, GRANT_FILE, LEDGER_FILE, LIMIT_FILE, MAX_CARDS,
    activity::Activity,
    compute::ComputeFile,
    demand::{self, Demand},
    grant::Grant,
    layout,
    limit::Limit,
    reader::{self, GpuUsage},
};

/// Gives a folder its limit and an empty ledger, unless it has them. Any user who can reach the
/// folder can use the pool.
pub fn create(folder: &Path, limit: &Limit) -> io::Result<()> {
    let mut ledger = layout::SIGNATURE.to_vec();
    // Written out in full, so that a full disk cannot fault a process that has it mapped.
    ledger.resize(layout::SIZE, 0);
    create_limit(folder, limit)?;
    // Last, so that a pool with a ledger is whole.
    write_once(&folder.join(LEDGER_FILE), &ledger, 0o666)
}

/// The same for the limit alone.
pub fn create_limit(folder: &Path, limit: &Limit) -> io::Result<()> {
    write_once(
        &folder.join(LIMIT_FILE),
        limit.to_string().as_bytes(),
        0o444,
    )
}

/// What the pool with this ledger says of itself, unless the ledger is missing or damaged.
pub fn read_ledger(path: &Path) -> Option<[GpuUsage; MAX_CARDS]> {
    reader::read(&c_path(path)?)
}

/// A limit file, unless it is missing or damaged.
pub fn read_limit(folder: &Path) -> Option<Limit> {
    Limit::parse(&fs::read(folder.join(LIMIT_FILE)).ok()?)
}

/// What an elastic pool needs, unless its ledger is missing or damaged.
pub(crate) fn read_demand(ledger: &Path, order_number: u64) -> Option<Demand> {
    demand::read(&c_path(ledger)?, order_number)
}

/// A grant file, unless it is missing or damaged.
pub(crate) fn read_grant(folder: &Path) -> Option<Grant> {
    Grant::parse(&fs::read(folder.join(GRANT_FILE)).ok()?)
}

/// Replaces a grant file.
pub(crate) fn write_grant(folder: &Path, grant: &Grant) -> io::Result<()> {
    replace_without_sync(&folder.join(GRANT_FILE), &grant.to_string())
}

/// A pool's activity on each card, unless its ledger is missing.
pub(crate) fn read_activity(ledger: &Path) -> Option<[Activity; MAX_CARDS]> {
    reader::read_activity(&c_path(ledger)?)
}

/// Replaces a compute file, or removes it if it would list no card.
pub fn write_compute(folder: &Path, file: &ComputeFile) -> io::Result<()> {
    let path = folder.join(COMPUTE_FILE);
    if *file == ComputeFile::default() {
        return fs::remove_file(path).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        });
    }
    replace_without_sync(&path, &file.to_string())
}

/// Replaces a read-only file in one step. It does not wait for the disk, since no process that reads
/// the file outlasts a crash of the node.
fn replace_without_sync(path: &Path, text: &str) -> io::Result<()> {
    let next = path.with_extension("next");
    write_scratch(&next, text.as_bytes(), 0o444)?;
    fs::rename(next, path)
}

fn c_path(path: &Path) -> Option<CString> {
    CString::new(path.as_os_str().as_bytes()).ok()
}

/// Makes a folder that any user of a container can read.
pub fn make_folder(path: &Path) -> io::Result<()> {
    let made = fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)));
    made.map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot make {}: {error}", path.display()),
        )
    })
}

/// Makes a file for the same device as `model`, unless there is one.
pub fn copy_device(model: &Path, path: &Path) -> io::Result<()> {
    let device = fs::metadata(model)?.rdev();
    if !fs::metadata(path).is_ok_and(|found| found.file_type().is_char_device()) {
        let _ = fs::remove_dir(path);
        mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), device)?;
    }
    fs::set_permissions(path, Permissions::from_mode(0o666))
}

/// Whether a device file in this folder could be opened.
pub fn can_hold_devices(folder: &Path) -> bool {
    statvfs(folder).is_ok_and(|volume| !volume.f_flag.contains(StatVfsMountFlags::NODEV))
}

/// Whether a library in this folder could be loaded. The loader skips one that cannot, and carries on.
pub fn can_execute(folder: &Path) -> bool {
    statvfs(folder).is_ok_and(|volume| !volume.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

/// Writes a file that is not there yet. One that is may be in use, and is left alone.
pub fn write_once(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_file() => return Ok(()),
        // A container runtime makes a folder wherever the source of a mount is missing.
        Ok(_) => fs::remove_dir(path)?,
        Err(_) => {}
    }
    replace(path, contents, mode)
}

/// Writes a file in a folder that nothing uses yet, and that need not outlast a crash.
pub fn write_scratch(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    fs::write(path, contents).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
}

/// Writes a file so that it is seen whole or not at all.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    // Not through the wrapper, whose errors differ each time by the file's random name.
    file.as_file_mut().write_all(contents)?;
    file.as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    // Its cached pages would count against the writer, though containers are what read them.
    let _ = fadvise(file.as_file(), 0, None, Advice::DontNeed);
    file.persist(path)?;
    Ok(())
}
