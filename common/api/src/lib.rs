//! Tranche's Kubernetes API: the custom resources, the annotations, and what a pod asks for.
//!
//! - [`names`] has every annotation, label and resource name, and says how to add an annotation.
//! - [`request`] reads the annotations that a user writes on a pod.
//! - [`placement`] is the annotation in which the operator records a pod's cards.
//! - [`crds()`] lists the custom resources, such as [`GpuMemoryQuota`] and [`GpuNode`].
//! - [`reasons`] has the reasons of conditions and events.

#![forbid(unsafe_code)]

// Each group imports only from the groups above it.
mod availability;
mod condition;
mod driver_change;
pub mod names;
mod node_readiness;
mod phase;
mod problems;
pub mod reasons;
mod workload;

pub mod containers;
mod gpu_node;
mod quota;

mod crds;
pub mod delivery;
pub mod host_memory;
pub mod own_scheduler;
mod pod_usage;
pub mod request;

pub mod placement;

pub use availability::{
    AvailableCards, GpuAvailability, GpuAvailabilitySpec, GpuAvailabilityStatus,
};
pub use condition::{condition, pod_condition};
pub use crds::crds;
pub use driver_change::DriverChange;
pub use gpu_node::{
    AwayCard, Card, ElasticUse, GpuNode, GpuNodeSpec, GpuNodeStatus, PodUse, PodWithoutShare,
    PoolUse, RefusedRequest, StuckResize, WithheldCard,
};
pub use node_readiness::NodeReadiness;
pub use phase::has_ended;
pub use pod_usage::ReportedUsage;
pub use quota::{
    AppliedGpuMemoryQuota, AppliedGpuMemoryQuotaSpec, Bound, ClusterGpuMemoryQuota,
    ClusterGpuMemoryQuotaSpec, ComputeRules, GpuMemoryQuota, GpuMemoryQuotaSpec,
    GpuMemoryQuotaStatus, GpuSelector, PerPod, QuotaSource, Rules,
};
pub use workload::WorkloadName;
