//! Which projects' manifests are accepted.

use tranche_api::names::SCHEDULER;

/// Another GPU-sharing project, whose manifests can be translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Peer {
    /// HAMi
    Hami,
    /// KAI Scheduler
    Kai,
    /// Volcano vGPU
    Volcano,
    /// Aliyun gpushare
    Aliyun,
}

impl Peer {
    /// Whether an annotation or a label belongs to this project. The chart's
    /// `tranche.cel.orIsPeerPod` has the same list for HAMi.
    pub fn owns_key(self, key: &str) -> bool {
        let prefixes: &[&str] = match self {
            Self::Hami => &[
                "hami.io/",
                "nvidia.com/use-gpu",
                "nvidia.com/nouse-gpu",
                "nvidia.com/numa-bind",
                "nvidia.com/vgpu-mode",
            ],
            Self::Kai => &["kai.scheduler/", "nvidia.com/container."],
            Self::Volcano => &[
                "volcano.sh/",
                "scheduling.volcano.sh/",
                "scheduling.k8s.io/group-name",
                "nvidia.com/use-gpu",
                "nvidia.com/nouse-gpu",
            ],
            Self::Aliyun => &["aliyun.com/gpu"],
        };
        prefixes.iter().any(|prefix| key.starts_with(prefix))
    }
}

/// The projects that are turned on, and those of their settings that a manifest does not show.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct CompatSettings {
    /// Another GPU-sharing project whose manifests to accept; may be repeated
    #[arg(long = "peer", value_enum, value_name = "PEER")]
    pub peers: Vec<Peer>,
    /// Whether a pod that asks only for nvidia.com/gpu gets all of a shared card, as it does under HAMi
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub hami_bare_gpus: bool,
    /// Whether HAMi's and Volcano's resources for compute take effect, instead of being ignored
    #[arg(long)]
    pub peer_compute: bool,
    /// How many MiB one unit of nvidia.com/gpumem stands for
    #[arg(long, default_value_t = 1)]
    pub hami_memory_factor: u32,
    /// How many MiB one unit of volcano.sh/vgpu-memory stands for
    #[arg(long, default_value_t = 1)]
    pub volcano_memory_factor: u32,
    /// How many MiB one unit of aliyun.com/gpu-mem stands for
    #[arg(long, default_value_t = 1024)]
    pub aliyun_memory_factor: u32,
    /// A schedulerName that a pod with a share keeps, if it gets its share through DRA; may be repeated
    #[arg(long = "keep-scheduler", value_name = "NAME")]
    pub kept_schedulers: Vec<String>,
}

impl CompatSettings {
    /// Whether a pod that names this scheduler keeps it. A template may name none.
    pub fn keeps(&self, scheduler: Option<&str>) -> bool {
        let name = scheduler
            .filter(|name| !name.is_empty())
            .unwrap_or("default-scheduler");
        name != SCHEDULER && self.kept_schedulers.iter().any(|kept| kept == name)
    }
}
