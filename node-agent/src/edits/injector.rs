//! How a container gets its cards and the driver's libraries.

#[path = "detect.rs"]
mod detect;
#[path = "driver_folder.rs"]
mod driver_folder;
#[path = "links.rs"]
mod links;
#[path = "preload.rs"]
mod preload;

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
};

use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};
use tranche_api::names::{NO_DEVICES, VISIBLE_DEVICES};
use tranche_device_plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use tranche_ledger::{NVIDIA_FOLDER, POD_DRIVER};

pub use self::{
    detect::choose,
    preload::{PodList, preload_mounts},
};
use crate::{
    driver::Card,
    host::Host,
    installation::{Files, PLAIN_NAMES},
};

/// Between them, these are on the default library path of every glibc distribution. Nothing then
/// depends on the environment, and the image's `LD_LIBRARY_PATH` stays its own.
const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib", "/usr/lib64"];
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

/// What the administrator asked for.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Choice {
    /// CDI if the runtime has it, else the toolkit if it is the default runtime, else mounts
    #[default]
    Auto,
    /// Bind mounts of the driver's files
    Mounts,
    /// The NVIDIA container toolkit
    Toolkit,
    /// The Container Device Interface
    Cdi,
}

#[derive(Debug, PartialEq)]
pub enum Injection {
    Mounts,
    Toolkit,
    /// The CDI name of each card, by its index.
    Cdi(HashMap<u32, String>),
}

pub fn mount(host_path: &Path, container_path: impl Into<String>, read_only: bool) -> Mount {
    Mount {
        host_path: host_path.display().to_string(),
        container_path: container_path.into(),
        read_only,
    }
}

impl Injection {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Mounts => "mounts",
            Self::Toolkit => "toolkit",
            Self::Cdi(_) => "cdi",
        }
    }

    /// The toolkit gives nothing to a container whose own variable overrides the one that names its cards.
    pub fn for_container(&self, pod: &Pod, container: &str) -> &Self {
        let mut variables = named(pod, container)
            .into_iter()
            .flat_map(|found| found.env.iter().flatten());
        match self {
            Self::Toolkit if variables.any(|variable| variable.name == VISIBLE_DEVICES) => {
                &Self::Mounts
            }
            _ => self,
        }
    }

    /// Makes what an edit refers to under `root`, the agent's folder.
    pub fn prepare(&self, root: &Path, files: &Files) -> io::Result<()> {
        // Whatever the node does now, a container may have been given mounts.
        files
            .libraries
            .iter()
            .try_for_each(|(_, file)| links::make(root, file))?;
        driver_folder::make(root, &files.libraries)
    }

    /// What gives a container these cards and no others.
    pub fn edit(
        &self,
        host: &Host,
        root: &Path,
        files: &Files,
        cards: &[&Card],
    ) -> ContainerAllocateResponse {
        let mut edit = ContainerAllocateResponse::default();
        let mut visible = NO_DEVICES.to_owned();
        match self {
            _ if cards.is_empty() => {}
            Self::Mounts => {
                edit.devices = devices(host, files, cards);
                for (name, file) in names_in_use(&files.libraries) {
                    let link = links::path(root, file);
                    edit.mounts.extend(
                        LIBRARY_FOLDERS
                            .map(|folder| mount(&link, format!("{folder}/{name}"), true)),
                    );
                }
                let folder = driver_folder::path(root, &files.libraries);
                edit.mounts
                    .extend([POD_DRIVER, NVIDIA_FOLDER].map(|at| mount(&folder, at, true)));
                edit.envs.insert(TRITON_FOLDER.into(), POD_DRIVER.into());
                if let Some(file) = &files.nvidia_smi {
                    edit.mounts
                        .extend(NVIDIA_SMI.map(|at| mount(file, at, true)));
                }
            }
            Self::Toolkit => {
                // The runtime forgets devices that only the toolkit added when it updates a cgroup.
                edit.devices = devices(host, files, cards);
                visible = cards
                    .iter()
                    .map(|card| card.uuid.to_string())
                    .collect::<Vec<_>>()
                    .join(",");
            }
            Self::Cdi(names) => {
                let names = cards
                    .iter()
                    .filter_map(|card| names.get(&card.index).cloned());
                edit.cdi_devices = names.map(|name| CdiDevice { name }).collect();
            }
        }
        edit.envs.insert(VISIBLE_DEVICES.into(), visible);
        edit
    }
}

/// Drops the mounts that are only a second place for something, where the container has a volume. The
/// runtime would have to make their mount points in it, and fails if it is read-only.
pub fn leave_room_for_volumes(edit: &mut ContainerAllocateResponse, pod: &Pod, container: &str) {
    for optional in [NVIDIA_FOLDER, NVIDIA_SMI[1]] {
        let overlaps = |volume: &VolumeMount| {
            let path = Path::new("/").join(&volume.mount_path);
            Path::new(optional).starts_with(&path) || path.starts_with(optional)
        };
        if volume_mounts(pod, container).any(overlaps) {
            edit.mounts.retain(|mount| mount.container_path != optional);
        }
    }
}

fn named<'a>(pod: &'a Pod, container: &str) -> Option<&'a Container> {
    let spec = pod.spec.as_ref()?;
    spec.init_containers
        .iter()
        .flatten()
        .chain(&spec.containers)
        .find(|each| each.name == container)
}

fn volume_mounts<'a>(pod: &'a Pod, container: &str) -> impl Iterator<Item = &'a VolumeMount> {
    named(pod, container)
        .into_iter()
        .flat_map(|found| found.volume_mounts.iter().flatten())
}

/// Each library under its shortest versioned name, which is the one that the loader asks for. See [`links`]
/// for what a mount costs.
fn names_in_use(all: &[(String, PathBuf)]) -> impl Iterator<Item = &(String, PathBuf)> {
    all.iter().filter(|(name, file)| {
        let stem = |name: &str| name.split_once(".so").map(|it| it.0.to_owned());
        let aliases = all
            .iter()
            .filter(|it| it.1 == *file && stem(&it.0) == stem(name));
        let best = aliases
            .map(|it| &it.0)
            .min_by_key(|it| (it.ends_with(".so"), it.len()));
        best == Some(name) || PLAIN_NAMES.contains(&name.as_str())
    })
}

fn devices(host: &Host, files: &Files, cards: &[&Card]) -> Vec<DeviceSpec> {
    let own = cards.iter().map(|card| format!("nvidia{}", card.minor));
    let names = SHARED_DEVICES.map(String::from).into_iter().chain(own);
    let device = |name| DeviceSpec {
        host_path: files.devices.join(&name).display().to_string(),
        container_path: format!("/dev/{name}"),
        permissions: "rw".into(),
    };
    names
        .map(device)
        .filter(|device| host.has(&device.host_path))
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
            *Injection::Toolkit.for_container(&pod, "app"),
            Injection::Mounts
        );
        assert_eq!(
            *Injection::Toolkit.for_container(&pod, "plain"),
            Injection::Toolkit
        );
        assert_eq!(
            Injection::Cdi([].into()).for_container(&pod, "app").name(),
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
            let mounts = all.map(|at| mount(Path::new("/a"), at, true)).into();
            let mut edit = ContainerAllocateResponse {
                mounts,
                ..ContainerAllocateResponse::default()
            };
            leave_room_for_volumes(&mut edit, &pod, "app");
            assert_eq!(
                edit.mounts
                    .iter()
                    .map(|mount| &mount.container_path)
                    .collect::<Vec<_>>(),
                kept
            );
        }
    }

    #[test]
    fn a_library_is_mounted_only_under_the_names_that_programs_use() {
        let names = [
            ("libcuda.so", "cuda", true),
            ("libcuda.so.1", "cuda", true),
            ("libcuda.so.580.1", "cuda", false),
            ("libnvidia-ml.so", "ml", false),
            ("libnvidia-ml.so.1", "ml", true),
            ("libnvidia-ml.so.580.1", "ml", false),
            ("libnvidia-gpucomp.so.580.1", "gpucomp", true),
            ("libnvidia-tileiras.so", "tileiras", true),
        ];
        let all = names.map(|(name, file, _)| (name.to_owned(), PathBuf::from(file)));
        let kept: Vec<_> = names_in_use(&all).map(|it| it.0.as_str()).collect();
        assert_eq!(
            kept,
            names
                .iter()
                .filter(|it| it.2)
                .map(|it| it.0)
                .collect::<Vec<_>>()
        );
    }
}
