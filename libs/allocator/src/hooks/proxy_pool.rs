//! Serves libraries that know only CUDA's own calls for CUDA pools.
//!
//! A *proxy pool* is a real but empty CUDA pool. What is asked of it comes from our backend.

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
    allocation,
    config::MAX_DEVICES,
    cuda::{self, SUCCESS, memory, sys},
    device,
    error::{Error, Result},
    holder::Holder,
    streams::{self, ANY},
};

/// The handles of one device's proxy pools, by holder. Each is zero until it has been asked for.
type Handles = [AtomicUsize; Holder::ALL.len()];

static PROXY_POOLS: [Handles; MAX_DEVICES] =
    [const { [const { AtomicUsize::new(0) }; _] }; MAX_DEVICES];
/// One more than the highest device that has any.
static DEVICES_USED: AtomicUsize = AtomicUsize::new(0);

/// The handle of a device's proxy pool for one holder. Creating one starts no context.
pub fn proxy_pool(device: c_int, holder: Holder) -> Result<usize> {
    let index = device::index(device)?;
    let slot = &PROXY_POOLS[index][holder as usize];
    DEVICES_USED.fetch_max(index + 1, Relaxed);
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
    let Some((owner, _)) = look_up(cuda_pool) else {
        return code;
    };
    // SAFETY: the driver has just read the same list, and found it valid.
    let list = unsafe { slice::from_raw_parts(cuda::pointer::<sys::CUmemAccessDesc>(list), count) };
    let mut granted = list.iter().filter(|entry| entry.flags as u32 != 0);
    driver_code(granted.try_for_each(|entry| device::enable_peer_access(owner, entry.location.id)))
}

/// The device and the holder whose proxy pool this is, unless the call is the allocator's own.
fn look_up(cuda_pool: usize) -> Option<(c_int, Holder)> {
    let in_use = PROXY_POOLS.iter().take(DEVICES_USED.load(Relaxed));
    let found = in_use.zip(0..).find_map(|(handles, device)| {
        let mut holders = handles.iter().zip(Holder::ALL);
        let (_, holder) = holders.find(|(handle, _)| handle.load(Relaxed) == cuda_pool)?;
        Some((device, holder))
    })?;
    (cuda_pool != 0 && !cuda::is_own_call()).then_some(found)
}

/// During a capture the call goes to the driver, which adds a node to the graph, as the caller
/// expects of a CUDA pool.
fn alloc_on(call: &Call, stream: usize) -> u32 {
    let [_, size, cuda_pool, ..] = call.arguments;
    // SAFETY: the first argument is the place for the address.
    let out = unsafe { call.output::<u64>(0) };
    if let Some((device, holder)) = look_up(cuda_pool)
        && let Some(out) = out
        && size > 0
        && let Ok(None) = streams::capture_of(stream)
    {
        let allocated = allocation::take_cached(device, size as u64, stream, holder).map_or_else(
            || allocation::alloc_for_cache(device, size as u64, stream, holder),
            Ok,
        );
        if allocated.is_err()
            && let Some(device) = device::if_started(device)
        {
            device.warn_of_other_holders(holder);
        }
        return driver_code(allocated.map(|address| *out = address));
    }
    retry::after_trimming(call)
}

fn free_on(call: &Call, stream: usize) -> u32 {
    if cuda::is_own_call() {
        return call.forward();
    }
    let address = call.arguments[0] as u64;
    if device::give_to_cache(address, stream).is_some() {
        return SUCCESS;
    }
    match device::free(address, Some(stream)) {
        Err(Error::NotABlock(_)) => call.forward(),
        freed => driver_code(freed.map(drop)),
    }
}
