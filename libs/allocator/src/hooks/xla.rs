//! Gives XLA the proxy pool when it asks for CUDA's default pool. Other callers get the real one.

use std::{
    arch::naked_asm,
    ffi::CStr,
    mem,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use super::{
    call::{ARGUMENT_WORDS, Call, dispatch, driver_code},
    proxy_pool::proxy_pool,
    table::Hook,
};
use crate::cuda;

/// A library in which a framework has XLA's allocator.
struct XlaLibrary {
    /// A part of its file's name.
    name: &'static str,
    is_served: AtomicBool,
    /// Whether it has asked for the default pool since it has been served.
    has_asked: AtomicBool,
}

impl XlaLibrary {
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            is_served: AtomicBool::new(false),
            has_asked: AtomicBool::new(false),
        }
    }
}

/// JAX's and TensorFlow's. The Python package knows them by their index.
static XLA_LIBRARIES: [XlaLibrary; 2] = [
    XlaLibrary::new("xla_cuda_plugin"),
    XlaLibrary::new("libtensorflow"),
];

/// From now on, one of [`XLA_LIBRARIES`] gets the proxy pool when it asks for the default pool.
/// Returns whether it has done so.
pub fn serve_xla(index: usize) -> bool {
    XLA_LIBRARIES.get(index).is_some_and(|library| {
        library.is_served.store(true, Relaxed);
        library.has_asked.load(Relaxed)
    })
}

pub fn default_pool_hook() -> Hook {
    static REAL: AtomicUsize = AtomicUsize::new(0);
    /// Passes the address that it will return to as a third argument.
    #[unsafe(naked)]
    extern "C" fn entry() {
        naked_asm!("mov rdx, [rsp]", "jmp {}", sym with_caller)
    }
    extern "C" fn with_caller(out: usize, device: usize, caller: usize) -> u32 {
        let mut arguments = [0; ARGUMENT_WORDS];
        arguments[..3].copy_from_slice(&[out, device, caller]);
        let call = Call {
            function: REAL.load(Relaxed),
            arguments,
        };
        dispatch(&call, get_default_pool)
    }
    Hook {
        name: c"cuDeviceGetDefaultMemPool",
        real: &REAL,
        entry: entry as *const () as usize,
    }
}

fn get_default_pool(call: &Call) -> u32 {
    // SAFETY: the first argument is the place for the CUDA pool.
    let out = unsafe { call.output::<usize>(0) };
    if let Some(library) = xla_library_at(call.arguments[2])
        && library.is_served.load(Relaxed)
        && let Some(out) = out
    {
        library.has_asked.store(true, Relaxed);
        return driver_code(proxy_pool(call.int(1)).map(|handle| *out = handle));
    }
    call.forward()
}

/// The one of [`XLA_LIBRARIES`] that has the code at this address.
fn xla_library_at(address: usize) -> Option<&'static XlaLibrary> {
    // SAFETY: zeroes are a valid `Dl_info`. On success its name is null or a C string.
    let path = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        if libc::dladdr(cuda::pointer(address), &mut info) == 0 || info.dli_fname.is_null() {
            return None;
        }
        CStr::from_ptr(info.dli_fname).to_string_lossy()
    };
    let file_name = path.rsplit('/').next()?;
    XLA_LIBRARIES
        .iter()
        .find(|library| file_name.contains(library.name))
}
