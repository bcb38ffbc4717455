//! Allocating on a device by its number, which starts the device at its first use.

use std::ffi::c_int;

use tranche_heap::ALIGNMENT;

use crate::{
    device::{self, Device},
    error::Result,
    holder::Holder,
    trim_thread,
};

/// Takes a small block that is idle in its stream's cache.
#[inline]
pub fn take_cached(ordinal: c_int, size: u64, stream: usize, holder: Holder) -> Option<u64> {
    device::if_started(ordinal)?.take_cached(size, stream, holder)
}

/// Allocates a block that will be offered to [`device::give_to_cache`], as a rule on the same
/// stream. Try [`take_cached`] first.
#[inline]
pub fn alloc_for_cache(ordinal: c_int, size: u64, stream: usize, holder: Holder) -> Result<u64> {
    let device = device::if_started(ordinal);
    match device.and_then(|device| device.try_alloc_for_cache(size, stream, holder)) {
        Some(address) => Ok(address),
        // If the size of a cached block does not fit, the exact size may.
        None => alloc(ordinal, size, ALIGNMENT, stream, holder),
    }
}

/// Allocates a block. Before it fails, the whole process and the pod are asked for idle memory.
#[inline(never)]
pub fn alloc(
    ordinal: c_int,
    size: u64,
    alignment: u64,
    stream: usize,
    holder: Holder,
) -> Result<u64> {
    let device = match device::if_started(ordinal) {
        Some(device) => device,
        None => start(ordinal)?,
    };
    device.alloc(size, alignment, stream, holder)
}

#[cold]
fn start(ordinal: c_int) -> Result<&'static Device> {
    // A process that has no such device gets no thread.
    device::index(ordinal)?;
    trim_thread::start();
    device::start(ordinal)
}
