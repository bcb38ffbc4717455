//! A pod that has a node, together with its placement and what is reported of its use.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{
    Card, PoolUse, containers,
    names::WHOLE_CARDS,
    placement::{PlacedCard, Placement},
};

use crate::model::{nodes::NodeInfo, snapshot::Snapshot, usage};

pub struct PlacedPod<'a> {
    pub pod: &'a Pod,
    pub name: String,
    pub placement: Placement,
    /// None if the user may not read its `GpuNode`.
    pub node: Option<&'a NodeInfo>,
    pub snapshot: &'a Snapshot,
    last_usage: Vec<PoolUse>,
    current_usage: Vec<PoolUse>,
}

impl<'a> PlacedPod<'a> {
    pub fn new(pod: &'a Pod, placement: Placement, snapshot: &'a Snapshot) -> Self {
        let node = snapshot.node_of(pod);
        Self {
            pod,
            name: pod.name_any(),
            placement,
            node,
            snapshot,
            last_usage: usage::last_usage(pod, node),
            current_usage: usage::current_usage(pod, node),
        }
    }

    /// What was last reported of the pod, however long ago.
    pub fn last_usage(&self) -> &[PoolUse] {
        &self.last_usage
    }

    /// What the pod uses now. It is empty if there is no report, or the node's is out of date.
    pub fn current_usage(&self) -> &[PoolUse] {
        &self.current_usage
    }

    /// What one pool uses now, on each of its cards.
    pub fn pool_usage(&self, pool: usize) -> Vec<&PoolUse> {
        let all = self.current_usage().iter();
        all.filter(|usage| usage.pool == pool).collect()
    }

    /// Each pool's part of each card, with its current use if that is known.
    pub fn parts(&self) -> Vec<(&PlacedCard, Option<&PoolUse>)> {
        let mut parts = Vec::new();
        for (index, pool) in self.placement.pools.iter().enumerate() {
            let pool_usage = self.pool_usage(index);
            for part in &pool.cards {
                let usage = pool_usage.iter().find(|usage| usage.uuid == part.uuid);
                parts.push((part, usage.copied()));
            }
        }
        parts
    }

    pub fn card(&self, uuid: &str) -> Option<&'a Card> {
        self.node?.card(uuid)
    }

    /// Those of the pod's cards that its node reports.
    pub fn cards(&self) -> impl Iterator<Item = &'a Card> {
        let parts = self.placement.pools.iter().flat_map(|pool| &pool.cards);
        parts.filter_map(|part| self.card(&part.uuid))
    }

    pub fn containers_with_share(&self) -> Vec<&str> {
        let pools = self.placement.pools.iter();
        let names = pools.flat_map(|pool| &pool.containers);
        names.map(String::as_str).collect()
    }

    /// The containers that have neither a share nor a whole card. Init containers are left out.
    pub fn containers_without_card(&self) -> Vec<&'a str> {
        let with_share = self.containers_with_share();
        let all = self.pod.spec.iter().flat_map(|spec| &spec.containers);
        all.filter(|container| containers::count(container, WHOLE_CARDS) == 0)
            .map(|container| &*container.name)
            .filter(|name| !with_share.contains(name))
            .collect()
    }
}
