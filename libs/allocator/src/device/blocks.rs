//! Taking and freeing, on whichever device and backend.

use std::ffi::c_int;

use super::{Device, LARGEST, if_started, start, started, usage_in_pod};
use crate::{
    backends::{AllocRequest, Backend, BackendKind},
    cuda,
    error::{Error, Result, Status},
    frameworks,
    pool::{ALIGNMENT, shelf_size},
    usage::Usage,
};

/// Takes a block that will be given to [`free_quickly`], as a rule on the same stream.
#[inline]
pub fn alloc_quickly(ordinal: c_int, size: u64, stream: usize) -> Result<u64> {
    if let Some(device) = if_started(ordinal)
        && let Some((shortcut, size)) = device.shortcut.as_ref().zip(shelf_size(size))
    {
        let want = AllocRequest {
            size,
            alignment: ALIGNMENT,
            stream,
            insist: false,
            shelved: true,
        };
        // If the rounded size does not fit, the exact one may.
        if let Some(address) = shortcut
            .take(size, stream)
            .or_else(|| device.lock().alloc(want).ok())
        {
            return Ok(address);
        }
    }
    alloc(ordinal, size, ALIGNMENT, stream)
}

#[inline]
pub fn free_quickly(address: u64, stream: usize) -> Result<()> {
    let mut holders = started().filter(|device| device.addresses.contains(&address));
    match holders.find_map(|device| device.shortcut.as_ref()?.put(address, stream)) {
        Some(()) => Ok(()),
        None => free(address, Some(stream)).map(drop),
    }
}

/// Takes a block. Before it fails, every cache in the process and the pod is asked to give back.
#[inline(never)]
pub fn alloc(ordinal: c_int, size: u64, alignment: u64, stream: usize) -> Result<u64> {
    let device = match if_started(ordinal) {
        Some(device) => device,
        None => start(ordinal)?,
    };
    if size > LARGEST {
        return Err(device.out_of_memory(size));
    }
    let want = AllocRequest {
        size: size.next_multiple_of(ALIGNMENT),
        alignment,
        stream,
        insist: false,
        shelved: false,
    };
    let first = device.lock().alloc(want);
    first.or_else(|error| device.insist(want, error))
}

/// Frees a block on a stream, or else on the one that took it. Gives its device and size.
#[inline(never)]
pub fn free(address: u64, stream: Option<usize>) -> Result<(c_int, u64)> {
    with_block(address, |device, backend| {
        Ok((device.ordinal, backend.free(address, stream)?))
    })
}

/// Runs a step on the backend that has a block. For any other it must fail with `NotABlock`.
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

impl Device {
    #[cold]
    fn insist(&self, want: AllocRequest, error: Error) -> Result<u64> {
        if error != Error::OutOfMemory {
            return Err(error);
        }
        frameworks::flush_caches();
        if self.choice != BackendKind::Virtual {
            self.shrink()?;
        }
        let second = self.lock().alloc(AllocRequest {
            insist: true,
            ..want
        });
        second.map_err(|it| {
            if it == Error::OutOfMemory {
                self.out_of_memory(want.size)
            } else {
                it
            }
        })
    }

    #[cold]
    fn out_of_memory(&self, size: u64) -> Error {
        let Usage {
            live,
            held,
            limit,
            headroom,
            ..
        } = usage_in_pod(self.ordinal).unwrap_or_default();
        let available = self
            .context
            .enter()
            .and_then(|_entered| cuda::available())
            .unwrap_or(0);
        let [size, live, held, limit, headroom, available] =
            [size, live, held, limit, headroom, available].map(|bytes| bytes.div_ceil(1 << 20));
        Status::OutOfMemory.because(format_args!(
            "out of memory on GPU {}: {size} MiB was asked for. The pool has {live} MiB in use and holds \
             {held} MiB, under a limit of {limit} MiB. Outside it {available} MiB is free, of which \
             {headroom} MiB is to be kept as headroom",
            self.ordinal,
        ))
    }
}
