//! Tranche's Kubernetes API: the custom resources, the annotations, and what a pod asks for.
//!
//! - [`names`] has every annotation, label and resource name, and says how to add an annotation.
//! - [`request`] reads the annotations that a user writes on a pod.
//! - [`placement`] is the annotation in which the operator records a pod's cards.
//! - [`GpuMemoryQuota`] and [`GpuNode`] are the custom resources.
//! - [`reasons`] has the reasons of conditions and events.

#![forbid(unsafe_code)]

// Each group imports only from the groups above it.
mod condition;
mod driver_change;
pub mod names;
mod node_readiness;
mod phase;
mod problems;
pub mod reasons;

pub mod containers;
mod gpu_node;
mod quota;

pub mod request;

pub mod placement;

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
