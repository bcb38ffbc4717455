//! The objects that `top`, `why` and `doctor` have fetched, and what can be read from them.
//!
//! Nothing here does I/O.

pub mod kubernetes_messages;
pub mod objects;

pub mod nodes;
pub mod quota;

pub mod usage;

pub mod advice;
pub mod snapshot;

pub mod workload_advice;
