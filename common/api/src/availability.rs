//! The `GpuAvailability` resource: how large a share the cards have room for.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tranche_core::Bytes;

/// Always empty, because a GpuAvailability only reports.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "tranche.dev",
    version = "v1alpha1",
    kind = "GpuAvailability",
    plural = "gpuavailabilities",
    status = "GpuAvailabilityStatus",
    doc = "Reports the most GPU memory that is free on one card of each kind. There is one, named cluster, which Tranche's operator updates and every user may read. It names no node, pod or team."
)]
pub struct GpuAvailabilitySpec {}

impl GpuAvailability {
    /// The name of the only one.
    pub const NAME: &str = "cluster";
}

/// What the operator last reported.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct GpuAvailabilityStatus {
    /// The cards that take new pods, in groups that every quota treats alike.
    #[serde(default)]
    pub cards: Vec<AvailableCards>,
}

/// Cards of one model and size.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AvailableCards {
    /// The cards' product name.
    pub model: String,
    /// The memory that pods can book of each card, such as `80Gi`.
    pub capacity: String,
    /// Those labels of the cards' nodes by which some quota selects cards.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_labels: BTreeMap<String, String>,
    /// The most that a new pod could book of one of the cards.
    pub most_free: String,
}

impl AvailableCards {
    /// `capacity` as an amount.
    pub fn capacity(&self) -> Bytes {
        Bytes::parse(&self.capacity).unwrap_or_default()
    }

    /// `mostFree` as an amount.
    pub fn most_free(&self) -> Bytes {
        Bytes::parse(&self.most_free).unwrap_or_default()
    }
}
