//! Changes to a container, in the shape of the Container Device Interface's `containerEdits`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerEdits {
    /// The pod's own values win over these.
    pub env: BTreeMap<String, String>,
    pub device_nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    /// The qualified names of devices that a CDI specification on the node describes.
    pub cdi_devices: Vec<String>,
}

impl ContainerEdits {
    /// What is mounted at this path in the container.
    pub fn source_of(&self, container_path: &str) -> Option<&Path> {
        self.mounts
            .iter()
            .find(|mount| mount.container_path == container_path)
            .map(|mount| mount.host_path.as_path())
    }
}

/// A device file of the node, made anew in the container.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceNode {
    pub host_path: PathBuf,
    pub container_path: String,
    /// Some of `r`, `w` and `m`.
    pub permissions: String,
}

/// A bind mount.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: String,
    pub read_only: bool,
}

impl Mount {
    pub fn read_only(host_path: &Path, container_path: impl Into<String>) -> Self {
        Self {
            host_path: host_path.into(),
            container_path: container_path.into(),
            read_only: true,
        }
    }

    pub fn writable(host_path: &Path, container_path: impl Into<String>) -> Self {
        Self {
            read_only: false,
            ..Self::read_only(host_path, container_path)
        }
    }
}
