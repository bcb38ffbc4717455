//! What the commands read of a cluster. Those who judge it do no I/O.

use anyhow::Result;
use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Pod, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{ResourceExt, api::ListParams};
use tranche_api::{GpuMemoryQuota, Rules, has_ended, names::SHARER};
use tranche_core::{Bytes, Share};

use crate::{
    cluster::{Cluster, if_visible},
    nodes::{NodeInfo, Nodes},
};

/// Which namespaces something was listed in.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Scope {
    #[default]
    OneNamespace,
    AllNamespaces,
}

#[derive(Default)]
pub struct Snapshot {
    /// None if the user may not see cards.
    pub fleet: Option<Nodes>,
    /// Those with a share that have not ended.
    pub pods: Vec<Pod>,
    /// That of `pods`.
    pub reach: Scope,
    pub quotas: Vec<GpuMemoryQuota>,
    pub budgets: Vec<PodDisruptionBudget>,
    pub deployments: Vec<Deployment>,
}

impl Snapshot {
    /// All that the user may see of what could be in a waiting pod's way.
    pub async fn add_rivals(&mut self, cluster: &Cluster) -> Result<()> {
        (self.pods, self.reach) = match if_visible(sharers(cluster, Scope::AllNamespaces).await)? {
            Some(pods) => (pods, Scope::AllNamespaces),
            None => {
                let pods = if_visible(sharers(cluster, Scope::OneNamespace).await)?;
                (pods.unwrap_or_default(), Scope::OneNamespace)
            }
        };
        let budgets = match self.reach {
            Scope::AllNamespaces => cluster.all(),
            Scope::OneNamespace => cluster.here(),
        };
        let (budgets, deployments) = tokio::join!(
            cluster.list(budgets, ListParams::default()),
            cluster.list(cluster.here(), ListParams::default()),
        );
        self.budgets = if_visible(budgets)?.unwrap_or_default();
        self.deployments = if_visible(deployments)?.unwrap_or_default();
        Ok(())
    }

    pub fn host_of(&self, pod: &Pod) -> Option<&NodeInfo> {
        self.fleet.as_ref()?.host(node_of(pod)?)
    }

    /// The quotas that count a pod.
    pub fn quotas_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = QuotaInfo<'a>> {
        let near = self
            .quotas
            .iter()
            .filter(|quota| quota.namespace() == pod.namespace());
        near.map(QuotaInfo::of)
            .filter(|quota| quota.rules.covers(pod.labels()))
    }
}

/// The pods with a share that have not ended.
pub async fn sharers(cluster: &Cluster, reach: Scope) -> Result<Vec<Pod>> {
    let api = if reach == Scope::AllNamespaces {
        cluster.all()
    } else {
        cluster.here()
    };
    let mut pods = cluster
        .list(api, ListParams::default().labels(SHARER))
        .await?;
    pods.retain(|pod| !has_ended(pod));
    Ok(pods)
}

/// None if the user may not see them.
pub async fn quotas(cluster: &Cluster, reach: Scope) -> Result<Vec<GpuMemoryQuota>> {
    let api = if reach == Scope::AllNamespaces {
        cluster.all()
    } else {
        cluster.here()
    };
    let all = cluster.list(api, ListParams::default()).await;
    Ok(if_visible(all)?.unwrap_or_default())
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// The kind, name and UID of what made an object.
pub fn controller_of(object: &impl ResourceExt) -> Option<&OwnerReference> {
    object
        .owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true))
}

/// Where a quota stands. A figure is None where its status has none.
pub struct QuotaInfo<'a> {
    pub quota: &'a GpuMemoryQuota,
    pub rules: Rules,
    pub limit: Option<Bytes>,
    pub guaranteed: Option<Bytes>,
    pub booked: Option<Bytes>,
    pub used: Option<Bytes>,
}

impl<'a> QuotaInfo<'a> {
    pub fn of(quota: &'a GpuMemoryQuota) -> Self {
        let status = quota.status.clone().unwrap_or_default();
        Self {
            quota,
            rules: Rules::read(&quota.spec).unwrap_or_else(|_| Rules::closed()),
            limit: status.limit.as_deref().and_then(read_amount),
            guaranteed: read_amount(&status.guaranteed),
            booked: read_amount(&status.booked),
            used: read_amount(&status.used),
        }
    }

    /// What can still be booked, if there is a limit.
    pub fn left(&self) -> Option<Bytes> {
        Some(self.limit? - self.booked?)
    }

    /// The message of one of its conditions, if that is false.
    pub fn complaint(&self, kind: &str) -> Option<&'a str> {
        let mut conditions = self
            .quota
            .status
            .iter()
            .flat_map(|status| &status.conditions);
        let unmet = conditions.find(|found| found.type_ == kind && found.status == "False");
        unmet.map(|condition| &*condition.message)
    }
}

/// An amount as Tranche writes one. A bare number is a fraction where people write it, and bytes here.
pub fn read_amount(text: &str) -> Option<Bytes> {
    if let Ok(bytes) = text.parse() {
        return Some(Bytes(bytes));
    }
    match Share::parse_bound(text).ok()? {
        Share::Amount(bytes) => Some(bytes),
        Share::Fraction(_) => None,
    }
}
