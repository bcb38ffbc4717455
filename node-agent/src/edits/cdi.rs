//! The agent's own specification for the Container Device Interface (CDI).
//!
//! There is one for the node. It has a device for each card, and the driver's files and the hook
//! for any container that gets one. A running pod names its devices each time that a container
//! starts, so every later release must keep the kind and the names.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use anyhow::{Context, Result};
use rustix::fs::{Advice, fadvise};
use serde_json::{Value, json};
use tranche_api::names::{NO_DEVICES, VISIBLE_DEVICES};
use tranche_cdi_hook::Arguments;

use super::{
    container_edits::{DeviceNode, Mount},
    driver_folder,
    driver_libraries::{LIBRARY_FOLDERS, names_in_use},
    driver_mounts::{GKE_PATHS, device_nodes, driver_mounts},
    runtime_settings::CDI_FOLDER,
};
use crate::{
    host::{driver::Card, installation::Installation, pool_files},
    state_dir::layout::{CDI_HOOK, StateDir},
};

const KIND: &str = "tranche.dev/gpu";
const FILE: &str = "tranche.dev-gpu.json";
/// The oldest with a device file's `hostPath`.
pub const VERSION: &str = "0.5.0";
/// The device that adds no device file, for a container that gets those in another way.
const DRIVER_DEVICE: &str = "driver";
/// The devices that add each of [`GKE_PATHS`], which a container may have to do without.
const GKE_DEVICES: [&str; 2] = ["gke-libraries", "gke-nvidia-smi"];
/// Where the agent's image has the hook.
const HOOK_IN_IMAGE: &str = "/usr/libexec/tranche-cdi-hook";
const HOOK_TIMEOUT_SECONDS: u32 = 30;

/// The names of the devices that give a container the driver, the device files of these cards, and
/// those of [`GKE_PATHS`] that it has room for.
pub fn device_names(cards: &[&Card], has_room: impl Fn(&str) -> bool) -> Vec<String> {
    let mut names = vec![DRIVER_DEVICE.to_owned()];
    names.extend(cards.iter().map(|card| card.uuid.to_string()));
    for (name, path) in GKE_DEVICES.into_iter().zip(GKE_PATHS) {
        if has_room(path) {
            names.push(name.into());
        }
    }
    names.iter().map(|name| format!("{KIND}={name}")).collect()
}

/// Whether a device is of this specification.
pub fn is_own_device(name: &str) -> bool {
    name.split_once('=').is_some_and(|(kind, _)| kind == KIND)
}

/// Copies this release's hook to the node, in place of any other.
pub fn install_hook(state: &StateDir) -> Result<()> {
    let path = state.root().join(CDI_HOOK);
    let install = || {
        pool_files::replace(&path, &fs::read(HOOK_IN_IMAGE)?, 0o555)?;
        // Otherwise its pages would count in the agent's working set, as the runtime uses them.
        io::Result::Ok(fadvise(File::open(&path)?, 0, None, Advice::DontNeed)?)
    };
    install().with_context(|| format!("cannot copy {HOOK_IN_IMAGE} to {}", path.display()))
}

/// Writes the specification and what it refers to, where they are missing or out of date.
pub fn write(installation: &Installation, state: &StateDir) -> Result<()> {
    if !state.root().join(CDI_HOOK).is_file() {
        install_hook(state)?;
    }
    driver_folder::make(state.root(), &installation.files.all_libraries())?;
    let text = serde_json::to_vec(&specification(installation, state))?;
    let path = Path::new(CDI_FOLDER).join(FILE);
    // The runtime reads all of its specifications again whenever one of them changes.
    if fs::read(&path).is_ok_and(|found| found == text) {
        return Ok(());
    }
    pool_files::replace(&path, &text, 0o644)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn specification(installation: &Installation, state: &StateDir) -> Value {
    let files = &installation.files;
    // Each mount slows a container's start, so the hook makes links in the other folder.
    let folders = &LIBRARY_FOLDERS[..1];
    let mut mounts = driver_mounts(
        files,
        &files.all_libraries(),
        folders,
        state.root(),
        Path::to_owned,
    );
    for file in &files.settings {
        mounts.push(Mount::read_only(&file.host_path, &file.container_path));
    }

    // A device must change something. Where NVIDIA's runtime is the default, any other value of
    // this variable would have it add cards.
    let env = [format!("{VISIBLE_DEVICES}={NO_DEVICES}")];
    let mut devices = vec![json!({"name": DRIVER_DEVICE, "containerEdits": {"env": env}})];
    for card in &installation.driver.cards {
        let nodes = device_nodes(installation, &[card]);
        let nodes: Vec<_> = nodes.iter().map(device_node).collect();
        let edits = json!({"env": env, "deviceNodes": nodes});
        devices.push(json!({"name": card.uuid.to_string(), "containerEdits": edits}));
    }
    for (name, path) in GKE_DEVICES.into_iter().zip(GKE_PATHS) {
        let own = mounts.extract_if(.., |mount| mount.container_path == path);
        let own: Vec<_> = own.map(|own| mount(&own)).collect();
        devices.push(json!({"name": name, "containerEdits": {"env": env, "mounts": own}}));
    }
    json!({
        "cdiVersion": VERSION,
        "kind": KIND,
        "devices": devices,
        "containerEdits": {
            "mounts": mounts.iter().map(mount).collect::<Vec<_>>(),
            "hooks": [hook(installation, state)],
        },
    })
}

fn hook(installation: &Installation, state: &StateDir) -> Value {
    let libraries = installation.files.all_libraries();
    let arguments = Arguments {
        pods_folder: state.pods(),
        driver_version: installation.driver.version.clone(),
        libraries: names_in_use(&libraries)
            .map(|library| format!("{}/{}", LIBRARY_FOLDERS[0], library.name))
            .collect(),
    };
    json!({
        "hookName": "createRuntime",
        "path": state.root().join(CDI_HOOK),
        "args": ([vec![CDI_HOOK.to_owned()], arguments.to_words()].concat()),
        "timeout": HOOK_TIMEOUT_SECONDS,
    })
}

pub fn device_node(node: &DeviceNode) -> Value {
    json!({"path": node.container_path, "hostPath": node.host_path, "permissions": node.permissions})
}

/// All of the driver's files are read-only.
fn mount(mount: &Mount) -> Value {
    json!({
        "hostPath": mount.host_path,
        "containerPath": mount.container_path,
        "options": ["ro", "nosuid", "nodev", "bind"],
    })
}
