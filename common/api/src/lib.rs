//! Tranche's Kubernetes API: the custom resources, the annotations, and what a pod asks for.

#![forbid(unsafe_code)]

mod away;
mod bound;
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
mod rules;

pub use away::AwayCard;
pub use bound::Bound;
pub use condition::{condition, pod_condition};
pub use driver_change::DriverChange;
pub use gpu_node::{
    Card, GpuNode, GpuNodeSpec, GpuNodeStatus, GrantUse, PodUse, PodWithoutShare, RefusedRequest,
    StuckResize, WithheldCard,
};
pub use node_readiness::NodeReadiness;
pub use phase::has_ended;
pub use quota::{GpuMemoryQuota, GpuMemoryQuotaSpec, GpuMemoryQuotaStatus, GpuSelector, PerPod};
pub use rules::Rules;
