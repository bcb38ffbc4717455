//! The builds of the guard and the other libraries on the node's disk. A container keeps the build
//! that it was allocated, through any upgrade.

use anyhow::Result;
use tranche_ledger::{GUARD_FILE, POD_LIBRARIES};

use super::record::{PodRecord, PodRecords};
use crate::{
    host::{
        libraries::Libraries,
        pool_files::{make_folder, write_once},
    },
    state_dir::{
        disk::remove_tree,
        layout::{PRELOAD_LIST, StateDir},
        ownership::library_builds,
    },
};

/// A folder by which a build of that release is known.
const ONLY_IN_RELEASE_0_1: &str = "python/tranche/_startup";

pub struct LibraryStore {
    state: StateDir,
    libraries: Libraries,
    digest: String,
}

impl LibraryStore {
    pub fn new(state: StateDir, libraries: Libraries) -> Self {
        Self {
            state,
            libraries,
            digest: libraries.digest(),
        }
    }

    /// The name of this agent's own build.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// Whether this agent's own build is on the disk. Its list is written last.
    pub fn is_installed(&self) -> bool {
        self.state.build(&self.digest).join(PRELOAD_LIST).is_file()
    }

    /// Whether a container that was allocated this build would load the guard.
    pub fn has_guard(&self, digest: &str) -> bool {
        let folder = self.state.build(digest);
        folder.join(GUARD_FILE).is_file() && folder.join(PRELOAD_LIST).is_file()
    }

    /// Whether this build's guard follows a compute file, as all do but that of release 0.1.
    pub fn divides_compute(&self, digest: &str) -> bool {
        !self.state.build(digest).join(ONLY_IN_RELEASE_0_1).exists()
    }

    /// Writes whatever is missing of this agent's own build.
    pub fn install(&self) -> Result<()> {
        let folder = self.state.build(&self.digest);
        make_folder(&folder)?;
        self.libraries.unpack(&folder, write_once)?;
        let list = format!("{POD_LIBRARIES}/{GUARD_FILE}\n");
        Ok(write_once(
            &folder.join(PRELOAD_LIST),
            list.as_bytes(),
            0o444,
        )?)
    }

    /// Removes the builds that none of these pods can have been allocated.
    pub fn remove_unused(&self, records: &PodRecords) -> Result<()> {
        for digest in library_builds(self.state.root())? {
            let may_use = |record: &PodRecord| {
                let mut allocations = record.containers.values();
                !record.is_complete() || allocations.any(|allocation| allocation.digest == digest)
            };
            if digest != self.digest && !records.values().any(may_use) {
                remove_tree(&self.state.build(&digest))?;
            }
        }
        Ok(())
    }
}
