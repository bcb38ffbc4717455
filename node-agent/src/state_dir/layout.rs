//! The paths within the state folder.

use std::path::{Path, PathBuf};

pub const HEALTH_CHECKPOINT: &str = "cards.json";
pub const USAGE_CHECKPOINT: &str = "usage.json";
pub const CONTESTED_CHECKPOINT: &str = "contested";
/// The first line of that file is this and its version.
pub const CONTESTED_SIGNATURE: &str = "tranche-contested ";
pub const CDI_HOOK: &str = "tranche-cdi-hook";
pub const LIBRARIES: &str = "lib";
pub const PODS: &str = "pods";
pub const DRIVER_LINKS: &str = "so";
pub const TESTED_DRIVERS: &str = "tested";
/// In a build's folder.
pub const PRELOAD_LIST: &str = "ld.so.preload";
/// In a pod's folder.
pub const POD_CHECKPOINT: &str = "assignments.json";

/// The state folder, which has the same path on the node and in the agent's container.
#[derive(Clone)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn new(root: &Path) -> Self {
        Self(root.into())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn libraries(&self) -> PathBuf {
        self.0.join(LIBRARIES)
    }

    /// One build of the libraries.
    pub fn build(&self, digest: &str) -> PathBuf {
        self.libraries().join(digest)
    }

    pub fn pods(&self) -> PathBuf {
        self.0.join(PODS)
    }

    /// The API server makes UIDs, and they are safe as names.
    pub fn pod(&self, uid: &str) -> PathBuf {
        self.pods().join(uid)
    }

    pub fn pool(&self, uid: &str, number: usize) -> PathBuf {
        self.pod(uid).join(number.to_string())
    }
}

/// The version that a JSON file of the agent's says that it has.
pub fn version_of(file: &[u8]) -> Option<u64> {
    let json: serde_json::Value = serde_json::from_slice(file).ok()?;
    json.get("version")?.as_u64()
}
