//! Short names for the driver's libraries. The kubelet rewrites its record of every container's mounts as
//! it admits a pod, so each byte of them slows all later starts.
//!
//! A link is named after its target, so it means the same to every release and is never removed.

use std::{
    io::{self, ErrorKind},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use crate::pool_files::make_folder;

pub const FOLDER: &str = "so";

/// The link to `file`, under the agent's folder `root`.
pub fn path(root: &Path, file: &Path) -> PathBuf {
    root.join(FOLDER).join(format!(
        "{:.8x}",
        Sha256::digest(file.as_os_str().as_bytes())
    ))
}

pub fn make(root: &Path, file: &Path) -> io::Result<()> {
    let link = path(root, file);
    match link.read_link() {
        Ok(found) if found == file => Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            make_folder(&root.join(FOLDER)).and_then(|()| symlink(file, link))
        }
        _ => Err(io::Error::other(format!(
            "{} is in the way; delete it",
            link.display()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_keeps_its_name_and_never_stands_for_another_file() {
        let (root, file) = (tempfile::tempdir().unwrap(), Path::new("abc"));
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
