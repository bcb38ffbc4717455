//! A device's figures, whether or not it has started.

use std::ffi::c_int;

use tranche_heap::Usage;

use super::{
    registry::{if_started, index},
    state::Bounds,
};
use crate::{config, error::Result, limits};

/// What a device holds, and its configured limit and headroom. It does not start the device.
pub fn usage(ordinal: c_int) -> Result<Usage> {
    let index = index(ordinal)?;
    if let Some(device) = if_started(ordinal) {
        return Ok(device.control(|backend| {
            let mut usage = *backend.usage();
            // The heap counts the idle blocks in its caches as live, but the program has freed them.
            if let Some(fast_path) = &device.fast_path {
                usage.live -= fast_path.idle_bytes();
            }
            usage
        }));
    }
    let bounds = Bounds::resolve(ordinal, &config::of_device(index)?)?;
    let mut usage = Usage::default();
    usage.limit = bounds.limit;
    usage.headroom = bounds.headroom;
    usage.limit_by_holder = bounds.limit_by_holder;
    Ok(usage)
}

/// Like [`usage`], but with the lowest of all its limits, which takes reading the pod's.
pub fn usage_in_pod(ordinal: c_int) -> Result<Usage> {
    let mut usage = usage(ordinal)?;
    usage.limit = usage.limit.min(limits::capacity(ordinal)?);
    Ok(usage)
}
