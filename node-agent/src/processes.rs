//! The processes that compute on a card, in one call to NVML. nvml-wrapper asks for their number first.

#![expect(unsafe_code, reason = "nvml-wrapper would ask twice")]

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_sym, nvml_try},
    struct_wrappers::device::ProcessInfo,
};

const ROOM: u32 = 1024;

pub fn computing(device: &Device<'_>) -> Result<Vec<ProcessInfo>, NvmlError> {
    let ask = nvml_sym(
        device
            .nvml()
            .lib()
            .nvmlDeviceGetComputeRunningProcesses_v3
            .as_ref(),
    )?;
    // SAFETY: an entry is made of integers.
    let (mut list, mut count) = (vec![unsafe { std::mem::zeroed() }; ROOM as usize], ROOM);
    // SAFETY: the handle is from this NVML, and the list has `count` entries.
    match nvml_try(unsafe { ask(device.handle(), &mut count, list.as_mut_ptr()) }) {
        Ok(()) => Ok(list
            .into_iter()
            .take(count as usize)
            .map(ProcessInfo::from)
            .collect()),
        Err(NvmlError::InsufficientSize(_)) => device.running_compute_processes(),
        Err(error) => Err(error),
    }
}
