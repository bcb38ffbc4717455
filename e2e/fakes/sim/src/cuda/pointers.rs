//! Questions about an address. Each page of 2 MiB counts as a mapping of its own.

use std::{ffi::c_int, slice};

use super::{
    pieces::{PAGE, memory},
    state::INVALID_VALUE,
};

const CONTEXT: u32 = 1;
const BUFFER_ID: u32 = 7;
const HAS_IPC: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;

fn is_on_page(address: u64) -> bool {
    let page = address / PAGE * PAGE;
    let access = &memory().access;
    access.range((page, 0)..(page + 1, 0)).next().is_some()
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAddressRange_v2(
    start: Option<&mut u64>,
    size: Option<&mut u64>,
    address: u64,
) -> c_int {
    address_range(start, size, address)
}

fn address_range(start: Option<&mut u64>, size: Option<&mut u64>, address: u64) -> c_int {
    let plain = {
        let pieces = &memory().pieces;
        let before = pieces.range(..=address).next_back();
        before.map(|(start, piece)| (*start, piece.size))
    };
    let found = plain.filter(|(start, size)| address < start + size);
    let page = is_on_page(address).then_some((address / PAGE * PAGE, PAGE));
    let Some(range) = page.or(found) else {
        return INVALID_VALUE;
    };
    for (place, value) in [(start, range.0), (size, range.1)] {
        if let Some(place) = place {
            *place = value;
        }
    }
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuPointerGetAttribute(place: &mut u64, name: u32, address: u64) -> c_int {
    attribute(place, name, address)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    names: *const u32,
    places: *mut &mut u64,
    address: u64,
) -> c_int {
    // SAFETY: the caller passes that many of each.
    let (names, places) = unsafe {
        (
            slice::from_raw_parts(names, count as usize),
            slice::from_raw_parts_mut(places, count as usize),
        )
    };
    let pairs = names.iter().zip(places);
    let codes = pairs.map(|(name, place)| attribute(place, *name, address));
    codes.max().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRetainAllocationHandle(_handle: &mut u64, address: u64) -> c_int {
    if is_on_page(address) {
        0
    } else {
        INVALID_VALUE
    }
}

fn attribute(place: &mut u64, name: u32, address: u64) -> c_int {
    match name {
        RANGE_START => address_range(Some(place), None, address),
        RANGE_SIZE => address_range(None, Some(place), address),
        CONTEXT | HAS_IPC if is_on_page(address) => {
            *place = 0;
            0
        }
        BUFFER_ID => address_range(Some(place), None, address),
        _ => INVALID_VALUE,
    }
}
