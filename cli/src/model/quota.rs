//! A quota of any kind, with its spec and status parsed.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{
    AppliedGpuMemoryQuota, ClusterGpuMemoryQuota, GpuMemoryQuota, GpuMemoryQuotaSpec,
    GpuMemoryQuotaStatus, QuotaSource, Rules,
};
use tranche_core::{Bytes, QuotaName, Share};

use super::objects::namespace_of;

/// An amount is None where the quota's status does not have it.
pub struct QuotaInfo {
    pub name: QuotaName,
    /// Those of its namespaces that the user asked about.
    pub namespaces: BTreeSet<String>,
    pub rules: Rules,
    pub status: GpuMemoryQuotaStatus,
    pub limit: Option<Bytes>,
    pub guaranteed: Option<Bytes>,
    pub booked: Option<Bytes>,
    pub used: Option<Bytes>,
}

impl QuotaInfo {
    fn new(
        name: QuotaName,
        spec: &GpuMemoryQuotaSpec,
        status: Option<GpuMemoryQuotaStatus>,
    ) -> Self {
        let status = status.unwrap_or_default();
        Self {
            name,
            namespaces: BTreeSet::new(),
            rules: Rules::read(spec).unwrap_or_else(|_| Rules::closed()),
            limit: status.limit.as_deref().and_then(parse_amount),
            guaranteed: parse_amount(&status.guaranteed),
            booked: parse_amount(&status.booked),
            used: parse_amount(&status.used),
            status,
        }
    }

    pub fn of(quota: GpuMemoryQuota) -> Self {
        Self {
            namespaces: [namespace_of(&quota)].into(),
            ..Self::new(
                QuotaName::Namespaced(quota.name_any()),
                &quota.spec,
                quota.status,
            )
        }
    }

    /// The quotas that are `applied` to some namespaces, each once. A cluster quota is taken from
    /// `originals` if it is there, since that has more and newer figures.
    pub fn of_applied(
        applied: Vec<AppliedGpuMemoryQuota>,
        originals: &[ClusterGpuMemoryQuota],
    ) -> Vec<Self> {
        let mut quotas = BTreeMap::new();
        for copy in applied {
            let (namespace, name) = (namespace_of(&copy), copy.name_any());
            let original = originals
                .iter()
                .find(|quota| quota.metadata.name.as_ref() == Some(&name));
            let key = match copy.spec.source {
                QuotaSource::Default => (QuotaName::Default, namespace.clone()),
                QuotaSource::Cluster => (QuotaName::Cluster(name), String::new()),
            };
            let quota = quotas
                .entry(key)
                .or_insert_with_key(|(name, _)| match (name, original) {
                    (QuotaName::Cluster(_), Some(quota)) => {
                        Self::new(name.clone(), &quota.spec.quota, quota.status.clone())
                    }
                    _ => Self::new(name.clone(), &copy.spec.quota, copy.status),
                });
            quota.namespaces.insert(namespace);
        }
        quotas.into_values().collect()
    }

    pub fn is_cluster_quota(&self) -> bool {
        matches!(self.name, QuotaName::Cluster(_))
    }

    pub fn covers(&self, pod: &Pod) -> bool {
        let namespace = pod.metadata.namespace.as_ref();
        namespace.is_some_and(|name| self.namespaces.contains(name))
            && self.rules.covers(pod.labels())
    }

    /// What can still be booked, if the quota has a limit.
    pub fn headroom(&self) -> Option<Bytes> {
        Some(self.limit? - self.booked?)
    }

    /// Whether the quota applies on every card, and not only on those of some nodes or models.
    pub fn covers_all_cards(&self) -> bool {
        self.rules.gpus.selects_all()
    }

    /// Why the quota's guarantee cannot be provided, if it cannot.
    pub fn guarantee_problem(&self) -> Option<&str> {
        let mut conditions = self.status.conditions.iter();
        let backed =
            conditions.find(|condition| condition.type_ == GpuMemoryQuota::GUARANTEE_BACKED)?;
        (backed.status == "False").then_some(&*backed.message)
    }
}

/// Parses an amount that Tranche wrote. A bare number is bytes here, and not a fraction.
pub fn parse_amount(text: &str) -> Option<Bytes> {
    if let Ok(bytes) = text.parse() {
        return Some(Bytes(bytes));
    }
    match Share::parse_bound(text).ok()? {
        Share::Amount(bytes) => Some(bytes),
        Share::Fraction(_) => None,
    }
}
