//! Loading the driver, and starting CUDA.

use std::{ffi::c_int, sync::OnceLock};

use super::{
    api::{call, describe, get},
    library,
};
use crate::{
    error::{Result, Status},
    panic_boundary,
};

/// CUDA 12.2, which driver 535 brought. cudarc would panic on a function that an older one lacks.
const MIN_CUDA_VERSION: c_int = 12_020;

/// Loads the driver's library, and starts nothing.
pub fn load() -> Result<()> {
    if library::is_open() || library::open().is_some() {
        return Ok(());
    }
    Err(Status::NoDriver.with_message(
        "the NVIDIA driver's library, libcuda.so.1, cannot be loaded; install the driver, or give \
         this container a GPU",
    ))
}

/// Whether some library of this process has started CUDA.
pub fn is_started() -> bool {
    // SAFETY: it takes only a place for its result.
    load().is_ok() && unsafe { get!(cuDeviceGetCount()) }.is_ok()
}

/// Starts CUDA, though no context, and returns the number of devices.
pub fn start() -> Result<usize> {
    static DEVICE_COUNT: OnceLock<usize> = OnceLock::new();
    if let Some(count) = DEVICE_COUNT.get() {
        return Ok(*count);
    }
    load()?;
    let (version, count) = initialize().map_err(|error| {
        Status::NoDriver.with_message(format_args!("CUDA does not start: {}", describe(error)))
    })?;
    if version < MIN_CUDA_VERSION {
        return Err(
            Status::NoDriver.with_message("the NVIDIA driver is too old; install 535 or later")
        );
    }
    Ok(*DEVICE_COUNT.get_or_init(|| {
        panic_boundary::stop_in_forked_children();
        count.unsigned_abs() as usize
    }))
}

/// Returns the CUDA version and the number of devices.
fn initialize() -> Result<(c_int, c_int)> {
    // SAFETY: these take only a number, or a place for their result.
    unsafe {
        call!(cuInit(0))?;
        Ok((get!(cuDriverGetVersion())?, get!(cuDeviceGetCount())?))
    }
}
