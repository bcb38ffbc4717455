//! Quotas: how much GPU memory the pods of a namespace, or of several, may book.
//!
//! The doc comments on the resource's fields become the CRD's descriptions, which users read with
//! `kubectl explain`. Run `make crds` after changing them.

// Each module imports only from those above it.
mod bound;

mod resource;

mod applied;
mod cluster;

mod rules;

pub use applied::{AppliedGpuMemoryQuota, AppliedGpuMemoryQuotaSpec, QuotaSource};
pub use bound::Bound;
pub use cluster::{ClusterGpuMemoryQuota, ClusterGpuMemoryQuotaSpec};
pub use resource::{
    ComputeRules, GpuMemoryQuota, GpuMemoryQuotaSpec, GpuMemoryQuotaStatus, GpuSelector, PerPod,
};
pub use rules::Rules;
