//! The `AppliedGpuMemoryQuota` resource.
//!
//! A role in a namespace cannot let its users read a cluster-wide object, and a cluster-wide role
//! would show them every team's. So the operator copies each quota into the namespaces that it covers.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::resource::{GpuMemoryQuotaSpec, GpuMemoryQuotaStatus};

/// Where the quota is defined, and a copy of its fields, which are those of a GpuMemoryQuota.
#[derive(CustomResource, Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "tranche.dev",
    version = "v1alpha1",
    kind = "AppliedGpuMemoryQuota",
    plural = "appliedgpumemoryquotas",
    shortname = "agmq",
    category = "tranche",
    namespaced,
    status = "GpuMemoryQuotaStatus",
    doc = "Shows a quota that applies to this namespace but is defined outside it. Tranche's operator keeps it up to date, and changing it has no effect.",
    printcolumn(name = "Source", type_ = "string", json_path = ".spec.source")
)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct AppliedGpuMemoryQuotaSpec {
    /// `Cluster` for the ClusterGpuMemoryQuota of the same name, or `Default` for the chart value
    /// `defaultQuota`.
    pub source: QuotaSource,
    /// The quota's fields. They are not validated again, so that an invalid quota is shown too.
    #[serde(flatten)]
    #[schemars(skip)]
    pub quota: GpuMemoryQuotaSpec,
}

/// Where an applied quota is defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[allow(missing_docs, reason = "the field describes them")]
pub enum QuotaSource {
    Cluster,
    Default,
}
