//! Reads what a pod, or a pod template, asks for. [`Request::read`] is the entry point.
//!
//! [`crate::names`] lists the steps to add an annotation.

// Each group imports only from the groups above it.
mod selector;
mod types;

mod keys;

mod reader;

pub use self::{
    keys::near_misses,
    types::{Allocator, MAX_GPUS, MAX_HOLDERS, Pool, Request},
};
pub use crate::problems::Problems;
