//! The process's devices: finding them, starting them, and changing their configuration.

use std::{
    ffi::c_int,
    iter,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
};

use parking_lot::Mutex;

use super::state::Device;
use crate::{
    config::{self, DeviceConfig, MAX_DEVICES},
    cuda::{self, Context, get},
    error::{Result, Status},
};

static DEVICES: [OnceLock<Box<Device>>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
/// A bit for each device that has started.
static STARTED_BITS: AtomicU64 = AtomicU64::new(0);
/// Held while a device starts, or its configuration changes.
static CHANGING: Mutex<()> = Mutex::new(());

/// The devices that have started, in order.
#[inline]
pub fn started() -> impl Iterator<Item = &'static Device> {
    let if_any = |bits: u64| (bits != 0).then_some(bits);
    let without_lowest = move |bits: &u64| if_any(bits & (bits - 1));
    iter::successors(if_any(STARTED_BITS.load(Acquire)), without_lowest).filter_map(|bits| {
        let lowest = DEVICES.get(bits.trailing_zeros() as usize)?;
        lowest.get().map(Box::as_ref)
    })
}

#[inline]
pub fn any_started() -> bool {
    started().next().is_some()
}

#[inline]
pub fn if_started(ordinal: c_int) -> Option<&'static Device> {
    let index = usize::try_from(ordinal).ok()?;
    DEVICES.get(index)?.get().map(Box::as_ref)
}

/// Starts CUDA, checks that it has this device, and returns the device's index.
pub fn index(ordinal: c_int) -> Result<usize> {
    let count = cuda::start()?.min(MAX_DEVICES);
    match usize::try_from(ordinal) {
        Ok(index) if index < count => Ok(index),
        _ => Err(Status::Invalid.with_message(format_args!(
            "there is no GPU {ordinal}; this process sees {count}, numbered from 0"
        ))),
    }
}

/// Starts a device, unless another thread has just done so.
pub fn start(ordinal: c_int) -> Result<&'static Device> {
    let index = index(ordinal)?;
    // This comes before the lock, because the hooks may have to make room for the context.
    let context = Context::retain_primary(ordinal)?;
    let _changing = CHANGING.lock();
    if let Some(device) = DEVICES[index].get() {
        return Ok(device);
    }
    let config = config::of_device(index)?;
    let _entered = context.enter()?;
    let device = Device::new(ordinal, context, &config)?;
    let device = DEVICES[index].get_or_init(|| Box::new(device));
    STARTED_BITS.fetch_or(1 << index, Release);
    Ok(device)
}

/// Changes the configuration of some devices, and applies it to those that have started. `change`
/// is also given the device if it has started.
pub fn configure(
    indices: Range<usize>,
    change: impl Fn(&mut DeviceConfig, Option<&Device>) -> Result<()>,
) -> Result<()> {
    let _changing = CHANGING.lock();
    for index in indices {
        let device = DEVICES[index].get().map(Box::as_ref);
        let mut device_config = config::of_device(index)?;
        change(&mut device_config, device)?;
        if let Some(device) = device {
            device.apply(&device_config)?;
        }
        config::lock()?.devices[index] = device_config;
    }
    Ok(())
}

/// Lets `peer` use the blocks of `owner`.
pub fn enable_peer_access(owner: c_int, peer: c_int) -> Result<()> {
    let owner_index = index(owner)?;
    index(peer)?;
    // SAFETY: it takes only a place for its result.
    if owner != peer && unsafe { get!(cuDeviceCanAccessPeer(peer, owner)) }? == 0 {
        return Err(Status::Unsupported.with_message(format_args!(
            "GPU {peer} cannot access the memory of GPU {owner}, because CUDA reports no \
             peer-to-peer link between them"
        )));
    }
    configure(owner_index..owner_index + 1, |config, _| {
        if owner != peer && !config.peers.contains(&peer) {
            config.peers.push(peer);
        }
        Ok(())
    })
}
