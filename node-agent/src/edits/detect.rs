//! Chooses how the node's containers get their cards.

use anyhow::{Result, bail};

use super::runtime_settings::RuntimeSettings;
use crate::{config::InjectionMode, host::driver::Card};

/// How a container gets its cards and the driver's libraries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Injection {
    Mounts,
    Toolkit,
    /// The toolkit is not the default runtime, so only a pod with a runtime class can reach it.
    ToolkitByRuntimeClass,
    /// From the agent's own specification.
    Cdi,
}

impl Injection {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mounts => "mounts",
            Self::Toolkit | Self::ToolkitByRuntimeClass => "toolkit",
            Self::Cdi => "cdi",
        }
    }
}

/// Fails if the administrator has asked for a mode that cannot work.
pub fn choose(mode: InjectionMode, runtime: &RuntimeSettings, cards: &[Card]) -> Result<Injection> {
    let why_no_cdi = runtime.why_no_cdi();
    let why_no_toolkit = || runtime.why_no_toolkit(cards);
    let is_default = runtime.is_toolkit_the_default();
    Ok(match mode {
        InjectionMode::Mounts => Injection::Mounts,
        InjectionMode::Cdi => match why_no_cdi {
            Some(why) => bail!("{why}; set node.injection to auto"),
            None => Injection::Cdi,
        },
        InjectionMode::Toolkit => match why_no_toolkit() {
            Some(why) => bail!("{why}; set node.injection to auto"),
            None if is_default == Some(false) => Injection::ToolkitByRuntimeClass,
            None => Injection::Toolkit,
        },
        InjectionMode::Auto if why_no_cdi.is_none() => Injection::Cdi,
        InjectionMode::Auto if is_default == Some(true) && why_no_toolkit().is_none() => {
            Injection::Toolkit
        }
        InjectionMode::Auto => Injection::Mounts,
    })
}

#[cfg(test)]
mod tests {
    use super::{super::runtime_settings::TOOLKIT_SETTINGS, Injection::*, *};
    use crate::host::{driver::tests::cards, root::tests::node_with};

    type File = (&'static str, &'static str);

    const CONTAINERD: &str = "/etc/containerd/config.toml";
    const CDI_ON: File = (CONTAINERD, "[plugins.cri]\nenable_cdi = true");
    const CDI_OFF: File = (CONTAINERD, "[plugins.cri]\nenable_cdi = false");
    const OTHER_FOLDER: File = (CONTAINERD, "[a]\ncdi_spec_dirs = ['/etc/cdi']");
    const SAME_FOLDER: File = (CONTAINERD, "[a]\ncdi_spec_dirs = ['/run/cdi/']");
    const VAR_RUN: File = ("/var/run", "->../run");
    const NVIDIA_BY_DEFAULT: File = (
        "/etc/containerd/conf.d/99.toml",
        "[plugins.\"a.b\".containerd]\ndefault_runtime_name = 'nvidia' # yes\n",
    );
    const IGNORES_VARIABLE: File = (
        TOOLKIT_SETTINGS[0],
        "accept-nvidia-visible-devices-envvar-when-unprivileged = false",
    );
    /// As GPU Operator 26.7 leaves a node.
    const OPERATOR: [File; 2] = [
        (
            TOOLKIT_SETTINGS[1],
            "[nvidia-container-runtime]\nmode = 'cdi'\n\
             [nvidia-container-runtime.modes.cdi]\ndefault-kind = 'management.nvidia.com/gpu'",
        ),
        (
            "/var/run/cdi/management.nvidia.com-gpu.yaml",
            "kind: management.nvidia.com/gpu\ndevices: [{name: all}]",
        ),
    ];
    const TOOLKIT_WITH_CARDS: [File; 2] = [
        (
            TOOLKIT_SETTINGS[0],
            "[nvidia-container-runtime]\nmode = 'cdi'",
        ),
        (
            "/etc/cdi/nvidia.yaml",
            "kind: nvidia.com/gpu\ndevices: [{name: GPU-00000000-0000-0000-0000-000000000000}]",
        ),
    ];

    fn chosen(mode: InjectionMode, runtime: &str, files: &[File]) -> Result<Injection> {
        let (_root, host) = node_with(files);
        choose(mode, &RuntimeSettings::read(&host, runtime), &cards()[..1])
    }

    #[test]
    fn the_default_follows_what_the_runtime_can_do() {
        let by_default = |more: [File; 2]| [NVIDIA_BY_DEFAULT, more[0], more[1]];
        let cases: [(&str, &[File], _); 14] = [
            ("containerd://2.1.4", &[], Cdi),
            ("containerd://2.1.4", &by_default(OPERATOR), Cdi),
            ("containerd://2.1.4", &[CDI_OFF], Mounts),
            ("containerd://2.1.4", &[OTHER_FOLDER], Mounts),
            ("containerd://2.1.4", &[SAME_FOLDER, VAR_RUN], Cdi),
            ("cri-o://1.34.0", &[], Cdi),
            ("docker://28.0.0", &[], Mounts),
            ("containerd://1.7.27-k3s1", &[], Mounts),
            ("containerd://1.7.27", &[CDI_ON], Cdi),
            ("containerd://1.6.20~ds1", &[CDI_ON], Mounts),
            ("containerd://1.7.27", &[NVIDIA_BY_DEFAULT], Toolkit),
            (
                "containerd://1.7.27",
                &by_default(TOOLKIT_WITH_CARDS),
                Toolkit,
            ),
            ("containerd://1.7.27", &by_default(OPERATOR), Mounts),
            (
                "containerd://1.7.27",
                &[NVIDIA_BY_DEFAULT, IGNORES_VARIABLE],
                Mounts,
            ),
        ];
        for (runtime, files, expected) in cases {
            let found = chosen(InjectionMode::Auto, runtime, files).unwrap();
            assert_eq!(found, expected, "{runtime} {files:?}");
        }
    }

    #[test]
    fn a_mode_that_cannot_work_is_refused_with_the_cause() {
        let cases: [(_, &str, &[File], &str); 5] = [
            (
                InjectionMode::Cdi,
                "containerd://1.6.20",
                &[],
                "ignores CDI",
            ),
            (InjectionMode::Cdi, "containerd://1.7.27", &[], "enable_cdi"),
            (
                InjectionMode::Cdi,
                "cri-o://1.34.0",
                &[OTHER_FOLDER],
                "cdi_spec_dirs",
            ),
            (
                InjectionMode::Toolkit,
                "",
                &OPERATOR,
                "management.nvidia.com/gpu=GPU-",
            ),
            (
                InjectionMode::Toolkit,
                "",
                &[IGNORES_VARIABLE],
                "when-unprivileged",
            ),
        ];
        for (mode, runtime, files, cause) in cases {
            let message = chosen(mode, runtime, files).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_toolkit_that_is_not_the_default_runtime_serves_only_runtime_classes() {
        let forced = |files| chosen(InjectionMode::Toolkit, "containerd://2.1.4", files).unwrap();
        assert_eq!(forced(&[CDI_ON]), ToolkitByRuntimeClass);
        assert_eq!(forced(&[NVIDIA_BY_DEFAULT]), Toolkit);
        assert_eq!(forced(&[]), Toolkit);
    }
}
