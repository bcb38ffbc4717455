//! A folder that has the driver and nothing else, for programs that look in one and not along the
//! loader's path. It holds links to the container's own mounts, so it costs one mount more.
//!
//! It is named after its contents, so it means the same to every release and is never removed.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use super::driver_libraries::{LIBRARY_FOLDERS, names_in_use};
use crate::{
    host::{installation::DriverLibrary, pool_files::make_folder},
    state_dir::layout::DRIVER_LINKS,
};

/// The folder, under the agent's folder `root`.
pub fn path(root: &Path, libraries: &[DriverLibrary]) -> PathBuf {
    let mut hash = Sha256::new();
    for (name, target) in links(libraries) {
        for path in [name, target] {
            hash.update(path.as_os_str().as_bytes());
            hash.update([0]);
        }
    }
    root.join(DRIVER_LINKS)
        .join(format!("{:.8x}.d", hash.finalize()))
}

pub fn make(root: &Path, libraries: &[DriverLibrary]) -> io::Result<()> {
    let folder = path(root, libraries);
    make_folder(&folder)?;
    for (name, target) in links(libraries) {
        match symlink(target, folder.join(&name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                fs::read_link(folder.join(name))?;
            }
            made => made?,
        }
    }
    Ok(())
}

/// As in NVIDIA's own folders, each name leads to the file's full one, which shows its release.
fn links(libraries: &[DriverLibrary]) -> BTreeMap<PathBuf, PathBuf> {
    let full_name = |file: &Path| PathBuf::from(file.file_name().unwrap_or_default());
    let aliases = libraries
        .iter()
        .map(|library| (PathBuf::from(&library.name), full_name(&library.file)));
    let mounted = names_in_use(libraries).map(|library| {
        let mount_point = Path::new(LIBRARY_FOLDERS[0]).join(&library.name);
        (full_name(&library.file), mount_point)
    });
    aliases.chain(mounted).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn driver(release: &str) -> Vec<DriverLibrary> {
        let file = PathBuf::from(format!("/d/libcuda.so.{release}"));
        ["libcuda.so", "libcuda.so.1"]
            .map(|name| DriverLibrary {
                name: name.into(),
                file: file.clone(),
            })
            .into()
    }

    #[test]
    fn every_name_leads_to_a_mount_and_another_release_gets_another_folder() {
        let root = tempfile::tempdir().unwrap();
        (0..2).for_each(|_| make(root.path(), &driver("580.1")).unwrap());
        let folder = path(root.path(), &driver("580.1"));
        let target = |name| folder.join(name).read_link().unwrap();
        assert_eq!(target("libcuda.so"), Path::new("libcuda.so.580.1"));
        assert_eq!(target("libcuda.so.1"), Path::new("libcuda.so.580.1"));
        assert_eq!(
            target("libcuda.so.580.1"),
            Path::new("/usr/lib/libcuda.so.1")
        );
        assert_ne!(folder, path(root.path(), &driver("590.1")));
    }
}
