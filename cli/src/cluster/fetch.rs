//! The lists that several commands fetch.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use tranche_api::{AvailableCards, GpuAvailability, GpuNode, has_ended, names::SHARER};
use tranche_runtime::Lenient;

use super::client::Cluster;
use crate::model::{nodes::Nodes, quota::QuotaInfo, snapshot::Scope};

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
    let mut pods = all_pods_with_share(cluster, scope).await?;
    pods.retain(|pod| !has_ended(pod));
    Ok(pods)
}

/// The same with those that have ended.
pub async fn all_pods_with_share(cluster: &Cluster, scope: Scope) -> Result<Vec<Pod>> {
    let params = ListParams::default().labels(SHARER);
    cluster.list(cluster.scoped(scope), params).await
}

/// The quotas of every kind that cover these namespaces, as far as the user may read them.
pub async fn quotas(cluster: &Cluster, scope: Scope) -> Result<Vec<QuotaInfo>> {
    let (own, applied, originals) = tokio::try_join!(
        cluster.list_if_visible(cluster.scoped(scope), ListParams::default()),
        cluster.list_if_visible(cluster.scoped(scope), ListParams::default()),
        cluster.list_if_visible(cluster.all(), ListParams::default()),
    )?;
    let own = own.into_iter().map(QuotaInfo::of);
    Ok(own
        .chain(QuotaInfo::of_applied(applied, &originals))
        .collect())
}

/// What is free on each kind of card, if the operator has reported that.
pub async fn available_cards(cluster: &Cluster) -> Result<Option<Vec<AvailableCards>>> {
    let reports = cluster.list_if_visible(cluster.all::<GpuAvailability>(), ListParams::default());
    Ok(reports
        .await?
        .into_iter()
        .find_map(|report| Some(report.status?.cards)))
}
