//! What the user has chosen, by a call or else by an environment variable.

use std::{env, ffi::c_int, fmt};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tranche_core::Share;
use tranche_heap::MAX_HOLDERS;

use crate::error::{Result, Status};

/// The most devices that the allocator can serve.
pub const MAX_DEVICES: usize = 64;

const SWITCH_WORDS: [(&str, bool); 6] = [
    ("on", true),
    ("off", false),
    ("true", true),
    ("false", false),
    ("1", true),
    ("0", false),
];

/// Where a device's blocks come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendKind {
    /// Tranche's heap, on CUDA's virtual memory.
    #[default]
    Virtual,
    /// The device's default CUDA pool.
    DefaultPool,
    /// The CUDA pool that is current at the first allocation.
    CurrentPool,
    /// A CUDA pool of our own.
    NewPool,
    /// The CUDA pool with this handle.
    GivenPool(usize),
    /// `cuMemAlloc` and `cuMemFree`.
    Plain,
}

impl BackendKind {
    /// Those that a name is enough to choose.
    pub const NAMED: [Self; 5] = [
        Self::Virtual,
        Self::DefaultPool,
        Self::CurrentPool,
        Self::NewPool,
        Self::Plain,
    ];

    /// The one to try if a card does not support this one. It is never a CUDA pool of the user's.
    pub fn fallback(self) -> Option<Self> {
        match self {
            Self::Virtual => Some(Self::NewPool),
            Self::Plain => None,
            _ => Some(Self::Plain),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Virtual => "virtual",
            Self::DefaultPool => "default-pool",
            Self::CurrentPool => "current-pool",
            Self::NewPool => "new-pool",
            Self::GivenPool(_) => "given-pool",
            Self::Plain => "plain",
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The choices for one device. A fraction is of the pod's limit, or else of the card.
#[derive(Clone, Default)]
pub struct DeviceConfig {
    pub backend: BackendKind,
    pub limit: Option<Share>,
    pub headroom: Option<Share>,
    /// The limits that the program has given single frameworks, by the number of the holder.
    pub holder_limits: [Option<Share>; MAX_HOLDERS],
    /// The other devices that may use its blocks.
    pub peers: Vec<c_int>,
}

pub struct Config {
    pub devices: Vec<DeviceConfig>,
    /// Whether new contexts keep the driver's stack reserve.
    pub stack_reserve: bool,
}

static CONFIG: Mutex<Option<Config>> = Mutex::new(None);

/// Locks the choices, which are read from the environment the first time. No other lock may be
/// taken while this one is held.
pub fn lock() -> Result<MappedMutexGuard<'static, Config>> {
    let mut slot = CONFIG.lock();
    let config = match slot.take() {
        Some(config) => config,
        None => from_environment()?,
    };
    Ok(MutexGuard::map(slot, |slot| slot.insert(config)))
}

/// A copy of one device's choices.
pub fn of_device(index: usize) -> Result<DeviceConfig> {
    Ok(lock()?.devices[index].clone())
}

/// Reads an amount or a fraction. `subject` says in a message what it was meant for.
pub fn parse_share(subject: &str, text: &str) -> Result<Share> {
    Share::parse_bound(text)
        .map_err(|error| Status::Invalid.with_message(format_args!("{subject}: {error}")))
}

fn from_environment() -> Result<Config> {
    let backends = BackendKind::NAMED.map(|kind| (kind.name(), kind));
    let device = DeviceConfig {
        backend: choice_variable("TRANCHE_BACKEND", &backends)?.unwrap_or_default(),
        limit: share_variable("TRANCHE_POOL_LIMIT")?,
        headroom: share_variable("TRANCHE_HEADROOM")?,
        ..DeviceConfig::default()
    };
    Ok(Config {
        devices: vec![device; MAX_DEVICES],
        stack_reserve: choice_variable("TRANCHE_STACK_RESERVE", &SWITCH_WORDS)?.unwrap_or(true),
    })
}

/// A variable that is blank counts as not set.
pub fn variable(name: &str) -> Option<String> {
    let text = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!text.is_empty()).then_some(text)
}

fn share_variable(name: &str) -> Result<Option<Share>> {
    variable(name)
        .map(|text| parse_share(name, &text))
        .transpose()
}

fn choice_variable<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(text) = variable(name) else {
        return Ok(None);
    };
    let word = text.to_lowercase().replace('_', "-");
    if let Some((_, value)) = choices.iter().find(|(known, _)| *known == word) {
        return Ok(Some(*value));
    }
    let known: Vec<_> = choices.iter().map(|(known, _)| *known).collect();
    Err(Status::Invalid.with_message(format_args!(
        "{name}: {text:?} is not one of {}",
        known.join(", ")
    )))
}
