//! A card's free memory, access to it, and CUDA pools.

use std::{ffi::c_int, mem::MaybeUninit};

use cudarc::driver::sys;

use super::api::{call, get};
use crate::error::Result;

/// What is free on the current context's card, or in the pod's pool on it.
pub fn available() -> Result<u64> {
    let mut total = 0;
    // SAFETY: it takes only places for its results.
    let free = unsafe { get!(cuMemGetInfo_v2(&mut total)) }?;
    Ok(free as u64)
}

pub fn location(device: c_int) -> sys::CUmemLocation {
    sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: device,
    }
}

pub fn read_write_access(device: c_int) -> sys::CUmemAccessDesc {
    sys::CUmemAccessDesc {
        location: location(device),
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}

/// Creates a CUDA pool that keeps what is freed to it until it is trimmed.
pub fn create_cuda_pool(device: c_int) -> Result<usize> {
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut threshold = u64::MAX;
    // SAFETY: the fields for which zero is not valid are written before the whole is read, and the
    // threshold is 64 bits.
    unsafe {
        let mut properties = MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let fields = properties.as_mut_ptr();
        (&raw mut (*fields).allocType)
            .write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
        (&raw mut (*fields).location).write(location(device));
        let cuda_pool = get!(cuMemPoolCreate(fields))?;
        call!(cuMemPoolSetAttribute(
            cuda_pool,
            attribute,
            (&raw mut threshold).cast()
        ))?;
        Ok(cuda_pool.expose_provenance())
    }
}
