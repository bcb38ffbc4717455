//! The mounts of a container with a share, which must not cover those that limit it.

use std::path::{Component, Path, PathBuf};

use k8s_openapi::api::core::v1::{Container, PodSpec, VolumeMount};
use serde_json::Value;
use tranche_api::names::{NIX_PRELOAD_FILE, POD_PRELOAD_FILE, PRELOAD_FILE};
use tranche_ledger::POD_ROOT;

/// What is wrong with the container's mounts, each as the rest of a sentence about it.
pub fn faults(container: &Container, spec: &PodSpec) -> Vec<String> {
    let mounts = container.volume_mounts.iter().flatten();
    let (preloads, others): (Vec<_>, Vec<_>) =
        mounts.partition(|mount| is_preload_file(&mount.mount_path));
    let mut faults = Vec::new();
    if !preloads.iter().all(|mount| node_can_read(mount, spec)) {
        faults.push(format!(
            "mounts {PRELOAD_FILE} from where the node cannot add the guard to it; use a subPath \
             of an emptyDir, a ConfigMap or a Secret, or a hostPath"
        ));
    }
    let others = others.iter().map(|mount| &mount.mount_path);
    let devices = container
        .volume_devices
        .iter()
        .flatten()
        .map(|device| &device.device_path);
    for path in others
        .chain(devices)
        .chain(&container.termination_message_path)
    {
        let ours = [POD_ROOT, PRELOAD_FILE, NIX_PRELOAD_FILE];
        if ours.iter().any(|ours| normal(path).starts_with(ours)) {
            faults.push(format!(
                "has a mount at {path:?}, which would hide its limit; mount it elsewhere"
            ));
        }
    }
    faults
}

/// Moves the container's own preload file, as tracing injectors mount one, to where the node reads it.
pub fn move_preload_file(container: &mut Value) {
    let Some(Value::Array(mounts)) = container.get_mut("volumeMounts") else {
        return;
    };
    let is_preload = |mount: &Value| mount["mountPath"].as_str().is_some_and(is_preload_file);
    let Some(place) = mounts.iter().position(is_preload) else {
        return;
    };
    let mut moved = mounts.remove(place);
    moved["mountPath"] = POD_PRELOAD_FILE.into();
    // An injector that is called twice, or a second `kubectl apply`, adds its mount again.
    if !mounts.contains(&moved) {
        mounts.insert(place, moved);
    }
}

fn is_preload_file(path: &str) -> bool {
    normal(path) == Path::new(PRELOAD_FILE)
}

/// Whether the node can tell from the pod's spec where the mounted file is.
fn node_can_read(mount: &VolumeMount, spec: &PodSpec) -> bool {
    let mut volumes = spec.volumes.iter().flatten();
    let Some(volume) = volumes.find(|volume| volume.name == mount.name) else {
        return false;
    };
    let is_in_pod_folder = volume.empty_dir.is_some()
        || volume.config_map.is_some()
        || volume.secret.is_some()
        || volume.projected.is_some()
        || volume.downward_api.is_some()
        || volume.csi.is_some();
    mount.sub_path_expr.is_none()
        && (volume.host_path.is_some() || (is_in_pod_folder && mount.sub_path.is_some()))
}

/// The path as the runtime will take it.
fn normal(path: &str) -> PathBuf {
    let mut normal = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::ParentDir => _ = normal.pop(),
            Component::Normal(name) => normal.push(name),
            _ => {}
        }
    }
    normal
}
