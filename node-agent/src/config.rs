//! The agent's command line.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use tranche_api::delivery::Delivery;
use tranche_core::{Share, excerpt};

/// What becomes of memory that can move between the host and a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ManagedMemory {
    /// Charge it in full, wherever it is
    #[default]
    Charged,
    /// Do not count it
    Exempt,
}

/// The options of `tranche node`. Paths are the node's own.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// This node's name
    #[arg(long, env = "NODE_NAME")]
    pub(crate) node_name: String,
    /// This node's address, where its kubelet listens
    #[arg(long, env = "NODE_IP")]
    pub(crate) node_ip: IpAddr,
    /// Where the node's root folder is mounted
    #[arg(long, default_value = "/host")]
    pub(crate) host_root: PathBuf,
    /// Where pools and libraries are kept; it must be mounted at the same path
    #[arg(long, default_value = "/var/lib/tranche")]
    pub(crate) state_dir: PathBuf,
    /// The kubelet's --root-dir [default: the usual places]
    #[arg(long)]
    pub(crate) kubelet_dir: Option<PathBuf>,
    /// The folder under which the NVIDIA driver is installed [default: the usual places]
    #[arg(long)]
    pub(crate) driver_root: Option<PathBuf>,
    /// How a container is given its cards and the driver's libraries
    #[arg(long, value_enum, default_value_t)]
    pub(crate) injection: InjectionMode,
    /// How new pods get their shares: device-plugin or dra
    #[arg(long, default_value_t)]
    pub(crate) delivery: Delivery,
    /// A card to share, by its index or UUID; may be repeated [default: all]
    #[arg(long = "card", value_name = "CARD", value_parser = CardName::parse)]
    pub(crate) cards: Vec<CardName>,
    /// How much of each card not to share, as an amount or a fraction
    #[arg(long, default_value = "0", value_parser = Share::parse_bound)]
    pub(crate) reserve: Share,
    /// Whether managed (unified) memory counts against limits
    #[arg(long, value_enum, default_value_t)]
    pub(crate) managed_memory: ManagedMemory,
    /// Whether a pod that keeps holding more GPU memory than its share is deleted, or only reported
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub(crate) evict: bool,
    /// Also set the driver's own limit on each pod's cgroup, from driver 615 (experimental)
    #[arg(long)]
    pub(crate) driver_limit: bool,
    /// The least time for which a busy elastic pod keeps the card while others wait, in seconds
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=86_400))]
    pub(crate) turn_seconds: u32,
    /// Where /metrics, /livez and /readyz are served
    #[arg(long, default_value = "[::]:8080")]
    pub(crate) health_address: SocketAddr,
}

/// How the administrator wants containers to get their cards.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum InjectionMode {
    /// CDI if the runtime has it, else the toolkit if it is the default runtime, else mounts
    #[default]
    Auto,
    /// Bind mounts of the driver's files
    Mounts,
    /// The NVIDIA container toolkit
    Toolkit,
    /// The agent's own specification for the Container Device Interface
    Cdi,
}

/// A card as an administrator names it: by its index in `nvidia-smi`, or by its UUID.
#[derive(Clone, Debug, PartialEq)]
pub enum CardName {
    Index(u32),
    Uuid(String),
}

impl CardName {
    /// The length of `GPU-` and a UUID.
    const UUID_LENGTH: usize = 40;

    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(index) = text.parse() {
            Ok(Self::Index(index))
        } else if text.len() == Self::UUID_LENGTH && text.to_lowercase().starts_with("gpu-") {
            Ok(Self::Uuid(text.into()))
        } else {
            Err(format!(
                "{:?} is not a card; write its index or UUID from nvidia-smi -L",
                excerpt(text)
            ))
        }
    }

    /// Whether it names the card with this index and UUID.
    pub fn matches(&self, index: u32, uuid: &str) -> bool {
        match self {
            Self::Index(own) => *own == index,
            Self::Uuid(own) => own.eq_ignore_ascii_case(uuid),
        }
    }
}
