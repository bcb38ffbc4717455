//! The edits that give a container its cards and the driver's libraries.

use std::path::Path;

use k8s_openapi::api::core::v1::{Pod, VolumeMount};
use tranche_api::names::{NO_DEVICES, VISIBLE_DEVICES};
use tranche_ledger::POD_DRIVER;

use super::{
    cdi,
    container_edits::{ContainerEdits, Mount},
    container_spec::{sets_variable, volume_mounts},
    detect::Injection,
    driver_libraries::LIBRARY_FOLDERS,
    driver_mounts::{GKE_PATHS, device_nodes, driver_mounts},
    links,
};
use crate::host::{driver::Card, installation::Installation};

/// Without this, Triton looks for the driver in the loader's cache, which mounts cannot change.
const TRITON_FOLDER: &str = "TRITON_LIBCUDA_PATH";

/// The node's way, unless this container needs another. The toolkit gives nothing to a container
/// whose own variable overrides the one that names its cards.
pub fn for_container(of_node: Injection, pod: &Pod, container: &str) -> Injection {
    let spec = pod.spec.as_ref();
    let has_runtime_class = spec.is_some_and(|spec| spec.runtime_class_name.is_some());
    match of_node {
        Injection::Cdi | Injection::Mounts => of_node,
        Injection::ToolkitByRuntimeClass if !has_runtime_class => Injection::Mounts,
        _ if sets_variable(pod, container, VISIBLE_DEVICES) => Injection::Mounts,
        Injection::Toolkit | Injection::ToolkitByRuntimeClass => Injection::Toolkit,
    }
}

/// What gives a container these cards and no others. `root` is the state folder.
pub fn driver_edits(
    injection: Injection,
    installation: &Installation,
    root: &Path,
    cards: &[&Card],
    pod: &Pod,
    container: &str,
) -> ContainerEdits {
    let has_room = |path: &str| has_room(volume_mounts(pod, container), path);
    let has_user_namespace = pod.spec.as_ref().and_then(|spec| spec.host_users) == Some(false);
    let mut edits = ContainerEdits::default();
    let mut visible = NO_DEVICES.to_owned();
    match injection {
        _ if cards.is_empty() => {}
        Injection::Mounts => {
            let files = &installation.files;
            let link = |file: &Path| links::path(root, file);
            edits.device_nodes = device_nodes(installation, cards);
            edits.mounts = driver_mounts(files, &files.libraries, &LIBRARY_FOLDERS, root, link);
            edits.mounts.retain(|mount| has_room(&mount.container_path));
            edits.env.insert(TRITON_FOLDER.into(), POD_DRIVER.into());
        }
        Injection::Toolkit | Injection::ToolkitByRuntimeClass => {
            // The runtime forgets devices that only the toolkit added when it updates a cgroup.
            edits.device_nodes = device_nodes(installation, cards);
            let uuids: Vec<_> = cards.iter().map(|card| card.uuid.to_string()).collect();
            visible = uuids.join(",");
        }
        Injection::Cdi => {
            if has_user_namespace {
                edits.device_nodes = device_nodes(installation, cards);
                edits.cdi_devices = cdi::device_names(&[], has_room);
            } else {
                edits.cdi_devices = cdi::device_names(cards, has_room);
            }
            edits.env.insert(TRITON_FOLDER.into(), POD_DRIVER.into());
        }
    }
    if has_user_namespace {
        keep_host_paths(&mut edits);
    }
    edits.env.insert(VISIBLE_DEVICES.into(), visible);
    edits
}

/// A path that is only a second place for something is left out where the container has a volume.
/// The runtime would have to make the mount point in it, and fails if it is read-only.
fn has_room(volumes: &[VolumeMount], path: &str) -> bool {
    let overlaps = |volume: &VolumeMount| {
        let taken = Path::new("/").join(&volume.mount_path);
        Path::new(path).starts_with(&taken) || taken.starts_with(path)
    };
    !GKE_PATHS.contains(&path) || !volumes.iter().any(overlaps)
}

/// In a user namespace, the runtime cannot make a device file. It mounts the node's file of the same
/// path instead, so a driver container's must keep its path, and be mounted in `/dev` as well.
fn keep_host_paths(edits: &mut ContainerEdits) {
    for node in &mut edits.device_nodes {
        let host_path = node.host_path.display().to_string();
        if node.container_path != host_path {
            let usual_path = std::mem::replace(&mut node.container_path, host_path);
            edits
                .mounts
                .push(Mount::writable(&node.host_path, usual_path));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Injection::*, *};

    #[test]
    fn a_container_that_the_toolkit_would_pass_over_gets_mounts() {
        let own = json!({"name": "own", "env": [{"name": VISIBLE_DEVICES, "value": "void"}]});
        for (of_node, class, container, expected) in [
            (Toolkit, None, "own", Mounts),
            (Toolkit, None, "plain", Toolkit),
            (ToolkitByRuntimeClass, None, "plain", Mounts),
            (ToolkitByRuntimeClass, Some("nvidia"), "plain", Toolkit),
            (ToolkitByRuntimeClass, Some("nvidia"), "own", Mounts),
            (Cdi, None, "own", Cdi),
        ] {
            let spec = json!({"runtimeClassName": class, "containers": [own, {"name": "plain"}]});
            let pod = serde_json::from_value(json!({"spec": spec})).unwrap();
            assert_eq!(for_container(of_node, &pod, container), expected);
        }
    }

    #[test]
    fn nothing_optional_is_mounted_in_or_around_a_volume() {
        let all = [POD_DRIVER, GKE_PATHS[0], GKE_PATHS[1]];
        for (path, expected) in [
            ("/usr/local/cuda", &all[..]),
            ("/usr/local/nvidia/", &all[..1]),
            ("usr/local/nvidia/bin", &all[..2]),
            ("/usr/local/nvidia/lib64/libnccl-net.so", &[all[0], all[2]]),
        ] {
            let volumes = [VolumeMount {
                mount_path: path.into(),
                ..VolumeMount::default()
            }];
            let kept = all.into_iter().filter(|path| has_room(&volumes, path));
            assert_eq!(kept.collect::<Vec<_>>(), expected);
        }
    }
}
