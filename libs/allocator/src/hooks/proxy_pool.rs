//! Serves libraries that know only CUDA's own calls for CUDA pools.
//!
//! A device's *proxy pool* is a real but empty CUDA pool. What is asked of it comes from our backend.

use std::{
    ffi::c_int,
    slice,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{
    call::{Call, driver_code},
    retry,
};
use crate::{
    allocation::alloc_cached,
    config::MAX_DEVICES,
    cuda::{self, SUCCESS, memory, sys},
    device,
    error::{Error, Result},
    streams::{self, ANY},
};

/// Each device's handle, or zero until it has been asked for.
static PROXY_POOLS: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];

/// The handle of a device's proxy pool. Creating one starts no context.
pub fn proxy_pool(device: c_int) -> Result<usize> {
    let slot = &PROXY_POOLS[device::index(device)?];
    if slot.load(Relaxed) == 0 {
        // The loser of a race leaves an empty CUDA pool behind, which takes no memory.
        let _ = slot.compare_exchange(0, memory::create_cuda_pool(device)?, Relaxed, Relaxed);
    }
    Ok(slot.load(Relaxed))
}

pub fn alloc(call: &Call) -> u32 {
    alloc_on(call, call.arguments[3])
}

pub fn alloc_per_thread(call: &Call) -> u32 {
    alloc_on(call, call.per_thread_stream(3))
}

pub fn free(call: &Call) -> u32 {
    free_on(call, call.arguments[1])
}

pub fn free_per_thread(call: &Call) -> u32 {
    free_on(call, call.per_thread_stream(1))
}

pub fn free_synchronously(call: &Call) -> u32 {
    free_on(call, ANY)
}

pub fn set_access(call: &Call) -> u32 {
    let code = call.forward();
    let [cuda_pool, list, count, ..] = call.arguments;
    if code != SUCCESS || count == 0 {
        return code;
    }
    let Some(owner) = device_of(cuda_pool) else {
        return code;
    };
    // SAFETY: the driver has just read the same list, and found it valid.
    let list = unsafe { slice::from_raw_parts(cuda::pointer::<sys::CUmemAccessDesc>(list), count) };
    let mut granted = list.iter().filter(|entry| entry.flags as u32 != 0);
    driver_code(granted.try_for_each(|entry| device::enable_peer_access(owner, entry.location.id)))
}

/// The device whose proxy pool this is, unless the call is the allocator's own.
fn device_of(cuda_pool: usize) -> Option<c_int> {
    let (_, device) = PROXY_POOLS
        .iter()
        .zip(0..)
        .find(|(slot, _)| slot.load(Relaxed) == cuda_pool)?;
    (cuda_pool != 0 && !cuda::is_own_call()).then_some(device)
}

/// During a capture the call goes to the driver, which adds a node to the graph, as the caller
/// expects of a CUDA pool.
fn alloc_on(call: &Call, stream: usize) -> u32 {
    let [_, size, cuda_pool, ..] = call.arguments;
    // SAFETY: the first argument is the place for the address.
    let out = unsafe { call.output::<u64>(0) };
    if let Some(device) = device_of(cuda_pool)
        && let Some(out) = out
        && size > 0
        && let Ok(None) = streams::capture_of(stream)
    {
        let allocated = alloc_cached(device, size as u64, stream);
        return driver_code(allocated.map(|address| *out = address));
    }
    retry::after_trimming(call)
}

fn free_on(call: &Call, stream: usize) -> u32 {
    if cuda::is_own_call() {
        return call.forward();
    }
    match device::free_cached(call.arguments[0] as u64, stream) {
        Err(Error::NotABlock(_)) => call.forward(),
        freed => driver_code(freed),
    }
}
