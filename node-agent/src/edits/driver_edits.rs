//! The edits that give a container its cards and the driver's libraries.

use std::path::Path;

use k8s_openapi::api::core::v1::{Pod, VolumeMount};
use tranche_api::names::{NO_DEVICES, VISIBLE_DEVICES};
use tranche_ledger::{NVIDIA_FOLDER, POD_DRIVER};

use super::{
    container_edits::{ContainerEdits, DeviceNode, Mount},
    container_spec::{sets_variable, volume_mounts},
    detect::Injection,
    driver_folder,
    driver_libraries::{LIBRARY_FOLDERS, names_in_use},
    links,
};
use crate::host::{
    driver::Card,
    installation::{DriverFiles, Installation},
};

/// The second is where GKE has it, and manifests that were written there name it.
const NVIDIA_SMI: [&str; 2] = ["/usr/bin/nvidia-smi", "/usr/local/nvidia/bin/nvidia-smi"];
/// Without this, Triton looks for the driver in the loader's cache, which mounts cannot change.
const TRITON_FOLDER: &str = "TRITON_LIBCUDA_PATH";
const SHARED_DEVICES: [&str; 4] = [
    "nvidiactl",
    "nvidia-uvm",
    "nvidia-uvm-tools",
    "nvidia-modeset",
];

/// The node's way, unless this container needs another. The toolkit gives nothing to a container
/// whose own variable overrides the one that names its cards.
pub fn for_container<'a>(of_node: &'a Injection, pod: &Pod, container: &str) -> &'a Injection {
    match of_node {
        Injection::Toolkit if sets_variable(pod, container, VISIBLE_DEVICES) => &Injection::Mounts,
        _ => of_node,
    }
}

/// What gives a container these cards and no others. `root` is the state folder.
pub fn driver_edits(
    injection: &Injection,
    installation: &Installation,
    root: &Path,
    cards: &[&Card],
) -> ContainerEdits {
    let mut edits = ContainerEdits::default();
    let mut visible = NO_DEVICES.to_owned();
    match injection {
        _ if cards.is_empty() => {}
        Injection::Mounts => {
            edits.device_nodes = device_nodes(installation, cards);
            edits.mounts = driver_mounts(&installation.files, root);
            edits.env.insert(TRITON_FOLDER.into(), POD_DRIVER.into());
        }
        Injection::Toolkit => {
            // The runtime forgets devices that only the toolkit added when it updates a cgroup.
            edits.device_nodes = device_nodes(installation, cards);
            let uuids: Vec<_> = cards.iter().map(|card| card.uuid.to_string()).collect();
            visible = uuids.join(",");
        }
        Injection::Cdi(names) => {
            edits.cdi_devices = cards
                .iter()
                .filter_map(|card| names.get(&card.index).cloned())
                .collect();
        }
    }
    edits.env.insert(VISIBLE_DEVICES.into(), visible);
    edits
}

/// Drops the mounts that are only a second place for something, where the container has a volume.
/// The runtime would have to make their mount points in it, and fails if it is read-only.
pub fn leave_room_for_volumes(edits: &mut ContainerEdits, pod: &Pod, container: &str) {
    for optional in [NVIDIA_FOLDER, NVIDIA_SMI[1]] {
        let overlaps = |volume: &VolumeMount| {
            let path = Path::new("/").join(&volume.mount_path);
            Path::new(optional).starts_with(&path) || path.starts_with(optional)
        };
        if volume_mounts(pod, container).iter().any(overlaps) {
            edits
                .mounts
                .retain(|mount| mount.container_path != optional);
        }
    }
}

fn driver_mounts(files: &DriverFiles, root: &Path) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for library in names_in_use(&files.libraries) {
        let link = links::path(root, &library.file);
        for folder in LIBRARY_FOLDERS {
            mounts.push(Mount::read_only(
                &link,
                format!("{folder}/{}", library.name),
            ));
        }
    }
    let folder = driver_folder::path(root, &files.libraries);
    mounts.extend([POD_DRIVER, NVIDIA_FOLDER].map(|path| Mount::read_only(&folder, path)));
    if let Some(program) = &files.nvidia_smi {
        mounts.extend(NVIDIA_SMI.map(|path| Mount::read_only(program, path)));
    }
    mounts
}

fn device_nodes(installation: &Installation, cards: &[&Card]) -> Vec<DeviceNode> {
    let of_cards = cards.iter().map(|card| format!("nvidia{}", card.minor));
    let names = SHARED_DEVICES.map(String::from).into_iter().chain(of_cards);
    names
        .filter(|name| installation.device_path(name).exists())
        .map(|name| DeviceNode {
            host_path: installation.files.devices.join(&name),
            container_path: format!("/dev/{name}"),
            permissions: "rw".into(),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod_with(container: Value) -> Pod {
        serde_json::from_value(json!({"spec": {"containers": [container, {"name": "plain"}]}}))
            .unwrap()
    }

    #[test]
    fn a_container_that_the_toolkit_would_pass_over_gets_mounts() {
        let pod =
            pod_with(json!({"name": "app", "env": [{"name": VISIBLE_DEVICES, "value": "void"}]}));
        assert_eq!(
            *for_container(&Injection::Toolkit, &pod, "app"),
            Injection::Mounts
        );
        assert_eq!(
            *for_container(&Injection::Toolkit, &pod, "plain"),
            Injection::Toolkit
        );
        assert_eq!(
            for_container(&Injection::Cdi([].into()), &pod, "app").name(),
            "cdi"
        );
    }

    #[test]
    fn nothing_optional_is_mounted_in_or_around_a_volume() {
        let all = [POD_DRIVER, NVIDIA_FOLDER, NVIDIA_SMI[1]];
        for (path, kept) in [
            ("/usr/local/cuda", &all[..]),
            ("/usr/local/nvidia/", &all[..1]),
            ("usr/local/nvidia/bin", &all[..2]),
            ("/usr/local/nvidia/lib64/libnccl-net.so", &[all[0], all[2]]),
        ] {
            let pod = pod_with(
                json!({"name": "app", "volumeMounts": [{"name": "v", "mountPath": path}]}),
            );
            let mounts = all
                .map(|path| Mount::read_only(Path::new("/a"), path))
                .into();
            let mut edits = ContainerEdits {
                mounts,
                ..ContainerEdits::default()
            };
            leave_room_for_volumes(&mut edits, &pod, "app");
            assert_eq!(
                edits
                    .mounts
                    .iter()
                    .map(|mount| &mount.container_path)
                    .collect::<Vec<_>>(),
                kept
            );
        }
    }
}
