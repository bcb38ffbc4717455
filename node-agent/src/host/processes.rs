//! The processes that compute on a card.
//!
//! nvml-wrapper asks for their number and then for the list. Each call has the driver look at every
//! process, which is most of the agent's work on a full card, so this makes only one.

#![expect(unsafe_code, reason = "nvml-wrapper makes the call twice")]

use std::mem;

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_sym, nvml_try},
    struct_wrappers::device::ProcessInfo,
};

/// More than a card has contexts for.
const FIRST_CAPACITY: u32 = 512;

pub fn compute_processes(device: &Device) -> Result<Vec<ProcessInfo>, NvmlError> {
    let library = device.nvml().lib();
    let list_processes = nvml_sym(library.nvmlDeviceGetComputeRunningProcesses_v3.as_ref())?;
    let mut count = FIRST_CAPACITY;
    // SAFETY: an entry is plain numbers.
    let mut list = vec![unsafe { mem::zeroed() }; count as usize];
    // SAFETY: the handle is from this NVML, and the list has room for `count` entries.
    match nvml_try(unsafe { list_processes(device.handle(), &mut count, list.as_mut_ptr()) }) {
        Ok(()) => list.truncate(count as usize),
        Err(NvmlError::InsufficientSize(_)) => return device.running_compute_processes(),
        Err(error) => return Err(error),
    }
    Ok(list.into_iter().map(ProcessInfo::from).collect())
}
