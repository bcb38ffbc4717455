//! The objects that bear on a pod's placement, as far as the user may read them.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod, policy::v1::PodDisruptionBudget};
use tranche_api::AvailableCards;
use tranche_core::Bytes;

use super::{
    nodes::{NodeInfo, Nodes},
    objects::node_of,
    quota::QuotaInfo,
};

/// Which namespaces a list covers.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Scope {
    #[default]
    OneNamespace,
    AllNamespaces,
}

#[derive(Default)]
pub struct Snapshot {
    /// None if the user may not read `GpuNode`s.
    pub nodes: Option<Nodes>,
    /// The pods that have a share and have not ended.
    pub pods: Vec<Pod>,
    /// The namespaces that `pods` covers.
    pub scope: Scope,
    /// Those that have ended. Only `top` fetches them.
    pub finished: Vec<Pod>,
    pub quotas: Vec<QuotaInfo>,
    /// None if the operator has not reported it.
    pub available: Option<Vec<AvailableCards>>,
    pub pdbs: Vec<PodDisruptionBudget>,
    pub deployments: Vec<Deployment>,
}

impl Snapshot {
    pub fn node_of(&self, pod: &Pod) -> Option<&NodeInfo> {
        self.nodes.as_ref()?.get(node_of(pod)?)
    }

    /// The quotas that count a pod.
    pub fn quotas_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a QuotaInfo> {
        self.quotas.iter().filter(|quota| quota.covers(pod))
    }

    /// The most that a pod with this namespace and these labels could book of one card now.
    pub fn largest_share(&self, pod: &Pod, accepts_model: impl Fn(&str) -> bool) -> Option<Bytes> {
        let largest_on = |cards: &AvailableCards| {
            let counts_them = |quota: &&QuotaInfo| {
                quota
                    .rules
                    .gpus
                    .selects(Some(&cards.node_labels), Some(&cards.model))
            };
            self.quotas_of(pod)
                .filter(counts_them)
                .flat_map(|quota| {
                    [
                        quota.headroom(),
                        quota.rules.max.map(|max| max.of(cards.capacity())),
                    ]
                })
                .flatten()
                .fold(cards.most_free(), Bytes::min)
        };
        let groups = self.available.as_ref()?.iter();
        let accepted = groups.filter(|cards| accepts_model(&cards.model));
        Some(accepted.map(largest_on).max().unwrap_or_default())
    }
}
