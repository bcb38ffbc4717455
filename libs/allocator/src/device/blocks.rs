//! Allocating and freeing, on whichever device and backend.

use std::ffi::c_int;

use tranche_heap::{ALIGNMENT, Reclaim, cached_size};

use super::{
    registry::started,
    state::{Device, MAX_SIZE},
    trim::flush_framework_cache,
    usage::usage_in_pod,
};
use crate::{
    backends::{AllocRequest, Backend},
    config::BackendKind,
    error::{Error, Result, Status},
};

/// A block that has been freed.
pub struct Freed {
    pub device: c_int,
    pub size: u64,
}

impl Device {
    /// Allocates a small block that belongs to its stream's cache, if that takes no great effort.
    #[inline]
    pub fn try_alloc_cached(&self, size: u64, stream: usize) -> Option<u64> {
        let fast_path = self.fast_path.as_ref()?;
        let size = cached_size(size)?;
        fast_path.alloc(size, stream).or_else(|| {
            let request = AllocRequest {
                size,
                alignment: ALIGNMENT,
                stream,
                reclaim: Reclaim::Forbidden,
                is_cached: true,
            };
            self.lock().alloc(request).ok()
        })
    }

    /// Allocates a block. Before it fails, the whole process and the pod are asked for idle memory.
    #[inline]
    pub fn alloc(&self, size: u64, alignment: u64, stream: usize) -> Result<u64> {
        if size > MAX_SIZE {
            return Err(self.out_of_memory_error(size));
        }
        let request = AllocRequest {
            size: size.next_multiple_of(ALIGNMENT),
            alignment,
            stream,
            reclaim: Reclaim::Forbidden,
            is_cached: false,
        };
        // The lock must be released before the retry.
        let first_try = self.lock().alloc(request);
        match first_try {
            Err(Error::OutOfMemory) => self.reclaim_and_retry(request),
            result => result,
        }
    }

    #[cold]
    fn reclaim_and_retry(&self, request: AllocRequest) -> Result<u64> {
        flush_framework_cache();
        // The heap reuses its own idle pages by itself.
        if self.backend_kind != BackendKind::Virtual {
            self.trim()?;
        }
        let second_try = self.lock().alloc(AllocRequest {
            reclaim: Reclaim::Allowed,
            ..request
        });
        match second_try {
            Err(Error::OutOfMemory) => Err(self.out_of_memory_error(request.size)),
            result => result,
        }
    }

    /// `tranche.cupy` knows this error by its first three words.
    #[cold]
    fn out_of_memory_error(&self, size: u64) -> Error {
        let usage = usage_in_pod(self.ordinal).unwrap_or_default();
        let available = self.context.available_memory().unwrap_or(0);
        let mib = |bytes: u64| bytes.div_ceil(1 << 20);
        Status::OutOfMemory.with_message(format_args!(
            "out of memory on GPU {ordinal}: {size} MiB was asked for. Tranche's allocator has \
             {live} MiB in use and holds {held} MiB, under a limit of {limit} MiB. Another \
             {available} MiB is free, of which {headroom} MiB is to be kept as headroom. Use less \
             GPU memory, or raise the limit",
            ordinal = self.ordinal,
            size = mib(size),
            live = mib(usage.live),
            held = mib(usage.held),
            limit = mib(usage.limit),
            available = mib(available),
            headroom = mib(usage.headroom),
        ))
    }
}

/// Frees a block to its stream's cache if it belongs there, and otherwise as [`free`] does.
#[inline]
pub fn free_cached(address: u64, stream: usize) -> Result<()> {
    let mut candidates = started().filter(|device| device.addresses.contains(&address));
    match candidates.find_map(|device| device.fast_path.as_ref()?.free(address, stream)) {
        Some(()) => Ok(()),
        None => free(address, Some(stream)).map(drop),
    }
}

/// Frees a block on a stream, or else on the one that it was allocated for.
#[inline(never)]
pub fn free(address: u64, stream: Option<usize>) -> Result<Freed> {
    with_block(address, |device, backend| {
        Ok(Freed {
            device: device.ordinal,
            size: backend.free(address, stream)?,
        })
    })
}

/// Runs a step on the backend that has a block. On any other backend, the step must fail with
/// [`Error::NotABlock`].
#[inline]
pub fn with_block<T>(
    address: u64,
    mut step: impl FnMut(&'static Device, &mut Backend) -> Result<T>,
) -> Result<T> {
    for device in started().filter(|device| device.addresses.contains(&address)) {
        match step(device, &mut device.lock()) {
            Err(Error::NotABlock(_)) => {}
            result => return result,
        }
    }
    Err(Error::NotABlock(address))
}
