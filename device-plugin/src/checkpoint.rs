//! The kubelet's own record of what the plugin gave each container.
//!
//! Its format is private, so it is only a second source for what the plugin's provider has lost.
//! The public list has no init containers and no mounts.

use std::{collections::BTreeMap, fs, path::Path};

use k8s_openapi::ByteString;
use prost::Message;
use serde::Deserialize;
use tranche_api::names::SLICES;

use crate::{ContainerAllocateResponse, Slices};

const FILE: &str = "kubelet_internal_checkpoint";

/// What the kubelet will give a container each time that it starts.
#[derive(Debug)]
pub struct Allocation {
    /// Its pod's UID.
    pub pod_uid: String,
    /// Its name.
    pub container: String,
    /// The slices that it holds.
    pub slices: Slices,
    /// What is added to it.
    pub edit: ContainerAllocateResponse,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    container_name: String,
    resource_name: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    device_ids: BTreeMap<String, Vec<String>>,
    alloc_resp: Option<ByteString>,
}

/// Those that the kubelet with this folder of plugins knows of, which may include pods that have
/// ended. There are none if its record cannot be read.
pub fn allocations(folder: &Path) -> Vec<Allocation> {
    parse(&fs::read(folder.join(FILE)).unwrap_or_default())
}

fn parse(file: &[u8]) -> Vec<Allocation> {
    let Ok(Checkpoint { data }) = serde_json::from_slice(file) else {
        return Vec::new();
    };
    let entries = data.pod_device_entries.into_iter().flatten();
    let allocation = |entry: Entry| {
        let ids = entry.device_ids.values().flatten();
        Some(Allocation {
            slices: ids.map(|id| id.parse().ok()).collect::<Option<_>>()?,
            edit: ContainerAllocateResponse::decode(entry.alloc_resp?.0.as_slice()).ok()?,
            pod_uid: entry.pod_uid,
            container: entry.container_name,
        })
    };
    entries
        .filter(|entry| entry.resource_name == SLICES)
        .filter_map(allocation)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Mount;

    #[test]
    fn our_allocations_are_read_from_among_those_of_other_plugins() {
        let mount = Mount {
            container_path: "/a".into(),
            host_path: "/b".into(),
            read_only: true,
        };
        let edit = ContainerAllocateResponse {
            mounts: vec![mount],
            ..ContainerAllocateResponse::default()
        };
        let entry = |resource| {
            json!({"PodUID": "uid", "ContainerName": "init", "ResourceName": resource,
                "DeviceIDs": {"-1": ["10", "9"]}, "AllocResp": ByteString(edit.encode_to_vec())})
        };
        let file = json!({"Data": {"PodDeviceEntries": [entry("nvidia.com/gpu"), entry(SLICES)]}});
        let [found] = parse(file.to_string().as_bytes()).try_into().unwrap();
        assert_eq!(
            (found.pod_uid.as_str(), found.container.as_str()),
            ("uid", "init")
        );
        assert_eq!((found.slices, found.edit), ([9, 10].into(), edit));
        assert!(parse(br#"{"Data": {"PodDeviceEntries": null}}"#).is_empty());
        assert!(parse(b"another format").is_empty());
    }
}
