//! The lists that several commands fetch.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use tranche_api::{GpuMemoryQuota, GpuNode, has_ended, names::SHARER};
use tranche_runtime::Lenient;

use super::client::Cluster;
use crate::model::{nodes::Nodes, snapshot::Scope};

/// Every node, or only the one that is named. It fails if the user may not read `GpuNode`s, and
/// does without `Node`s if the user may not read those.
pub async fn nodes(cluster: &Cluster, name: Option<&str>) -> Result<Nodes> {
    let params = ListParams {
        field_selector: name.map(|name| format!("metadata.name={name}")),
        ..ListParams::default()
    };
    let gpu_nodes = Lenient::api(cluster.all::<GpuNode>());
    let (gpu_nodes, nodes) = tokio::join!(
        cluster.send(gpu_nodes.list(&params)),
        cluster.list_if_visible(cluster.all::<Node>(), params.clone()),
    );
    Ok(Nodes::new(gpu_nodes?.items, nodes?))
}

/// The pods that have a share and have not ended.
pub async fn pods_with_share(cluster: &Cluster, scope: Scope) -> Result<Vec<Pod>> {
    let params = ListParams::default().labels(SHARER);
    let mut pods = cluster.list(cluster.scoped(scope), params).await?;
    pods.retain(|pod| !has_ended(pod));
    Ok(pods)
}

/// Empty if the user may not read quotas.
pub async fn quotas(cluster: &Cluster, scope: Scope) -> Result<Vec<GpuMemoryQuota>> {
    cluster
        .list_if_visible(cluster.scoped(scope), ListParams::default())
        .await
}
