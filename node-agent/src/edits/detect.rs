//! Finds out what the node's container runtime can do.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::{
    config::InjectionMode,
    host::{driver::Card, root::HostRoot},
};

const CDI_KIND: &str = "nvidia.com/gpu";
const CDI_FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const RUNTIME_SETTINGS: [&str; 4] = [
    "/etc/containerd/config.toml",
    "/etc/crio/crio.conf",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
];
const RUNTIME_DROP_INS: [&str; 2] = ["/etc/containerd/conf.d", "/etc/crio/crio.conf.d"];
const TOOLKIT_SETTINGS: [&str; 2] = [
    "/etc/nvidia-container-runtime/config.toml",
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",
];

/// How a container gets its cards and the driver's libraries.
#[derive(Debug, PartialEq)]
pub enum Injection {
    Mounts,
    Toolkit,
    /// The CDI name of each card, by its index.
    Cdi(HashMap<u32, String>),
}

impl Injection {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Mounts => "mounts",
            Self::Toolkit => "toolkit",
            Self::Cdi(_) => "cdi",
        }
    }
}

/// `runtime` is as the node reports it, such as `containerd://2.1.4`.
pub fn choose(
    mode: InjectionMode,
    host: &HostRoot,
    runtime: &str,
    cards: &[Card],
) -> Result<Injection> {
    match mode {
        InjectionMode::Mounts => Ok(Injection::Mounts),
        InjectionMode::Toolkit => Ok(Injection::Toolkit),
        InjectionMode::Cdi => {
            // Such a runtime would start the container all the same, with no card.
            ensure!(
                may_have_cdi(runtime),
                "{runtime} ignores CDI devices; set node.injection to auto"
            );
            cdi(host, cards).with_context(|| {
                format!("no CDI specification for {CDI_KIND} in {CDI_FOLDERS:?} has every card; write one with nvidia-ctk \
                     cdi generate, or set node.injection to auto")
            })
        }
        InjectionMode::Auto => {
            let drop_ins = RUNTIME_DROP_INS.iter().flat_map(|folder| host.list(folder));
            let settings = Settings::read(
                host,
                RUNTIME_SETTINGS
                    .map(PathBuf::from)
                    .into_iter()
                    .chain(drop_ins),
            );
            let toolkit = Settings::read(host, TOOLKIT_SETTINGS.map(PathBuf::from));
            let cdi_is_on = may_have_cdi(runtime)
                && settings
                    .last("enable_cdi")
                    .map_or(!runtime.starts_with("containerd://1."), |on| on == "true");
            let default_runtime = settings
                .last("default_runtime_name")
                .or(settings.last("default_runtime"));
            let toolkit_reads_variable = default_runtime
                .is_some_and(|name| name.starts_with("nvidia"))
                && toolkit.last("accept-nvidia-visible-devices-envvar-when-unprivileged")
                    != Some("false");
            let plain = if toolkit_reads_variable {
                Injection::Toolkit
            } else {
                Injection::Mounts
            };
            Ok(cdi(host, cards).filter(|_| cdi_is_on).unwrap_or(plain))
        }
    }
}

fn may_have_cdi(runtime: &str) -> bool {
    match runtime.split_once("://") {
        Some(("containerd", version)) => version
            .split('.')
            .map_while(|part| part.parse::<u32>().ok())
            .ge([1, 7]),
        other => other.is_some_and(|(name, _)| name == "cri-o"),
    }
}

fn cdi(host: &HostRoot, cards: &[Card]) -> Option<Injection> {
    #[derive(Deserialize)]
    struct Specification {
        kind: String,
        devices: Vec<Device>,
    }
    #[derive(Deserialize)]
    struct Device {
        name: String,
    }
    let files = CDI_FOLDERS.iter().flat_map(|folder| host.list(folder));
    let specifications =
        files.filter_map(|file| serde_yaml::from_str::<Specification>(&host.read(file)?).ok());
    let known: Vec<_> = specifications
        .filter(|spec| spec.kind == CDI_KIND)
        .flat_map(|spec| spec.devices)
        .collect();
    let name_of = |card: &Card| {
        let mut names = [card.uuid.to_string(), card.index.to_string()].into_iter();
        let name = names.find(|name| known.iter().any(|device| device.name == *name))?;
        Some((card.index, format!("{CDI_KIND}={name}")))
    };
    cards
        .iter()
        .map(name_of)
        .collect::<Option<HashMap<_, _>>>()
        .map(Injection::Cdi)
}

/// The values of some TOML files, by key alone: the tables that hold them differ by version.
struct Settings(Vec<toml::Table>);

impl Settings {
    fn read(host: &HostRoot, files: impl IntoIterator<Item = PathBuf>) -> Self {
        Self(
            files
                .into_iter()
                .filter_map(|file| host.read(file)?.parse().ok())
                .collect(),
        )
    }

    fn last(&self, key: &str) -> Option<&str> {
        fn find<'a>(table: &'a toml::Table, key: &str) -> Option<&'a toml::Value> {
            table.get(key).or_else(|| {
                table
                    .values()
                    .find_map(|value| find(value.as_table()?, key))
            })
        }
        let value = self.0.iter().rev().find_map(|table| find(table, key))?;
        value
            .as_str()
            .or(value.as_bool().map(|on| if on { "true" } else { "false" }))
    }
}

#[cfg(test)]
mod tests {
    use tranche_core::Bytes;
    use tranche_ledger::limit::Uuid;

    use super::*;
    use crate::host::root::tests::node_with;

    const SPEC: (&str, &str) = (
        "/etc/cdi/nvidia.yaml",
        "kind: nvidia.com/gpu\ndevices:\n- name: \"0\"\n- name: GPU-00000000-0000-0000-0000-000000000001\n",
    );
    const NVIDIA_BY_DEFAULT: (&str, &str) = (
        "/etc/containerd/conf.d/99.toml",
        "[plugins.\"a.b\".containerd]\ndefault_runtime_name = 'nvidia' # yes\n",
    );

    fn chosen(mode: InjectionMode, runtime: &str, files: &[(&str, &str)]) -> Result<Injection> {
        let size = Bytes::gib(1);
        let card = Card {
            index: 0,
            minor: 3,
            uuid: Uuid(1),
            model: String::new(),
            total: size,
            usable: size,
            free: size,
        };
        let (_root, host) = node_with(files);
        choose(mode, &host, runtime, &[card])
    }

    #[test]
    fn the_default_follows_what_the_runtime_can_do() {
        let cdi_on = (
            "/etc/containerd/config.toml",
            "[plugins.cri]\nenable_cdi = true",
        );
        let ignores_variable = (
            TOOLKIT_SETTINGS[0],
            "accept-nvidia-visible-devices-envvar-when-unprivileged = false",
        );
        let cases: [(&str, &[_], &str); 8] = [
            ("containerd://2.1.4", &[], "mounts"),
            ("containerd://2.1.4", &[SPEC, NVIDIA_BY_DEFAULT], "cdi"),
            ("cri-o://1.34.0", &[SPEC], "cdi"),
            ("containerd://1.7.27-k3s1", &[SPEC], "mounts"),
            ("containerd://1.7.27", &[SPEC, cdi_on], "cdi"),
            ("containerd://1.6.20~ds1", &[SPEC, cdi_on], "mounts"),
            ("containerd://1.7.27", &[SPEC, NVIDIA_BY_DEFAULT], "toolkit"),
            (
                "containerd://1.7.27",
                &[NVIDIA_BY_DEFAULT, ignores_variable],
                "mounts",
            ),
        ];
        for (runtime, files, expected) in cases {
            assert_eq!(
                chosen(InjectionMode::Auto, runtime, files).unwrap().name(),
                expected,
                "{runtime} {files:?}"
            );
        }
    }

    #[test]
    fn cdi_names_cards_by_uuid_and_is_refused_where_it_cannot_work() {
        let name = "nvidia.com/gpu=GPU-00000000-0000-0000-0000-000000000001".into();
        assert_eq!(
            chosen(InjectionMode::Cdi, "containerd://2.0.0", &[SPEC]).unwrap(),
            Injection::Cdi([(0, name)].into())
        );
        assert!(chosen(InjectionMode::Cdi, "containerd://2.0.0", &[]).is_err());
        assert!(chosen(InjectionMode::Cdi, "containerd://1.6.20", &[SPEC]).is_err());
    }
}
