//! Makes a call again after the driver has refused it memory, once idle memory has been given back.
//!
//! The driver cannot take memory back while a thread waits in it for more, so room is made here.

use super::call::Call;
use crate::{
    cuda::{self, OUT_OF_MEMORY, sys::CUresult},
    device,
    error::Result,
};

pub fn after_trimming(call: &Call) -> u32 {
    retry(call, &[OUT_OF_MEMORY], device::trim_all)
}

/// When the guard refuses managed memory, the driver does not know why, and the guard's own hook
/// may come before this one.
pub fn managed(call: &Call) -> u32 {
    let refusals = [OUT_OF_MEMORY, CUresult::CUDA_ERROR_UNKNOWN as u32];
    retry(call, &refusals, device::trim_all)
}

/// PyTorch's cache may be the caller, and in no state to be emptied.
pub fn page(call: &Call) -> u32 {
    retry(call, &[OUT_OF_MEMORY], device::trim_backends)
}

#[inline]
fn retry(call: &Call, refusals: &[u32], make_room: fn() -> Result<()>) -> u32 {
    let code = call.forward();
    if !refusals.contains(&code) || cuda::is_own_call() || !device::any_started() {
        return code;
    }
    let _ = make_room();
    call.forward()
}
