//! How a container gets its cards and the driver's libraries.

mod detect;

use std::{collections::HashMap, path::Path};

use tranche_api::names::{NO_DEVICES, VISIBLE_DEVICES};
use tranche_device_plugin::{CdiDevice, DeviceFile, Edit, Mount};

pub use self::detect::choose;
use crate::{driver::Card, host::Host, installation::Files};

/// Between them, these are on the default library path of every glibc distribution. Nothing then
/// depends on the environment, and the image's `LD_LIBRARY_PATH` stays its own.
const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib", "/usr/lib64"];
const SHARED_DEVICES: [&str; 4] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"];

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

    /// What gives a container these cards and no others.
    pub fn edit(&self, host: &Host, files: &Files, cards: &[&Card]) -> Edit {
        let mut edit = Edit::default();
        let mut visible = NO_DEVICES.to_owned();
        match self {
            _ if cards.is_empty() => {}
            Self::Mounts => {
                edit.devices = devices(host, files, cards);
                for (name, file) in &files.libraries {
                    edit.mounts.extend(
                        LIBRARY_FOLDERS.map(|folder| mount(file, format!("{folder}/{name}"), true)),
                    );
                }
                edit.mounts.extend(
                    files.nvidia_smi.iter().map(|file| mount(file, "/usr/bin/nvidia-smi", true)),
                );
            }
            Self::Toolkit => {
                // The runtime forgets devices that only the toolkit added when it updates a cgroup.
                edit.devices = devices(host, files, cards);
                visible =
                    cards.iter().map(|card| card.uuid.to_string()).collect::<Vec<_>>().join(",");
            }
            Self::Cdi(names) => {
                let names = cards.iter().filter_map(|card| names.get(&card.index).cloned());
                edit.cdi_devices = names.map(|name| CdiDevice { name }).collect();
            }
        }
        edit.variables.insert(VISIBLE_DEVICES.into(), visible);
        edit
    }
}

fn devices(host: &Host, files: &Files, cards: &[&Card]) -> Vec<DeviceFile> {
    let own = cards.iter().map(|card| format!("nvidia{}", card.minor));
    let names = SHARED_DEVICES.map(String::from).into_iter().chain(own);
    let device = |name| DeviceFile {
        host_path: files.devices.join(&name).display().to_string(),
        container_path: format!("/dev/{name}"),
        permissions: "rw".into(),
    };
    names.map(device).filter(|device| host.has(&device.host_path)).collect()
}
