//! `GpuNode`: what a node's agent reports about its cards and the pods on them.

mod away;
mod resource;

pub use away::AwayCard;
pub use resource::{
    Card, GpuNode, GpuNodeSpec, GpuNodeStatus, GrantUse, PodUse, PodWithoutShare, RefusedRequest,
    StuckResize, WithheldCard,
};
