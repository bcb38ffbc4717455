//! `GpuNode`: what a node's agent reports about its cards and the pods on them.
//!
//! The doc comments on the resource's fields become the CRD's descriptions, which users read with
//! `kubectl explain`. Run `make crds` after changing them.

// Each group imports only from the groups above it.
mod schema;

mod cards;
mod pods;

mod resource;

mod away;

pub use cards::{AwayCard, Card, WithheldCard};
pub use pods::{ElasticUse, PodUse, PodWithoutShare, PoolUse, RefusedRequest, StuckResize};
pub use resource::{GpuNode, GpuNodeSpec, GpuNodeStatus};
