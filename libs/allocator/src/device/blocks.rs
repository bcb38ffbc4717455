//! Allocating and freeing, on whichever device and backend.

use std::{ffi::c_int, ops::Range};

use tranche_heap::{ALIGNMENT, Label, Reclaim, Request, SizeClass};

use super::{
    registry::started,
    state::{Device, MAX_SIZE},
    trim::flush_framework_cache,
};
use crate::{
    backends::{AllocRequest, Backend},
    config::BackendKind,
    error::{Error, Result},
    holder::Holder,
    host_memory,
    watchers::{self, Action, Event},
};

/// A block that has been freed.
pub struct Freed {
    pub device: c_int,
    pub size: u64,
    pub label: Label,
}

impl Device {
    /// Takes a small block that is idle in its stream's cache.
    #[inline]
    pub fn take_cached(&self, size: u64, stream: usize, holder: Holder) -> Option<u64> {
        let fast_path = self.fast_path.as_ref()?;
        fast_path.alloc(SizeClass::of(size)?, stream, holder)
    }

    /// Allocates a small block that belongs to its stream's cache, if that takes no great effort.
    #[inline]
    pub fn try_alloc_for_cache(&self, size: u64, stream: usize, holder: Holder) -> Option<u64> {
        let size = SizeClass::of(size)
            .filter(|_| self.fast_path.is_some())?
            .size();
        let request = AllocRequest {
            is_cached: true,
            ..new_request(size, ALIGNMENT, stream, holder)
        };
        self.try_alloc(request).ok()
    }

    /// Allocates a block. Before it fails, the whole process and the pod are asked for idle memory.
    #[inline]
    pub fn alloc(&self, size: u64, alignment: u64, stream: usize, holder: Holder) -> Result<u64> {
        if size > MAX_SIZE {
            return Err(self.refuse(size, stream, holder));
        }
        let request = new_request(size, alignment, stream, holder);
        match self.try_alloc(request) {
            Err(Error::OutOfMemory) => self.reclaim_and_retry(request, holder),
            result => result,
        }
    }

    #[inline(always)]
    fn try_alloc(&self, mut request: AllocRequest) -> Result<u64> {
        host_memory::check()?;
        let mut backend = self.lock();
        let is_watched = watchers::is_any();
        request.is_cached &= !is_watched;
        let address = backend.alloc(request)?;
        if is_watched {
            watchers::note(&Event {
                action: Action::Allocate,
                holder: Holder::shown_for(request.block.label),
                device: self.ordinal,
                address,
                size: request.block.size,
                stream: Some(request.stream),
                live: backend.control().usage().live,
            });
        }
        Ok(address)
    }

    #[cold]
    fn reclaim_and_retry(&self, mut request: AllocRequest, holder: Holder) -> Result<u64> {
        flush_framework_cache();
        // The heap reuses its own idle pages by itself.
        if self.backend_kind != BackendKind::Virtual {
            self.trim()?;
        }
        request.block.reclaim = Reclaim::Allowed;
        match self.try_alloc(request) {
            Err(Error::OutOfMemory) => Err(self.refuse(request.block.size, request.stream, holder)),
            result => result,
        }
    }

    /// Frees a block of this device's backend, which the caller has locked.
    #[inline]
    pub fn free(
        &self,
        backend: &mut Backend,
        address: u64,
        stream: Option<usize>,
    ) -> Result<Freed> {
        let (size, label) = backend.free(address, stream)?;
        if watchers::is_any() {
            watchers::note(&Event {
                action: Action::Free,
                holder: Holder::shown_for(label),
                device: self.ordinal,
                address,
                size,
                stream,
                live: backend.control().usage().live,
            });
        }
        Ok(Freed {
            device: self.ordinal,
            size,
            label,
        })
    }
}

#[inline]
fn new_request(size: u64, alignment: u64, stream: usize, holder: Holder) -> AllocRequest {
    let rounded = size.next_multiple_of(ALIGNMENT);
    let label = Label {
        holder: holder as u8,
        padding: (rounded - size).try_into().unwrap_or(0),
    };
    AllocRequest {
        block: Request {
            alignment,
            label,
            ..Request::new(rounded)
        },
        stream,
        is_cached: false,
    }
}

/// Frees a block to its stream's cache, if it belongs there.
#[inline]
pub fn give_to_cache(address: u64, stream: usize) -> Option<()> {
    let device = started().find(|device| device.cacheable.contains(&address))?;
    device.fast_path.as_ref()?.free(address, stream)
}

/// Frees a block on a stream, or else on the one that it was allocated for.
#[inline]
pub fn free(address: u64, stream: Option<usize>) -> Result<Freed> {
    with_block(address, |device, backend| {
        device.free(backend, address, stream)
    })
}

/// The device whose heap has reserved an address.
#[inline]
pub fn heap_of(address: u64) -> Option<&'static Device> {
    started().find(|device| device.fast_path.is_some() && device.addresses.contains(&address))
}

/// The addresses of the heap's live block that has this one.
pub fn block_around(address: u64) -> Result<Range<u64>> {
    with_block(address, |_, backend| match backend {
        Backend::Vmm(vmm) => vmm.block_around(address),
        Backend::Driver(_) => Err(Error::NotABlock(address)),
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
