//! Keeps the mounts of a container with a share from hiding the files that enforce its limit.

use std::path::{Component, Path, PathBuf};

use k8s_openapi::api::core::v1::{Container, PodSpec, VolumeMount};
use serde_json::Value;
use tranche_api::names::{NIX_PRELOAD_FILE, POD_PRELOAD_FILE, POD_ROOT, PRELOAD_FILE};

/// What the agent mounts in a container with a share.
const RESERVED_PATHS: [&str; 3] = [POD_ROOT, PRELOAD_FILE, NIX_PRELOAD_FILE];

/// What is wrong with a container's mounts.
pub fn problems(container: &Container, spec: &PodSpec) -> Vec<String> {
    let name = &container.name;
    let mut problems = Vec::new();
    let mounts = container.volume_mounts.iter().flatten();
    let (preload_mounts, other_mounts): (Vec<_>, Vec<_>) =
        mounts.partition(|mount| is_preload_file(&mount.mount_path));
    if !preload_mounts
        .iter()
        .all(|mount| agent_can_read(mount, spec))
    {
        problems.push(format!(
            "container {name:?} mounts {PRELOAD_FILE} from a volume that Tranche cannot read, so \
             Tranche cannot add the guard, the library that enforces the GPU memory limit; use a \
             subPath of an emptyDir, a ConfigMap or a Secret, or use a hostPath"
        ));
    }

    let mount_paths = other_mounts.iter().map(|mount| &mount.mount_path);
    let devices = container.volume_devices.iter().flatten();
    let device_paths = devices.map(|device| &device.device_path);
    for path in mount_paths
        .chain(device_paths)
        .chain(&container.termination_message_path)
    {
        let normalized = normalize(path);
        if RESERVED_PATHS
            .iter()
            .any(|reserved| normalized.starts_with(reserved))
        {
            problems.push(format!(
                "container {name:?} has a mount at {path:?}, which would hide the files that \
                 enforce its GPU memory limit; mount it elsewhere"
            ));
        }
    }
    problems
}

/// With DRA, the agent reads a container's own preload file before any init container has run.
pub fn late_preload_warning(container: &Container, spec: &PodSpec) -> Option<String> {
    let mut mounts = container.volume_mounts.iter().flatten();
    let mount = mounts.find(|mount| is_preload_file(&mount.mount_path))?;
    let mut volumes = spec.volumes.iter().flatten();
    volumes.find(|volume| volume.name == mount.name && volume.empty_dir.is_some())?;
    Some(format!(
        "container {:?} will not load the libraries in its own {PRELOAD_FILE}, because with \
         delivery: dra that is read before init containers run; list them in LD_PRELOAD",
        container.name
    ))
}

/// Moves a container's own mount of the preload file, such as tracing injectors add, to where the
/// agent looks for it.
pub fn move_preload_file(container: &mut Value) {
    let Some(Value::Array(mounts)) = container.get_mut("volumeMounts") else {
        return;
    };
    let is_preload = |mount: &Value| mount["mountPath"].as_str().is_some_and(is_preload_file);
    let Some(position) = mounts.iter().position(is_preload) else {
        return;
    };
    let mut moved = mounts.remove(position);
    moved["mountPath"] = POD_PRELOAD_FILE.into();
    // An injector that is called twice, or a second `kubectl apply`, adds its mount again.
    if !mounts.contains(&moved) {
        mounts.insert(position, moved);
    }
}

fn is_preload_file(path: &str) -> bool {
    normalize(path) == Path::new(PRELOAD_FILE)
}

/// Whether the agent can tell from the pod's spec where the mounted file is on the node.
fn agent_can_read(mount: &VolumeMount, spec: &PodSpec) -> bool {
    let mut volumes = spec.volumes.iter().flatten();
    let Some(volume) = volumes.find(|volume| volume.name == mount.name) else {
        return false;
    };
    let is_in_pod_directory = volume.empty_dir.is_some()
        || volume.config_map.is_some()
        || volume.secret.is_some()
        || volume.projected.is_some()
        || volume.downward_api.is_some()
        || volume.csi.is_some();
    mount.sub_path_expr.is_none()
        && (volume.host_path.is_some() || (is_in_pod_directory && mount.sub_path.is_some()))
}

/// Resolves `.` and `..` as the container runtime does, without following links.
fn normalize(path: &str) -> PathBuf {
    let mut normalized = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::ParentDir => _ = normalized.pop(),
            Component::Normal(name) => normalized.push(name),
            _ => {}
        }
    }
    normalized
}
