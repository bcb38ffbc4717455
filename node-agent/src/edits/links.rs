//! Short names for the driver's libraries, through which containers mount them.
//!
//! The kubelet rewrites its record of every container's mounts as it admits a pod, so each byte of
//! them slows all later starts. With these links and 100 pools, a share adds 50 ms to a pod's
//! start, most of it the kubelet's (`docs/figures.md`).
//!
//! The kubelet gives a container the same mounts each time that it starts, so every release must
//! make the links that earlier ones handed out. A link is named after its target, and is never
//! removed.

use std::{
    io::{self, ErrorKind},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use crate::{host::pool_files::make_folder, state_dir::layout::DRIVER_LINKS};

/// The link to `file`, under the agent's folder `root`.
pub fn path(root: &Path, file: &Path) -> PathBuf {
    let hash = Sha256::digest(file.as_os_str().as_bytes());
    root.join(DRIVER_LINKS).join(format!("{hash:.8x}"))
}

pub fn make(root: &Path, file: &Path) -> io::Result<()> {
    let link = path(root, file);
    match link.read_link() {
        Ok(found) if found == file => Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            make_folder(&root.join(DRIVER_LINKS)).and_then(|()| symlink(file, link))
        }
        _ => Err(io::Error::other(format!(
            "{} is in the way of a link to the driver; delete it",
            link.display()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_keeps_its_name_and_never_stands_for_another_file() {
        let root = tempfile::tempdir().unwrap();
        let file = Path::new("abc");
        let link = root.path().join("so/ba7816bf");
        (0..2).for_each(|_| make(root.path(), file).unwrap());
        assert_eq!(link.read_link().unwrap(), file);
        std::fs::remove_file(&link)
            .and_then(|()| symlink("other", &link))
            .unwrap();
        assert!(
            make(root.path(), file)
                .unwrap_err()
                .to_string()
                .contains("in the way")
        );
    }
}
