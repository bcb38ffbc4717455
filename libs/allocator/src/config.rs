//! What the user has chosen, by a call or else by a variable.

use std::{env, ffi::c_int};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tranche_core::{Bytes, Share};

use crate::{
    backends::BackendKind,
    error::{Result, Status},
};

/// The most devices that can have a pool.
pub const MAX_DEVICES: usize = 64;

/// One device's.
#[derive(Clone, Default)]
pub struct DeviceConfig {
    pub backend: BackendKind,
    /// These two are fractions of the pod's limit, or else of the card.
    pub limit: Option<Share>,
    pub headroom: Option<Share>,
    /// The devices that may use its blocks.
    pub peers: Vec<c_int>,
}

pub struct All {
    pub devices: Vec<DeviceConfig>,
    pub stack_reserve: bool,
}

static ALL: Mutex<Option<All>> = Mutex::new(None);

/// No other lock may be taken while these are held.
pub fn all() -> Result<MappedMutexGuard<'static, All>> {
    let mut all = ALL.lock();
    let found = all.take().map_or_else(from_variables, Ok)?;
    Ok(MutexGuard::map(all, |all| all.insert(found)))
}

pub fn parse_share(what: &str, text: &str) -> Result<Share> {
    Share::parse_bound(text)
        .map_err(|error| Status::Invalid.because(format_args!("{what}: {error}")))
}

pub fn amount(bytes: u64) -> Share {
    Share::Amount(Bytes(bytes))
}

fn from_variables() -> Result<All> {
    let share = |name| {
        variable(name)
            .map(|text| parse_share(name, &text))
            .transpose()
    };
    let named = BackendKind::all(0)
        .into_iter()
        .filter(|choice| *choice != BackendKind::GivenPool(0));
    let backends: Vec<_> = named.map(|choice| (choice.to_string(), choice)).collect();
    let switch = [
        ("on", true),
        ("off", false),
        ("true", true),
        ("false", false),
        ("1", true),
        ("0", false),
    ];
    let settings = DeviceConfig {
        backend: one_of("TRANCHE_BACKEND", &backends)?.unwrap_or_default(),
        limit: share("TRANCHE_POOL_LIMIT")?,
        headroom: share("TRANCHE_HEADROOM")?,
        peers: Vec::new(),
    };
    let stack_reserve = one_of("TRANCHE_STACK_RESERVE", &switch)?.unwrap_or(true);
    Ok(All {
        devices: vec![settings; MAX_DEVICES],
        stack_reserve,
    })
}

fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

fn one_of<T: Copy>(name: &str, choices: &[(impl AsRef<str>, T)]) -> Result<Option<T>> {
    let Some(text) = variable(name) else {
        return Ok(None);
    };
    let word = text.to_lowercase().replace('_', "-");
    let found = choices.iter().find(|(known, _)| known.as_ref() == word);
    found.map(|(_, value)| Some(*value)).ok_or_else(|| {
        let known: Vec<_> = choices.iter().map(|(known, _)| known.as_ref()).collect();
        Status::Invalid.because(format_args!(
            "{name}: {text:?} is not one of {}",
            known.join(", ")
        ))
    })
}
