//! What the agent keeps on the node's disk. Running pods depend on it across upgrades.
//!
//! ```text
//! cards.json                          the cards since the last boot, and their fatal errors
//! contested                           the cards that other device plugins were last seen to have
//! lib/<digest>/                       one folder for each build of the libraries that is in use
//! lib/<digest>/ld.so.preload
//! pods/<uid>/assignments.json
//! pods/<uid>/<container>.preload      the guard, and what the container's own list names
//! pods/<uid>/<pool>/limit             pools are numbered as in the pod's placement
//! pods/<uid>/<pool>.ledger/ledger     on a file system of its own
//! so/<hash>                           links to the driver's libraries, which containers mount
//! so/<hash>.d/                        a folder of links to all of them
//! tested/<driver version>             marks a release that has passed the self-test
//! ```
//!
//! [`crate::state_folder`] must know each of these from other people's files.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tranche_api::{StuckResize, placement::Grant};
use tranche_device_plugin::Slices;
use tranche_ledger::{GUARD_FILE, POD_LIBRARIES};

use crate::{
    Libraries,
    injection::PodList,
    ledger_volume,
    pool_files::{self, make_folder},
    state_folder,
};

pub const PRELOAD_LIST: &str = "ld.so.preload";
pub const ASSIGNMENTS: &str = "assignments.json";
const VERSION: u32 = 1;

/// What one container was told that it would get.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    pub at: SystemTime,
    pub slices: Slices,
    /// Its pool's number in the placement.
    pub pool: usize,
    pub cards: Vec<Grant>,
    /// Why it must never start.
    pub refusal: Option<String>,
    /// The folder under `lib` from which it gets the guard and the other libraries. It is empty
    /// if that has been lost.
    pub guard: String,
    /// Whether it gets its pool's own file for the driver's control device.
    pub own_control_device: bool,
    /// The driver's release, if its files are mounted one by one.
    pub mounted_driver: Option<String>,
    /// Where its own list of libraries to preload is, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_list: Option<PodList>,
}

/// What is known of a pod that has been admitted.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct PodRecord {
    pub namespace: String,
    pub name: String,
    /// The most that it may hold on each card, in bytes.
    pub booked: BTreeMap<String, u64>,
    /// That of the placement from which the sizes come.
    #[serde(default)]
    pub revision: u32,
    /// Whether its cards were found to have room for it, as its first container started.
    #[serde(default)]
    pub admitted: bool,
    /// How many refusals its events have told of.
    #[serde(default, rename = "refusalsTold")]
    pub refusals_told: u64,
    /// When the API server was seen to be done with it.
    #[serde(skip)]
    pub ended: Option<Instant>,
    /// Its latest placement, if that could not be applied.
    #[serde(skip)]
    pub stuck: Option<StuckResize>,
    /// Whether a later release wrote its file, which is then left for that release.
    #[serde(skip)]
    pub is_of_later_version: bool,
    pub containers: BTreeMap<String, Assignment>,
}

impl PodRecord {
    /// Whether its booking counts.
    pub fn is_live(&self) -> bool {
        self.admitted && self.ended.is_none()
    }

    pub fn end(&mut self) {
        self.ended.get_or_insert_with(Instant::now);
    }

    /// Raises its bookings to those of its own next revision, and changes no limit.
    pub fn book_at_least(&mut self, next: &Self) {
        for (card, bytes) in &next.booked {
            let booked = self.booked.entry(card.clone()).or_default();
            *booked = (*booked).max(*bytes);
        }
        for (own, next) in self.containers.values_mut().zip(next.containers.values()) {
            for (own, next) in own.cards.iter_mut().zip(&next.cards) {
                own.booked = own.booked.max(next.booked);
            }
        }
    }

    /// Whether the libraries of each of its containers are known.
    fn is_whole(&self) -> bool {
        !self.containers.is_empty()
            && self
                .containers
                .values()
                .all(|assignment| !assignment.guard.is_empty())
    }

    /// The cards of each of its pools that a container has been given, by the pool's number.
    pub fn pools(&self) -> BTreeMap<usize, &[Grant]> {
        self.containers
            .values()
            .map(|it| (it.pool, it.cards.as_slice()))
            .collect()
    }

    /// The most that it may take of a card, which a cut puts below what it has booked.
    pub fn limit_on(&self, card: &str) -> u64 {
        let grants = self
            .pools()
            .into_values()
            .flatten()
            .filter(|grant| grant.uuid == card);
        let (cut, largest) = grants.fold((0, 0), |(cut, largest), grant| {
            (
                cut + grant.booked.saturating_sub(grant.limit),
                grant.limit.max(largest),
            )
        });
        self.booked
            .get(card)
            .map_or(0, |booked| booked.saturating_sub(cut).max(largest))
    }
}

#[derive(Deserialize, Serialize)]
struct PodFile {
    version: u32,
    #[serde(flatten)]
    record: PodRecord,
}

/// The version that a JSON file of the agent's says that it has.
pub fn version_of(file: &[u8]) -> Option<u64> {
    serde_json::from_slice::<serde_json::Value>(file)
        .ok()?
        .get("version")?
        .as_u64()
}

/// By the pod's UID. A pod whose file cannot be read has no assignments.
pub fn read_records(root: &Path) -> Result<HashMap<String, PodRecord>> {
    let read = |uid: String| {
        let file = fs::read(root.join("pods").join(&uid).join(ASSIGNMENTS)).unwrap_or_default();
        let record = match serde_json::from_slice(&file) {
            Ok(PodFile {
                version: VERSION,
                record,
            }) => record,
            _ => PodRecord {
                is_of_later_version: version_of(&file) > Some(VERSION.into()),
                ..PodRecord::default()
            },
        };
        (uid, record)
    };
    Ok(state_folder::pod_uids(root)?
        .into_iter()
        .map(read)
        .collect())
}

pub struct Store {
    pub root: PathBuf,
    pub libraries: Libraries,
    /// The folder under `lib` of this build's libraries.
    pub digest: String,
    /// By the pod's UID.
    pub pods: HashMap<String, PodRecord>,
    /// Whether the API server has listed the node's pods, so that lost records have been rebuilt.
    pub has_every_pod: bool,
    /// Whether some record may be missing from the disk.
    has_unsaved: Cell<bool>,
}

impl Store {
    /// It opens on a full disk too, so that running pods are still audited.
    pub fn open(root: &Path, libraries: Libraries) -> Result<Self> {
        state_folder::check_owner(root)?;
        make_folder(&root.join("pods"))?;
        // Ledgers are writable by all who can reach them, which is to be their own pods only.
        fs::set_permissions(root, Permissions::from_mode(0o700))?;
        ensure!(
            pool_files::can_execute(root),
            "{} is mounted noexec; set node.stateDir to another folder",
            root.display()
        );
        let (digest, pods) = (libraries.digest(), read_records(root)?);
        let store = Self {
            root: root.into(),
            libraries,
            digest,
            pods,
            has_every_pod: false,
            has_unsaved: false.into(),
        };
        // `check` tries again, and tells of a failure.
        let _ = store.install_libraries();
        Ok(store)
    }

    /// Fails if a new pod's files could not be written. Else it writes what a full disk or a wipe
    /// has left out.
    pub fn check(&self) -> Result<()> {
        state_folder::check_room(&self.root)?;
        // The list is written last.
        if !self
            .library_folder(&self.digest)
            .join(PRELOAD_LIST)
            .is_file()
        {
            self.has_unsaved.set(true);
            self.install_libraries()
                .context("cannot install the guard")?;
        }
        if self.has_unsaved.take() {
            for uid in self.pods.keys() {
                // One pod's failure is its own, and is told as its containers start.
                let _ = self.save(uid);
            }
        }
        Ok(())
    }

    pub fn library_folder(&self, digest: &str) -> PathBuf {
        self.root.join("lib").join(digest)
    }

    pub fn pods_folder(&self) -> PathBuf {
        self.root.join("pods")
    }

    pub fn pool_folder(&self, uid: &str, pool: usize) -> PathBuf {
        self.pod_folder(uid).join(pool.to_string())
    }

    pub fn install_libraries(&self) -> Result<()> {
        let folder = self.library_folder(&self.digest);
        make_folder(&folder)?;
        self.libraries.unpack(&folder, pool_files::write_once)?;
        let list = format!("{POD_LIBRARIES}/{GUARD_FILE}\n");
        Ok(pool_files::write_once(
            &folder.join(PRELOAD_LIST),
            list.as_bytes(),
            0o444,
        )?)
    }

    /// Writes a pod's assignments, if they differ from what is there. It writes neither over a later
    /// release's file, nor a record that the next agent would wrongly take as whole.
    pub fn save(&self, uid: &str) -> Result<()> {
        let record = self.pods.get(uid);
        let Some(record) = record.filter(|record| record.is_whole() && !record.is_of_later_version)
        else {
            return Ok(());
        };
        let file = PodFile {
            version: VERSION,
            record: record.clone(),
        };
        let (path, contents) = (
            self.pod_folder(uid).join(ASSIGNMENTS),
            serde_json::to_vec(&file)?,
        );
        if fs::read(&path).ok().as_ref() != Some(&contents) {
            make_folder(&self.pod_folder(uid))
                .and_then(|()| pool_files::replace(&path, &contents, 0o600))
                .inspect_err(|_| self.has_unsaved.set(true))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// Forgets a pod, even if some of its files cannot be removed.
    pub fn remove(&mut self, uid: &str) -> Result<()> {
        self.pods.remove(uid);
        let folder = self.pod_folder(uid);
        ledger_volume::remove_all(&folder);
        state_folder::remove_tree(&folder)
            .with_context(|| format!("cannot remove {}", folder.display()))
    }

    /// Removes the builds of the libraries that no pod was given.
    pub fn remove_unused_libraries(&self) -> Result<()> {
        let may_use = |pod: &PodRecord, digest: &str| {
            !pod.is_whole() || pod.containers.values().any(|it| it.guard == digest)
        };
        for digest in state_folder::library_builds(&self.root)? {
            if digest != self.digest && !self.pods.values().any(|pod| may_use(pod, &digest)) {
                state_folder::remove_tree(&self.library_folder(&digest))?;
            }
        }
        Ok(())
    }

    /// The API server makes UIDs, and they are safe as names.
    pub fn pod_folder(&self, uid: &str) -> PathBuf {
        self.pods_folder().join(uid)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::{host::tests::node_with, state_folder::tests::UID};

    const OLD_BUILD: &str = "0123456789abcdef";
    const OLD_GUARD: &str = "/lib/0123456789abcdef/libtranche_guard.so";
    const VERSION_1: &str = r#"{"version":1,"namespace":"n","name":"p","booked":{"GPU-1":7},"containers":{"app":{"at":{"secs_since_epoch":1,"nanos_since_epoch":0},
        "slices":[4,5],"pool":0,"cards":[{"uuid":"GPU-1","limit":7,"booked":7}],"refusal":null,
        "guard":"0123456789abcdef","ownControlDevice":false,"mountedDriver":"580.178.04"}}}"#;

    fn record_file() -> String {
        format!("/pods/{UID}/{ASSIGNMENTS}")
    }

    fn open(root: &Path) -> Result<Store> {
        Store::open(root, Libraries(&[(GUARD_FILE, b"new")]))
    }

    #[test]
    fn an_upgrade_reads_version_1_and_keeps_an_old_guard_until_its_last_pod_goes() {
        let (root, host) = node_with(&[(&record_file(), VERSION_1), (OLD_GUARD, "")]);
        let mut store = open(root.path()).unwrap();
        assert_eq!(store.pods[UID].containers["app"].slices, [4, 5].into());
        store.remove_unused_libraries().unwrap();
        assert!(store.library_folder(OLD_BUILD).exists());
        store.remove(UID).unwrap();
        store.remove_unused_libraries().unwrap();
        assert_eq!(host.list("/lib"), [Path::new("/lib").join(&store.digest)]);
        assert!(host.list("/pods").is_empty());
    }

    #[test]
    fn a_raise_that_is_only_booked_raises_no_limit() {
        let read = |file: &str| serde_json::from_str::<PodFile>(file).unwrap().record;
        let mut record = read(VERSION_1);
        record.book_at_least(&read(&VERSION_1.replace(":7", ":9")));
        record.book_at_least(&read(&VERSION_1.replace(":7", ":3")));
        assert_eq!((record.booked["GPU-1"], record.limit_on("GPU-1")), (9, 7));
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
        let store = open(root.path()).unwrap();
        assert!(store.pods.is_empty());
        store.remove_unused_libraries().unwrap();
        assert!(theirs.iter().all(|path| host.has(path)) && !host.has(OLD_GUARD));
    }

    #[test]
    fn a_record_of_a_later_version_is_not_overwritten() {
        let later = r#"{"version":2,"containers":7}"#;
        let (root, host) = node_with(&[(&record_file(), later), (OLD_GUARD, "")]);
        let mut store = open(root.path()).unwrap();
        store.remove_unused_libraries().unwrap();
        let rebuilt = serde_json::from_str::<PodFile>(VERSION_1).unwrap().record;
        store.pods.get_mut(UID).unwrap().containers = rebuilt.containers;
        store.save(UID).unwrap();
        assert_eq!(host.read(record_file()).unwrap(), later);
        assert!(host.has(OLD_GUARD));
    }

    #[test]
    fn records_and_libraries_that_are_wiped_under_the_agent_are_written_again() {
        let (root, host) = node_with(&[(&record_file(), VERSION_1)]);
        let store = open(root.path()).unwrap();
        host.list("/")
            .iter()
            .for_each(|path| fs::remove_dir_all(host.view(path)).unwrap());
        store.check().unwrap();
        assert!(
            store
                .library_folder(&store.digest)
                .join(GUARD_FILE)
                .exists()
        );
        assert_eq!(read_records(root.path()).unwrap()[UID].booked["GPU-1"], 7);
    }

    #[test]
    fn a_restart_does_not_write_a_guard_that_may_be_in_use() {
        let (root, _) = node_with(&[]);
        let start = || {
            let store = Store::open(root.path(), Libraries(&[(GUARD_FILE, b"guard")])).unwrap();
            let file = fs::metadata(store.library_folder(&store.digest).join(GUARD_FILE)).unwrap();
            (file.ino(), file.modified().unwrap())
        };
        assert_eq!(start(), start());
    }
}
