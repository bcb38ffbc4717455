//! Opening the state folder, checking its disk, and removing things from it.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::{
    layout::StateDir,
    ownership::{check_owner, is_folder},
    remount::allow_libraries_and_devices,
};
use crate::host::{
    pool_files::{can_execute, make_folder},
    root::HostRoot,
};

/// More than the files of a new pod take.
const SPACE_NEEDED: usize = 64 << 10;
const DELETION_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Makes the folder ready for use. A folder that is someone else's is left as it was.
///
/// The runtime may drop `noexec` from the agent's own mount of the folder, so the node's is judged.
pub fn initialize(state: &StateDir, host: &HostRoot) -> Result<()> {
    let root = state.root();
    check_owner(root)?;
    make_folder(&state.pods())?;
    // Ledgers are writable by all who can reach them, which is to be their own pods only.
    fs::set_permissions(root, Permissions::from_mode(0o700))?;
    if !can_execute(&host.view(root)) {
        allow_libraries_and_devices(root).with_context(|| {
            format!(
                "{} is mounted noexec, so containers could not load the guard from it. Set \
                 node.stateDir to another folder, because it cannot be mounted again with exec",
                root.display()
            )
        })?;
    }
    Ok(())
}

/// Fails if the disk is full or read-only. Only a write shows that for a disk with quotas.
pub fn check_space(root: &Path) -> Result<()> {
    tempfile::tempfile_in(root)
        .and_then(|mut file| file.write_all(&[0; SPACE_NEEDED]))
        .with_context(|| format!("cannot write to {}; make room on its disk", root.display()))
}

/// Waits until one of these folders is deleted. The agent's container keeps the deleted one until
/// it restarts.
pub async fn until_deleted<'a>(folders: &[&'a Path]) -> &'a Path {
    let is_deleted = |folder: &&&Path| fs::metadata(folder).is_ok_and(|found| found.nlink() == 0);
    loop {
        if let Some(folder) = folders.iter().find(is_deleted) {
            return folder;
        }
        sleep(DELETION_CHECK_INTERVAL).await;
    }
}

/// Removes a folder and what is in it. It follows no link, and fails at a mount point.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    // A mount point is busy whether or not it is empty.
    let removed = if is_folder(path) {
        fs::remove_dir(path)
    } else {
        fs::remove_file(path)
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
            for entry in fs::read_dir(path)? {
                remove_tree(&entry?.path())?;
            }
            fs::remove_dir(path)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::tests::node_with;

    #[test]
    fn a_tree_is_removed_without_what_its_links_lead_to() {
        let (root, _) = node_with(&[
            ("/ours/a/b", ""),
            ("/ours/a/link", "->../../theirs"),
            ("/theirs/c", ""),
        ]);
        remove_tree(&root.path().join("ours")).unwrap();
        assert!(!root.path().join("ours").exists() && root.path().join("theirs/c").exists());
    }
}
