//! The range of virtual addresses that a heap lies in.

use std::ffi::c_int;

use rustix::process::{Resource, getrlimit};
use tranche_heap::COARSE_PAGE;

use crate::{
    cuda::{get, vmm::Reservation},
    error::{Result, Status},
};

/// Addresses cost nothing, and holes between live blocks use them up. This is also enough for any
/// size that a pod's share may later be raised to.
const PREFERRED_SIZE: u64 = 1 << 40;
/// Under a lower limit, the heaps of a machine's cards could leave the program too few addresses.
const MIN_ADDRESS_LIMIT: u64 = 16 * PREFERRED_SIZE;

/// Fails if the process has a limit on its addresses, as some batch systems set.
pub fn check_address_limit() -> Result<()> {
    match getrlimit(Resource::As).current {
        Some(limit) if limit < MIN_ADDRESS_LIMIT => Err(Status::Unsupported.with_message(
            "`ulimit -v` leaves too few virtual addresses for Tranche's heap; lift that limit",
        )),
        _ => Ok(()),
    }
}

pub fn reserve(device: c_int) -> Result<Reservation> {
    // SAFETY: it takes only a place for its result.
    let card_size = unsafe { get!(cuDeviceTotalMem_v2(device)) }? as u64;
    let min_size = (4 * card_size).next_multiple_of(2 * COARSE_PAGE);
    Reservation::new(PREFERRED_SIZE.max(2 * min_size), device)
        .or_else(|_| Reservation::new(min_size, device))
        .map_err(|_| {
            Status::Unsupported.with_message("the driver cannot reserve enough virtual addresses")
        })
}
