//! The driver's API, loaded at run time. Each module uses only those listed before it.

pub mod api;

pub mod library;

mod init;

pub mod memory;

mod context;

mod fence;

pub mod vmm;

pub use cudarc::driver::sys;

pub(crate) use self::api::{call, get};
pub use self::{
    api::{OUT_OF_MEMORY, SUCCESS, describe, pointer, supports, to_usize},
    context::{Context, Entered, is_own_call},
    fence::Fence,
    init::{is_started, load, start},
};
