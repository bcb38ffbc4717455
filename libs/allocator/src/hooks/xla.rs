//! Gives XLA the proxy pool when it asks for CUDA's default pool. Other callers get the real one.

use std::{
    arch::naked_asm,
    ffi::c_int,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use super::{
    call::{ARGUMENT_WORDS, Call, dispatch, driver_code},
    proxy_pool::proxy_pool,
    table::Hook,
};
use crate::{config, device, error::Result, holder::Holder, symbols};

/// A library in which a framework has XLA's allocator.
struct XlaLibrary {
    /// A part of its file's name.
    name: &'static str,
    holder: Holder,
    is_served: AtomicBool,
    /// Whether it has asked for the default pool since it has been served.
    has_asked: AtomicBool,
}

impl XlaLibrary {
    const fn new(name: &'static str, holder: Holder) -> Self {
        Self {
            name,
            holder,
            is_served: AtomicBool::new(false),
            has_asked: AtomicBool::new(false),
        }
    }
}

/// JAX's and TensorFlow's.
static XLA_LIBRARIES: [XlaLibrary; 2] = [
    XlaLibrary::new("xla_cuda_plugin", Holder::Jax),
    XlaLibrary::new("libtensorflow", Holder::Tensorflow),
];

/// From now on, one of [`XLA_LIBRARIES`] gets the proxy pool when it asks for the default pool.
/// Returns whether it has done so.
pub fn serve_xla(holder: Holder) -> bool {
    let found = XLA_LIBRARIES
        .iter()
        .find(|library| library.holder == holder);
    found.is_some_and(|library| {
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
        let device = call.int(1);
        if library.holder == Holder::Jax {
            // JAX has checked the number, but may read it more freely.
            let _ = follow_jax_fraction(device);
        }
        return driver_code(proxy_pool(device, library.holder).map(|handle| *out = handle));
    }
    call.forward()
}

/// On its own allocator, JAX takes at most the fraction that the program has chosen by now.
fn follow_jax_fraction(ordinal: c_int) -> Result<()> {
    let names = ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"];
    let fraction = names.into_iter().find_map(config::variable);
    let Some(Ok(fraction)) = fraction.map(|text| text.parse::<f64>()) else {
        return Ok(());
    };
    let limit = config::parse_share("the fraction", &format!("{fraction:.9}"))?;
    let index = device::index(ordinal)?;
    device::configure(index..index + 1, |config, _| {
        config.holder_limits[Holder::Jax as usize] = Some(limit).filter(|_| fraction < 1.0);
        Ok(())
    })
}

/// The one of [`XLA_LIBRARIES`] that has the code at this address.
fn xla_library_at(address: usize) -> Option<&'static XlaLibrary> {
    let file_name = symbols::file_at(address)?;
    XLA_LIBRARIES
        .iter()
        .find(|library| file_name.contains(library.name))
}
