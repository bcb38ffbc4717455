//! Makes a block look like one allocation, as it would if it came from `cudaMalloc`.
//!
//! To share a pointer, libraries ask the driver where its allocation starts, take a handle for
//! that, and send the offset. The driver would answer with a page, or with the whole heap.

use std::{ops::Range, slice};

use super::call::Call;
use crate::{
    cuda::{
        self, SUCCESS,
        sys::{CUpointer_attribute, CUresult},
    },
    device,
};

const START: u32 = CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR as u32;
const SIZE: u32 = CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE as u32;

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

/// `cuMemRetainAllocationHandle`. NCCL would take the one page for the whole block. When the call
/// fails, as it does for `cudaMalloc`'s memory, NCCL copies instead.
pub fn retain_page(call: &Call) -> u32 {
    if device::is_in_heap(call.arguments[1] as u64) {
        return CUresult::CUDA_ERROR_INVALID_VALUE as u32;
    }
    call.forward()
}

/// Rewrites the answers about a range, if the address is in one of our blocks.
///
/// # Safety
///
/// Each place must be null, or for a value of its attribute.
unsafe fn correct(address: usize, answers: impl IntoIterator<Item = (u32, usize)>) {
    let mut found = None;
    let is_about_range = |(name, _): &(u32, usize)| matches!(*name, START | SIZE);
    for (name, place) in answers.into_iter().filter(is_about_range) {
        let block = found.get_or_insert_with(|| device::block_around(address as u64));
        // SAFETY: both attributes are 64 bits.
        let place = unsafe { cuda::pointer::<u64>(place).as_mut() };
        if let (Ok(Range { start, end }), Some(place)) = (block, place) {
            *place = if name == START { *start } else { *end - *start };
        }
    }
}
