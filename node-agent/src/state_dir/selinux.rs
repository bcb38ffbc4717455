//! Lets containers read Tranche's files on a node with SELinux.
//!
//! The kubelet does not label a device plugin's mounts, and the loader skips a library to preload
//! that it cannot read. Without a label, a container would run with no guard.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result};
use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

use crate::host::ledger_volume;

const ATTRIBUTE: &str = "security.selinux";
/// It has no categories, so it suits every container.
const CONTAINER_LABEL: &str = "system_u:object_r:container_file_t:s0";
/// What Bottlerocket's policy gives such files. Containers may use them, and nobody may change it.
const BOTTLEROCKET_TYPE: &str = "local_t";

/// Labels a file, or a folder and all that is in it. It does nothing if the state folder `root`
/// has no label, as on a node without SELinux.
pub fn label_for_containers(root: &Path, path: &Path) -> Result<()> {
    let is_bottlerocket = |label: &str| label.split(':').nth(2) == Some(BOTTLEROCKET_TYPE);
    if label_of(root).is_none_or(|label| is_bottlerocket(&label)) {
        return Ok(());
    }
    label_tree(path, fs::metadata(root)?.dev()).with_context(|| {
        format!(
            "cannot give {} the SELinux label {CONTAINER_LABEL}, without which containers could not \
             load the guard; set node.stateDir to a folder whose file system supports labels",
            path.display()
        )
    })
}

/// It follows no link, and enters no other file system than `device` and the ledgers'.
fn label_tree(path: &Path, device: u64) -> Result<()> {
    let found = path.symlink_metadata()?;
    if found.dev() != device && !ledger_volume::is_volume(path) {
        return Ok(());
    }
    if label_of(path).as_deref() != Some(CONTAINER_LABEL) {
        lsetxattr(
            path,
            ATTRIBUTE,
            CONTAINER_LABEL.as_bytes(),
            XattrFlags::empty(),
        )?;
    }
    if found.is_dir() {
        for entry in fs::read_dir(path)? {
            label_tree(&entry?.path(), found.dev())?;
        }
    }
    Ok(())
}

fn label_of(path: &Path) -> Option<String> {
    let mut buffer = [0; 1024];
    let length = lgetxattr(path, ATTRIBUTE, &mut buffer[..]).ok()?;
    let text = String::from_utf8_lossy(buffer.get(..length)?);
    Some(text.trim_end_matches('\0').into())
}
