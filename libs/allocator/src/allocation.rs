//! Allocating on a device by its number, which starts the device at its first use.

use std::ffi::c_int;

use tranche_heap::ALIGNMENT;

use crate::{
    device::{self, Device},
    error::Result,
    trim_thread,
};

/// Allocates a block that will be given to [`device::free_cached`], as a rule on the same stream.
/// A small one comes from that stream's cache.
#[inline]
pub fn alloc_cached(ordinal: c_int, size: u64, stream: usize) -> Result<u64> {
    if let Some(device) = device::if_started(ordinal)
        && let Some(address) = device.try_alloc_cached(size, stream)
    {
        return Ok(address);
    }
    // If the size of a cached block does not fit, the exact size may.
    alloc(ordinal, size, ALIGNMENT, stream)
}

/// Allocates a block. Before it fails, the whole process and the pod are asked for idle memory.
#[inline(never)]
pub fn alloc(ordinal: c_int, size: u64, alignment: u64, stream: usize) -> Result<u64> {
    let device = match device::if_started(ordinal) {
        Some(device) => device,
        None => start(ordinal)?,
    };
    device.alloc(size, alignment, stream)
}

#[cold]
fn start(ordinal: c_int) -> Result<&'static Device> {
    // A process that has no such device gets no thread.
    device::index(ordinal)?;
    trim_thread::start();
    device::start(ordinal)
}
