//! What only the Python package calls, which always comes with its own build of this library. These
//! functions are no part of the C ABI.

use std::ffi::{CStr, c_char, c_int};

use super::{
    devices,
    result::{status, status_with_output},
};
use crate::{
    config,
    cuda::{self, Context},
    frameworks::{dlpack, torch},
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
extern "C" fn tranche_python_serve_xla(library: usize) -> bool {
    hooks::serve_xla(library)
}

#[unsafe(no_mangle)]
extern "C" fn tranche_buffer_new(out: Option<&mut usize>, size: u64, device: c_int) -> c_int {
    status_with_output(out, || dlpack::new_buffer(size, device))
}

#[unsafe(no_mangle)]
extern "C" fn tranche_torch_install() -> c_int {
    status(torch::install)
}
