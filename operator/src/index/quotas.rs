//! The specs of quotas, and the namespaces that they select.

use k8s_openapi::api::core::v1::Namespace;
use kube::{ResourceExt, core::Selector};
use tranche_api::{ClusterGpuMemoryQuota, GpuMemoryQuota, GpuMemoryQuotaSpec, Rules};
use tranche_core::selector::CardSelector;
use tranche_runtime::Change;
use tranche_scheduler::{
    Event, LabelRequirement, LabelSelector, ObjectKey, QuotaScope, QuotaSpec, Seconds,
};

use super::objects::{key, key_of, label_selector};

pub fn quota_event(change: &Change<GpuMemoryQuota>) -> Option<Event> {
    match change {
        Change::Apply(quota) => {
            let scope = QuotaScope::Namespace(quota.namespace().unwrap_or_default());
            Some(Event::QuotaApplied(
                key_of(quota),
                quota_spec(scope, &quota.spec),
            ))
        }
        Change::Delete(id) => Some(Event::QuotaDeleted(key(id))),
        Change::InitDone { .. } => None,
    }
}

pub fn cluster_quota_event(change: &Change<ClusterGpuMemoryQuota>) -> Option<Event> {
    match change {
        Change::Apply(quota) => {
            // A selector that cannot be read selects nothing, so that it stops no other team.
            let nothing = || LabelSelector(vec![LabelRequirement::In(String::new(), [].into())]);
            let selector = Selector::try_from(quota.spec.namespace_selector.clone());
            let scope = QuotaScope::Cluster(selector.map_or_else(|_| nothing(), label_selector));
            Some(Event::QuotaApplied(
                key_of(quota),
                quota_spec(scope, &quota.spec.quota),
            ))
        }
        Change::Delete(id) => Some(Event::QuotaDeleted(key(id))),
        Change::InitDone { .. } => None,
    }
}

pub fn default_quota_event(spec: &GpuMemoryQuotaSpec) -> Event {
    Event::QuotaApplied(ObjectKey::default(), quota_spec(QuotaScope::Default, spec))
}

pub fn namespace_event(change: &Change<Namespace>) -> Option<Event> {
    match change {
        Change::Apply(namespace) => Some(Event::NamespaceApplied(
            key_of(namespace),
            namespace.labels().clone(),
        )),
        Change::Delete(id) => Some(Event::NamespaceDeleted(key(id))),
        Change::InitDone { .. } => None,
    }
}

/// A spec that cannot be read allows its namespaces nothing.
fn quota_spec(scope: QuotaScope, spec: &GpuMemoryQuotaSpec) -> QuotaSpec {
    let rules = Rules::read(spec).unwrap_or_else(|_| Rules::closed());
    QuotaSpec {
        scope,
        pods: label_selector(rules.pods),
        cards: CardSelector {
            node_labels: rules.gpus.node_labels,
            models: rules.gpus.models,
        },
        limit: rules.limit,
        guaranteed: rules.guaranteed,
        elastic_limit: rules.elastic_limit,
        max_per_pod: rules.max,
        compute: rules.compute,
        weight: rules.weight,
        override_budgets_after: rules
            .override_budgets_after
            .map(|wait| wait.as_secs().try_into().unwrap_or(Seconds::MAX)),
    }
}
