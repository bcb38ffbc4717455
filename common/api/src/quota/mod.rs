//! `GpuMemoryQuota`: how much GPU memory the pods of a namespace may book.
//!
//! The doc comments on the resource's fields become the CRD's descriptions, which users read with
//! `kubectl explain`. Run `make crds` after changing them.

// Each module imports only from those above it.
mod bound;

mod resource;

mod rules;

pub use bound::Bound;
pub use resource::{GpuMemoryQuota, GpuMemoryQuotaSpec, GpuMemoryQuotaStatus, GpuSelector, PerPod};
pub use rules::Rules;
