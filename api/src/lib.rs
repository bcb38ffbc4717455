//! Tranche's Kubernetes API: the custom resources, the annotations, and what a pod asks for.

#![forbid(unsafe_code)]

mod condition;
pub mod containers;
mod gpu_node;
pub mod names;
mod phase;
pub mod placement;
mod quota;
pub mod request;

pub use condition::condition;
pub use gpu_node::{Card, GpuNode, GpuNodeSpec, GpuNodeStatus};
pub use phase::has_ended;
pub use quota::{Bound, GpuMemoryQuota, GpuMemoryQuotaSpec, GpuMemoryQuotaStatus};
