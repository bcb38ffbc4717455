//! The NVIDIA driver and its cards, through NVML.

use std::{collections::HashMap, ops::RangeInclusive, path::Path};

use nvml_wrapper::{Device, Nvml, enums::device::UsedGpuMemory, error::NvmlError};
use tranche_core::Bytes;
use tranche_ledger::limit::Uuid;

/// The driver releases for which the guard's layouts are known to hold.
pub const KNOWN_RELEASES: RangeInclusive<u32> = 535..=595;

/// Why the guard cannot work on this machine.
#[derive(Debug, thiserror::Error)]
pub enum Unsupported {
    /// NVML did not load or did not answer.
    #[error("the NVIDIA driver does not answer ({0}); check that nvidia-smi works")]
    NoDriver(#[from] NvmlError),
    /// The driver speaks another protocol there.
    #[error(
        "under WSL2 GPU memory is not asked of the NVIDIA kernel driver, so it cannot be limited"
    )]
    Wsl,
    /// Older than [`KNOWN_RELEASES`], or newer and not tested.
    #[error(
        "driver {0} is not one whose requests Tranche can read; use a release from {first} to {last}",
        first = KNOWN_RELEASES.start(), last = KNOWN_RELEASES.end()
    )]
    UnknownRelease(String),
}

/// The driver, as it was when asked.
pub struct Driver {
    /// The connection. The driver cannot be unloaded while it lasts.
    pub nvml: Nvml,
    /// Such as `580.178.04`.
    pub version: String,
    /// The cards that can be shared.
    pub cards: Vec<Card>,
    /// The others.
    pub skipped: Vec<Skipped>,
}

/// A card that cannot be shared.
pub struct Skipped {
    /// As `nvidia-smi` counts.
    pub index: u32,
    /// Its lasting name, if it gives one.
    pub uuid: Option<String>,
    /// Whether it is in MIG mode, and not at fault.
    pub is_mig: bool,
    /// What stands in the way.
    pub why: String,
}

/// A physical card.
#[derive(Clone, Debug)]
pub struct Card {
    /// As `nvidia-smi` counts.
    pub index: u32,
    /// The N of `/dev/nvidiaN`.
    pub minor: u32,
    /// Its lasting name.
    pub uuid: Uuid,
    /// The product's name.
    pub model: String,
    /// The whole card.
    pub total: Bytes,
    /// The whole, less what the driver reserves.
    pub usable: Bytes,
    /// What no process holds just now.
    pub free: Bytes,
}

impl Driver {
    /// Asks the NVML at `library`, or the one that the loader finds.
    pub fn probe(library: Option<&Path>) -> Result<Self, Unsupported> {
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        if kernel.to_lowercase().contains("microsoft") || Path::new("/dev/dxg").exists() {
            return Err(Unsupported::Wsl);
        }
        let nvml = Nvml::builder()
            .lib_path(library.unwrap_or("libnvidia-ml.so.1".as_ref()).as_os_str())
            .init()?;
        let version = nvml.sys_driver_version()?;
        if release(&version) < *KNOWN_RELEASES.start() {
            return Err(Unsupported::UnknownRelease(version));
        }
        let (mut cards, mut skipped) = (Vec::new(), Vec::new());
        for index in 0..nvml.device_count()? {
            match read_card(&nvml, index) {
                Ok(card) => cards.push(card),
                Err(why) => {
                    let device = nvml.device_by_index(index).ok();
                    let is_mig = device.as_ref().is_some_and(is_in_mig_mode);
                    let uuid = device.and_then(|device| device.uuid().ok());
                    skipped.push(Skipped {
                        index,
                        uuid,
                        is_mig,
                        why: why.to_string(),
                    });
                }
            }
        }
        Ok(Self {
            nvml,
            version,
            cards,
            skipped,
        })
    }

    /// Whether the guard may be trusted with this release only after a self-test.
    pub fn is_newer_than_known(&self) -> bool {
        release(&self.version) > *KNOWN_RELEASES.end()
    }

    /// What each process holds on a card, by its id.
    pub fn processes(&self, card: &Card) -> Result<HashMap<u32, Bytes>, NvmlError> {
        let device = self.nvml.device_by_index(card.index)?;
        let both = [
            crate::processes::computing(&device)?,
            device.running_graphics_processes().unwrap_or_default(),
        ];
        let mut held = HashMap::new();
        for process in both.into_iter().flatten() {
            // One that computes and draws is in both lists, with its whole use in each.
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                let entry: &mut Bytes = held.entry(process.pid).or_default();
                *entry = Bytes(bytes).max(*entry);
            }
        }
        Ok(held)
    }

    /// What a card has lost to all its users.
    pub fn used(&self, card: &Card) -> Result<Bytes, NvmlError> {
        Ok(Bytes(
            self.nvml.device_by_index(card.index)?.memory_info()?.used,
        ))
    }

    /// Why each skipped card was skipped, in one line.
    pub fn describe_skipped(&self) -> String {
        self.excuses()
    }

    /// Why each skipped card was skipped, in one line.
    pub fn excuses(&self) -> String {
        let each = self
            .skipped
            .iter()
            .map(|it| format!("GPU {} is skipped: {}", it.index, it.why));
        each.collect::<Vec<_>>().join("; ")
    }
}

fn release(version: &str) -> u32 {
    version
        .split('.')
        .next()
        .and_then(|release| release.parse().ok())
        .unwrap_or(0)
}

pub(crate) fn is_in_mig_mode(device: &Device) -> bool {
    device.mig_mode().is_ok_and(|mode| mode.current != 0)
}

fn read_card(nvml: &Nvml, index: u32) -> anyhow::Result<Card> {
    let device = nvml.device_by_index(index)?;
    anyhow::ensure!(!is_in_mig_mode(&device), "it is in MIG mode");
    let (uuid, memory) = (device.uuid()?, device.memory_info()?);
    Ok(Card {
        index,
        minor: device.minor_number()?,
        uuid: Uuid::parse(uuid.as_bytes())
            .ok_or_else(|| anyhow::anyhow!("its UUID {uuid:?} has an unknown form"))?,
        model: device.name()?,
        total: Bytes(memory.total),
        usable: Bytes::mib((Bytes(memory.total) - Bytes(memory.reserved)).whole_mib()),
        free: Bytes(memory.free),
    })
}
