//! A node, as the kubelet and the agent each describe it.

use tranche_core::Bytes;

use super::{labels::Labels, object::PodUid};

/// What a `Node` says.
#[derive(Clone, Debug, Default)]
pub struct NodeSpec {
    /// Its labels.
    pub labels: Labels,
    /// The slices that the kubelet advertises. None while it has no word from the device plugin.
    pub slices: u64,
    /// The slices that the operator advertises for pods with claims, if it does.
    pub claimed_slices: Option<u64>,
    /// The host memory that pods can request.
    pub host_memory: Bytes,
    /// Those of Tranche's taints that it has.
    pub taints: Vec<Taint>,
    /// Whether it has been cordoned.
    pub is_cordoned: bool,
    /// Whether it has been cordoned for its driver to be replaced.
    pub awaits_driver_upgrade: bool,
    /// What the operator has last told autoscalers of it.
    pub scale_down: ScaleDown,
    /// Whether it has its cloud's GPU label, but no resource that Cluster Autoscaler counts as a GPU.
    pub autoscaler_awaits_gpu: bool,
}

/// Whether an autoscaler may remove a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ScaleDown {
    /// Tranche has no objection.
    #[default]
    Allowed,
    /// Some of its pods would fit on no other node's cards.
    Blocked,
}

/// A taint that the operator looks after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taint {
    /// Another device plugin offers a card on which pods have shares.
    Contested,
    /// The node is new, and its agent has yet to report.
    Startup,
}

/// What a `GpuNode` says.
#[derive(Clone, Debug, Default)]
pub struct CardReport {
    /// Whether the agent takes new pods.
    pub is_ready: bool,
    /// Whether it takes elastic ones.
    pub serves_elastic_pods: bool,
    /// Whether it takes those that ask for a part of their cards' time.
    pub divides_compute: bool,
    /// The cards that are shared.
    pub cards: Vec<Card>,
    /// Cards that are expected back. Nothing is placed on them, but quotas count them.
    pub away: Vec<Card>,
    /// The UUIDs of the cards that another device plugin offers too.
    pub contested: Vec<String>,
    /// The UUIDs of the cards that are unhealthy or lost.
    pub failed: Vec<String>,
    /// What each pod uses.
    pub pods: Vec<PodUsage>,
    /// The resizes that the agent could not apply.
    pub stuck_resizes: Vec<StuckResize>,
}

/// One physical card.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    /// As the driver gives it.
    pub uuid: String,
    /// The product's name.
    pub model: String,
    /// What pods can book.
    pub capacity: Bytes,
    /// What is in use outside any pod's booking. It is not offered to new pods.
    pub unbooked_use: Bytes,
}

/// What one pod uses of a node's cards.
#[derive(Clone, Debug, Default)]
pub struct PodUsage {
    /// The pod.
    pub uid: PodUid,
    /// The revision of its assignment that was in force before these figures were taken.
    pub revision: u32,
    /// One for each card of each of its pools.
    pub cards: Vec<CardUsage>,
}

/// What one pool uses of one card.
#[derive(Clone, Debug)]
pub struct CardUsage {
    /// The pool's index in the pod's assignment.
    pub pool: usize,
    /// The card.
    pub uuid: String,
    /// The limit in force.
    pub limit: Bytes,
    /// What the pool holds.
    pub used: Bytes,
}

/// An assignment that is not in force.
#[derive(Clone, Debug)]
pub struct StuckResize {
    /// The pod.
    pub uid: PodUid,
    /// The assignment's revision.
    pub revision: u32,
    /// What stands in the way.
    pub message: String,
}
