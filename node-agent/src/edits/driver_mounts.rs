//! Where a container gets the driver's files and device files, with `mounts` and with `cdi`.

use std::path::{Path, PathBuf};

use tranche_ledger::{NVIDIA_FOLDER, POD_DRIVER};

use super::{
    container_edits::{DeviceNode, Mount},
    driver_folder,
    driver_libraries::names_in_use,
};
use crate::host::{
    driver::Card,
    installation::{DriverFiles, DriverLibrary, Installation},
};

const NVIDIA_SMI: &str = "/usr/bin/nvidia-smi";
/// Second places for the driver's folder and for `nvidia-smi`. GKE has them there, and manifests
/// that were written for it name them.
pub const GKE_PATHS: [&str; 2] = [NVIDIA_FOLDER, "/usr/local/nvidia/bin/nvidia-smi"];
const SHARED_DEVICES: [&str; 4] = [
    "nvidiactl",
    "nvidia-uvm",
    "nvidia-uvm-tools",
    "nvidia-modeset",
];

/// The mounts of these libraries in each of `folders`, and of `nvidia-smi`. `root` is the state
/// folder, and `source` gives the path by which to mount a library's file.
pub fn driver_mounts(
    files: &DriverFiles,
    libraries: &[DriverLibrary],
    folders: &[&str],
    root: &Path,
    source: impl Fn(&Path) -> PathBuf,
) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for library in names_in_use(libraries) {
        let paths = folders
            .iter()
            .map(|folder| format!("{folder}/{}", library.name));
        mounts.extend(paths.map(|path| Mount::read_only(&source(&library.file), path)));
    }
    let folder = driver_folder::path(root, libraries);
    mounts.extend([POD_DRIVER, GKE_PATHS[0]].map(|path| Mount::read_only(&folder, path)));
    if let Some(program) = &files.nvidia_smi {
        mounts.extend([NVIDIA_SMI, GKE_PATHS[1]].map(|path| Mount::read_only(program, path)));
    }
    mounts
}

/// The device files of these cards, and those that are needed with any card.
pub fn device_nodes(installation: &Installation, cards: &[&Card]) -> Vec<DeviceNode> {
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
