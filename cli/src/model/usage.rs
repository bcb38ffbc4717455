//! What a pod uses: by its node's report if the user may read that, and else by the pod's own status.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{PoolUse, ReportedUsage, has_ended, placement::Placement};

use super::nodes::NodeInfo;

/// The last that is known of a pod, however old. `node` is None if the user may not read it.
pub fn last_usage(pod: &Pod, node: Option<&NodeInfo>) -> Vec<PoolUse> {
    let on_node = node.map(|node| node.usage_of(&pod.uid().unwrap_or_default()));
    match on_node {
        Some(usage) if !(usage.is_empty() && has_ended(pod)) => usage.into(),
        _ => from_status(pod).unwrap_or_default(),
    }
}

/// The same, but empty if the pod is running on a node that has stopped reporting.
pub fn current_usage(pod: &Pod, node: Option<&NodeInfo>) -> Vec<PoolUse> {
    if !has_ended(pod) && node.is_some_and(|node| !node.is_current()) {
        return Vec::new();
    }
    last_usage(pod, node)
}

/// The status can be a minute behind, so what the rest of the pod shows is taken from there.
fn from_status(pod: &Pod) -> Option<Vec<PoolUse>> {
    let mut usages = ReportedUsage::of(pod)?.grants;
    let placement = Placement::of(pod).ok()?;
    for usage in &mut usages {
        let mut parts = placement.pools.get(usage.pool)?.cards.iter();
        usage.limit_bytes = parts.find(|part| part.uuid == usage.uuid)?.limit;
        if has_ended(pod) {
            usage.used_bytes = 0;
            usage
                .elastic
                .iter_mut()
                .for_each(|elastic| elastic.parked_bytes = 0);
        }
    }
    Some(usages)
}
