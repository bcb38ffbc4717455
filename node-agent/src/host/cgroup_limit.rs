//! The driver's own limit on a cgroup, from release 615. It is a second lock beside the guard.

#![expect(unsafe_code, reason = "nvml-wrapper does not have this function")]

use std::{
    ffi::{CString, c_char, c_int, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use libloading::Library;
use nvml_wrapper::Device;
use tranche_core::Bytes;

/// `nvmlSetMemoryLimits_v1_t`
#[repr(C)]
struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

const _: () = assert!(size_of::<Limits>() == 24);

type Set = unsafe extern "C" fn(*mut c_void, *mut Limits) -> c_int;

pub struct DriverLimit {
    set: Set,
    _library: Library,
}

impl DriverLimit {
    /// None unless the NVML at this path, which must be in use already, has the function.
    pub fn find(nvml: &Path) -> Option<Self> {
        // SAFETY: the library is loaded already, so no code of its runs.
        let library = unsafe { Library::new(nvml) }.ok()?;
        // SAFETY: this is the function's signature in `nvml.h`, and the library is kept with it.
        let set = *unsafe { library.get::<Set>(b"nvmlDeviceSetMemoryLimits_v1\0") }.ok()?;
        Some(Self {
            set,
            _library: library,
        })
    }

    /// Whether the driver took the limit. No soft limit is set: one would outlive its cgroup.
    pub fn set(&self, device: &Device<'_>, cgroup: &Path, limit: Bytes) -> bool {
        let Ok(cgroup) = CString::new(cgroup.as_os_str().as_bytes()) else {
            return false;
        };
        let mut limits = Limits {
            cgroup: cgroup.as_ptr(),
            soft: 0,
            hard: limit.0,
        };
        // SAFETY: the handle is from this NVML, and the path outlives the call.
        unsafe { (self.set)(device.handle().cast(), &mut limits) == 0 }
    }
}
