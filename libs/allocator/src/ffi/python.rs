//! What only the Python package calls, which always comes with its own build of this library. These
//! functions are no part of the C ABI.

use std::ffi::{CStr, c_char, c_int};

use tranche_heap::ALIGNMENT;

use super::{
    devices,
    result::{status, status_with_output},
};
use crate::{
    allocation, backends, config,
    cuda::{self, Context},
    frameworks::{dlpack, torch},
    holder::Holder,
    hooks,
};

/// Sets the limit to a size that is written as in a pod's annotation.
#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_python_set_limit(device: c_int, text: *const c_char) -> c_int {
    // SAFETY: the package passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    status(|| {
        devices::configure(device, |config, _| {
            config.limit = Some(config::parse_share("the limit", &text)?);
            Ok(())
        })
    })
}

/// Sets the headroom to a size that is written as in a pod's annotation.
#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_python_set_headroom(device: c_int, text: *const c_char) -> c_int {
    // SAFETY: the package passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    status(|| {
        devices::configure(device, |config, _| {
            config.headroom = Some(config::parse_share("the headroom", &text)?);
            Ok(())
        })
    })
}

/// Fails if there is no driver, or an environment variable is wrong. It starts nothing.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_check() -> c_int {
    status(|| {
        cuda::load()?;
        config::lock().map(drop)
    })
}

/// With `start` 0, there are no devices until some library has started CUDA.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_device_count(out: Option<&mut usize>, start: c_int) -> c_int {
    status_with_output(out, || {
        if start != 0 || cuda::is_started() {
            cuda::start()
        } else {
            Ok(0)
        }
    })
}

/// The device of the current context, or else the first.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_current_device(out: Option<&mut c_int>) -> c_int {
    status_with_output(out, || {
        cuda::start()?;
        Context::current().map_or(Ok(0), Context::device)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_python_serve_xla(holder: u8) -> bool {
    hooks::serve_xla(Holder::from_number(holder))
}

/// Fails if no heap can start in this process. A framework is then better off with its own allocator.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_check_addresses() -> c_int {
    status(backends::check_address_limit)
}

/// Like `tranche_alloc_aligned`, for a framework. The alignment is a power of two, or zero.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_alloc(
    out: Option<&mut u64>,
    size: u64,
    alignment: u32,
    device: c_int,
    stream: usize,
    holder: u8,
) -> c_int {
    let alignment = ALIGNMENT.max(u64::from(alignment).next_power_of_two());
    status_with_output(out, || match size {
        0 => Ok(0),
        _ => allocation::alloc(device, size, alignment, stream, Holder::from_number(holder)),
    })
}

/// Like `tranche_cuda_pool`, for a framework.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_cuda_pool(
    out: Option<&mut usize>,
    device: c_int,
    holder: u8,
) -> c_int {
    status_with_output(out, || {
        hooks::proxy_pool(device, Holder::from_number(holder))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_buffer_new(out: Option<&mut usize>, size: u64, device: c_int) -> c_int {
    status_with_output(out, || dlpack::new_buffer(size, device))
}

#[unsafe(no_mangle)]
extern "C" fn tranche_torch_install() -> c_int {
    status(torch::install)
}
