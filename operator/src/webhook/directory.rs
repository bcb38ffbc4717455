//! The namespaces and the valid quotas, from which admission tells which quotas cover a namespace.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use tranche_api::{ClusterGpuMemoryQuota, GpuMemoryQuota, Rules};
use tranche_core::QuotaName;
use tranche_runtime::{Change, ObjectRef};

/// A parsed quota of any kind.
#[derive(Clone)]
pub struct Quota {
    pub name: QuotaName,
    pub rules: Rules,
}

#[derive(Clone, Default)]
pub struct Directory {
    /// The UID and the labels of each namespace, by its name.
    namespaces: BTreeMap<String, (String, BTreeMap<String, String>)>,
    /// By namespace and then by UID. Cluster quotas are under the empty name.
    quotas: HashMap<String, HashMap<String, Quota>>,
}

impl Directory {
    pub fn namespace_changed(&mut self, change: Change<Namespace>) {
        match change {
            Change::Apply(namespace) => {
                let ObjectRef { name, uid, .. } = ObjectRef::of(&namespace);
                self.namespaces
                    .insert(name, (uid, namespace.labels().clone()));
            }
            Change::Delete(id) => {
                if self
                    .namespaces
                    .get(&id.name)
                    .is_some_and(|(uid, _)| *uid == id.uid)
                {
                    self.namespaces.remove(&id.name);
                }
            }
            Change::InitDone { .. } => {}
        }
    }

    pub fn quota_changed(&mut self, change: Change<GpuMemoryQuota>) {
        self.update(change, QuotaName::Namespaced, |quota| {
            Rules::read(&quota.spec).ok()
        });
    }

    pub fn cluster_quota_changed(&mut self, change: Change<ClusterGpuMemoryQuota>) {
        self.update(change, QuotaName::Cluster, |quota| {
            Rules::read_cluster(&quota.spec).ok()
        });
    }

    fn update<K: kube::Resource>(
        &mut self,
        change: Change<K>,
        name: fn(String) -> QuotaName,
        read: fn(&K) -> Option<Rules>,
    ) {
        let (id, rules) = match change {
            Change::Apply(quota) => (ObjectRef::of(&quota), read(&quota)),
            Change::Delete(id) => (id, None),
            Change::InitDone { .. } => return,
        };
        let quotas = self.quotas.entry(id.namespace.clone()).or_default();
        match rules {
            Some(rules) => quotas.insert(
                id.uid,
                Quota {
                    name: name(id.name),
                    rules,
                },
            ),
            None => quotas.remove(&id.uid),
        };
        if quotas.is_empty() {
            self.quotas.remove(&id.namespace);
        }
    }

    /// The `GpuMemoryQuota`s of a namespace.
    pub fn own_quotas(&self, namespace: &str) -> impl Iterator<Item = &Quota> + use<'_> {
        self.quotas
            .get(namespace)
            .into_iter()
            .flat_map(HashMap::values)
    }

    /// The cluster quotas that select a namespace.
    pub fn cluster_quotas(&self, namespace: &str) -> impl Iterator<Item = &Quota> + use<'_> {
        let labels = self.namespaces.get(namespace).map(|(_, labels)| labels);
        self.own_quotas("")
            .filter(move |quota| labels.is_some_and(|labels| quota.rules.selects_namespace(labels)))
    }

    /// Every quota that covers a namespace.
    pub fn quotas_of(&self, namespace: &str, default: Option<Rules>) -> Vec<Quota> {
        let own = self.own_quotas(namespace);
        let mut quotas: Vec<_> = own.chain(self.cluster_quotas(namespace)).cloned().collect();
        let replaces_default =
            |quota: &Quota| quota.rules.namespaces.is_none() || quota.rules.is_team();
        if let Some(rules) = default
            && !quotas.iter().any(replaces_default)
        {
            let name = QuotaName::Default;
            quotas.push(Quota { name, rules });
        }
        quotas.sort_by(|a, b| a.name.cmp(&b.name));
        quotas
    }

    /// The names of the namespaces that a cluster quota selects, in order.
    pub fn selected_by(&self, rules: &Rules) -> Vec<&str> {
        let namespaces = self.namespaces.iter();
        namespaces
            .filter(|(_, (_, labels))| rules.selects_namespace(labels))
            .map(|(name, _)| name.as_str())
            .collect()
    }
}
