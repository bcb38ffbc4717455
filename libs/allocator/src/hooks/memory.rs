//! Serves libraries that know only CUDA's own calls for pools and for sharing.
//!
//! A device's *stand-in* is a real, empty pool of CUDA's. What is asked of it comes from ours.

use std::{
    arch::naked_asm,
    ffi::{CStr, c_int},
    mem, slice,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use super::{Call, Hook, WORDS, code_of, dispatch, retry};
use crate::{
    config::MAX_DEVICES,
    cuda::{self, Context, sys},
    device,
    error::{Error, Result},
    ipc::{self, RawHandle},
    streams::{self, ANY},
};

/// Parts of the names of the libraries in which JAX and TensorFlow have XLA's allocator.
const XLA_LIBRARIES: [&str; 2] = ["xla_cuda_plugin", "libtensorflow"];

static PROXY_POOLS: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];
/// For each of those libraries, whether it is to be served, and whether it has asked.
static SERVED: [[AtomicBool; 2]; 2] = [const { [const { AtomicBool::new(false) }; 2] }; 2];
static DEFAULT_POOL: AtomicUsize = AtomicUsize::new(0);

/// It makes no context.
pub fn proxy_pool(device: c_int) -> Result<usize> {
    let place = &PROXY_POOLS[device::index(device)?];
    if place.load(Relaxed) == 0 {
        // The loser of a race leaves an empty pool behind, which takes no memory.
        let _ = place.compare_exchange(0, cuda::new_pool(device)?, Relaxed, Relaxed);
    }
    Ok(place.load(Relaxed))
}

/// From now on, one of [`XLA_LIBRARIES`] gets the stand-in when it asks for the default pool. Says
/// whether it has done so.
pub fn serve_default_pool(library: usize) -> bool {
    SERVED.get(library).is_some_and(|[wanted, asked]| {
        wanted.store(true, Relaxed);
        asked.load(Relaxed)
    })
}

pub fn default_pool_hook() -> Hook {
    /// Passes the address that it will return to as a third argument.
    #[unsafe(naked)]
    extern "C" fn entry() {
        naked_asm!("mov rdx, [rsp]", "jmp {}", sym with_caller)
    }
    extern "C" fn with_caller(pool: usize, device: usize, caller: usize) -> u32 {
        let mut arguments = [0; WORDS];
        arguments[..3].copy_from_slice(&[pool, device, caller]);
        dispatch(
            &Call {
                function: DEFAULT_POOL.load(Relaxed),
                arguments,
            },
            default_pool,
        )
    }
    Hook {
        name: c"cuDeviceGetDefaultMemPool",
        real: &DEFAULT_POOL,
        entry: entry as *const () as usize,
    }
}

fn default_pool(call: &Call) -> u32 {
    // SAFETY: zeroes are a valid `Dl_info`. On success its name is a C string.
    let path = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let found = libc::dladdr(cuda::handle(call.arguments[2]), &mut info) != 0;
        (found && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy())
    };
    let file = path
        .as_deref()
        .and_then(|path| path.rsplit('/').next())
        .unwrap_or_default();
    let served = XLA_LIBRARIES
        .iter()
        .zip(&SERVED)
        .find(|(name, _)| file.contains(*name));
    // SAFETY: the first argument is the place for the pool.
    match (served, unsafe { call.place::<usize>(0) }) {
        (Some((_, [wanted, asked])), Some(place)) if wanted.load(Relaxed) => {
            asked.store(true, Relaxed);
            code_of(proxy_pool(call.int(1)).map(|pool| *place = pool))
        }
        _ => call.forward(),
    }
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

pub fn free_at_once(call: &Call) -> u32 {
    free_on(call, ANY)
}

pub fn open_pool_to(call: &Call) -> u32 {
    let (code, [pool, list, count, ..]) = (call.forward(), call.arguments);
    let Some(device) = device_of(pool).filter(|_| code == 0 && count > 0) else {
        return code;
    };
    // SAFETY: the driver has just read the same list, and found it valid.
    let list = unsafe { slice::from_raw_parts(cuda::handle::<sys::CUmemAccessDesc>(list), count) };
    let mut granted = list.iter().filter(|entry| entry.flags as u32 != 0);
    code_of(granted.try_for_each(|entry| device::admit_peer(device, entry.location.id)))
}

pub fn share(call: &Call) -> u32 {
    // SAFETY: the first argument is the place for the handle.
    let Some(place) = unsafe { call.place::<RawHandle>(0) }.filter(|_| !cuda::is_inside()) else {
        return call.forward();
    };
    match ipc::share(call.arguments[1] as u64) {
        Err(Error::NotABlock(_)) => call.forward(),
        shared => code_of(shared.map(|handle| *place = handle)),
    }
}

pub fn open(call: &Call) -> u32 {
    // The handle is passed by value, on the stack.
    let mut handle: RawHandle = [0; 64];
    let words = call.arguments[6..]
        .iter()
        .flat_map(|word| word.to_ne_bytes());
    handle
        .iter_mut()
        .zip(words)
        .for_each(|(place, byte)| *place = byte);
    // SAFETY: the first argument is the place for the address.
    match (unsafe { call.place::<u64>(0) }, Context::current()) {
        (Some(place), Some(context)) if ipc::is_ours(&handle) => {
            let opened = context
                .device()
                .and_then(|device| ipc::open(&handle, device));
            code_of(opened.map(|address| *place = address))
        }
        _ => call.forward(),
    }
}

pub fn close(call: &Call) -> u32 {
    match (!cuda::is_inside()).then(|| ipc::close(call.arguments[0] as u64)) {
        None | Some(Err(Error::NotABlock(_))) => call.forward(),
        Some(closed) => code_of(closed),
    }
}

fn device_of(pool: usize) -> Option<c_int> {
    let found = PROXY_POOLS
        .iter()
        .zip(0..)
        .find(|(it, _)| it.load(Relaxed) == pool);
    found
        .filter(|_| pool != 0 && !cuda::is_inside())
        .map(|(_, device)| device)
}

/// During a capture the driver makes a node of the graph, as the caller expects of a pool.
fn alloc_on(call: &Call, stream: usize) -> u32 {
    let [_, size, pool, ..] = call.arguments;
    // SAFETY: the first argument is the place for the address.
    match (device_of(pool), unsafe { call.place::<u64>(0) }) {
        (Some(device), Some(place))
            if size > 0 && matches!(streams::capture_of(stream), Ok(None)) =>
        {
            code_of(device::alloc_quickly(device, size as u64, stream).map(|at| *place = at))
        }
        _ => retry(call),
    }
}

fn free_on(call: &Call, stream: usize) -> u32 {
    match (!cuda::is_inside()).then(|| device::free_quickly(call.arguments[0] as u64, stream)) {
        None | Some(Err(Error::NotABlock(_))) => call.forward(),
        Some(freed) => code_of(freed),
    }
}
