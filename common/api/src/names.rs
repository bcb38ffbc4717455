//! The names of annotations, labels, taints and resources. Users write them, so they never change.
//!
//! # Adding a pod annotation
//!
//! 1. Name it below, and list it in [`SETTINGS`]. The webhook refuses a `tranche.dev/` key that it
//!    does not know, and suggests the known ones for a typo.
//! 2. Give it a field in `Request` (`request/types.rs`), and parse it in `request/reader.rs`. The
//!    webhook, the operator and the command line all read pods through `Request::read`.
//! 3. Use that field. For the scheduler, copy it into `PodInfo` in `operator/src/index/pods.rs`.
//! 4. Test its spellings and its mistakes in `tests/request.rs`. Check that `request/keys.rs` gives no
//!    advice that it makes untrue. Describe it in `docs/pods.md` and in the changelog.
//!
//! **If it can change on a running pod,** add it to [`is_resizable`] and to the chart's copy of that. The
//! admission policy then lets it change, and the webhook `resizes.tranche.dev` checks the new value.
//!
//! **If the agent needs it,** note that the agent reads a pod's placement, and not its `Request`. Add
//! a field to `PlacedPod` in `node-agent/src/allocations/placed_pod.rs`, which is read again at each
//! change of the pod. What `node-agent/src/edits/injector.rs` puts in a container is fixed for good.
//!
//! After a rollback, the older operator does not know the annotation. It neither places nor resizes
//! a pod that has it.

// The pod annotations that users write.

/// The size of the pod's pool.
pub const GPU_MEMORY: &str = "tranche.dev/gpu-memory";
/// The containers that share the pod's pool, separated by commas.
pub const CONTAINERS: &str = "tranche.dev/containers";
/// Followed by a container's name: the size of a pool for that container alone.
pub const CONTAINER_GPU_MEMORY: &str = "gpu-memory.tranche.dev/";
/// The most that the pod's pool may hold. It makes the pool elastic.
pub const GPU_MEMORY_LIMIT: &str = "tranche.dev/gpu-memory-limit";
/// Followed by a container's name: the same for that container's own pool.
pub const CONTAINER_GPU_MEMORY_LIMIT: &str = "gpu-memory-limit.tranche.dev/";
/// How long the pod's elastic pool stays on its cards while idle.
pub const PARK_AFTER: &str = "tranche.dev/park-after";
/// Followed by a container's name: the same for that container's own pool.
pub const CONTAINER_PARK_AFTER: &str = "park-after.tranche.dev/";
/// Whether the pod's frameworks use the shared allocator: `shared` or `native`.
pub const ALLOCATOR: &str = "tranche.dev/allocator";
/// How many distinct cards each pool is on.
pub const GPUS: &str = "tranche.dev/gpus";
/// The acceptable models of card, separated by commas.
pub const GPU_MODEL: &str = "tranche.dev/gpu-model";
/// The UUIDs of the acceptable cards, separated by commas.
pub const GPU_UUIDS: &str = "tranche.dev/gpu-uuids";
/// How to choose among the cards that fit: `pack` or `spread`.
pub const POLICY: &str = "tranche.dev/policy";
/// A label key. Pods of a namespace that have the same value for it get different cards.
pub const APART: &str = "tranche.dev/apart";
/// The pod's part of a busy card's time, against the weights of the other pods.
pub const COMPUTE_WEIGHT: &str = "tranche.dev/compute-weight";
/// The most of a card's time that the pod gets.
pub const COMPUTE_LIMIT: &str = "tranche.dev/compute-limit";
/// With `latency`, the pod's work waits as little as possible for that of other pods.
pub const COMPUTE_CLASS: &str = "tranche.dev/compute-class";

/// The optional annotations. Each is refused on a pod that has no share.
pub const SETTINGS: &[&str] = &[
    ALLOCATOR,
    GPUS,
    GPU_MODEL,
    GPU_UUIDS,
    POLICY,
    APART,
    COMPUTE_WEIGHT,
    COMPUTE_LIMIT,
    COMPUTE_CLASS,
];

/// The size that stands for a quota's `perPod.default`.
pub const DEFAULT_SIZE: &str = "default";

// What Tranche writes on pods.

/// The annotation that the operator writes as it binds a pod. See [`crate::placement`].
pub const PLACEMENT: &str = "tranche.dev/placement";
/// The annotation that the operator changes in order to bump a pod's `resourceVersion`, for
/// example so that the scheduler tries the pod again.
pub const TOUCHED: &str = "tranche.dev/touched";
/// The label that the webhook puts on each pod with a share.
pub const SHARER: &str = "tranche.dev/shares-gpu";
/// The label that it also puts on each elastic pod, so that they can be listed.
pub const ELASTIC: &str = "tranche.dev/elastic";
/// The label on a pod that keeps its own scheduler. See [`crate::own_scheduler`].
pub const OWN_SCHEDULER: &str = "tranche.dev/own-scheduler";
/// The scheduling gate that hides a pod from node autoscalers until its quotas have room.
pub const QUOTA_GATE: &str = "tranche.dev/quota";
/// The pod condition that says whether the pod's limit is in force, and what enforces it.
pub const LIMITED: &str = "tranche.dev/GpuMemoryLimited";
/// The pod condition that says whether a new size is in force, and if not, why.
pub const RESIZED: &str = "tranche.dev/GpuMemoryResized";
/// The pod condition that has the pod's use, its peak and its refusals.
pub const USAGE: &str = "tranche.dev/GpuMemoryUsage";
/// The pod condition that says whether an elastic pod's GPU state is in host memory, and why.
pub const PARKED: &str = "tranche.dev/GpuMemoryParked";
/// The pod condition that says whether there is room on the node that a pod's own scheduler has chosen.
pub const RESERVED: &str = "tranche.dev/GpuMemoryReserved";

// Nodes.

/// Followed by a pod's [`OWN_SCHEDULER`] label: the node label that keeps that pod away.
pub const NO_ROOM_FOR: &str = "no-room.tranche.dev/";
/// The node annotation that says that the operator has told autoscalers not to remove the node.
pub const SCALE_DOWN_BLOCKED: &str = "tranche.dev/scale-down-blocked";
/// The labels by which Cluster Autoscaler knows a node with GPUs on GKE, EKS and AKS.
pub const CLOUD_GPU_LABELS: [&str; 3] = [
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "kubernetes.azure.com/accelerator",
];
/// A resource that Cluster Autoscaler counts as a GPU, and that no plugin on Linux hands out.
pub const AUTOSCALER_GPU: &str = "microsoft.com/directx";
/// The node annotation that lists the cards to share.
pub const NODE_CARDS: &str = "tranche.dev/cards";
/// The node annotation that says how much of each card to keep back from pods.
pub const NODE_RESERVE: &str = "tranche.dev/reserve";
/// The node annotation that makes the agent stop taking pods and release the driver.
pub const NODE_MAINTENANCE: &str = "tranche.dev/maintenance";
/// The taint on a node where another device plugin offers a card that has shares on it.
pub const CONTESTED_TAINT: &str = "tranche.dev/contested";
/// A taint that a new node may start with. It is removed once the node offers its cards.
pub const STARTUP_TAINT: &str = "startup-taint.cluster-autoscaler.kubernetes.io/tranche";

// Resources and scheduling.

/// The extended resource, in units of 256 MiB.
pub const SLICES: &str = "tranche.dev/slices";
/// The same for a container that gets its share through a claim. No device plugin offers it, so the
/// kubelet ignores it. It is there for whatever counts requests.
pub const CLAIMED_SLICES: &str = "tranche.dev/claimed-slices";
/// Both of those.
pub const SLICE_RESOURCES: [&str; 2] = [SLICES, CLAIMED_SLICES];
/// The agent's name as a driver for Dynamic Resource Allocation (DRA).
pub const DRA_DRIVER: &str = "tranche.dev";
/// The name of the `DeviceClass`, and of the `ResourceClaimTemplate` in each namespace.
pub const CLAIM_TEMPLATE: &str = "tranche";
/// The resource by which NVIDIA's device plugin hands out whole cards.
pub const WHOLE_CARDS: &str = "nvidia.com/gpu";
/// The scheduler that places pods with a share.
pub const SCHEDULER: &str = "tranche";

// Inside a container.

/// The variable by which the NVIDIA container toolkit gives a container its cards.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// The value of [`VISIBLE_DEVICES`] that makes the toolkit leave a container alone.
pub const NO_DEVICES: &str = "void";
/// The directory under which the agent mounts the guard and the pool's files.
///
/// `tranche_ledger::POD_ROOT` is the same path for the libraries, which cannot depend on this
/// crate. A test in the node agent checks that the two agree.
pub const POD_ROOT: &str = "/.tranche";
/// The file through which every process of a container loads the guard.
pub const PRELOAD_FILE: &str = "/etc/ld.so.preload";
/// The same file for programs that Nix has built.
pub const NIX_PRELOAD_FILE: &str = "/etc/ld-nix.so.preload";
/// Where the webhook moves a container's own mount of [`PRELOAD_FILE`]. The agent has the libraries
/// that it lists loaded along with the guard.
pub const POD_PRELOAD_FILE: &str = "/etc/ld.so.preload.pod";

/// The annotations that describe one pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolKeys {
    /// That of its share.
    pub share: String,
    /// That of its limit.
    pub limit: String,
    /// That of how long it stays on its cards while idle.
    pub park_after: String,
}

impl PoolKeys {
    /// Those of a container's own pool, or with `None`, of the pod's pool.
    pub fn new(container: Option<&str>) -> Self {
        let key = |of_pod: &str, prefix: &str| {
            container.map_or_else(|| of_pod.into(), |name| format!("{prefix}{name}"))
        };
        Self {
            share: key(GPU_MEMORY, CONTAINER_GPU_MEMORY),
            limit: key(GPU_MEMORY_LIMIT, CONTAINER_GPU_MEMORY_LIMIT),
            park_after: key(PARK_AFTER, CONTAINER_PARK_AFTER),
        }
    }

    /// Those of the pool that an annotation describes, if it describes one.
    pub fn of(key: &str) -> Option<Self> {
        if [GPU_MEMORY, GPU_MEMORY_LIMIT, PARK_AFTER].contains(&key) {
            return Some(Self::new(None));
        }
        Some(Self::new(Some(container_in(key)?)))
    }
}

/// The container whose own pool an annotation describes.
pub fn container_in(key: &str) -> Option<&str> {
    [
        CONTAINER_GPU_MEMORY,
        CONTAINER_GPU_MEMORY_LIMIT,
        CONTAINER_PARK_AFTER,
    ]
    .into_iter()
    .find_map(|prefix| key.strip_prefix(prefix))
}

/// Whether an annotation can change on a running pod. The chart's `tranche.cel.isResizableKey` says
/// the same in CEL.
pub fn is_resizable(key: &str) -> bool {
    is_size(key) || is_limit(key) || [COMPUTE_WEIGHT, COMPUTE_LIMIT].contains(&key)
}

/// Whether an annotation gives the limit of an elastic pool.
pub fn is_limit(key: &str) -> bool {
    key == GPU_MEMORY_LIMIT || key.starts_with(CONTAINER_GPU_MEMORY_LIMIT)
}

/// Whether an annotation gives the share of a pool.
pub fn is_size(key: &str) -> bool {
    key == GPU_MEMORY || key.starts_with(CONTAINER_GPU_MEMORY)
}

/// Whether a key is Tranche's, or looks like an attempt at one of its keys.
///
/// The chart's `tranche.cel.isOurKey` says the same in CEL.
pub fn is_ours(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let domain = key.split('/').next().unwrap_or_default();
    domain == "tranche.dev"
        || domain.ends_with(".tranche.dev")
        || key.starts_with("gpu-memory.tranche")
        || (key.starts_with("tranche") && key.contains("gpu-mem"))
}
