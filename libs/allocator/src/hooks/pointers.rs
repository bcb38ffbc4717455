//! Makes a block look like one allocation, as it would if it came from `cudaMalloc`.
//!
//! To share a pointer, libraries ask the driver where its allocation starts, take a handle for
//! that, and send the offset. The driver would answer with a page, or with the whole heap. UCX also
//! asks what kind of memory it is, and would use neither IPC nor RDMA for pages that have no context.

use std::{ops::Range, slice};

use super::call::{Call, driver_code};
use crate::{
    backends::Backend,
    cuda::{
        self, SUCCESS,
        sys::{CUpointer_attribute::*, CUresult},
    },
    device::{self, Device},
    error::{Error, Result},
};

const START: u32 = CU_POINTER_ATTRIBUTE_RANGE_START_ADDR as u32;
const SIZE: u32 = CU_POINTER_ATTRIBUTE_RANGE_SIZE as u32;
const CONTEXT: u32 = CU_POINTER_ATTRIBUTE_CONTEXT as u32;
const BUFFER_ID: u32 = CU_POINTER_ATTRIBUTE_BUFFER_ID as u32;
const HAS_IPC: u32 = CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE as u32;
const HANDLE_TYPES: u32 = CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES as u32;
const SYNC_MEMOPS: u32 = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS as u32;

/// Set in our buffer ids. The driver counts its own up from zero.
const OUR_BUFFER: u64 = 1 << 62;

/// `cuMemGetAddressRange`
pub fn address_range(call: &Call) -> u32 {
    let code = call.forward();
    if code == SUCCESS {
        let [start, size, address, ..] = call.arguments;
        // SAFETY: those are the places for the two, or null.
        unsafe { correct(address, [(START, start), (SIZE, size)]) };
    }
    code
}

/// `cuPointerGetAttribute`
pub fn attribute(call: &Call) -> u32 {
    let code = call.forward();
    if code == SUCCESS {
        let [place, _, address, ..] = call.arguments;
        // SAFETY: that is the place for the attribute.
        unsafe { correct(address, [(call.int(1).cast_unsigned(), place)]) };
    }
    code
}

/// `cuPointerGetAttributes`
pub fn attributes(call: &Call) -> u32 {
    let code = call.forward();
    let count = call.int(0).cast_unsigned() as usize;
    if code == SUCCESS && count > 0 {
        let [_, names, places, address, ..] = call.arguments;
        // SAFETY: the driver has just read both lists, and written to each place.
        unsafe {
            let names = slice::from_raw_parts(cuda::pointer::<u32>(names), count);
            let places = slice::from_raw_parts(cuda::pointer::<usize>(places), count);
            correct(address, names.iter().copied().zip(places.iter().copied()));
        }
    }
    code
}

/// `cuPointerSetAttribute`. The driver refuses `SYNC_MEMOPS` for mapped pages, and offers it for
/// their whole context instead. Programs set it before they give a pointer to a network card.
pub fn set_attribute(call: &Call) -> u32 {
    let is_sync_memops = call.int(1).cast_unsigned() == SYNC_MEMOPS;
    let Some(device) = device::heap_of(call.arguments[2] as u64).filter(|_| is_sync_memops) else {
        return call.forward();
    };
    // SAFETY: the first argument points to the value, of which this is the lowest byte.
    match unsafe { cuda::pointer::<u8>(call.arguments[0]).as_ref() } {
        None => call.forward(),
        // Other blocks may still need it.
        Some(0) => SUCCESS,
        Some(_) => driver_code(device.context.synchronize_memory_operations()),
    }
}

/// `cuMemRetainAllocationHandle`. NCCL would take the one page for the whole block. When the call
/// fails, as it does for `cudaMalloc`'s memory, NCCL copies instead.
pub fn retain_page(call: &Call) -> u32 {
    if device::heap_of(call.arguments[1] as u64).is_some() {
        return CUresult::CUDA_ERROR_INVALID_VALUE as u32;
    }
    call.forward()
}

/// Rewrites the driver's answers, if the address is in one of our blocks.
///
/// # Safety
///
/// Each place must be null, or have the driver's answer for its attribute.
unsafe fn correct(address: usize, answers: impl IntoIterator<Item = (u32, usize)>) {
    let address = address as u64;
    let Some(device) = device::heap_of(address) else {
        return;
    };
    // Finding the block may take a search, which the commonest questions do not need.
    let mut found = None;
    let mut block = || {
        let block = found.get_or_insert_with(|| device::block_around(address));
        block.clone()
    };
    for (name, place) in answers.into_iter().filter(|(_, place)| *place != 0) {
        let answer = match name {
            START => block().map(|block| block.start),
            SIZE => block().map(|block| block.end - block.start),
            BUFFER_ID => block().and_then(|block| buffer_id(device, block)),
            CONTEXT => Ok(device.context.0 as u64),
            HAS_IPC | HANDLE_TYPES => {
                // SAFETY: the driver has written a small number there. Whatever the width of that,
                // this is its lowest byte.
                unsafe { cuda::pointer::<u8>(place).write(u8::from(name == HAS_IPC)) };
                continue;
            }
            _ => continue,
        };
        if let Ok(answer) = answer {
            // SAFETY: each of those attributes has 64 bits.
            unsafe { cuda::pointer::<u64>(place).write_unaligned(answer) };
        }
    }
}

/// A number that no other block will ever have. Libraries keep what they have registered or opened
/// for an address until this changes, and a page's own id would outlast the block.
fn buffer_id(device: &Device, block: Range<u64>) -> Result<u64> {
    match &mut *device.lock() {
        Backend::Vmm(vmm) => Ok(OUR_BUFFER | vmm.share(block.start, block)?),
        Backend::Driver(_) => Err(Error::NotABlock(block.start)),
    }
}
