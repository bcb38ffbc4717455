#![allow(clippy::duplicated_attributes, reason = "columns repeat their types")]

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tranche_core::{Bytes, slices::SLICE};

/// Empty: a `GpuNode` only reports.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "tranche.dev",
    version = "v1alpha1",
    kind = "GpuNode",
    status = "GpuNodeStatus",
    category = "tranche",
    doc = "The cards of the node with the same name, as its agent finds them.",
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

/// What the node's agent has found.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuNodeStatus {
    /// The version of the NVIDIA driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<String>,
    /// How cards and driver reach a container: `mounts`, `toolkit` or `cdi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub injection: Option<String>,
    /// The cards that are shared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<Card>,
    /// The cards that are not, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<WithheldCard>,
    /// The cards that were shared within the last day, and have failed or are in maintenance. Quotas
    /// still count them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub away: Vec<crate::AwayCard>,
    /// What each pod with a share uses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<PodUse>,
    /// The pods that have no share, and yet hold memory of a card that is shared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods_without_share: Vec<PodWithoutShare>,
    /// The new sizes that have been granted and could not be applied. The agent keeps trying.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stuck_resizes: Vec<StuckResize>,
    /// The cards' capacities, in one line for people to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    /// `Ready` says whether pods can be placed here, and if not, why. `Exclusive` is false while
    /// another device plugin offers a card that was meant to be shared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// One physical card.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    /// As `nvidia-smi -L` shows it.
    pub uuid: String,
    /// The product's name.
    pub model: String,
    /// The whole card.
    #[schemars(schema_with = "byte_count")]
    pub total_bytes: u64,
    /// What pods can book: the whole, less what the driver and the administrator reserve.
    /// Fractions are of this.
    #[schemars(schema_with = "byte_count")]
    pub capacity_bytes: u64,
    /// What the pods that have started have booked.
    #[serde(default)]
    #[schemars(schema_with = "byte_count")]
    pub booked_bytes: u64,
    /// What is in use in all, to the nearest 64 MiB.
    #[serde(default)]
    #[schemars(schema_with = "byte_count")]
    pub used_bytes: u64,
    /// What is in use outside any pod's booking, rounded up to 64 MiB. It is not offered to new pods.
    #[serde(default)]
    #[schemars(schema_with = "byte_count")]
    pub unbooked_use_bytes: u64,
}

/// A card on which no pod is placed.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct WithheldCard {
    /// As `nvidia-smi -L` shows it.
    pub uuid: String,
    /// `NotChosen` by the administrator, `Contested` by another device plugin, in `Mig` mode,
    /// `Unhealthy`, or `Lost`.
    pub reason: String,
    /// The same, for people.
    pub message: String,
}

impl WithheldCard {
    /// The reason of a card that another device plugin offers or has handed out.
    pub const CONTESTED: &str = "Contested";
    /// The reason of a card that is divided by the driver.
    pub const MIG: &str = "Mig";
    /// The reason of a card that has had a fatal error.
    pub const UNHEALTHY: &str = "Unhealthy";
    /// The reason of a card that does not answer.
    pub const LOST: &str = "Lost";

    /// Whether something is wrong with the card itself.
    pub fn has_failed(&self) -> bool {
        [Self::UNHEALTHY, Self::LOST].contains(&self.reason.as_str())
    }
}

/// What one pod uses of the node's cards.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodUse {
    /// The pod's namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// The revision of its placement that was in force before these figures were taken.
    #[schemars(schema_with = "byte_count")]
    pub revision: u32,
    /// One for each card of each of its pools.
    pub grants: Vec<GrantUse>,
}

/// A pod with no share that holds memory of a shared card.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodWithoutShare {
    /// The pod's namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// The card.
    pub uuid: String,
    /// Rounded up to 64 MiB.
    #[schemars(schema_with = "byte_count")]
    pub used_bytes: u64,
    /// Whether other pods have booked some of that memory.
    #[serde(default)]
    pub on_booked_memory: bool,
    /// Why it is never evicted, if it is not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exemption: Option<String>,
}

/// A placement that is not in force.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct StuckResize {
    /// The pod's UID.
    pub uid: String,
    /// The revision of its placement.
    #[schemars(schema_with = "byte_count")]
    pub revision: u32,
    /// What stands in the way.
    pub message: String,
}

/// What one pool uses of one card.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GrantUse {
    /// The pool's number in the pod's placement.
    #[schemars(schema_with = "byte_count")]
    pub pool: usize,
    /// The card.
    pub uuid: String,
    /// The limit in force.
    #[schemars(schema_with = "byte_count")]
    pub limit_bytes: u64,
    /// By the driver or by the pool's ledger, whichever says more, rounded up to 64 MiB.
    #[schemars(schema_with = "byte_count")]
    pub used_bytes: u64,
    /// The most that it has used, in the same way.
    #[serde(default)]
    #[schemars(schema_with = "byte_count")]
    pub peak_bytes: u64,
    /// How many of its requests have been refused for the limit.
    #[serde(default)]
    #[schemars(schema_with = "byte_count")]
    pub refusals: u64,
    /// The last of those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_refusal: Option<RefusedRequest>,
}

/// A request for memory that did not fit a pool's limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RefusedRequest {
    /// Its size.
    #[schemars(schema_with = "byte_count")]
    pub asked_bytes: u64,
    /// What the pool held at the time.
    #[schemars(schema_with = "byte_count")]
    pub held_bytes: u64,
}

impl RefusedRequest {
    /// The least limit under which it would have been granted, in whole slices.
    pub fn needed(&self) -> Bytes {
        let slices = (Bytes(self.asked_bytes) + Bytes(self.held_bytes))
            .0
            .div_ceil(SLICE.0);
        Bytes(slices.saturating_mul(SLICE.0))
    }
}

impl fmt::Display for RefusedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [asked, held] =
            [self.asked_bytes, self.held_bytes].map(|it| Bytes::mib(it.div_ceil(1 << 20)));
        write!(
            f,
            "{asked} more while it held {held}, which takes a share of at least {}",
            self.needed()
        )
    }
}

/// Kubernetes knows no unsigned format.
fn byte_count(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "integer", "format": "int64", "minimum": 0})
}

impl Card {
    /// What pods can book.
    pub fn capacity(&self) -> Bytes {
        Bytes(self.capacity_bytes)
    }
}

impl GpuNode {
    /// The type of the condition that says whether pods can be placed on the node.
    pub const READY: &str = "Ready";
    /// Its reason while the `Node` is not ready. The rest of the status may be old.
    pub const NODE_NOT_READY: &str = "NodeNotReady";
    /// Its reason once the kubelet has lost the agent. The rest of the status is old.
    pub const AGENT_AWAY: &str = "AgentAway";

    /// The cards that are shared.
    pub fn cards(&self) -> &[Card] {
        self.status.as_ref().map_or(&[], |status| &status.cards)
    }

    /// The condition that says whether pods can be placed on the node.
    pub fn readiness(&self) -> Option<&Condition> {
        self.status
            .as_ref()?
            .conditions
            .iter()
            .find(|condition| condition.type_ == Self::READY)
    }

    /// Whether they can.
    pub fn is_ready(&self) -> bool {
        self.readiness()
            .is_some_and(|condition| condition.status == "True")
    }
}
