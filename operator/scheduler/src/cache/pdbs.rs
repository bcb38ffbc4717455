//! Disruption budgets. The API server enforces them. They are followed here so that no pod is evicted
//! for a plan that another pod's budget would then stop.

use std::collections::HashMap;

use crate::types::{object::ObjectKey, pod::PodMeta, specs::PdbSpec};

pub struct Pdb {
    spec: PdbSpec,
    /// What its status allows, less the evictions that the status has yet to show.
    pub allowed: usize,
}

#[derive(Default)]
pub struct Pdbs {
    by_namespace: HashMap<String, Vec<Pdb>>,
    /// Rises whenever more may be evicted than before.
    pub(super) revision: u64,
}

impl Pdbs {
    pub fn covering<'a>(&'a self, pod: &'a PodMeta) -> impl Iterator<Item = &'a Pdb> {
        let pdbs = self.by_namespace.get(&pod.key.namespace);
        let pdbs = pdbs.map(Vec::as_slice).unwrap_or_default();
        pdbs.iter().filter(|pdb| pdb.spec.pods.matches(&pod.labels))
    }

    fn covering_mut<'a>(&'a mut self, pod: &'a PodMeta) -> impl Iterator<Item = &'a mut Pdb> {
        let pdbs = self.by_namespace.get_mut(&pod.key.namespace);
        let pdbs = pdbs.map(Vec::as_mut_slice).unwrap_or_default();
        pdbs.iter_mut()
            .filter(|pdb| pdb.spec.pods.matches(&pod.labels))
    }

    /// Counts an eviction before the budget's own status does.
    pub(super) fn count_eviction(&mut self, pod: &PodMeta) {
        for pdb in self.covering_mut(pod) {
            pdb.allowed = pdb.allowed.saturating_sub(1);
        }
    }

    /// Undoes that, for an eviction that did not happen.
    pub(super) fn uncount_eviction(&mut self, pod: &PodMeta) {
        for pdb in self.covering_mut(pod) {
            pdb.allowed = (pdb.allowed + 1).min(pdb.spec.disruptions_allowed);
        }
    }

    pub(super) fn apply(&mut self, spec: PdbSpec) {
        if let Some(old) = self.take(&spec.key)
            && (spec.disruptions_allowed > old.allowed || spec.pods != old.spec.pods)
        {
            self.revision += 1;
        }
        let pdbs = self.by_namespace.entry(spec.key.namespace.clone());
        pdbs.or_default().push(Pdb {
            allowed: spec.disruptions_allowed,
            spec,
        });
    }

    pub(super) fn delete(&mut self, key: &ObjectKey) {
        if self.take(key).is_some() {
            self.revision += 1;
        }
    }

    fn take(&mut self, key: &ObjectKey) -> Option<Pdb> {
        let pdbs = self.by_namespace.get_mut(&key.namespace)?;
        let index = pdbs.iter().position(|pdb| pdb.spec.key.uid == key.uid)?;
        let pdb = pdbs.swap_remove(index);
        if pdbs.is_empty() {
            self.by_namespace.remove(&key.namespace);
        }
        Some(pdb)
    }
}
