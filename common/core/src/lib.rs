//! Shares, placement and quota arithmetic, as pure functions over whole bytes.
//!
//! Each module imports only those that are listed above it.

#![forbid(unsafe_code)]

mod bytes;
mod text;

mod advice;
pub mod compute;
pub mod model;
mod policy;
mod quota_name;
mod resources;
pub mod slices;
pub mod starvation;

pub mod selector;
pub mod share;

pub mod elastic;

pub mod fit;
pub mod unschedulable;

pub use advice::{CUDA_CONTEXT, context_warning, jax_fraction};
pub use bytes::Bytes;
pub use policy::Policy;
pub use quota_name::QuotaName;
pub use resources::Resources;
pub use share::Share;
pub use text::excerpt;
