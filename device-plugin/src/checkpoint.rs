//! The kubelet's own record of what the plugin gave each container.
//!
//! Its format is private, so it is only a second source for what the plugin's provider has lost.
//! The public list has no init containers and no mounts.

use std::{collections::BTreeMap, fs, path::Path};

use k8s_openapi::ByteString;
use prost::Message;
use serde::Deserialize;
use tranche_api::names::SLICES;

use crate::{proto::ContainerAllocateResponse, provider::Slices};

const FILE: &str = "kubelet_internal_checkpoint";

/// What the kubelet will give a container each time that it starts.
#[derive(Debug)]
pub struct CheckpointEntry {
    /// Its pod's UID.
    pub pod_uid: String,
    /// Its name.
    pub container: String,
    /// The slices that it holds.
    pub slices: Slices,
    /// What the plugin answered when it was allocated them.
    pub response: ContainerAllocateResponse,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: CheckpointData,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CheckpointData {
    pod_device_entries: Option<Vec<PodDevicesEntry>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PodDevicesEntry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    container_name: String,
    resource_name: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    device_ids: BTreeMap<String, Vec<String>>,
    alloc_resp: Option<ByteString>,
}

/// Our entries in the checkpoint of the kubelet with this folder of plugins. They may include pods
/// that have ended. There are none if the file cannot be read.
pub fn read_checkpoint(folder: &Path) -> Vec<CheckpointEntry> {
    parse(&fs::read(folder.join(FILE)).unwrap_or_default())
}

fn parse(file: &[u8]) -> Vec<CheckpointEntry> {
    let Ok(Checkpoint { data }) = serde_json::from_slice(file) else {
        return Vec::new();
    };
    data.pod_device_entries
        .unwrap_or_default()
        .into_iter()
        .filter(|entry| entry.resource_name == SLICES)
        .filter_map(decode)
        .collect()
}

fn decode(entry: PodDevicesEntry) -> Option<CheckpointEntry> {
    let ids = entry.device_ids.values().flatten();
    let slices = ids.map(|id| id.parse().ok()).collect::<Option<_>>()?;
    let ByteString(response) = entry.alloc_resp?;
    Some(CheckpointEntry {
        pod_uid: entry.pod_uid,
        container: entry.container_name,
        slices,
        response: ContainerAllocateResponse::decode(response.as_slice()).ok()?,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::proto::Mount;

    #[test]
    fn our_allocations_are_read_from_among_those_of_other_plugins() {
        let mount = Mount {
            container_path: "/a".into(),
            host_path: "/b".into(),
            read_only: true,
        };
        let response = ContainerAllocateResponse {
            mounts: vec![mount],
            ..ContainerAllocateResponse::default()
        };
        let entry = |resource| {
            json!({"PodUID": "uid", "ContainerName": "init", "ResourceName": resource,
                "DeviceIDs": {"-1": ["10", "9"]}, "AllocResp": ByteString(response.encode_to_vec())})
        };
        let file = json!({"Data": {"PodDeviceEntries": [entry("nvidia.com/gpu"), entry(SLICES)]}});
        let [found] = parse(file.to_string().as_bytes()).try_into().unwrap();
        assert_eq!(
            (found.pod_uid.as_str(), found.container.as_str()),
            ("uid", "init")
        );
        assert_eq!((found.slices, found.response), ([9, 10].into(), response));
        assert!(parse(br#"{"Data": {"PodDeviceEntries": null}}"#).is_empty());
        assert!(parse(b"another format").is_empty());
    }
}
