//! Tranche's Kubernetes API: the custom resources, the annotations, and what a pod asks for.

#![forbid(unsafe_code)]

mod condition;
pub mod containers;
mod driver_change;
mod gpu_node;
pub mod names;
mod node_readiness;
mod phase;
pub mod placement;
mod quota;
pub mod request;

pub use condition::{condition, pod_condition};
pub use driver_change::DriverChange;
pub use gpu_node::{
    AwayCard, Card, GpuNode, GpuNodeSpec, GpuNodeStatus, GrantUse, PodUse, PodWithoutShare,
    RefusedRequest, StuckResize, WithheldCard,
};
pub use node_readiness::NodeReadiness;
pub use phase::has_ended;
pub use quota::{
    Bound, GpuMemoryQuota, GpuMemoryQuotaSpec, GpuMemoryQuotaStatus, GpuSelector, PerPod, Rules,
};
