//! The `ClusterGpuMemoryQuota` resource.

#![allow(clippy::duplicated_attributes, reason = "columns repeat their types")]

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::resource::{GpuMemoryQuotaSpec, GpuMemoryQuotaStatus, label_selector};

/// How much GPU memory the pods of the selected namespaces may book together, and how much they are
/// guaranteed. Set `namespaceSelector`, and at least one of `limit`, `guaranteed`,
/// `elasticLimit`, `perPod`, `compute` and `weight`.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "tranche.dev",
    version = "v1alpha1",
    kind = "ClusterGpuMemoryQuota",
    plural = "clustergpumemoryquotas",
    shortname = "cgmq",
    category = "tranche",
    status = "GpuMemoryQuotaStatus",
    doc = "Is a GpuMemoryQuota for several namespaces together. One with no podSelector and no gpuSelector makes a team of its namespaces. Their users can read it as an AppliedGpuMemoryQuota.",
    printcolumn(
        name = "Namespaces",
        type_ = "integer",
        json_path = ".status.namespaces"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterGpuMemoryQuotaSpec {
    /// The namespaces that the quota applies to, by their labels. Write `{}` for all of them.
    #[schemars(required, schema_with = "label_selector")]
    pub namespace_selector: LabelSelector,
    /// The fields of a `GpuMemoryQuota`.
    #[serde(flatten)]
    pub quota: GpuMemoryQuotaSpec,
}
