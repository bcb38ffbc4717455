//! The pods in a `GpuNode`'s status.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tranche_core::{Bytes, slices::SLICE};

use super::schema::unsigned;

/// The GPU memory that one pod with a share uses.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodUse {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's UID.
    pub uid: String,
    /// The revision of the pod's `tranche.dev/placement` annotation that was in force before these
    /// figures were measured. It starts at 0, and rises as the pod is resized.
    #[schemars(schema_with = "unsigned")]
    pub revision: u32,
    /// One entry for each card of each of the pod's pools. A pool is a memory budget that one or
    /// more of the pod's containers share.
    pub grants: Vec<PoolUse>,
}

/// The memory that one pool uses on one card.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolUse {
    /// The pool's index in the pod's `tranche.dev/placement` annotation, counted from 0.
    #[schemars(schema_with = "unsigned")]
    pub pool: usize,
    /// The card's UUID.
    pub uuid: String,
    /// The limit that is in force.
    #[schemars(schema_with = "unsigned")]
    pub limit_bytes: u64,
    /// The memory in use, rounded up to 64 MiB. It is the larger of the driver's figure and
    /// Tranche's own count.
    #[schemars(schema_with = "unsigned")]
    pub used_bytes: u64,
    /// The most memory that the pool has used at once, measured like `usedBytes`.
    #[serde(default)]
    #[schemars(schema_with = "unsigned")]
    pub peak_bytes: u64,
    /// How many allocations have been refused because they would have exceeded the limit.
    #[serde(default)]
    #[schemars(schema_with = "unsigned")]
    pub refusals: u64,
    /// The most recent allocation that was refused. Absent if none has been.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_refusal: Option<RefusedRequest>,
    /// Present only for an elastic pool, which is one with `tranche.dev/gpu-memory-limit`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub elastic: Option<ElasticUse>,
    /// An estimate of how much of the card's recent time went to the pool, in steps of 5. Absent if
    /// that is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "unsigned")]
    pub gpu_time_percent: Option<u8>,
}

impl PoolUse {
    /// What an elastic pool holds on the card beyond its share.
    pub fn burst(&self) -> Bytes {
        let share = self.elastic.as_ref().map(|elastic| elastic.share_bytes);
        Bytes(self.used_bytes) - Bytes(share.unwrap_or(u64::MAX))
    }

    /// What an elastic pool has moved from the card to host memory.
    pub fn parked(&self) -> Bytes {
        Bytes(self.elastic.as_ref().map_or(0, |pool| pool.parked_bytes))
    }
}

/// The further figures of an elastic pool on one card.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ElasticUse {
    /// The memory that the pool is guaranteed. What it uses beyond this is its burst.
    #[schemars(schema_with = "unsigned")]
    pub share_bytes: u64,
    /// The memory that the agent lets the pool hold at present.
    #[schemars(schema_with = "unsigned")]
    pub grant_bytes: u64,
    /// The memory that has been moved to host memory, rounded up to 64 MiB. It is not part of
    /// `usedBytes`, but counts against the limit.
    #[schemars(schema_with = "unsigned")]
    pub parked_bytes: u64,
    /// `Awake`, `CannotPark`, `Parked`, `Waking` or `NoRoom`. The pod's condition
    /// `tranche.dev/GpuMemoryParked` has the details.
    pub state: String,
}

/// An allocation that would have exceeded a pool's limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RefusedRequest {
    /// The size of the allocation.
    #[schemars(schema_with = "unsigned")]
    pub asked_bytes: u64,
    /// The memory that the pool already held.
    #[schemars(schema_with = "unsigned")]
    pub held_bytes: u64,
}

impl RefusedRequest {
    /// The smallest limit, in whole slices, under which the allocation would have succeeded.
    pub fn needed(&self) -> Bytes {
        let total = Bytes(self.asked_bytes) + Bytes(self.held_bytes);
        Bytes(total.0.div_ceil(SLICE.0).saturating_mul(SLICE.0))
    }
}

/// Completes a sentence that begins "it was refused".
impl fmt::Display for RefusedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let round_up = |bytes: u64| Bytes::mib(bytes.div_ceil(1 << 20));
        write!(
            f,
            "{} more while it held {}, which takes a share of at least {}",
            round_up(self.asked_bytes),
            round_up(self.held_bytes),
            self.needed()
        )
    }
}

/// A pod that has no share, but holds memory on a shared card.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodWithoutShare {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's UID.
    pub uid: String,
    /// The card's UUID.
    pub uuid: String,
    /// The memory that the pod holds on the card, rounded up to 64 MiB.
    #[schemars(schema_with = "unsigned")]
    pub used_bytes: u64,
    /// Whether other pods have booked some of that memory.
    #[serde(default)]
    pub on_booked_memory: bool,
    /// Why the pod is exempt from eviction. Absent if it is not exempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exemption: Option<String>,
}

/// A resize that the node has not been able to apply.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct StuckResize {
    /// The pod's UID.
    pub uid: String,
    /// The revision of the pod's `tranche.dev/placement` annotation that cannot be applied.
    #[schemars(schema_with = "unsigned")]
    pub revision: u32,
    /// What prevents it.
    pub message: String,
}
