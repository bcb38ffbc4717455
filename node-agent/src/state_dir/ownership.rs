//! Telling the agent's own files from anyone else's, and removing only the former.
//!
//! [`crate::store`] has the layout. A folder is known by what is in it and not by a marker, so that
//! every release knows every other's.

use std::{
    ffi::OsStr,
    fs,
    io::{self, ErrorKind, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use tokio::time::sleep;
use tranche_ledger::GUARD_FILE;

use crate::{
    health, ledger_volume, neighbours,
    store::{ASSIGNMENTS, PRELOAD_LIST},
};

/// More than the files of a new pod take.
const ROOM_NEEDED: usize = 64 << 10;
const LOOK: Duration = Duration::from_secs(5);

/// Fails, having changed nothing, unless the folder is new or an agent has used it.
pub fn check_owner(root: &Path) -> Result<()> {
    // Whatever has been put beside an agent's libraries is left alone.
    if !library_builds(root)?.is_empty() {
        return Ok(());
    }
    for path in entries(root)? {
        if let Some(foreign) = first_foreign(path)? {
            bail!(
                "{} is not Tranche's own folder, because it holds {}; set node.stateDir to a new or empty one",
                root.display(),
                foreign.display()
            );
        }
    }
    Ok(())
}

/// The names of the agent's folders under `lib`.
pub fn library_builds(root: &Path) -> Result<Vec<String>> {
    let has_guard = |folder: &Path| {
        [GUARD_FILE, PRELOAD_LIST]
            .iter()
            .any(|file| folder.join(file).symlink_metadata().is_ok())
    };
    let folders = entries(&root.join("lib"))?.into_iter();
    let builds = folders.filter(|folder| is_named_as_build(folder) && has_guard(folder));
    Ok(builds.map(|folder| name(&folder).into()).collect())
}

/// The UIDs of the pods that have folders of the agent's.
pub fn pod_uids(root: &Path) -> Result<Vec<String>> {
    let folders = entries(&root.join("pods"))?.into_iter();
    Ok(folders
        .filter(|folder| is_pod_folder(folder))
        .map(|folder| name(&folder).into())
        .collect())
}

/// Removes a folder and what is in it. It follows no link, and fails at a mount point.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    // A mount point is busy whether or not it is empty.
    match if is_folder(path) {
        fs::remove_dir(path)
    } else {
        fs::remove_file(path)
    } {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
            fs::read_dir(path)?.try_for_each(|entry| remove_tree(&entry?.path()))?;
            fs::remove_dir(path)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Fails if the disk is full or read-only. Only a write shows that for a disk with quotas.
pub fn check_room(root: &Path) -> Result<()> {
    let written =
        tempfile::tempfile_in(root).and_then(|mut file| file.write_all(&[0; ROOM_NEEDED]));
    written.with_context(|| format!("cannot write to {}; make room on its disk", root.display()))
}

/// Ends if the folder is deleted. The agent's container keeps the deleted one until it restarts.
pub async fn until_deleted(root: &Path) {
    while !fs::metadata(root).is_ok_and(|folder| folder.nlink() == 0) {
        sleep(LOOK).await;
    }
}

/// What no agent would have made, if this entry of the state folder is or holds such a thing.
fn first_foreign(path: PathBuf) -> Result<Option<PathBuf>> {
    let is_own: fn(&Path) -> bool = match name(&path) {
        "lib" => is_named_as_build,
        "pods" => is_pod_folder,
        "so" => |link| is_hex(name(link).trim_end_matches(".d")),
        "tested" => |mark| is_temporary(mark) || fs::metadata(mark).is_ok_and(|it| it.len() == 0),
        "lost+found" => return Ok(None),
        _ if is_temporary(&path) => return Ok(None),
        _ if health::memory::is_record(&path) || neighbours::is_record(&path) => return Ok(None),
        _ => return Ok(Some(path)),
    };
    if !is_folder(&path) {
        return Ok(Some(path));
    }
    Ok(entries(&path)?.into_iter().find(|entry| !is_own(entry)))
}

fn is_named_as_build(path: &Path) -> bool {
    is_folder(path) && name(path).len() == 16 && is_hex(name(path))
}

/// The kubelet too has a folder for each pod, with the same name.
fn is_pod_folder(path: &Path) -> bool {
    let is_uid = name(path).len() == 36 && name(path).split('-').all(is_hex);
    let is_own = |entry: &PathBuf| {
        name(entry).parse::<usize>().is_ok()
            || ledger_volume::is_volume(entry)
            || entry
                .extension()
                .is_some_and(|extension| extension == "preload")
            || is_temporary(entry)
    };
    is_uid
        && is_folder(path)
        && (path.join(ASSIGNMENTS).exists()
            || entries(path).is_ok_and(|all| all.iter().all(is_own)))
}

/// What a crash may leave of a file that was being written.
fn is_temporary(path: &Path) -> bool {
    name(path)
        .strip_prefix(".tmp")
        .is_some_and(|random| random.len() == 6)
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A link to a folder is not one.
fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

/// There are none in what is missing, or is not a folder.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect()) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        found => found.with_context(|| format!("cannot read {}", folder.display())),
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::host::tests::node_with;

    pub const UID: &str = "0c9a8d74-9cb7-44dd-b98e-09fd62def2f4";

    #[test]
    fn a_folder_with_anything_of_anothers_is_refused() {
        let kubelets = format!("/pods/{UID}/volumes/data");
        for file in [
            ("/lib/mysql/ibdata1", "rows"),
            ("/lib/0123456789abcdef", "a file"),
            ("/lib", "->/usr/lib"),
            ("/pods/notes.txt", "text"),
            (&kubelets, "a volume"),
            ("/so/libm.so", ""),
            ("/tested/results", "42"),
            ("/cards.json", "[]"),
            ("/contested", "by whom"),
            ("/photos/1.jpg", ""),
        ] {
            let error = check_owner(node_with(&[file]).0.path()).expect_err(file.0);
            assert!(error.to_string().contains("set node.stateDir"), "{error}");
        }
    }

    #[test]
    fn a_new_folder_is_taken_and_so_is_what_a_wipe_leaves_of_ours() {
        check_owner(&node_with(&[]).0.path().join("new")).unwrap();
        let (root, _) = node_with(&[
            ("/lost+found/#12", ""),
            (&format!("/pods/{UID}/0.ledger/ledger"), ""),
            ("/so/ba7816bf", "->/usr/lib/libcuda.so.1"),
            ("/tested/615.1", ""),
            ("/cards.json", r#"{"version":1,"boot":"","cards":{}}"#),
            ("/contested", "tranche-contested 1\n"),
            ("/.tmpAb12Cd", "half"),
        ]);
        check_owner(root.path()).unwrap();
    }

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
