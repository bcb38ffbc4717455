//! The changes of which the scheduler is told.

use std::time::Instant;

use super::{
    labels::Labels,
    node::{CardReport, NodeSpec},
    object::{ObjectKey, PodUid},
    pod::{BoundPod, PendingPod},
    specs::{PdbSpec, QuotaSpec},
};

/// One change in the cluster. An object may be repeated unchanged, and a deletion may follow the
/// arrival of a namesake.
#[derive(Clone, Debug)]
pub enum Event {
    /// A pod waits for a node.
    PodPending(PendingPod),
    /// A pod has a node.
    PodBound(BoundPod),
    /// A pod has finished, or is being deleted before it got a node.
    PodEnded(PodUid),
    /// A pod's object has gone.
    PodDeleted(PodUid),
    /// Every pod that existed at this instant has been sent.
    PodsListed(Instant),
    /// A `Node` as it now is.
    NodeApplied(ObjectKey, NodeSpec),
    /// A `Node` has gone.
    NodeDeleted(ObjectKey),
    /// A `GpuNode` as it now is. It has no report if its status cannot be read.
    GpuNodeApplied(ObjectKey, Option<CardReport>),
    /// A `GpuNode` has gone.
    GpuNodeDeleted(ObjectKey),
    /// A namespace, with its labels as they now are.
    NamespaceApplied(ObjectKey, Labels),
    /// A namespace has gone.
    NamespaceDeleted(ObjectKey),
    /// A quota as it now is. The key of the default quota is not used.
    QuotaApplied(ObjectKey, QuotaSpec),
    /// A quota has gone.
    QuotaDeleted(ObjectKey),
    /// A disruption budget as it now is.
    PdbApplied(PdbSpec),
    /// A disruption budget has gone, or protects no pod.
    PdbDeleted(ObjectKey),
}
