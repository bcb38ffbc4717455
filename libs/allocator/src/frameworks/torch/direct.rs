//! The overrides by which ordinary tensors skip PyTorch's cache, and come straight from us.
//!
//! Whatever needs PyTorch's own records goes to its cache instead: graphs, `MemPool`, the profiler,
//! and any allocation that we refuse, so that PyTorch raises its own error. Its exceptions pass
//! through these functions, which hold nothing while they call it.

use std::{
    mem::MaybeUninit,
    ptr,
    sync::{OnceLock, atomic::Ordering::Relaxed},
};

use tranche_heap::ALIGNMENT;

use super::{
    cache::in_cache,
    library::{
        CUDA, DataPtr, Deleter, DeviceStats, Library, Methods, ShareableHandle, Stream, This,
    },
    state::{self, BLOCK_ALIGNMENT, DIRECT, LIBRARY},
    stats::{self, ALL, Counters},
};
use crate::{allocation, cuda, device, entry, error::warn, ipc, panic_boundary::catch_ffi};

pub const METHODS: Methods = Methods {
    allocate,
    raw_deleter,
    record_stream,
    empty_cache,
    begin_pool,
    end_pool,
    stats: device_stats,
    reset_peaks,
    reset_totals,
    cache_info,
    set_fraction,
    share,
    copy,
};

fn torch() -> &'static Library {
    // It is set before any of these can be called.
    LIBRARY.wait()
}

unsafe extern "C-unwind" fn allocate(out: *mut DataPtr, this: This, size: u64) -> *mut DataPtr {
    static LAYOUTS_MATCH: OnceLock<bool> = OnceLock::new();
    let torch = torch();
    // SAFETY: these are PyTorch's own functions, called as it calls them, and `out` is for a `DataPtr`.
    unsafe {
        let is_ordinary =
            DIRECT.load(Relaxed) && !state::is_private_pool_active() && !(torch.is_profiling)();
        if let Some(size) = size
            .checked_next_multiple_of(BLOCK_ALIGNMENT)
            .filter(|size| is_ordinary && *size > 0)
        {
            let device = (torch.current_device)();
            let stream = (torch.stream_handle)(&(torch.current_stream)(device));
            if *LAYOUTS_MATCH.get_or_init(|| layouts_are_as_declared(this, device))
                && let Ok(data) =
                    catch_ffi(|| allocation::alloc(device.into(), size, ALIGNMENT, stream))
            {
                stats::count_alloc(device.into(), size);
                out.write(DataPtr {
                    data,
                    deleter: Some(delete),
                    context: data,
                    device: [CUDA, device],
                });
                return out;
            }
        }
        (torch.native.allocate)(out, this, size)
    }
}

/// A mangled name does not say how a result is laid out, so that is tried on a block of PyTorch's own.
unsafe fn layouts_are_as_declared(this: This, device: i8) -> bool {
    let native = &torch().native;
    // SAFETY: the places are far larger than those structs have ever been. The block is let go of
    // only by the function that PyTorch names for that.
    let layouts_match = unsafe {
        let current_bytes = || {
            let mut place = MaybeUninit::<[DeviceStats; 8]>::zeroed();
            let stats = &*(native.stats)(place.as_mut_ptr().cast(), this, device);
            [stats.allocated_bytes, stats.requested_bytes].map(|stat| stat[ALL].current)
        };
        let before = current_bytes();
        let mut place = MaybeUninit::<[DataPtr; 8]>::zeroed();
        let block = &*(native.allocate)(place.as_mut_ptr().cast(), this, 1);
        let deleter = (native.raw_deleter)(this);
        let during = current_bytes();
        let block_matches = block
            .deleter
            .is_some_and(|own| ptr::fn_addr_eq(own, deleter))
            && (block.context, block.device) == (block.data, [CUDA, device]);
        if block_matches {
            deleter(block.data);
            in_cache(|| (native.empty_cache)(this, 0, 0));
            (native.reset_peaks)(this, device);
            (native.reset_totals)(this, device);
        }
        block_matches && during == [before[0] + BLOCK_ALIGNMENT.cast_signed(), before[1] + 1]
    };
    if !layouts_match {
        warn(
            "Tranche does not know the internals of this build of PyTorch, so every tensor goes \
             through PyTorch's own cache, which is filled from the shared allocator",
        );
        DIRECT.store(false, Relaxed);
    }
    layouts_match
}

unsafe extern "C-unwind" fn delete(address: u64) {
    let _ = entry::run(|| {
        let freed = device::free(address, None)?;
        stats::count_free(freed.device, freed.size);
        Ok(())
    });
}

fn is_direct(block: &DataPtr) -> bool {
    block
        .deleter
        .is_some_and(|deleter| ptr::fn_addr_eq(deleter, delete as Deleter))
}

/// For callers that keep only the address.
unsafe extern "C-unwind" fn raw_deleter(_: This) -> Deleter {
    unsafe extern "C-unwind" fn delete_either(address: u64) {
        // SAFETY: the address came from `allocate`, and so from one of the two.
        unsafe {
            if is_direct_address(address) {
                delete(address);
            } else {
                (torch().native.raw_deleter)(torch().allocator)(address);
            }
        }
    }
    delete_either
}

/// A segment of PyTorch's cache is one of our blocks too, but it is for any stream.
fn is_direct_address(address: u64) -> bool {
    catch_ffi(|| {
        device::with_block(address, |_, backend| {
            backend.control().is_for_one_stream(address)
        })
    }) == Ok(true)
}

unsafe extern "C-unwind" fn record_stream(this: This, block: *const DataPtr, stream: Stream) {
    // SAFETY: PyTorch passes a live `DataPtr` and stream.
    unsafe {
        if !is_direct(&*block) {
            return (torch().native.record_stream)(this, block, stream);
        }
        let address = (*block).context;
        let stream = (torch().stream_handle)(&stream);
        let recorded = catch_ffi(|| {
            device::with_block(address, |_, backend| {
                backend.control().record_stream(address, stream)
            })
        });
        if let Err(error) = recorded {
            warn(cuda::describe(error));
        }
    }
}

unsafe extern "C-unwind" fn empty_cache(this: This, first: u64, second: u64) {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.empty_cache)(this, first, second) };
    let _ = entry::run(device::trim_backends);
}

unsafe extern "C-unwind" fn begin_pool(
    this: This,
    device: i8,
    first: u64,
    second: u64,
    filter: usize,
) {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.begin_pool)(this, device, first, second, filter) };
    state::add_private_pool(device, [first, second]);
}

unsafe extern "C-unwind" fn end_pool(this: This, device: i8, first: u64, second: u64) {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.end_pool)(this, device, first, second) };
    state::remove_private_pool(device, [first, second]);
}

/// Where both kinds of block are in use, a peak is the sum of two peaks.
unsafe extern "C-unwind" fn device_stats(
    out: *mut DeviceStats,
    this: This,
    device: i8,
) -> *mut DeviceStats {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.stats)(out, this, device) };
    let counters = Counters::of_device(device);
    let usage = catch_ffi(|| device::usage(device.into()));
    if let (Some(counters), Ok(usage)) = (counters, usage) {
        // SAFETY: there are counters only once the layout has been tried.
        let stats = unsafe { &mut *out };
        counters.add_to(stats);
        stats.reserved_bytes[ALL].current = usage.held.cast_signed();
        stats.reserved_bytes[ALL].peak = usage.peak_held.cast_signed();
    }
    out
}

unsafe extern "C-unwind" fn reset_peaks(this: This, device: i8) {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.reset_peaks)(this, device) };
    stats::reset_peaks(device);
    if let Some(device) = device::if_started(device.into()) {
        device.reset_peaks();
    }
}

unsafe extern "C-unwind" fn reset_totals(this: This, device: i8) {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.reset_totals)(this, device) };
    stats::reset_totals(device);
}

/// cuDNN's search asks for the largest workspace that it could have.
unsafe extern "C-unwind" fn cache_info(this: This, device: i8, largest: *mut u64) {
    // SAFETY: it is the call that PyTorch meant to make, and `largest` is its place for the result.
    unsafe {
        (torch().native.cache_info)(this, device, largest);
        if let Ok(usage) = catch_ffi(|| device::usage_in_pod(device.into())) {
            let idle = usage.held.saturating_sub(usage.live);
            *largest = (*largest)
                .max(idle)
                .min(usage.limit.saturating_sub(usage.live));
        }
    }
}

/// Only the cache can hold PyTorch to a fraction.
unsafe extern "C-unwind" fn set_fraction(this: This, fraction: f64, device: i8) {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.set_fraction)(this, fraction, device) };
    DIRECT.fetch_and(fraction >= 1.0, Relaxed);
}

/// The other process gives a handle of CUDA's size to CUDA, where the hooks know it for ours.
unsafe extern "C-unwind" fn share(
    out: *mut ShareableHandle,
    this: This,
    address: u64,
) -> *mut ShareableHandle {
    let handle = direct_ipc_handle(address);
    // SAFETY: `out` is for a `ShareableHandle`, whose string is freed by `operator delete`, and so
    // by `free`. For a block that it does not know, PyTorch throws.
    unsafe {
        let text = handle.map_or(ptr::null_mut(), |handle| libc::calloc(handle.len() + 1, 1));
        let Some(handle) = handle.filter(|_| !text.is_null()) else {
            return (torch().native.share)(out, this, address);
        };
        text.cast::<ipc::RawHandle>().write(handle);
        out.write(ShareableHandle {
            offset: 0,
            text,
            length: handle.len(),
            capacity: [handle.len(), 0],
        });
        out
    }
}

fn direct_ipc_handle(address: u64) -> Option<ipc::RawHandle> {
    if !is_direct_address(address) {
        return None;
    }
    catch_ffi(|| ipc::export(address))
        .inspect_err(|error| warn(cuda::describe(*error)))
        .ok()
}

/// Between cards with no peer access, only plain allocations can do without naming the cards.
unsafe extern "C-unwind" fn copy(
    this: This,
    to: u64,
    to_device: i32,
    from: u64,
    from_device: i32,
    size: u64,
    stream: usize,
    has_peer_access: bool,
) -> u32 {
    // SAFETY: either call makes the copy that PyTorch asked for.
    unsafe {
        if has_peer_access || to_device == from_device {
            (torch().native.copy)(
                this,
                to,
                to_device,
                from,
                from_device,
                size,
                stream,
                has_peer_access,
            )
        } else {
            (torch().memcpy_peer)(to, to_device, from, from_device, size, stream)
        }
    }
}
