//! The `GpuNode` resource and its status.

#![allow(clippy::duplicated_attributes, reason = "columns repeat their types")]

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    cards::{AwayCard, Card, WithheldCard},
    pods::{PodUse, PodWithoutShare, StuckResize},
};
use crate::reasons::ReadyReason;

/// Always empty, because a GpuNode only reports. To change which cards are shared, use the chart's
/// values or the node's annotations.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "tranche.dev",
    version = "v1alpha1",
    kind = "GpuNode",
    status = "GpuNodeStatus",
    category = "tranche",
    doc = "Reports the GPUs (cards) of the node with the same name, and the pods that use them. Tranche's agent on that node creates and updates it.",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].reason"
    ),
    printcolumn(
        name = "Exclusive",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Exclusive\")].status"
    ),
    printcolumn(name = "Cards", type_ = "string", json_path = ".status.summary"),
    printcolumn(name = "Driver", type_ = "string", json_path = ".status.driverVersion"),
    printcolumn(
        name = "Injection",
        type_ = "string",
        json_path = ".status.injection",
        priority = 1
    ),
    printcolumn(
        name = "Age",
        type_ = "date",
        json_path = ".metadata.creationTimestamp"
    )
)]
pub struct GpuNodeSpec {}

/// What the node's agent last reported.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuNodeStatus {
    /// The version of the NVIDIA driver. Absent while the agent has no driver open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<String>,
    /// How a container is given its cards and the driver's files: `mounts`, `toolkit` or `cdi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub injection: Option<String>,
    /// Whether the agent can run elastic pods, which are those with `tranche.dev/gpu-memory-limit`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub elastic_memory: bool,
    /// Whether the node can divide its cards' time, for the pods with a `tranche.dev/compute-` annotation.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub compute: bool,
    /// Why it cannot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute_problem: Option<String>,
    /// The cards that pods can share. If there are none, the `Ready` condition says why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<Card>,
    /// The node's other cards, each with the reason why it is not shared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<WithheldCard>,
    /// The cards that were shared within the last 24 hours, and have since failed or gone into
    /// maintenance. Quotas that are fractions still count them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub away: Vec<AwayCard>,
    /// The pods with a share, and the GPU memory that each one uses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<PodUse>,
    /// The pods that have no share, but hold memory on a shared card. Normally there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods_without_share: Vec<PodWithoutShare>,
    /// The resizes that the operator has granted but the agent could not apply. The agent keeps
    /// trying. Normally there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stuck_resizes: Vec<StuckResize>,
    /// The capacities of the shared cards in one line, for the Cards column of `kubectl get`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    /// `Ready` says whether pods can be placed on the node, and if not, why. `Exclusive` is false
    /// while another device plugin offers a card that was meant to be shared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

impl GpuNode {
    /// The type of the condition that says whether pods can be placed on the node.
    pub const READY: &str = "Ready";
    /// The type of the condition that is false while another device plugin offers a shared card.
    pub const EXCLUSIVE: &str = "Exclusive";

    /// The cards that are shared.
    pub fn cards(&self) -> &[Card] {
        self.status.as_ref().map_or(&[], |status| &status.cards)
    }

    /// The `Ready` condition.
    pub fn readiness(&self) -> Option<&Condition> {
        let mut conditions = self.status.as_ref()?.conditions.iter();
        conditions.find(|condition| condition.type_ == Self::READY)
    }

    /// The reason of the `Ready` condition, unless it is one that only a later release knows.
    pub fn ready_reason(&self) -> Option<ReadyReason> {
        ReadyReason::parse(&self.readiness()?.reason)
    }

    /// Whether pods can be placed on the node.
    pub fn is_ready(&self) -> bool {
        self.readiness()
            .is_some_and(|condition| condition.status == "True")
    }
}
