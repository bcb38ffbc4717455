//! The `GpuMemoryQuota` resource and its status.

#![allow(clippy::duplicated_attributes, reason = "columns repeat their types")]

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::bound::{Bound, at_most_rule, not_zero_rule};

/// How much GPU memory the selected pods may book, and how much they are guaranteed. Set at least
/// one of `limit`, `guaranteed`, `elasticLimit`, `perPod`, `compute` and `weight`.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "tranche.dev",
    version = "v1alpha1",
    kind = "GpuMemoryQuota",
    plural = "gpumemoryquotas",
    shortname = "gmq",
    category = "tranche",
    namespaced,
    status = "GpuMemoryQuotaStatus",
    doc = "Limits the total GPU memory that the pods of a namespace may book, and can guarantee them a minimum. A pod books the size that it asks for, whether or not it uses it. Every quota that matches a pod applies, including each ClusterGpuMemoryQuota that selects its namespace.",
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
    at_most_rule("guaranteed", "limit"),
    json!({
        "rule": "has(self.limit) || has(self.guaranteed) || has(self.elasticLimit) || has(self.perPod) || has(self.compute) || has(self.weight)",
        "message": "set at least one of limit, guaranteed, elasticLimit, perPod, compute and weight",
    }),
    json!({
        "rule": "!has(self.overrideDisruptionBudgetsAfter) || has(self.guaranteed)",
        "message": "overrideDisruptionBudgetsAfter applies only to a guarantee; set guaranteed too",
    }),
]))]
pub struct GpuMemoryQuotaSpec {
    /// The most GPU memory that the selected pods may book together. Write an amount such as
    /// `120Gi`, or a fraction of the selected cards' total capacity, from `0%` to `100%`. A pod that
    /// would exceed the limit stays Pending, so `0` keeps every new pod waiting. Lowering the limit
    /// evicts no pod. If this is not set, there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Bound>,
    /// The GPU memory that the selected pods can always get. Write it like `limit`, which it must
    /// not exceed. Other pods may borrow the part that is not booked, and are evicted when it is
    /// needed. Whatever the selected pods book beyond the guarantee is borrowed in the same way. If
    /// this is not set, nothing is guaranteed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guaranteed: Option<Bound>,
    /// The most that the limits of the selected elastic pods may add up to. Those are the pods with
    /// the annotation `tranche.dev/gpu-memory-limit`. Write it like `limit`; `0` allows no elastic pod.
    /// If this is not set, `limit` and `perPod.max` also cap the limit of each elastic pod. If it is,
    /// they count only what pods book.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elastic_limit: Option<Bound>,
    /// The default size and the largest size of a single pod. A fraction here is of the card that
    /// the pod is placed on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_pod: Option<PerPod>,
    /// What the selected pods may ask of their cards' time. If this is not set, they may have any weight,
    /// but not the latency class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute: Option<ComputeRules>,
    /// When several teams wait for memory beyond their guarantees, it goes to them in proportion to
    /// their weights. Write a whole number from 1 to 1000. The default is 1. It has an effect only
    /// on a quota with no `podSelector` and no `gpuSelector`, and not on the quota of a namespace
    /// that is in a team.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1000))]
    pub weight: Option<i32>,
    /// How long a pod within the guarantee waits for the PodDisruptionBudgets of pods that have
    /// borrowed its memory, such as `10m` or `1h30m`. After that, those pods are deleted all the
    /// same, with their grace periods. If this is not set, budgets are never overridden.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(max = 64),
        pattern(r"^ *([0-9]{1,6} ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?) *)+$")
    )]
    pub override_disruption_budgets_after: Option<String>,
    /// The pods of the namespace that the quota applies to. If this is empty or not set, it applies
    /// to all of them. Users choose their pods' labels, so they can avoid a quota that has a
    /// selector. To limit a whole namespace, also give it a quota without one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "label_selector")]
    pub pod_selector: Option<LabelSelector>,
    /// The cards (GPUs) that the quota applies to. If this is empty or not set, it applies to all
    /// of them. Memory on other cards is neither counted nor limited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_selector: Option<GpuSelector>,
}

impl GpuMemoryQuota {
    /// The type of the condition that is false when more is booked than the limit allows.
    pub const WITHIN_LIMIT: &str = "WithinLimit";
    /// The type of the condition that is false when the cards cannot cover all guarantees.
    pub const GUARANTEE_BACKED: &str = "GuaranteeBacked";
}

/// The default size and the largest size of a single pod.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [at_most_rule("default", "max"), not_zero_rule("default")]))]
pub struct PerPod {
    /// The size of a pod that has the annotation `tranche.dev/gpu-memory: default`. It must be more
    /// than zero, and at most `max`. If no quota that matches such a pod sets this, the pod is
    /// refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<Bound>,
    /// The most that one pod may book. An amount limits the pod's total over all of its cards. A
    /// fraction limits its part of each card. If this is not set, there is no maximum.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<Bound>,
}

/// What a pod may ask of its cards' time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ComputeRules {
    /// The highest `tranche.dev/compute-weight`, from 10 to 100. A pod that names no weight has 10.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 10, max = 100))]
    pub max_weight: Option<i32>,
    /// Whether a pod may have `tranche.dev/compute-class: latency`, which slows the other pods on its
    /// card. Every quota that matches the pod must allow it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_latency: Option<bool>,
}

/// Selects some of the cluster's cards.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuSelector {
    /// Labels that the card's node must all have, at most 64. If this is empty, every node matches.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64))]
    pub node_labels: BTreeMap<String, String>,
    /// The models of card that match, at most 64, such as `H100` or `A100 80GB`. Whole words are
    /// compared and case is ignored, so `A10` does not match an A100. If this is empty, every model
    /// matches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 64),
        inner(length(max = 64), pattern(r"^[^,;|!]*[0-9A-Za-z][^,;|!]*$"))
    )]
    pub models: Vec<String>,
}

/// What the selected pods have booked and use at present.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuMemoryQuotaStatus {
    /// The limit, converted to an amount. Absent if the quota has no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<String>,
    /// The guarantee, converted to an amount. It is `0` if the quota has no guarantee.
    pub guaranteed: String,
    /// The total size of the selected pods that have been placed on a card.
    pub booked: String,
    /// The memory that those pods actually use, as their nodes last reported it. Absent
    /// from an AppliedGpuMemoryQuota.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub used: String,
    /// The part of `booked` that is beyond the guarantee. Pods may be evicted to reclaim it.
    pub borrowed: String,
    /// `elasticLimit`, converted to an amount. Absent if the quota has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elastic_limit: Option<String>,
    /// What the limits of the selected elastic pods add up to. Absent if there are none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub elastic_total: Option<String>,
    /// How many of the selected pods are waiting to be placed, for any reason.
    pub waiting_pods: i32,
    /// How many namespaces a ClusterGpuMemoryQuota selects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespaces: Option<i32>,
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// `WithinLimit` is false when more is booked than the limit, or when the spec is invalid.
    /// `GuaranteeBacked` is false when the guarantees of all quotas add up to more memory than
    /// the cards have, or those of a team's namespaces to more than the team's, so that some of
    /// them cannot be kept.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// The schema of a label selector, with the checks that Kubernetes makes only on built-in kinds.
pub(super) fn label_selector(_: &mut SchemaGenerator) -> Schema {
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
            "message": "In and NotIn need values, and Exists and DoesNotExist must have none",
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
