//! One container's edits as a CDI device of its own, which is the only form in which DRA takes them.
//!
//! The runtime reads the file each time that the container starts, so it needs no agent then. The
//! folder is emptied by a reboot, after which the kubelet has each claim prepared again. A running pod
//! names its device, so every later release must keep the kind and the names.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    cdi::{VERSION, device_node},
    container_edits::{ContainerEdits, Mount},
    runtime_settings::CDI_FOLDER,
};
use crate::host::pool_files;

const KIND: &str = "tranche.dev/container";
const FILE_PREFIX: &str = "tranche.dev-container_";

pub struct ContainerDevice {
    name: String,
}

impl ContainerDevice {
    pub fn new(pod_uid: &str, container: &str) -> Self {
        Self {
            name: format!("{pod_uid}_{container}"),
        }
    }

    pub fn exists(&self) -> bool {
        self.path().exists()
    }

    /// Gives the qualified names of all the devices that the container needs.
    pub fn write(&self, edits: ContainerEdits) -> Result<Vec<String>> {
        let env = edits.env.iter();
        let container_edits = json!({
            "env": Vec::from_iter(env.map(|(name, value)| format!("{name}={value}"))),
            "deviceNodes": Vec::from_iter(edits.device_nodes.iter().map(device_node)),
            "mounts": Vec::from_iter(edits.mounts.iter().map(mount)),
        });
        let device = json!({"name": self.name, "containerEdits": container_edits});
        let specification = json!({"cdiVersion": VERSION, "kind": KIND, "devices": [device]});
        let path = self.path();
        pool_files::replace(&path, specification.to_string().as_bytes(), 0o644)
            .with_context(|| format!("cannot write {}", path.display()))?;
        let mut names = edits.cdi_devices;
        names.push(format!("{KIND}={}", self.name));
        Ok(names)
    }

    /// The mounts that were written.
    pub fn read_mounts(&self) -> Option<Vec<Mount>> {
        let specification: Value = serde_json::from_slice(&fs::read(self.path()).ok()?).ok()?;
        let mounts = specification["devices"][0]["containerEdits"]["mounts"].as_array()?;
        let read = |mount: &Value| {
            Some(Mount {
                host_path: mount["hostPath"].as_str()?.into(),
                container_path: mount["containerPath"].as_str()?.into(),
                read_only: mount["options"].as_array()?.contains(&"ro".into()),
            })
        };
        mounts.iter().map(read).collect()
    }

    /// Removes those of all of a pod's containers.
    pub fn remove_all(pod_uid: &str) {
        let prefix = format!("{FILE_PREFIX}{pod_uid}_");
        for entry in fs::read_dir(CDI_FOLDER).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                // At worst it stays until the next reboot.
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn path(&self) -> PathBuf {
        Path::new(CDI_FOLDER).join(format!("{FILE_PREFIX}{}.json", self.name))
    }
}

/// With the options that the runtime gives a device plugin's mounts.
fn mount(mount: &Mount) -> Value {
    let access = if mount.read_only { "ro" } else { "rw" };
    json!({
        "hostPath": mount.host_path,
        "containerPath": mount.container_path,
        "type": "bind",
        "options": ["rbind", "rprivate", access],
    })
}
