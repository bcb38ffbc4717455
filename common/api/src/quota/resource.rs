#![allow(clippy::duplicated_attributes, reason = "columns repeat their types")]

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::bound::{Bound, rule_of_order, rule_of_something};

/// What some pods of the namespace may book, and what they can count on.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "tranche.dev",
    version = "v1alpha1",
    kind = "GpuMemoryQuota",
    plural = "gpumemoryquotas",
    shortname = "gmq",
    category = "tranche",
    namespaced,
    status = "GpuMemoryQuotaStatus",
    doc = "Bounds the GPU memory that the pods of a namespace book together, and guarantees them some. Every quota that matches a pod applies.",
    printcolumn(name = "Limit", type_ = "string", json_path = ".status.limit"),
    printcolumn(
        name = "Guaranteed",
        type_ = "string",
        json_path = ".status.guaranteed"
    ),
    printcolumn(name = "Booked", type_ = "string", json_path = ".status.booked"),
    printcolumn(name = "Used", type_ = "string", json_path = ".status.used"),
    printcolumn(name = "Borrowed", type_ = "string", json_path = ".status.borrowed"),
    printcolumn(name = "Waiting", type_ = "integer", json_path = ".status.waitingPods"),
    printcolumn(
        name = "State",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"WithinLimit\")].reason"
    ),
    printcolumn(
        name = "Backed",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"GuaranteeBacked\")].status",
        priority = 1
    ),
    printcolumn(
        name = "Age",
        type_ = "date",
        json_path = ".metadata.creationTimestamp"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    rule_of_order("guaranteed", "limit"),
    json!({
        "rule": "has(self.limit) || has(self.guaranteed) || has(self.perPod)",
        "message": "set at least one of limit, guaranteed and perPod",
    }),
]))]
pub struct GpuMemoryQuotaSpec {
    /// An amount such as `120Gi`, or a fraction of the selected cards such as `50%`. A pod that would
    /// pass it waits. Lowering it evicts nobody. `0` keeps every pod waiting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Bound>,
    /// An amount or a fraction that the pods can count on. What they leave idle is lent to others,
    /// who are evicted when it is needed. What they book beyond it is borrowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guaranteed: Option<Bound>,
    /// The size of each pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_pod: Option<PerPod>,
    /// The pods that count; by default all. Users choose their pods' labels, so this divides a
    /// namespace and does not confine it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "label_selector")]
    pub pod_selector: Option<LabelSelector>,
    /// The cards that count; by default all. The quota has no say on other cards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_selector: Option<GpuSelector>,
}

/// The size of each pod. A fraction here is of the card that the pod lands on.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [rule_of_order("default", "max"), rule_of_something("default")]))]
pub struct PerPod {
    /// The share of a pod that writes `tranche.dev/gpu-memory: default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<Bound>,
    /// An amount bounds what a pod books in all. A fraction bounds what it books of each card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<Bound>,
}

/// Some of the cluster's cards.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuSelector {
    /// The card's node must have all of these labels.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64))]
    pub node_labels: BTreeMap<String, String>,
    /// The card must be one of these, such as `H100` or `A100 80GB`. Whole words match, in any case.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 64),
        inner(length(max = 64), pattern(r"^[^,;|!]*[0-9A-Za-z][^,;|!]*$"))
    )]
    pub models: Vec<String>,
}

/// Where the quota's pods stand.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuMemoryQuotaStatus {
    /// The limit as an amount, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<String>,
    /// The guarantee as an amount.
    pub guaranteed: String,
    /// The sum of the shares of the placed pods.
    pub booked: String,
    /// What they really use, as their nodes last reported it.
    pub used: String,
    /// What is booked beyond the guarantee.
    pub borrowed: String,
    /// How many pods wait to be placed, for any reason.
    pub waiting_pods: i32,
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// `WithinLimit` is false when more is booked than the limit, or the spec cannot be read.
    /// `GuaranteeBacked` is false when the guarantees on the cards sum to more than the cards.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// The usual selector, with the checks that Kubernetes makes only of its own kinds.
fn label_selector(_: &mut SchemaGenerator) -> Schema {
    let text = json!({"type": "string", "maxLength": 317});
    let expression = json!({
        "type": "object",
        "required": ["key", "operator"],
        "properties": {
            "key": text,
            "operator": {"type": "string", "enum": ["In", "NotIn", "Exists", "DoesNotExist"]},
            "values": {"type": "array", "maxItems": 64, "items": text},
        },
        "x-kubernetes-validations": [{
            "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            "message": "In and NotIn need values, and the other operators take none",
        }],
    });
    json_schema!({
        "type": "object",
        "properties": {
            "matchLabels": {"type": "object", "maxProperties": 64, "additionalProperties": text},
            "matchExpressions": {"type": "array", "maxItems": 64, "items": expression},
        },
    })
}
