//! The overrides by which ordinary tensors come straight from the pool.
//!
//! Whatever needs PyTorch's own books goes to its cache instead: graphs, `MemPool`, the profiler,
//! and any allocation that the pool refuses, so that PyTorch raises its own error. Its exceptions
//! pass through these functions, which hold nothing while they call it.

use std::{
    mem::MaybeUninit,
    ptr,
    sync::{OnceLock, atomic::Ordering::Relaxed},
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    DIRECT, GRAIN, LIBRARY, PRIVATE, PRIVATE_COUNT, in_cache,
    library::{CUDA, DataPtr, Deleter, Library, Methods, Shareable, Stat, Stats, Stream, This},
};
use crate::{
    abi::status,
    config::MAX_DEVICES,
    device::{self, Device},
    error::{Error, warn},
    ipc,
    panic_boundary::catch_ffi,
    pool::ALIGNMENT,
};

pub const METHODS: Methods = Methods {
    allocate,
    raw_deleter,
    record_stream,
    empty_cache,
    begin_pool,
    end_pool,
    stats,
    reset_peaks,
    reset_totals,
    cache_info,
    set_fraction,
    share,
    copy,
};

/// PyTorch counts a block up to this size as small.
const SMALL: u64 = 1 << 20;

/// The number and the bytes of one device's direct blocks: all, small and large.
#[derive(Clone, Copy, Default)]
struct Tally {
    blocks: [Stat; 3],
    bytes: [Stat; 3],
}

static TALLIES: [Mutex<Option<Tally>>; MAX_DEVICES] = [const { Mutex::new(None) }; MAX_DEVICES];

fn tally(device: impl TryInto<usize>) -> Option<MutexGuard<'static, Option<Tally>>> {
    Some(TALLIES.get(device.try_into().ok()?)?.lock())
}

fn count(device: i32, size: u64, sign: i64) {
    let Some(mut tally) = tally(device) else {
        return;
    };
    let Tally { blocks, bytes } = tally.get_or_insert_default();
    for kind in [0, if size <= SMALL { 1 } else { 2 }] {
        for (stat, amount) in [
            (&mut blocks[kind], 1),
            (&mut bytes[kind], size.cast_signed()),
        ] {
            stat.current += sign * amount;
            stat.peak = stat.peak.max(stat.current);
            *(if sign > 0 {
                &mut stat.allocated
            } else {
                &mut stat.freed
            }) += amount;
        }
    }
}

fn torch() -> &'static Library {
    // It is set before any of these can be called.
    LIBRARY.wait()
}

unsafe extern "C-unwind" fn allocate(out: *mut DataPtr, this: This, size: u64) -> *mut DataPtr {
    static SOUND: OnceLock<bool> = OnceLock::new();
    let torch = torch();
    // SAFETY: these are PyTorch's own functions, called as it calls them, and `out` is for a `DataPtr`.
    unsafe {
        let ordinary =
            DIRECT.load(Relaxed) && PRIVATE_COUNT.load(Relaxed) == 0 && !(torch.is_profiling)();
        if let Some(size) = size
            .checked_next_multiple_of(GRAIN)
            .filter(|size| ordinary && *size > 0)
        {
            let device = (torch.current_device)();
            let stream = (torch.handle_of)(&(torch.current_stream)(device));
            if *SOUND.get_or_init(|| layouts_are_as_declared(this, device))
                && let Ok(data) =
                    catch_ffi(|| device::alloc(device.into(), size, ALIGNMENT, stream))
            {
                count(device.into(), size, 1);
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

/// A name does not say how a result is laid out, so that is tried on a block of PyTorch's own.
unsafe fn layouts_are_as_declared(this: This, device: i8) -> bool {
    let native = &torch().native;
    // SAFETY: the places are far larger than those structs have ever been. The block is let go of
    // only by the function that PyTorch names for that.
    let sound = unsafe {
        let bytes = || {
            let mut place = MaybeUninit::<[Stats; 8]>::zeroed();
            let stats = &*(native.stats)(place.as_mut_ptr().cast(), this, device);
            [stats.allocated_bytes, stats.requested_bytes].map(|stat| stat[0].current)
        };
        let (before, mut place) = (bytes(), MaybeUninit::<[DataPtr; 8]>::zeroed());
        let block = &*(native.allocate)(place.as_mut_ptr().cast(), this, 1);
        let (deleter, during) = ((native.raw_deleter)(this), bytes());
        let known = block
            .deleter
            .is_some_and(|own| ptr::fn_addr_eq(own, deleter))
            && (block.context, block.device) == (block.data, [CUDA, device]);
        if known {
            deleter(block.data);
            in_cache(|| (native.empty_cache)(this, 0, 0));
            (native.reset_peaks)(this, device);
            (native.reset_totals)(this, device);
        }
        known && during == [before[0] + GRAIN.cast_signed(), before[1] + 1]
    };
    if !sound {
        warn("this build of PyTorch is laid out in a new way, so it keeps its own cache");
        DIRECT.store(false, Relaxed);
    }
    sound
}

unsafe extern "C-unwind" fn delete(address: u64) {
    status(|| device::free(address, None).map(|(device, size)| count(device, size, -1)));
}

fn is_direct(block: &DataPtr) -> bool {
    block
        .deleter
        .is_some_and(|deleter| ptr::fn_addr_eq(deleter, delete as Deleter))
}

/// For callers that keep only the address. A segment is a block of the pool too, but is for any stream.
unsafe extern "C-unwind" fn raw_deleter(_: This) -> Deleter {
    unsafe extern "C-unwind" fn delete_either(address: u64) {
        // SAFETY: the address came from `allocate`, and so from one of the two.
        unsafe {
            match is_direct_address(address) {
                true => delete(address),
                false => (torch().native.raw_deleter)(torch().allocator)(address),
            }
        }
    }
    delete_either
}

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
        let (address, stream) = ((*block).context, (torch().handle_of)(&stream));
        let record =
            || device::with_block(address, |_, it| it.control().record_use(address, stream));
        catch_ffi(record).unwrap_or_else(warn);
    }
}

unsafe extern "C-unwind" fn empty_cache(this: This, first: u64, second: u64) {
    // SAFETY: the caller's own call.
    unsafe { (torch().native.empty_cache)(this, first, second) };
    status(|| device::started().try_for_each(Device::shrink));
}

unsafe extern "C-unwind" fn begin_pool(
    this: This,
    device: i8,
    first: u64,
    second: u64,
    filter: usize,
) {
    // SAFETY: the caller's own call.
    unsafe { (torch().native.begin_pool)(this, device, first, second, filter) };
    let mut private = PRIVATE.lock();
    private.push((device, [first, second]));
    PRIVATE_COUNT.store(private.len(), Relaxed);
}

unsafe extern "C-unwind" fn end_pool(this: This, device: i8, first: u64, second: u64) {
    // SAFETY: the caller's own call.
    unsafe { (torch().native.end_pool)(this, device, first, second) };
    let mut private = PRIVATE.lock();
    private.retain(|pool| *pool != (device, [first, second]));
    PRIVATE_COUNT.store(private.len(), Relaxed);
}

/// Where both kinds of block are in use, a peak is the sum of two peaks.
unsafe extern "C-unwind" fn stats(out: *mut Stats, this: This, device: i8) -> *mut Stats {
    // SAFETY: the caller's own call.
    unsafe { (torch().native.stats)(out, this, device) };
    let found = tally(device).and_then(|tally| *tally);
    if let (Some(Tally { blocks, bytes }), Ok(usage)) =
        (found, catch_ffi(|| device::usage(device.into())))
    {
        // SAFETY: there is a tally only once the layout has been tried.
        let stats = unsafe { &mut *out };
        let counts = [&mut stats.allocation, &mut stats.active].map(|it| (it, blocks));
        let sizes = [
            &mut stats.allocated_bytes,
            &mut stats.active_bytes,
            &mut stats.requested_bytes,
        ];
        for (theirs, ours) in counts.into_iter().chain(sizes.map(|it| (it, bytes))) {
            for (theirs, ours) in theirs.iter_mut().zip(ours) {
                theirs.current += ours.current;
                theirs.peak += ours.peak;
                theirs.allocated += ours.allocated;
                theirs.freed += ours.freed;
            }
        }
        let reserved = &mut stats.reserved_bytes[0];
        (reserved.current, reserved.peak) =
            (usage.held.cast_signed(), usage.peak_held.cast_signed());
    }
    out
}

fn reset(device: i8, step: fn(&mut Stat)) {
    if let Some(Some(Tally { blocks, bytes })) = tally(device).as_deref_mut() {
        blocks.iter_mut().chain(bytes).for_each(step);
    }
}

unsafe extern "C-unwind" fn reset_peaks(this: This, device: i8) {
    // SAFETY: the caller's own call.
    unsafe { (torch().native.reset_peaks)(this, device) };
    reset(device, |stat| stat.peak = stat.current);
    device::if_started(device.into()).inspect(|it| it.control(|it| it.usage().reset_peaks()));
}

unsafe extern "C-unwind" fn reset_totals(this: This, device: i8) {
    // SAFETY: the caller's own call.
    unsafe { (torch().native.reset_totals)(this, device) };
    reset(device, |stat| (stat.allocated, stat.freed) = (0, 0));
}

/// cuDNN's search asks for the largest workspace that it could have.
unsafe extern "C-unwind" fn cache_info(this: This, device: i8, largest: *mut u64) {
    // SAFETY: the caller's own call, and its place for the result.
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
    // SAFETY: the caller's own call.
    unsafe { (torch().native.set_fraction)(this, fraction, device) };
    DIRECT.fetch_and(fraction >= 1.0, Relaxed);
}

/// The other process gives a handle of CUDA's size to CUDA, where the hooks know it for ours.
unsafe extern "C-unwind" fn share(out: *mut Shareable, this: This, address: u64) -> *mut Shareable {
    let shared = is_direct_address(address).then(|| catch_ffi(|| ipc::share(address)));
    // SAFETY: `out` is for a `ShareableHandle`, whose string is freed by `operator delete`, and so
    // by `free`. For a block that it does not know, PyTorch throws.
    unsafe {
        let handle = shared.and_then(|shared| shared.inspect_err(|error: &Error| warn(error)).ok());
        let text = handle.map_or(ptr::null_mut(), |handle| libc::calloc(handle.len() + 1, 1));
        let Some(handle) = handle.filter(|_| !text.is_null()) else {
            return (torch().native.share)(out, this, address);
        };
        text.cast::<ipc::RawHandle>().write(handle);
        out.write(Shareable {
            offset: 0,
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
    peers: bool,
) -> u32 {
    // SAFETY: the caller's own copy.
    unsafe {
        match peers || to_device == from_device {
            true => {
                (torch().native.copy)(this, to, to_device, from, from_device, size, stream, peers)
            }
            false => (torch().copy_between)(to, to_device, from, from_device, size, stream),
        }
    }
}
