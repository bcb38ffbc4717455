//! Reads what a pod, or a pod template, asks for. [`Request::read`] is the entry point.
//!
//! [`crate::names`] lists the steps to add an annotation.

// Each module imports only from those above it.
mod selector;

mod types;

mod keys;

mod reader;

pub use self::{
    keys::near_misses,
    selector::{Choice, DeviceSelector},
    types::{Allocator, MAX_GPUS, MAX_HOLDERS, Pool, Request},
};
pub use crate::problems::Problems;
