#![allow(clippy::duplicated_attributes, reason = "columns repeat their types")]

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tranche_core::{Share, share::BadShare};

/// What the pods of the namespace may book.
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
    doc = "Bounds the GPU memory that the pods of a namespace book together. Every quota of the namespace applies.",
    printcolumn(name = "Limit", type_ = "string", json_path = ".status.limit"),
    printcolumn(name = "Booked", type_ = "string", json_path = ".status.booked"),
    printcolumn(name = "Waiting", type_ = "integer", json_path = ".status.waitingPods"),
    printcolumn(
        name = "State",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"WithinLimit\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct GpuMemoryQuotaSpec {
    /// An amount such as `120Gi`, or a fraction of all the cluster's cards such as `50%`. A pod
    /// that would pass it waits. Lowering it evicts nobody. `0` keeps every pod waiting.
    pub limit: Bound,
}

/// Where the namespace stands.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuMemoryQuotaStatus {
    /// The limit as an amount.
    pub limit: String,
    /// The sum of the shares of the namespace's placed pods.
    pub booked: String,
    /// How many of the namespace's pods wait to be placed, for any reason.
    pub waiting_pods: i32,
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// `WithinLimit` is false when more is booked than the limit, or the limit cannot be read.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// An amount or a fraction, kept as it was written.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Bound(pub Value);

impl Bound {
    /// What it means.
    pub fn parse(&self) -> Result<Share, BadShare> {
        match &self.0 {
            Value::String(text) => Share::parse_bound(text),
            other => Share::parse_bound(&other.to_string()),
        }
    }
}

/// The webhook gives the precise reason for a bad value. The rule here stands in while it is away.
impl JsonSchema for Bound {
    fn schema_name() -> Cow<'static, str> {
        "Bound".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let pattern =
            r"^[\s\pZ]*[+]?(0+|0*[.][0-9]+|1[.]0+|[0-9.]+[\s\pZ]*(%|(?i:[kmgtpe]i?b?|b)))[\s\pZ]*$";
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "x-kubernetes-validations": [{
                "rule": format!("type(self) == int ? self == 0 : self.matches(r'{pattern}')"),
                "message": "write an amount such as 120Gi, or a fraction such as 50%",
            }],
        })
    }
}
