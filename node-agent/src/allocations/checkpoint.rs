//! The pods' records, and their copies on the node's disk.

use std::fs;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{
    library_store::LibraryStore,
    record::{PodRecord, PodRecords},
};
use crate::{
    host::{
        ledger_volume,
        pool_files::{self, make_folder},
        root::HostRoot,
    },
    state_dir::{
        disk,
        layout::{POD_CHECKPOINT, StateDir, version_of},
        ownership,
    },
};

const FIRST_VERSION: u32 = 1;
/// That of a pod with an elastic pool, whose limit an earlier agent would take for its share.
const ELASTIC_VERSION: u32 = 2;

#[derive(Deserialize, Serialize)]
struct PodFile {
    version: u32,
    #[serde(flatten)]
    record: PodRecord,
}

/// It writes nothing. A pod whose file cannot be read gets a record with no containers.
pub fn read_records(state: &StateDir) -> Result<PodRecords> {
    let mut records = PodRecords::new();
    for uid in ownership::pod_uids(state.root())? {
        let contents = fs::read(state.pod(&uid).join(POD_CHECKPOINT)).unwrap_or_default();
        let record = match serde_json::from_slice::<PodFile>(&contents) {
            Ok(file) if [FIRST_VERSION, ELASTIC_VERSION].contains(&file.version) => file.record,
            _ => PodRecord {
                is_of_later_version: version_of(&contents) > Some(ELASTIC_VERSION.into()),
                ..PodRecord::default()
            },
        };
        records.insert(uid, record);
    }
    Ok(records)
}

pub struct Checkpoint {
    state: StateDir,
    pub records: PodRecords,
    /// Whether some record may be missing from the disk.
    has_unsaved: bool,
}

impl Checkpoint {
    /// It opens on a full disk too, so that running pods are still audited.
    pub fn open(state: StateDir, libraries: &LibraryStore, host: &HostRoot) -> Result<Self> {
        disk::initialize(&state, host)?;
        let records = read_records(&state)?;
        // `repair` tries again, and reports a failure.
        let _ = libraries.install();
        Ok(Self {
            state,
            records,
            has_unsaved: false,
        })
    }

    /// Fails if a new pod's files could not be written. Otherwise it writes what a full disk or a
    /// wipe has left out.
    pub fn repair(&mut self, libraries: &LibraryStore) -> Result<()> {
        disk::check_space(self.state.root())?;
        if !libraries.is_installed() {
            // Whatever took the libraries may have taken the records.
            self.has_unsaved = true;
            libraries.install().context("cannot install the guard")?;
        }
        if std::mem::take(&mut self.has_unsaved) {
            let uids: Vec<_> = self.records.keys().cloned().collect();
            for uid in uids {
                // One pod's failure is its own, and is reported as its containers start.
                let _ = self.save(&uid);
            }
        }
        Ok(())
    }

    /// Writes a pod's record, if it differs from what is there. It writes neither over a later
    /// release's file, nor a record that the next agent would wrongly take as complete.
    pub fn save(&mut self, uid: &str) -> Result<()> {
        let record = match self.records.get(uid) {
            Some(record) if record.is_complete() && !record.is_of_later_version => record.clone(),
            _ => return Ok(()),
        };
        let contents = serde_json::to_vec(&PodFile {
            version: if record.is_elastic() {
                ELASTIC_VERSION
            } else {
                FIRST_VERSION
            },
            record,
        })?;
        let folder = self.state.pod(uid);
        let path = folder.join(POD_CHECKPOINT);
        if fs::read(&path).is_ok_and(|existing| existing == contents) {
            return Ok(());
        }
        make_folder(&folder)
            .and_then(|()| pool_files::replace(&path, &contents, 0o600))
            .inspect_err(|_| self.has_unsaved = true)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Forgets a pod, even if some of its files cannot be removed.
    pub fn remove(&mut self, uid: &str) -> Result<()> {
        self.records.remove(uid);
        let folder = self.state.pod(uid);
        ledger_volume::remove_all(&folder);
        disk::remove_tree(&folder).with_context(|| format!("cannot remove {}", folder.display()))
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::Permissions,
        os::unix::fs::{MetadataExt, PermissionsExt},
        path::Path,
    };

    use tranche_core::Bytes;
    use tranche_ledger::GUARD_FILE;

    use super::*;
    use crate::{
        host::{libraries::Libraries, root::tests::node_with},
        state_dir::ownership::tests::UID,
    };

    const OLD_BUILD: &str = "0123456789abcdef";
    const OLD_GUARD: &str = "/lib/0123456789abcdef/libtranche_guard.so";
    const VERSION_1: &str = r#"{"version":1,"namespace":"n","name":"p","booked":{"GPU-1":7},"containers":{"app":{"at":{"secs_since_epoch":1,"nanos_since_epoch":0},
        "slices":[4,5],"pool":0,"cards":[{"uuid":"GPU-1","limit":7,"booked":7}],"refusal":null,
        "guard":"0123456789abcdef","ownControlDevice":false,"mountedDriver":"580.178.04"}}}"#;

    fn record_file() -> String {
        format!("/pods/{UID}/{POD_CHECKPOINT}")
    }

    fn open(root: &Path) -> Result<(Checkpoint, LibraryStore)> {
        let state = StateDir::new(root);
        let libraries = LibraryStore::new(state.clone(), Libraries(&[(GUARD_FILE, b"new")]));
        let host = HostRoot::new(Path::new("/"));
        Ok((Checkpoint::open(state, &libraries, &host)?, libraries))
    }

    #[test]
    fn an_upgrade_reads_version_1_and_keeps_an_old_guard_until_its_last_pod_goes() {
        let (root, host) = node_with(&[(&record_file(), VERSION_1), (OLD_GUARD, "")]);
        let (mut checkpoint, libraries) = open(root.path()).unwrap();
        assert_eq!(
            checkpoint.records[UID].containers["app"].slices,
            [4, 5].into()
        );
        libraries.remove_unused(&checkpoint.records).unwrap();
        assert!(checkpoint.state.build(OLD_BUILD).exists());
        checkpoint.remove(UID).unwrap();
        libraries.remove_unused(&checkpoint.records).unwrap();
        assert_eq!(
            host.list("/lib"),
            [Path::new("/lib").join(libraries.digest())]
        );
        assert!(host.list("/pods").is_empty());
    }

    #[test]
    fn growth_that_is_only_booked_raises_no_limit() {
        let read = |file: &str| serde_json::from_str::<PodFile>(file).unwrap().record;
        let mut record = read(VERSION_1);
        record.book_at_least(&read(&VERSION_1.replace(":7", ":9")));
        record.book_at_least(&read(&VERSION_1.replace(":7", ":3")));
        assert_eq!(
            (record.booked["GPU-1"], record.limit_on("GPU-1")),
            (9, Bytes(7))
        );
    }

    #[test]
    fn a_record_is_written_with_the_bytes_of_version_1() {
        let stored = concat!(
            r#"{"version":1,"namespace":"n","name":"p","booked":{"GPU-1":7},"revision":2,"#,
            r#""admitted":true,"refusalsTold":3,"containers":{"app":{"#,
            r#""at":{"secs_since_epoch":1,"nanos_since_epoch":0},"slices":[4,5],"pool":0,"#,
            r#""cards":[{"uuid":"GPU-1","limit":7,"booked":7}],"refusal":"why","guard":"ab","#,
            r#""ownControlDevice":true,"mountedDriver":"580.1","podList":{"container":"app","#,
            r#""volume":"etc","hostPath":null,"subPath":"list"}}}}"#,
        );
        let file: PodFile = serde_json::from_str(stored).unwrap();
        assert_eq!(serde_json::to_string(&file).unwrap(), stored);
    }

    #[test]
    fn a_folder_that_is_refused_is_left_as_it_was() {
        let (root, host) = node_with(&[("/lib/mysql/ibdata1", "rows")]);
        fs::set_permissions(root.path(), Permissions::from_mode(0o755)).unwrap();
        assert!(open(root.path()).is_err());
        assert_eq!(
            [host.list("/"), host.list("/lib")].concat(),
            ["/lib", "/lib/mysql"].map(Path::new)
        );
        assert_eq!(fs::metadata(root.path()).unwrap().mode() & 0o777, 0o755);
    }

    #[test]
    fn what_others_have_put_in_our_folder_is_kept() {
        let kubelets = format!("/pods/{UID}/volumes/data");
        let theirs = [
            "/notes",
            "/lib/a/b",
            "/lib/fedcba9876543210/c",
            "/pods/a/b",
            &kubelets,
        ];
        let files: Vec<_> = theirs
            .iter()
            .chain([&OLD_GUARD])
            .map(|path| (*path, ""))
            .collect();
        let (root, host) = node_with(&files);
        let (checkpoint, libraries) = open(root.path()).unwrap();
        assert!(checkpoint.records.is_empty());
        libraries.remove_unused(&checkpoint.records).unwrap();
        assert!(theirs.iter().all(|path| host.has(path)) && !host.has(OLD_GUARD));
    }

    #[test]
    fn a_record_of_a_later_version_is_not_overwritten() {
        let later = r#"{"version":3,"containers":7}"#;
        let (root, host) = node_with(&[(&record_file(), later), (OLD_GUARD, "")]);
        let (mut checkpoint, libraries) = open(root.path()).unwrap();
        libraries.remove_unused(&checkpoint.records).unwrap();
        let rebuilt = serde_json::from_str::<PodFile>(VERSION_1).unwrap().record;
        checkpoint.records.get_mut(UID).unwrap().containers = rebuilt.containers;
        checkpoint.save(UID).unwrap();
        assert_eq!(host.read(record_file()).unwrap(), later);
        assert!(host.has(OLD_GUARD));
    }

    #[test]
    fn records_and_libraries_that_are_wiped_under_the_agent_are_written_again() {
        let (root, host) = node_with(&[(&record_file(), VERSION_1)]);
        let (mut checkpoint, libraries) = open(root.path()).unwrap();
        for path in host.list("/") {
            fs::remove_dir_all(host.view(path)).unwrap();
        }
        checkpoint.repair(&libraries).unwrap();
        assert!(
            checkpoint
                .state
                .build(libraries.digest())
                .join(GUARD_FILE)
                .exists()
        );
        assert_eq!(
            read_records(&checkpoint.state).unwrap()[UID].booked["GPU-1"],
            7
        );
    }

    #[test]
    fn a_restart_does_not_write_a_guard_that_may_be_in_use() {
        let (root, _) = node_with(&[]);
        let start = || {
            let (checkpoint, libraries) = open(root.path()).unwrap();
            let file =
                fs::metadata(checkpoint.state.build(libraries.digest()).join(GUARD_FILE)).unwrap();
            (file.ino(), file.modified().unwrap())
        };
        assert_eq!(start(), start());
    }
}
