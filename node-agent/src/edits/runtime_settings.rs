//! What the node's container runtime, and NVIDIA's toolkit in it, have been set up to do.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::host::{driver::Card, root::HostRoot};

/// Where the agent writes its CDI specification. Runtimes read it by default.
pub const CDI_FOLDER: &str = "/var/run/cdi";
const CDI_FOLDERS: [&str; 2] = ["/etc/cdi", CDI_FOLDER];
const RUNTIME_SETTINGS: [&str; 6] = [
    "/etc/containerd/config.toml",
    "/etc/cri/conf.d/cri.toml",
    "/etc/crio/crio.conf",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
];
const RUNTIME_DROP_INS: [&str; 3] = [
    "/etc/containerd/conf.d",
    "/etc/containerd/config.d",
    "/etc/crio/crio.conf.d",
];
/// The node's own toolkit, and the GPU Operator's, which takes its place.
pub const TOOLKIT_SETTINGS: [&str; 2] = [
    "/etc/nvidia-container-runtime/config.toml",
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",
];
const ACCEPTS_VARIABLE: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged";

pub struct RuntimeSettings<'a> {
    host: &'a HostRoot,
    /// As the node reports it, such as `containerd://2.1.4`.
    name: &'a str,
    runtime: TomlFiles,
    toolkit: TomlFiles,
}

impl<'a> RuntimeSettings<'a> {
    pub fn read(host: &'a HostRoot, name: &'a str) -> Self {
        let drop_ins = RUNTIME_DROP_INS.iter().flat_map(|folder| host.list(folder));
        let files = RUNTIME_SETTINGS.map(PathBuf::from).into_iter();
        Self {
            host,
            name,
            runtime: TomlFiles::read(host, files.chain(drop_ins)),
            toolkit: TomlFiles::read(host, TOOLKIT_SETTINGS.map(PathBuf::from)),
        }
    }

    /// Such a runtime would start a container with no card, or not at all.
    pub fn why_no_cdi(&self) -> Option<String> {
        let name = self.name;
        let is_on_by_default = match name.split_once("://") {
            Some(("cri-o", _)) => true,
            Some(("containerd", version)) if numbers(version).ge([1, 7]) => {
                numbers(version).ge([2])
            }
            _ => return Some(format!("{name} ignores CDI devices")),
        };
        if !self.runtime.flag("enable_cdi").unwrap_or(is_on_by_default) {
            return Some(format!("{name} does not have enable_cdi = true"));
        }
        let folders = self.runtime.last("cdi_spec_dirs")?.as_array()?;
        let own = self.host.resolve(Path::new(CDI_FOLDER));
        let mut folders = folders.iter().filter_map(toml::Value::as_str);
        let is_read = folders.any(|folder| self.host.resolve(Path::new(folder)) == own);
        (!is_read).then(|| format!("{name} does not have {CDI_FOLDER} in its cdi_spec_dirs"))
    }

    /// Whether NVIDIA's runtime starts the pods that name no runtime class. `None` if the agent has
    /// found no settings at all.
    pub fn is_toolkit_the_default(&self) -> Option<bool> {
        let name = self.runtime.text("default_runtime_name");
        let name = name.or(self.runtime.text("default_runtime"));
        (!self.runtime.0.is_empty()).then(|| name.is_some_and(|name| name.starts_with("nvidia")))
    }

    /// Why the toolkit would not give these cards to a container whose variable names them.
    pub fn why_no_toolkit(&self, cards: &[Card]) -> Option<String> {
        if self.toolkit.flag(ACCEPTS_VARIABLE) == Some(false) {
            return Some(format!("NVIDIA's toolkit has {ACCEPTS_VARIABLE} = false"));
        }
        if self.toolkit.text("mode") != Some("cdi") {
            return None;
        }
        let kind = self.toolkit.text("default-kind");
        let kind = kind.unwrap_or("nvidia.com/gpu");
        // The toolkit describes the devices of this kind itself, as each container starts.
        if kind == "runtime.nvidia.com/gpu" {
            return None;
        }
        let known = self.cdi_devices(kind);
        let mut uuids = cards.iter().map(|card| card.uuid.to_string());
        let missing = uuids.find(|uuid| !known.contains(uuid))?;
        Some(format!(
            "NVIDIA's toolkit takes its cards from CDI, and no specification has {kind}={missing}"
        ))
    }

    fn cdi_devices(&self, kind: &str) -> Vec<String> {
        #[derive(Deserialize)]
        struct Specification {
            kind: String,
            devices: Vec<Device>,
        }
        #[derive(Deserialize)]
        struct Device {
            name: String,
        }
        let parse = |file| serde_yaml::from_str::<Specification>(&self.host.read(file)?).ok();
        let files = CDI_FOLDERS.iter().flat_map(|folder| self.host.list(folder));
        let specifications = files.filter_map(parse).filter(|found| found.kind == kind);
        let devices = specifications.flat_map(|found| found.devices);
        devices.map(|device| device.name).collect()
    }
}

fn numbers(version: &str) -> impl Iterator<Item = u32> {
    version.split('.').map_while(|part| part.parse().ok())
}

/// The values of some TOML files, by key alone: the tables that hold them differ by version.
struct TomlFiles(Vec<toml::Table>);

impl TomlFiles {
    fn read(host: &HostRoot, files: impl IntoIterator<Item = PathBuf>) -> Self {
        let parse = |file| host.read(file)?.parse().ok();
        Self(files.into_iter().filter_map(parse).collect())
    }

    fn last(&self, key: &str) -> Option<&toml::Value> {
        fn find<'a>(table: &'a toml::Table, key: &str) -> Option<&'a toml::Value> {
            let mut inner = table.values().filter_map(toml::Value::as_table);
            table
                .get(key)
                .or_else(|| inner.find_map(|table| find(table, key)))
        }
        self.0.iter().rev().find_map(|table| find(table, key))
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.last(key)?.as_str()
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.last(key)?.as_bool()
    }
}
