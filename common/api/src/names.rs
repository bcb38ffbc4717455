//! The names of annotations and resources. Users write them, so they never change.

/// The pod's pool: its size.
pub const GPU_MEMORY: &str = "tranche.dev/gpu-memory";
/// The containers that share the pod's pool, separated by commas.
pub const CONTAINERS: &str = "tranche.dev/containers";
/// Followed by a container's name: the size of a pool of its own.
pub const CONTAINER_GPU_MEMORY: &str = "gpu-memory.tranche.dev/";
/// Whether the pod's frameworks are put on the shared allocator.
pub const ALLOCATOR: &str = "tranche.dev/allocator";
/// How many distinct cards each pool is on.
pub const GPUS: &str = "tranche.dev/gpus";
/// The acceptable models of card, separated by commas.
pub const GPU_MODEL: &str = "tranche.dev/gpu-model";
/// The acceptable cards, separated by commas.
pub const GPU_UUIDS: &str = "tranche.dev/gpu-uuids";
/// `pack` or `spread`.
pub const POLICY: &str = "tranche.dev/policy";
/// A label key. Pods of a namespace with the same value of it get different cards.
pub const APART: &str = "tranche.dev/apart";
/// The size that stands for a quota's `perPod.default`.
pub const DEFAULT_SIZE: &str = "default";

/// Written by the operator alone, as it binds a pod: see [`crate::placement`].
pub const PLACEMENT: &str = "tranche.dev/placement";
/// Changed by the operator to have the scheduler look at a pod again.
pub const TOUCHED: &str = "tranche.dev/touched";

/// The label that the webhook puts on each pod with a share.
pub const SHARER: &str = "tranche.dev/shares-gpu";
/// The scheduling gate that hides a pod from node autoscalers until its quotas have room.
pub const QUOTA_GATE: &str = "tranche.dev/quota";

/// The node annotation that lists the cards to share there.
pub const NODE_CARDS: &str = "tranche.dev/cards";
/// The node annotation that says what to keep back on its cards.
pub const NODE_RESERVE: &str = "tranche.dev/reserve";
/// The node annotation that has the agent close the node and let go of the driver.
pub const NODE_MAINTENANCE: &str = "tranche.dev/maintenance";
/// The taint on a node where another plugin offers a card that has shares on it.
pub const CONTESTED_TAINT: &str = "tranche.dev/contested";
/// A taint that a new node may start with. It is removed once the node offers its cards.
pub const STARTUP_TAINT: &str = "startup-taint.cluster-autoscaler.kubernetes.io/tranche";

/// The pod condition that says whether its limit is in force, and by what.
pub const LIMITED: &str = "tranche.dev/GpuMemoryLimited";
/// The pod condition that says whether a new size has been granted, and if not, why.
pub const RESIZED: &str = "tranche.dev/GpuMemoryResized";

/// The reasons of events on pods.
pub mod events {
    /// A request was refused for the pod's limit.
    pub const REFUSED: &str = "GpuMemoryRefused";
    /// The pod's card has failed.
    pub const CARD_FAILED: &str = "GpuFailed";
    /// The pod was evicted for staying over its booking.
    pub const OVER_LIMIT: &str = "GpuMemoryOverLimit";
    /// It was evicted for a guarantee.
    pub const RECLAIMED: &str = "GpuMemoryReclaimed";
    /// It was evicted for a higher priority.
    pub const PREEMPTED: &str = "GpuMemoryPreempted";
    /// It was evicted so that its node's driver could be replaced.
    pub const DRIVER_UPGRADE: &str = "GpuDriverUpgrade";
    /// It keeps its node's driver from being replaced.
    pub const DRIVER_UPGRADE_BLOCKED: &str = "GpuDriverUpgradeBlocked";
    /// It was evicted because its card had been failed for a while.
    pub const CARD_EVICTED: &str = "GpuFailedEviction";
    /// It is left on such a card.
    pub const CARD_NOT_EVICTED: &str = "GpuFailedNotEvicted";
    /// The API server refuses the operator's every change to it.
    pub const NOT_WRITABLE: &str = "GpuMemoryPodNotWritable";
    /// It has no share, and holds memory of a card that is shared.
    pub const WITHOUT_SHARE: &str = "GpuMemoryWithoutShare";
    /// It had no share, and was evicted from memory that others had booked.
    pub const TAKEN_WITHOUT_SHARE: &str = "GpuMemoryTakenWithoutShare";
    /// The audit's eviction of it was not accepted, and will be tried again.
    pub const EVICTION_FAILED: &str = "GpuMemoryEvictionFailed";
}

/// The extended resource, in units of 256 MiB.
pub const SLICES: &str = "tranche.dev/slices";
/// The resource by which NVIDIA's device plugin hands out whole cards.
pub const WHOLE_CARDS: &str = "nvidia.com/gpu";
/// The scheduler that places pods with a share.
pub const SCHEDULER: &str = "tranche";
/// The variable by which the NVIDIA container toolkit gives a container its cards.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// The value of [`VISIBLE_DEVICES`] that has the toolkit leave a container alone.
pub const NO_DEVICES: &str = "void";
/// The file through which every process of a container loads the guard.
pub const PRELOAD_FILE: &str = "/etc/ld.so.preload";
/// The same, for the programs that Nix has built.
pub const NIX_PRELOAD_FILE: &str = "/etc/ld-nix.so.preload";
/// Where the webhook moves a container's own mount of [`PRELOAD_FILE`]. The node loads the libraries
/// that it lists along with the guard.
pub const POD_PRELOAD_FILE: &str = "/etc/ld.so.preload.pod";

/// Whether an annotation gives the size of a pool.
pub fn is_size(key: &str) -> bool {
    key == GPU_MEMORY || key.starts_with(CONTAINER_GPU_MEMORY)
}

/// Whether a key is Tranche's, or looks like an attempt at one of its keys.
///
/// The chart's `tranche.isOurKey` says the same in CEL.
pub fn is_ours(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let domain = key.split('/').next().unwrap_or_default();
    domain == "tranche.dev"
        || domain.ends_with(".tranche.dev")
        || key.starts_with("gpu-memory.tranche")
        || (key.starts_with("tranche") && key.contains("gpu-mem"))
}
