//! The specs of `GpuMemoryQuota`s.

use kube::ResourceExt;
use tranche_api::{GpuMemoryQuota, Rules};
use tranche_core::selector::CardSelector;
use tranche_runtime::Change;
use tranche_scheduler::{Event, QuotaScope, QuotaSpec};

use super::objects::{key, key_of, label_selector};

pub fn quota_event(change: &Change<GpuMemoryQuota>) -> Option<Event> {
    match change {
        Change::Apply(quota) => Some(Event::QuotaApplied(key_of(quota), quota_spec(quota))),
        Change::Delete(id) => Some(Event::QuotaDeleted(key(id))),
        Change::InitDone { .. } => None,
    }
}

/// A spec that cannot be read allows its namespace nothing.
fn quota_spec(quota: &GpuMemoryQuota) -> QuotaSpec {
    let rules = Rules::read(&quota.spec).unwrap_or_else(|_| Rules::closed());
    QuotaSpec {
        scope: QuotaScope::Namespace(quota.namespace().unwrap_or_default()),
        pods: label_selector(rules.pods),
        cards: CardSelector {
            node_labels: rules.gpus.node_labels,
            models: rules.gpus.models,
        },
        limit: rules.limit,
        guaranteed: rules.guaranteed,
        max_per_pod: rules.max,
    }
}
