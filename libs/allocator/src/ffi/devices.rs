//! A device argument, which may be `TRANCHE_ALL_DEVICES`.

use std::ffi::c_int;

use super::types::TRANCHE_ALL_DEVICES;
use crate::{
    config::{DeviceConfig, MAX_DEVICES},
    device::{self, Device},
    error::Result,
};

/// The devices that the argument means, and that have started.
pub fn started(ordinal: c_int) -> Result<impl Iterator<Item = &'static Device>> {
    let means_all = ordinal == TRANCHE_ALL_DEVICES;
    if !means_all {
        device::index(ordinal)?;
    }
    Ok(device::started().filter(move |device| means_all || device.ordinal == ordinal))
}

/// Changes the configuration of the devices that the argument means, as [`device::configure`] does.
pub fn configure(
    ordinal: c_int,
    change: impl Fn(&mut DeviceConfig, Option<&Device>) -> Result<()>,
) -> Result<()> {
    if ordinal == TRANCHE_ALL_DEVICES {
        return device::configure(0..MAX_DEVICES, change);
    }
    let index = device::index(ordinal)?;
    device::configure(index..index + 1, change)
}
