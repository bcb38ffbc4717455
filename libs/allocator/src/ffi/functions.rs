//! The functions of `tranche.h`, in its order.
//!
//! No pointer to a block, a stream or a CUDA pool is followed here. Each is turned into a number.

use std::ffi::{c_char, c_int, c_void};

use tranche_core::{Bytes, Share};
use tranche_heap::ALIGNMENT;

use super::{
    devices,
    result::{OK, null_pointer_error, status, status_with_output},
    types::{
        BackendNumber, FigureNumber, TRANCHE_ALL_DEVICES, parse_backend, parse_figure,
        tranche_backend, tranche_figure, tranche_handle,
    },
};
use crate::{
    allocation,
    config::{self, BackendKind},
    cuda::{
        self, Context,
        sys::{CUmemoryPool, CUstream},
    },
    device::{self, Device},
    error::{self, Status},
    holder::Holder,
    hooks,
    ipc::{self, Extent},
    panic_boundary::try_shortcut,
};

const MAX_ALIGNMENT: usize = 1 << 30;

#[inline]
fn to_address(block: *mut c_void) -> u64 {
    block.addr() as u64
}

#[inline]
fn to_block(address: u64) -> *mut c_void {
    cuda::pointer(cuda::to_usize(address))
}

/// The calling thread's last error message, which is valid until its next error. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_last_error() -> *const c_char {
    error::last_message_ptr()
}

/// Allocates a block for the work that `stream` is given from now on. Another stream must first wait
/// for this point in that one. The block is aligned to 512 bytes. A size of 0 gives null.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_alloc(
    mut out: Option<&mut *mut c_void>,
    size: usize,
    device: c_int,
    stream: CUstream,
) -> c_int {
    let take = || allocation::take_cached(device, size as u64, stream.addr(), Holder::Other);
    if size > 0
        && let Some(out) = &mut out
        && let Some(address) = try_shortcut(take)
    {
        **out = to_block(address);
        return OK;
    }
    alloc_from_backend(out, size as u64, device, stream.addr())
}

#[inline(never)]
fn alloc_from_backend(
    out: Option<&mut *mut c_void>,
    size: u64,
    device: c_int,
    stream: usize,
) -> c_int {
    status_with_output(out, || {
        if size == 0 {
            return Ok(to_block(0));
        }
        allocation::alloc_for_cache(device, size, stream, Holder::Other).map(to_block)
    })
}

/// Like tranche_alloc, with an alignment that is a power of two up to 1 GiB.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_alloc_aligned(
    out: Option<&mut *mut c_void>,
    size: usize,
    alignment: usize,
    device: c_int,
    stream: CUstream,
) -> c_int {
    status_with_output(out, || {
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            return Err(Status::Invalid.with_message(format_args!(
                "the alignment {alignment} is not a power of two up to 1 GiB"
            )));
        }
        if size == 0 {
            return Ok(to_block(0));
        }
        let alignment = ALIGNMENT.max(alignment as u64);
        allocation::alloc(device, size as u64, alignment, stream.addr(), Holder::Other)
            .map(to_block)
    })
}

/// Frees a block once `stream` has done the work that it has so far. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_free(block: *mut c_void, stream: CUstream) -> c_int {
    match try_shortcut(|| device::give_to_cache(to_address(block), stream.addr())) {
        Some(()) => OK,
        None => free_to_backend(to_address(block), stream.addr()),
    }
}

#[inline(never)]
fn free_to_backend(address: u64, stream: usize) -> c_int {
    status(|| match address {
        0 => Ok(()),
        _ => device::free(address, Some(stream)).map(drop),
    })
}

/// Says that `stream` uses a block too, so that freeing the block waits for that stream as well.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_record_stream(block: *mut c_void, stream: CUstream) -> c_int {
    let address = to_address(block);
    status(|| {
        device::with_block(address, |_, backend| {
            backend.control().record_stream(address, stream.addr())
        })
    })
}

/// Gives a handle for code that takes a CUDA pool. What cudaMallocFromPoolAsync takes from it in
/// this process comes from this allocator, and cudaFreeAsync gives it back. Do not destroy it.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_cuda_pool(out: Option<&mut CUmemoryPool>, device: c_int) -> c_int {
    status_with_output(out, || {
        hooks::proxy_pool(device, Holder::Other).map(cuda::pointer)
    })
}

/// Waits for streams to finish with what they have freed, and gives back each wholly free page.
/// This and the next six functions accept TRANCHE_ALL_DEVICES.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_shrink(device: c_int) -> c_int {
    status(|| {
        device::flush_framework_cache();
        devices::started(device)?.try_for_each(Device::trim)
    })
}

/// Like tranche_shrink, but keeps the pages, side by side. Allocation does this itself before it fails.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_defragment(device: c_int) -> c_int {
    status(|| {
        device::flush_framework_cache();
        devices::started(device)?
            .try_for_each(|device| device.control(|backend| backend.defragment()))
    })
}

/// Sets the most that the blocks can add up to. SIZE_MAX lifts the limit. Live blocks are left alone.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_set_limit(device: c_int, bytes: usize) -> c_int {
    status(|| {
        devices::configure(device, |config, _| {
            config.limit = (bytes != usize::MAX).then_some(Share::Amount(Bytes(bytes as u64)));
            Ok(())
        })
    })
}

/// Like tranche_set_limit, with a fraction from 0 to 1 of the pod's limit, or else of the card.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_set_limit_fraction(device: c_int, fraction: f64) -> c_int {
    status(|| {
        devices::configure(device, |config, _| {
            if !(0.0..=1.0).contains(&fraction) {
                return Err(Status::Invalid
                    .with_message(format_args!("the fraction {fraction} is not from 0 to 1")));
            }
            // Negative zero would be written with a sign.
            let text = format!("{:.9}", fraction.abs());
            config.limit = Some(config::parse_share("the limit", &text)?);
            Ok(())
        })
    })
}

/// Sets how much the allocator leaves free, for libraries that do not use it.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_set_headroom(device: c_int, bytes: usize) -> c_int {
    status(|| {
        devices::configure(device, |config, _| {
            config.headroom = Some(Share::Amount(Bytes(bytes as u64)));
            Ok(())
        })
    })
}

/// Starts the peak figures again from the present ones.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_reset_peaks(device: c_int) -> c_int {
    status(|| {
        devices::started(device)?.for_each(Device::reset_peaks);
        Ok(())
    })
}

/// Chooses where blocks come from. Call it before the device's first allocation. `pool` is used
/// only with TRANCHE_BACKEND_GIVEN_POOL, which needs one device.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_set_backend(
    device: c_int,
    backend: BackendNumber,
    pool: CUmemoryPool,
) -> c_int {
    status(|| {
        devices::configure(device, |config, started| {
            let Some(kind) = parse_backend(backend, pool.addr()) else {
                return Err(Status::Invalid.with_message(format_args!(
                    "there is no backend {backend}; use a value of enum tranche_backend"
                )));
            };
            if matches!(kind, BackendKind::GivenPool(_))
                && (pool.is_null() || device == TRANCHE_ALL_DEVICES)
            {
                return Err(Status::Invalid.with_message(
                    "to use a CUDA pool as the backend, give its handle and the one device that \
                     it is on",
                ));
            }
            if started.is_some() && kind != config.backend {
                return Err(Status::Invalid.with_message(
                    "the allocator has started on this device; choose its backend before the \
                     first allocation",
                ));
            }
            config.backend = kind;
            Ok(())
        })
    })
}

/// With 0, contexts start with no stack reserve. Call it before any has started. That is unsafe for
/// kernels whose stack the compiler cannot size: those with recursion, alloca or indirect calls.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_set_stack_reserve(keep: c_int) -> c_int {
    let keep = keep != 0;
    status(|| {
        let has_context =
            cuda::is_started() && (0..).take(cuda::start()?).any(Context::is_primary_active);
        let mut config = config::lock()?;
        if has_context && config.stack_reserve != keep {
            return Err(Status::Invalid.with_message(
                "a CUDA context has started; choose the stack reserve before any use of the GPU",
            ));
        }
        config.stack_reserve = keep;
        Ok(())
    })
}

/// Reads one of a device's figures.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_get(out: Option<&mut u64>, device: c_int, figure: FigureNumber) -> c_int {
    status_with_output(out, || {
        let wanted = parse_figure(figure);
        // Only the limit is worth reading the pod's files for.
        let usage = if wanted == Some(tranche_figure::TRANCHE_LIMIT) {
            device::usage_in_pod(device)?
        } else {
            device::usage(device)?
        };
        let started = device::if_started(device);
        let chosen_backend = config::lock()?.devices[device::index(device)?].backend;
        let backend = started.map_or(chosen_backend, |device| device.backend_kind);
        let Some(wanted) = wanted else {
            return Err(Status::Invalid.with_message(format_args!(
                "there is no figure {figure}; use a value of enum tranche_figure"
            )));
        };
        Ok(match wanted {
            tranche_figure::TRANCHE_LIVE => usage.live,
            tranche_figure::TRANCHE_PEAK_LIVE => usage.peak_live,
            tranche_figure::TRANCHE_HELD => usage.held,
            tranche_figure::TRANCHE_PEAK_HELD => usage.peak_held,
            tranche_figure::TRANCHE_LIMIT => usage.limit,
            tranche_figure::TRANCHE_HEADROOM => usage.headroom,
            tranche_figure::TRANCHE_BACKEND => tranche_backend::from(backend) as u64,
            tranche_figure::TRANCHE_STARTED => started.is_some().into(),
        })
    })
}

/// Lets kernels on `peer` use every block of `device`. cudaDeviceEnablePeerAccess does so too.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_enable_peer_access(device: c_int, peer: c_int) -> c_int {
    status(|| device::enable_peer_access(device, peer))
}

/// Makes a handle to send to another process, which can then reach all of the pages that the block
/// lies on. Keep the block until that process has closed it.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_share(out: Option<&mut tranche_handle>, block: *mut c_void) -> c_int {
    status(|| {
        let out = out.ok_or_else(null_pointer_error)?;
        (out.bytes, _) = ipc::export(to_address(block), Extent::Block)?;
        Ok(())
    })
}

/// Maps another process's block, for `device`. A handle that is open already gives the same address.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_open(
    out: Option<&mut *mut c_void>,
    handle: Option<&tranche_handle>,
    device: c_int,
) -> c_int {
    status_with_output(out, || {
        let handle = handle.ok_or_else(null_pointer_error)?;
        ipc::open(&handle.bytes, device).map(to_block)
    })
}

/// Waits for the device's work, and unmaps a block that has been closed as often as it was opened.
#[unsafe(no_mangle)]
pub extern "C" fn tranche_close(block: *mut c_void) -> c_int {
    status(|| ipc::close(to_address(block)))
}
