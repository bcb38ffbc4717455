//! `AppliedGpuMemoryQuota`s: those that exist, and those that should.

use std::collections::{HashMap, HashSet};

use kube::ResourceExt;
use tranche_api::{AppliedGpuMemoryQuota, AppliedGpuMemoryQuotaSpec, QuotaSource};
use tranche_core::QuotaName;
use tranche_runtime::{Change, ObjectRef};
use tranche_scheduler::QuotaReport;

use super::quota_statuses::{QuotaStatuses, is_stale};

/// A namespace, and a name in it.
pub type AppliedKey = (String, String);

/// What the watch has shown.
#[derive(Default)]
pub struct AppliedQuotas(HashMap<AppliedKey, AppliedGpuMemoryQuota>);

impl AppliedQuotas {
    pub fn observe(&mut self, change: Change<AppliedGpuMemoryQuota>) {
        match change {
            Change::Apply(mut quota) => {
                quota.metadata.managed_fields = None;
                let ObjectRef {
                    namespace, name, ..
                } = ObjectRef::of(&quota);
                self.0.insert((namespace, name), quota);
            }
            Change::Delete(ObjectRef {
                namespace,
                name,
                uid,
            }) => {
                let key = (namespace, name);
                if self.0.get(&key).and_then(ResourceExt::uid) == Some(uid) {
                    self.0.remove(&key);
                }
            }
            Change::InitDone { .. } => {}
        }
    }

    /// The objects to write, and with `None`, those to delete.
    pub fn changes(
        &self,
        reports: &[QuotaReport],
        statuses: &QuotaStatuses,
    ) -> Vec<(AppliedKey, Option<AppliedGpuMemoryQuota>)> {
        let mut changes = Vec::new();
        let mut wanted = HashSet::new();
        for report in reports {
            let source = match report.name {
                QuotaName::Namespaced(_) => continue,
                QuotaName::Default => QuotaSource::Default,
                QuotaName::Cluster(_) => QuotaSource::Cluster,
            };
            let Some(observed) = statuses.observed(report) else {
                continue;
            };
            let spec = AppliedGpuMemoryQuotaSpec {
                source,
                quota: observed.spec.clone(),
            };
            for namespace in &report.namespaces {
                let key = (namespace.clone(), report.name.as_str().to_owned());
                let existing = self.0.get(&key);
                let written = existing.and_then(|quota| quota.status.as_ref());
                let mut status = observed.status_for(report, written);
                // Otherwise each change in one pod's use would cost a write in every namespace.
                status.used.clear();
                let has_spec = existing.is_some_and(|quota| quota.spec == spec);
                if wanted.insert(key.clone()) && (!has_spec || is_stale(written, &status)) {
                    let mut quota = AppliedGpuMemoryQuota::new(&key.1, spec.clone());
                    quota.status = Some(status);
                    changes.push((key, Some(quota)));
                }
            }
        }
        let unwanted = self.0.keys().filter(|key| !wanted.contains(*key));
        changes.extend(unwanted.map(|key| (key.clone(), None)));
        changes
    }
}
