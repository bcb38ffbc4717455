//! Reading and writing the image's files, after the `chroot`.
//!
//! Only regular files are opened. A pipe would never answer, and a device would be the node's.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use anyhow::{Context, Result, ensure};

/// `None` unless the path leads to a regular file.
pub fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

/// The contents, or none if it is not a regular file.
pub fn read(path: &str, max_kib: u64) -> Result<Vec<u8>> {
    if !Path::new(path).is_file() {
        return Ok(Vec::new());
    }
    ensure!(
        fs::metadata(path)?.len() <= max_kib << 10,
        "the image's {path} is over {max_kib} KiB"
    );
    fs::read(path).with_context(|| format!("cannot read the image's {path}"))
}

/// Writes a file that any user can read. It is left out if the image has something else in its way.
///
/// The file is written in place. To rename another over it would remove a pod's mount there.
pub fn write(path: &str, contents: &[u8]) -> Result<()> {
    let file = Path::new(path);
    let write = || {
        if make_folder(file.parent().unwrap_or(file))? && (file.is_file() || is_missing(file)) {
            fs::write(file, contents)?;
            fs::set_permissions(file, Permissions::from_mode(0o644))?;
        }
        io::Result::Ok(())
    };
    write().with_context(|| format!("cannot write {path} in the container"))
}

/// Makes a link to `target` in `folder`, by the same name, unless the image has something there.
pub fn link_in(folder: &str, target: &str) -> Result<()> {
    let (folder, target) = (Path::new(folder), Path::new(target));
    let link = folder.join(target.file_name().unwrap_or_default());
    // In some images the two folders are one, and some runtimes make their mount points later.
    let is_targets_folder = || {
        folder
            .canonicalize()
            .is_ok_and(|found| target.parent() == Some(&found))
    };
    let make = || {
        if make_folder(folder)? && is_missing(&link) && !is_targets_folder() {
            symlink(target, &link)?;
        }
        io::Result::Ok(())
    };
    make().with_context(|| format!("cannot make {} in the container", link.display()))
}

/// Returns whether there is such a folder now.
fn make_folder(folder: &Path) -> io::Result<bool> {
    if is_missing(folder) && make_folder(folder.parent().unwrap_or(folder))? {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    Ok(folder.is_dir())
}

fn is_missing(path: &Path) -> bool {
    let found = path.symlink_metadata();
    found.is_err_and(|error| error.kind() == ErrorKind::NotFound)
}
