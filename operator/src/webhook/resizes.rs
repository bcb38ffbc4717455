//! Checks a new size for a pod that exists. Whether there is room for it is the leader's to say.

use serde_json::Value;
use tranche_api::{
    containers,
    names::{self, CONTAINER_GPU_MEMORY, GPU_MEMORY, SLICES},
    request::{Pool, Problems, Request},
};
use tranche_core::{Share, slices};

use super::{
    Cluster,
    checks::{check_sizes, read},
    json::remove_annotation,
    quotas::fill_defaults,
};

pub fn admit(
    cluster: &Cluster,
    pod: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let refuse = |problem: &str| Err(Problems(vec![problem.into()]));
    let before = old
        .map(read)
        .transpose()?
        .map(|(_, request)| request)
        .unwrap_or_default();
    direct_to_only_pool(pod, &before)?;
    fill_defaults(cluster, pod)?;
    let (spec, request) = read(pod)?;
    let earlier = |pool: &Pool| {
        before
            .pools
            .iter()
            .find(|old| old.containers == pool.containers)
    };
    let is_kept = |pool: &Pool| {
        earlier(pool).is_some_and(|old| names::is_size(&pool.source) || old.source == SLICES)
    };
    if request.pools.len() != before.pools.len() || !request.pools.iter().all(is_kept) {
        return refuse(
            "a pool can be resized, but not added or removed once the pod exists; create the pod again",
        );
    }
    let is_cut = |pool: &Pool| {
        earlier(pool).is_some_and(|old| old.need.share.surely_exceeds(pool.need.share))
    };
    let changed = request
        .pools
        .iter()
        .filter(|pool| earlier(pool).is_some_and(|old| old.need != pool.need));
    let changed = Request {
        pools: changed.cloned().collect(),
        ..Request::default()
    };

    // The kubelet would want more slices for it than its size has booked.
    let holds_too_many = |pool: &Pool| {
        let members = containers::all(&spec).filter(|it| pool.containers.contains(&it.name));
        let held: u64 = members.map(|it| containers::count(it, SLICES)).sum();
        let size = match (pool.need.share, &cluster.cards) {
            (Share::Fraction(_), None) => return false,
            (share, _) => share.of(cluster.smallest_card()),
        };
        held > slices::count(size.times(pool.need.cards)).max(pool.need.containers)
    };
    if spec.node_name.as_deref().unwrap_or_default().is_empty()
        && changed.pools.iter().any(holds_too_many)
    {
        return refuse(
            "a pod that is waiting for a card cannot be given less than it began with; create it again",
        );
    }
    if !changed.pools.iter().all(is_cut)
        && let Some(problem) = cluster.over_maximum(pod, &request)
    {
        return refuse(&problem);
    }
    check_sizes(&changed, cluster.cards.as_deref())
}

/// Where each pool is a container's own, as those from a peer's resources are, the key for the pod's
/// pool stands for the only one that there is.
fn direct_to_only_pool(pod: &mut Value, before: &Request) -> Result<(), Problems> {
    let keys: Vec<_> = before
        .pools
        .iter()
        .map(|pool| pool.source.as_str())
        .collect();
    if !keys.is_empty()
        && keys.iter().all(|key| key.starts_with(CONTAINER_GPU_MEMORY))
        && let Some(size) = remove_annotation(pod, GPU_MEMORY)
    {
        let [key] = keys[..] else {
            let keys = keys.join(" or ");
            return Err(Problems(vec![format!(
                "the pod has several pools; resize one with {keys}"
            )]));
        };
        pod["metadata"]["annotations"][key] = size;
    }
    Ok(())
}
