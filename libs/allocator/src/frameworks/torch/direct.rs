//! The overrides by which ordinary tensors skip PyTorch's cache, and come straight from us.
//!
//! Whatever needs PyTorch's own records goes to its cache instead: graphs, `MemPool`, the profiler,
//! and any allocation that we refuse, so that PyTorch raises its own error. Its exceptions pass
//! through these functions, which hold nothing while they call it.

use std::{arch::naked_asm, ptr, sync::atomic::Ordering::Relaxed};

use tranche_heap::ALIGNMENT;

use super::{
    library::{CUDA, DataPtr, Deleter, Library, Methods, RawStats, ShareableHandle, Stream, This},
    probe,
    state::{self, DIRECT, LIBRARY},
    stats::{self, Block},
};
use crate::{
    allocation, cuda, device, entry,
    error::warn,
    holder::Holder,
    ipc::{self, Extent},
    panic_boundary::catch_ffi,
};

pub const METHODS: Methods = Methods {
    allocate,
    raw_alloc,
    raw_alloc_on,
    raw_delete,
    base_of,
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
    let torch = torch();
    // SAFETY: these are PyTorch's own functions, called as it calls them, and `out` is for a `DataPtr`.
    unsafe {
        let is_ordinary =
            DIRECT.load(Relaxed) && !state::is_private_pool_active() && !(torch.is_profiling)();
        if is_ordinary && size > 0 {
            let device = (torch.current_device)();
            let stream = (torch.stream_handle)(&(torch.current_stream)(device));
            let alloc = || allocation::alloc(device.into(), size, ALIGNMENT, stream, Holder::Torch);
            if let Some(layout) = probe::layout(torch, device)
                && let Ok(data) = catch_ffi(alloc)
            {
                let block = Block {
                    device,
                    size: size.next_multiple_of(ALIGNMENT),
                    requested: size,
                };
                stats::count_alloc(torch, layout, block);
                out.write(DataPtr {
                    data,
                    deleter: Some(delete),
                    context: data,
                    device: [CUDA, device],
                });
                return out;
            }
        }
        from_cache((torch.native.allocate)(out, this, size))
    }
}

unsafe extern "C-unwind" fn raw_alloc(this: This, size: u64) -> u64 {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    from_cache(unsafe { (torch().native.raw_alloc)(this, size) })
}

unsafe extern "C-unwind" fn raw_alloc_on(this: This, size: u64, stream: usize) -> u64 {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    from_cache(unsafe { (torch().native.raw_alloc_on)(this, size, stream) })
}

/// Passes on a block that the cache has just given, once the peaks have taken it into account.
fn from_cache<T>(block: T) -> T {
    if let Some(layout) = probe::known_layout() {
        // SAFETY: it is PyTorch's own function.
        let device = unsafe { (torch().current_device)() };
        stats::read_cache(torch(), layout, device);
    }
    block
}

unsafe extern "C-unwind" fn delete(address: u64) {
    let _ = entry::run(|| {
        let freed = device::free(address, None)?;
        stats::count_free(Block {
            device: freed.device.try_into().unwrap_or(-1),
            size: freed.size,
            requested: freed.size - u64::from(freed.label.padding),
        });
        Ok(())
    });
}

fn is_direct(block: &DataPtr) -> bool {
    block
        .deleter
        .is_some_and(|deleter| ptr::fn_addr_eq(deleter, delete as Deleter))
}

/// The size of the direct block at this address. A segment of the cache is one of our blocks too.
fn direct_size(address: u64) -> Option<u64> {
    let describe = || device::with_block(address, |_, backend| backend.control().describe(address));
    let (size, label) = catch_ffi(describe).ok()?;
    (label.holder == Holder::Torch as u8).then_some(size)
}

unsafe extern "C-unwind" fn raw_delete(this: This, address: u64) {
    // SAFETY: the address came from one of the two.
    unsafe {
        match direct_size(address) {
            Some(_) => delete(address),
            None => (torch().native.raw_delete)(this, address),
        }
    }
}

/// Passes the address that it will return to as a second argument.
#[unsafe(naked)]
unsafe extern "C-unwind" fn raw_deleter(_: This) -> Deleter {
    naked_asm!("mov rsi, [rsp]", "jmp {}", sym raw_deleter_for)
}

/// Most callers keep only a block's address, and will call the result with it. The Python bindings
/// only compare it with the deleters of a graph's blocks, which all come from the cache.
unsafe extern "C-unwind" fn raw_deleter_for(this: This, caller: usize) -> Deleter {
    unsafe extern "C-unwind" fn delete_either(address: u64) {
        // SAFETY: the address came from `allocate`, and so from one of the two.
        unsafe {
            match direct_size(address) {
                Some(_) => delete(address),
                None => (torch().native.raw_deleter)(torch().allocator)(address),
            }
        }
    }
    if torch().python_bindings.contains(&caller) {
        // SAFETY: it is the call that PyTorch meant to make.
        return unsafe { (torch().native.raw_deleter)(this) };
    }
    delete_either
}

/// A direct block is a whole allocation.
unsafe extern "C-unwind" fn base_of(this: This, address: u64, size: *mut u64) -> u64 {
    // SAFETY: it is the call that PyTorch meant to make, and `size` is null or a place for one.
    unsafe {
        let Some(direct_size) = direct_size(address) else {
            return (torch().native.base_of)(this, address, size);
        };
        if let Some(size) = size.as_mut() {
            *size = direct_size;
        }
    }
    address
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

unsafe extern "C-unwind" fn device_stats(
    out: *mut RawStats,
    this: This,
    device: i8,
) -> *mut RawStats {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.stats)(out, this, device) };
    if let Some(layout) = probe::known_layout()
        && let Ok(usage) = catch_ffi(|| device::usage(device.into()))
    {
        // SAFETY: the layout has been tried.
        unsafe { stats::add_to(out, layout, device, &usage) };
    }
    out
}

unsafe extern "C-unwind" fn reset_peaks(this: This, device: i8) {
    // SAFETY: it is the call that PyTorch meant to make, with the same arguments.
    unsafe { (torch().native.reset_peaks)(this, device) };
    if let Some(layout) = probe::known_layout() {
        stats::reset_peaks(device);
        stats::read_cache(torch(), layout, device);
    }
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

/// The other process gives a handle of CUDA's size to CUDA, where the hooks know it for ours. PyTorch
/// opens each handle once, however many tensors lie behind it.
unsafe extern "C-unwind" fn share(
    out: *mut ShareableHandle,
    this: This,
    address: u64,
) -> *mut ShareableHandle {
    let shared = direct_size(address).and_then(|_| {
        catch_ffi(|| ipc::export(address, Extent::Pages))
            .inspect_err(|error| warn(cuda::describe(*error)))
            .ok()
    });
    // SAFETY: `out` is for a `ShareableHandle`, whose string is freed by `operator delete`, and so
    // by `free`. For a block that it does not know, PyTorch throws.
    unsafe {
        let text = shared.map_or(ptr::null_mut(), |(handle, _)| {
            libc::calloc(handle.len() + 1, 1)
        });
        let Some((handle, offset)) = shared.filter(|_| !text.is_null()) else {
            return (torch().native.share)(out, this, address);
        };
        text.cast::<ipc::RawHandle>().write(handle);
        out.write(ShareableHandle {
            offset: offset.cast_signed(),
            text,
            length: handle.len(),
            capacity: [handle.len(), 0],
        });
        out
    }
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
