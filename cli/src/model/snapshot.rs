//! The objects that bear on a pod's placement, as far as the user may read them.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::ResourceExt;
use tranche_api::GpuMemoryQuota;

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
    pub quotas: Vec<GpuMemoryQuota>,
    pub pdbs: Vec<PodDisruptionBudget>,
    pub deployments: Vec<Deployment>,
}

impl Snapshot {
    pub fn node_of(&self, pod: &Pod) -> Option<&NodeInfo> {
        self.nodes.as_ref()?.get(node_of(pod)?)
    }

    /// The quotas that count a pod.
    pub fn quotas_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = QuotaInfo<'a>> {
        self.quotas
            .iter()
            .filter(|quota| quota.namespace() == pod.namespace())
            .map(QuotaInfo::of)
            .filter(|quota| quota.rules.covers(pod.labels()))
    }
}
