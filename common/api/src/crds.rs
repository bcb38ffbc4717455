//! The definitions of the custom resources, from which `make crds` writes the chart's files.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition,
};
use kube::CustomResourceExt;

use crate::{
    availability::GpuAvailability,
    gpu_node::GpuNode,
    quota::{AppliedGpuMemoryQuota, ClusterGpuMemoryQuota, GpuMemoryQuota},
};

/// Every CRD.
pub fn crds() -> [CustomResourceDefinition; 5] {
    let mut quota = GpuMemoryQuota::crd();
    let mut cluster_quota = ClusterGpuMemoryQuota::crd();
    let mut applied_quota = AppliedGpuMemoryQuota::crd();
    let mut availability = GpuAvailability::crd();

    let shared = columns(&mut quota).clone();
    columns(&mut cluster_quota).extend(shared.clone());
    columns(&mut applied_quota).extend(shared.into_iter().filter(|column| column.name != "Used"));
    // Only the operator writes these two, and without a subresource one request writes all of one.
    for crd in [&mut applied_quota, &mut availability] {
        crd.spec.versions[0].subresources = None;
    }
    [
        quota,
        cluster_quota,
        applied_quota,
        GpuNode::crd(),
        availability,
    ]
}

fn columns(crd: &mut CustomResourceDefinition) -> &mut Vec<CustomResourceColumnDefinition> {
    crd.spec.versions[0]
        .additional_printer_columns
        .get_or_insert_default()
}
