//! The types and constants of `tranche.h`, under their C names.

#![expect(non_camel_case_types, reason = "these are the names that C sees")]

use std::ffi::c_int;

use crate::{config::BackendKind, error::Status};

/// The functions that configure or trim the allocator take this in place of a device.
pub const TRANCHE_ALL_DEVICES: c_int = -1;

/// What every function returns, as an int.
#[repr(C)]
pub enum tranche_status {
    TRANCHE_OK = 0,
    /// An argument or an environment variable is wrong.
    TRANCHE_INVALID = 1,
    TRANCHE_OUT_OF_MEMORY = 2,
    TRANCHE_NO_DRIVER = 3,
    /// The block was freed already, or is not from this allocator. Nothing was changed.
    TRANCHE_NOT_A_BLOCK = 4,
    TRANCHE_UNSUPPORTED = 5,
    TRANCHE_CUDA_ERROR = 6,
    TRANCHE_INTERNAL_ERROR = 7,
}

/// Where a device's blocks come from.
#[repr(C)]
pub enum tranche_backend {
    /// Tranche's own heap, which is the default.
    TRANCHE_BACKEND_VIRTUAL = 0,
    /// The device's default CUDA pool.
    TRANCHE_BACKEND_DEFAULT_POOL = 1,
    /// The CUDA pool that is current at the device's first allocation.
    TRANCHE_BACKEND_CURRENT_POOL = 2,
    /// A new CUDA pool.
    TRANCHE_BACKEND_NEW_POOL = 3,
    /// The CUDA pool given to tranche_set_backend, which must outlive every use of the device.
    TRANCHE_BACKEND_GIVEN_POOL = 4,
    /// cuMemAlloc and cuMemFree.
    TRANCHE_BACKEND_PLAIN = 5,
}

/// What tranche_get can read.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum tranche_figure {
    /// The bytes in blocks that have not been freed.
    TRANCHE_LIVE = 0,
    TRANCHE_PEAK_LIVE = 1,
    /// The bytes taken from the card.
    TRANCHE_HELD = 2,
    TRANCHE_PEAK_HELD = 3,
    /// The lowest of the allocator's limit, the pod's limit and the card's size.
    TRANCHE_LIMIT = 4,
    TRANCHE_HEADROOM = 5,
    /// A tranche_backend, after any falling back.
    TRANCHE_BACKEND = 6,
    /// 1 from the device's first allocation on, and 0 before it.
    TRANCHE_STARTED = 7,
}

/// Names a block for another process. It can be used in place of a cudaIpcMemHandle_t between
/// processes that have this library.
#[repr(C)]
pub struct tranche_handle {
    pub bytes: [u8; 64],
}

// C can pass any number for an enum, which Rust must not take for one. `cbindgen.toml` gives these
// two the names of their enums.
pub type BackendNumber = u32;
pub type FigureNumber = u32;

impl From<Status> for tranche_status {
    fn from(status: Status) -> Self {
        match status {
            Status::Invalid => Self::TRANCHE_INVALID,
            Status::OutOfMemory => Self::TRANCHE_OUT_OF_MEMORY,
            Status::NoDriver => Self::TRANCHE_NO_DRIVER,
            Status::NotABlock => Self::TRANCHE_NOT_A_BLOCK,
            Status::Unsupported => Self::TRANCHE_UNSUPPORTED,
            Status::Cuda => Self::TRANCHE_CUDA_ERROR,
            Status::Internal => Self::TRANCHE_INTERNAL_ERROR,
        }
    }
}

impl From<BackendKind> for tranche_backend {
    fn from(kind: BackendKind) -> Self {
        match kind {
            BackendKind::Virtual => Self::TRANCHE_BACKEND_VIRTUAL,
            BackendKind::DefaultPool => Self::TRANCHE_BACKEND_DEFAULT_POOL,
            BackendKind::CurrentPool => Self::TRANCHE_BACKEND_CURRENT_POOL,
            BackendKind::NewPool => Self::TRANCHE_BACKEND_NEW_POOL,
            BackendKind::GivenPool(_) => Self::TRANCHE_BACKEND_GIVEN_POOL,
            BackendKind::Plain => Self::TRANCHE_BACKEND_PLAIN,
        }
    }
}

pub fn parse_backend(number: BackendNumber, given_pool: usize) -> Option<BackendKind> {
    BackendKind::NAMED
        .into_iter()
        .chain([BackendKind::GivenPool(given_pool)])
        .find(|kind| tranche_backend::from(*kind) as u32 == number)
}

pub fn parse_figure(number: FigureNumber) -> Option<tranche_figure> {
    let all = [
        tranche_figure::TRANCHE_LIVE,
        tranche_figure::TRANCHE_PEAK_LIVE,
        tranche_figure::TRANCHE_HELD,
        tranche_figure::TRANCHE_PEAK_HELD,
        tranche_figure::TRANCHE_LIMIT,
        tranche_figure::TRANCHE_HEADROOM,
        tranche_figure::TRANCHE_BACKEND,
        tranche_figure::TRANCHE_STARTED,
    ];
    all.into_iter().find(|figure| *figure as u32 == number)
}
