//! The driver's own limit on a cgroup, from release 615. It backs up the guard.

#![expect(unsafe_code, reason = "nvml-wrapper does not have this function")]

use std::{
    ffi::{CString, c_char, c_int, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use libloading::Library;
use nvml_wrapper::error::NvmlError;
use tranche_core::Bytes;

use super::driver::{Card, Driver};

/// `nvmlSetMemoryLimits_v1_t`
#[repr(C)]
struct SetMemoryLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

const _: () = assert!(size_of::<SetMemoryLimits>() == 24);

type SetMemoryLimitsFn = unsafe extern "C" fn(*mut c_void, *mut SetMemoryLimits) -> c_int;

pub struct CgroupLimiter {
    set: SetMemoryLimitsFn,
    _library: Library,
}

impl CgroupLimiter {
    /// None unless the NVML at this path, which must be in use already, has the function.
    pub fn find(nvml: &Path) -> Option<Self> {
        // SAFETY: the library is loaded already, so no code of its runs.
        let library = unsafe { Library::new(nvml) }.ok()?;
        // SAFETY: this is the function's signature in `nvml.h`, and the library is kept with it.
        let set =
            *unsafe { library.get::<SetMemoryLimitsFn>(b"nvmlDeviceSetMemoryLimits_v1\0") }.ok()?;
        Some(Self {
            set,
            _library: library,
        })
    }

    /// Whether the driver took the limit. No soft limit is set: one would outlive its cgroup.
    pub fn set(
        &self,
        driver: &Driver,
        card: &Card,
        cgroup: &Path,
        limit: Bytes,
    ) -> Result<bool, NvmlError> {
        let device = driver.device(card)?;
        let Ok(cgroup) = CString::new(cgroup.as_os_str().as_bytes()) else {
            return Ok(false);
        };
        let mut limits = SetMemoryLimits {
            cgroup: cgroup.as_ptr(),
            soft: 0,
            hard: limit.0,
        };
        // SAFETY: the handle is from this NVML, and the path outlives the call.
        let status = unsafe { (self.set)(device.handle().cast(), &mut limits) };
        Ok(status == 0)
    }
}
