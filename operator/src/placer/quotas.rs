//! The quotas, and what each namespace has booked against them.

use std::collections::HashMap;

use kube::ResourceExt;
use tranche_api::{GpuMemoryQuota, GpuMemoryQuotaStatus, condition};
use tranche_core::Bytes;

use crate::follow::{Change, Id};

/// The quota that leaves a namespace least.
pub struct Tightest<'a> {
    pub name: &'a str,
    pub limit: Bytes,
    pub booked: Bytes,
}

#[derive(Default)]
pub struct Quotas {
    by_namespace: HashMap<String, HashMap<Id, GpuMemoryQuota>>,
    booked: HashMap<String, Bytes>,
    /// Rises whenever a limit may have changed.
    pub revision: u64,
}

/// A limit that cannot be read allows nothing.
fn limit_of(quota: &GpuMemoryQuota, fleet: Bytes) -> Bytes {
    quota.spec.limit.parse().map_or(Bytes::ZERO, |share| share.of(fleet))
}

impl Quotas {
    pub fn changed(&mut self, change: Change<GpuMemoryQuota>) {
        match change {
            Change::Present(mut quota) => {
                quota.managed_fields_mut().clear();
                let (id, generation) = (Id::of(&quota), quota.metadata.generation);
                let before =
                    self.by_namespace.entry(id.namespace.clone()).or_default().insert(id, quota);
                self.revision +=
                    u64::from(before.is_none_or(|before| before.metadata.generation != generation));
            }
            Change::Gone(id) => {
                self.by_namespace.get_mut(&id.namespace).map(|quotas| quotas.remove(&id));
                self.by_namespace.retain(|_, quotas| !quotas.is_empty());
                self.revision += 1;
            }
            Change::Listed { .. } => {}
        }
    }

    pub fn add(&mut self, namespace: &str, bytes: Bytes) {
        *self.booked.entry(namespace.into()).or_default() += bytes;
    }

    pub fn remove(&mut self, namespace: &str, bytes: Bytes) {
        match self.booked(namespace) - bytes {
            Bytes::ZERO => self.booked.remove(namespace),
            rest => self.booked.insert(namespace.into(), rest),
        };
    }

    pub fn booked(&self, namespace: &str) -> Bytes {
        self.booked.get(namespace).copied().unwrap_or_default()
    }

    pub fn tightest(&self, namespace: &str, fleet: Bytes) -> Option<Tightest<'_>> {
        let limits = self
            .by_namespace
            .get(namespace)?
            .iter()
            .map(|(id, quota)| (limit_of(quota, fleet), &id.name));
        limits.min().map(|(limit, name)| Tightest { name, limit, booked: self.booked(namespace) })
    }

    /// The quotas whose status is out of date, each with the right one.
    pub fn stale(
        &self,
        fleet: Bytes,
        waiting: &HashMap<&str, i32>,
    ) -> Vec<(Id, GpuMemoryQuotaStatus)> {
        let all = self.by_namespace.values().flatten();
        let stale = all.filter_map(|(id, quota)| {
            let waiting = waiting.get(id.namespace.as_str()).copied().unwrap_or(0);
            let status = status(quota, limit_of(quota, fleet), self.booked(&id.namespace), waiting);
            (quota.status.as_ref() != Some(&status)).then(|| (id.clone(), status))
        });
        stale.collect()
    }
}

fn status(
    quota: &GpuMemoryQuota,
    limit: Bytes,
    booked: Bytes,
    waiting_pods: i32,
) -> GpuMemoryQuotaStatus {
    let (within, reason, message) = match quota.spec.limit.parse() {
        Err(error) => (false, "InvalidLimit", format!("new pods wait, because spec.limit {error}")),
        Ok(_) if booked > limit => {
            (false, "OverLimit", "new pods wait until enough of the running ones end".into())
        }
        Ok(_) => (true, "WithinLimit", format!("{} can still be booked", limit - booked)),
    };
    let before = quota.status.as_ref().map_or(&[][..], |status| &status.conditions);
    GpuMemoryQuotaStatus {
        limit: limit.to_string(),
        booked: booked.to_string(),
        waiting_pods,
        observed_generation: quota.metadata.generation.unwrap_or(0),
        conditions: vec![condition(before, "WithinLimit", within, reason, message)],
    }
}
