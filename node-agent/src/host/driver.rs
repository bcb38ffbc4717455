//! The NVIDIA driver and its cards. [`Driver`] holds the only connection to NVML.

use std::{collections::HashMap, fs, ops::RangeInclusive, path::Path};

use anyhow::{Context, ensure};
use nvml_wrapper::{
    Device, EventSet, Nvml,
    bitmasks::event::EventTypes,
    enums::{
        device::{SampleValue, UsedGpuMemory},
        event::XidError,
    },
    error::NvmlError,
    struct_wrappers::device::ProcessUtilizationSample,
    structs::device::FieldId,
    sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
};
use tranche_core::Bytes;
use tranche_ledger::limit::Uuid;

use super::processes::compute_processes;

/// The driver releases for which the guard's layouts are known to hold.
const KNOWN_RELEASES: RangeInclusive<u32> = 535..=595;
/// The most XID events that are read at a time. A faulting program can raise them without end.
const MAX_XID_EVENTS: usize = 1024;
/// Of `nvmlDeviceGpuRecoveryAction_t`: `GPU_RESET`, `NODE_REBOOT`, `DRAIN_AND_RESET`, `BUS_RESET`
/// and `SYSTEM_REBOOT`. The others concern only the links between cards.
const RESET_ACTIONS: [u32; 5] = [1, 2, 4, 6, 7];

/// Why the guard cannot work on this machine.
#[derive(Debug, thiserror::Error)]
pub enum Unsupported {
    /// NVML did not load or did not answer.
    #[error("the NVIDIA driver does not answer ({0}); check that nvidia-smi works")]
    NoDriver(#[from] NvmlError),
    /// The driver speaks another protocol there.
    #[error(
        "Tranche cannot limit GPU memory under WSL2, where programs do not use the NVIDIA kernel driver"
    )]
    Wsl,
    /// Older than [`KNOWN_RELEASES`].
    #[error(
        "driver {0} is not one that Tranche supports; use release {first} or later",
        first = KNOWN_RELEASES.start()
    )]
    UnknownRelease(String),
}

/// The driver, and its cards as they were when it was probed.
pub struct Driver {
    /// The connection. The driver cannot be unloaded while it lasts.
    nvml: Nvml,
    /// Such as `580.178.04`.
    pub version: String,
    /// The cards that can be shared.
    pub cards: Vec<Card>,
    /// The others.
    pub skipped: Vec<SkippedCard>,
}

/// A card that cannot be shared.
pub struct SkippedCard {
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
#[derive(Clone, Debug, PartialEq)]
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

/// What a card says of its own health.
pub(crate) enum HealthReading {
    /// It does not answer, with this error.
    Unresponsive(String),
    Mig,
    /// Whether the driver says that it needs a reset or a reboot. Older drivers cannot say.
    NeedsReset(Option<bool>),
}

/// A subscription to one card's XID errors.
pub(crate) struct XidEvents<'a>(EventSet<'a>);

impl XidEvents<'_> {
    /// The errors since the last call. It never waits for one.
    pub(crate) fn drain(&self) -> Vec<u64> {
        std::iter::from_fn(|| self.0.wait(0).ok())
            .take(MAX_XID_EVENTS)
            .filter_map(|event| match event.event_data {
                Some(XidError::Value(xid)) => Some(xid),
                _ => None,
            })
            .collect()
    }
}

impl Driver {
    /// Asks the NVML at `library`, or the one that the loader finds.
    pub fn probe(library: Option<&Path>) -> Result<Self, Unsupported> {
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        if kernel.to_lowercase().contains("microsoft") || Path::new("/dev/dxg").exists() {
            return Err(Unsupported::Wsl);
        }
        let library = library.unwrap_or(Path::new("libnvidia-ml.so.1"));
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init()?;
        let version = nvml.sys_driver_version()?;
        if release(&version) < *KNOWN_RELEASES.start() {
            return Err(Unsupported::UnknownRelease(version));
        }
        let mut cards = Vec::new();
        let mut skipped = Vec::new();
        for index in 0..nvml.device_count()? {
            match read_card(&nvml, index) {
                Ok(card) => cards.push(card),
                Err(why) => {
                    let device = nvml.device_by_index(index).ok();
                    let is_mig = device.as_ref().is_some_and(is_in_mig_mode);
                    let uuid = device.and_then(|device| device.uuid().ok());
                    skipped.push(SkippedCard {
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
        let device = self.device(card)?;
        let compute = compute_processes(&device)?;
        let graphics = device.running_graphics_processes().unwrap_or_default();
        let mut held = HashMap::new();
        for process in compute.into_iter().chain(graphics) {
            // One that computes and draws is in both lists, with its whole use in each.
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                let entry: &mut Bytes = held.entry(process.pid).or_default();
                *entry = Bytes(bytes).max(*entry);
            }
        }
        Ok(held)
    }

    /// How much of a card's memory is in use, by anything.
    pub fn used(&self, card: &Card) -> Result<Bytes, NvmlError> {
        Ok(Bytes(self.device(card)?.memory_info()?.used))
    }

    /// For how much of the last second or so a card has had a kernel running.
    pub(crate) fn utilization_percent(&self, card: &Card) -> Result<u32, NvmlError> {
        Ok(self.device(card)?.utilization_rates()?.gpu)
    }

    /// NVML's figures for the processes that have run on a card since a time of its own.
    pub(crate) fn process_samples(&self, card: &Card, since: u64) -> Vec<ProcessUtilizationSample> {
        let samples = self
            .device(card)
            .and_then(|device| device.process_utilization_stats(since));
        samples.unwrap_or_default()
    }

    /// Why each skipped card was skipped, in one line.
    pub fn describe_skipped(&self) -> String {
        let sentences: Vec<_> = self
            .skipped
            .iter()
            .map(|card| format!("GPU {} is skipped: {}", card.index, card.why))
            .collect();
        sentences.join("; ")
    }

    /// How many cards NVML counts now, if it answers.
    pub(crate) fn card_count(&self) -> Option<u32> {
        self.nvml.device_count().ok()
    }

    /// Whether the first card is in the mode for confidential computing.
    pub(crate) fn is_confidential(&self) -> bool {
        let device = self.cards.first().and_then(|card| self.device(card).ok());
        device.is_some_and(|device| device.is_cc_enabled().unwrap_or(false))
    }

    /// Each card has an event set of its own, since a card that cannot be added spoils the set.
    pub(crate) fn subscribe_to_xids(&self, card: &Card) -> anyhow::Result<XidEvents<'_>> {
        let device = self.device(card)?;
        let set = self.nvml.create_event_set()?;
        let set = device.register_events(EventTypes::CRITICAL_XID_ERROR, set)?;
        Ok(XidEvents(set))
    }

    pub(crate) fn read_health(&self, card: &Card) -> HealthReading {
        let read = || {
            let device = self.device(card)?;
            if is_in_mig_mode(&device) {
                return Ok(HealthReading::Mig);
            }
            // A card that has fallen off the bus still has a handle, but no figures.
            device.memory_info()?;
            Ok(HealthReading::NeedsReset(needs_reset(&device)))
        };
        read().unwrap_or_else(|error: NvmlError| HealthReading::Unresponsive(error.to_string()))
    }

    pub(super) fn device(&self, card: &Card) -> Result<Device<'_>, NvmlError> {
        self.nvml.device_by_index(card.index)
    }
}

fn release(version: &str) -> u32 {
    version
        .split('.')
        .next()
        .and_then(|release| release.parse().ok())
        .unwrap_or(0)
}

fn is_in_mig_mode(device: &Device) -> bool {
    device.mig_mode().is_ok_and(|mode| mode.current != 0)
}

fn needs_reset(device: &Device) -> Option<bool> {
    let wanted = [FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)];
    let field = device.field_values_for(&wanted).ok()?.pop()?.ok()?;
    match field.value {
        Ok(SampleValue::U32(action)) => Some(RESET_ACTIONS.contains(&action)),
        _ => None,
    }
}

fn read_card(nvml: &Nvml, index: u32) -> anyhow::Result<Card> {
    let device = nvml.device_by_index(index)?;
    ensure!(!is_in_mig_mode(&device), "it is in MIG mode");
    let uuid = device.uuid()?;
    let memory = device.memory_info()?;
    let usable = Bytes(memory.total) - Bytes(memory.reserved);
    Ok(Card {
        index,
        minor: device.minor_number()?,
        uuid: Uuid::parse(uuid.as_bytes())
            .with_context(|| format!("its UUID {uuid:?} has an unknown form"))?,
        model: device.name()?,
        total: Bytes(memory.total),
        usable: Bytes::mib(usable.whole_mib()),
        free: Bytes(memory.free),
    })
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Three cards of 80 GiB.
    pub fn cards() -> Vec<Card> {
        let size = Bytes::gib(80);
        let card = |index| Card {
            index,
            minor: index + 1,
            uuid: Uuid(index.into()),
            model: String::new(),
            total: size,
            usable: size,
            free: size,
        };
        (0..3).map(card).collect()
    }
}
