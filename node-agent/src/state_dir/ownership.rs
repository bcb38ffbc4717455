//! Telling the agent's own files from anyone else's, so that it removes only the former.
//!
//! A folder is known by what is in it and not by a marker, so that every release knows every other's.

use std::{
    ffi::OsStr,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tranche_ledger::GUARD_FILE;

use super::layout::{
    CDI_HOOK, CONTESTED_CHECKPOINT, CONTESTED_SIGNATURE, DRIVER_LINKS, HEALTH_CHECKPOINT,
    LIBRARIES, POD_CHECKPOINT, PODS, PRELOAD_LIST, TESTED_DRIVERS, USAGE_CHECKPOINT, version_of,
};
use crate::host::ledger_volume;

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
    let folders = entries(&root.join(LIBRARIES))?.into_iter();
    let builds = folders.filter(|folder| is_named_as_build(folder) && has_guard(folder));
    Ok(builds.map(|folder| name(&folder).into()).collect())
}

/// The UIDs of the pods that have folders of the agent's.
pub fn pod_uids(root: &Path) -> Result<Vec<String>> {
    let folders = entries(&root.join(PODS))?.into_iter();
    Ok(folders
        .filter(|folder| is_pod_folder(folder))
        .map(|folder| name(&folder).into())
        .collect())
}

/// What no agent would have made, if this entry of the state folder is or holds such a thing.
fn first_foreign(path: PathBuf) -> Result<Option<PathBuf>> {
    let is_own: fn(&Path) -> bool = match name(&path) {
        LIBRARIES => is_named_as_build,
        PODS => is_pod_folder,
        DRIVER_LINKS => |link| is_hex(name(link).trim_end_matches(".d")),
        TESTED_DRIVERS => |mark| is_temporary(mark) || is_empty_file(mark),
        HEALTH_CHECKPOINT | USAGE_CHECKPOINT if version_of(&contents(&path)).is_some() => {
            return Ok(None);
        }
        CONTESTED_CHECKPOINT if contents(&path).starts_with(CONTESTED_SIGNATURE.as_bytes()) => {
            return Ok(None);
        }
        CDI_HOOK | "lost+found" => return Ok(None),
        _ if is_temporary(&path) => return Ok(None),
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
        && (path.join(POD_CHECKPOINT).exists()
            || entries(path).is_ok_and(|all| all.iter().all(is_own)))
}

/// What a crash may leave of a file that was being written.
fn is_temporary(path: &Path) -> bool {
    name(path)
        .strip_prefix(".tmp")
        .is_some_and(|random| random.len() == 6)
}

fn is_empty_file(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.len() == 0)
}

fn contents(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_default()
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A link to a folder is not one.
pub(super) fn is_folder(path: &Path) -> bool {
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
    use crate::host::root::tests::node_with;

    pub const UID: &str = "0c9a8d74-9cb7-44dd-b98e-09fd62def2f4";

    #[test]
    fn a_folder_with_any_foreign_file_is_refused() {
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
}
