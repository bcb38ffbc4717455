//! Disruption budgets. The API server enforces them; they are followed so that no pod is evicted for
//! a plan that another's budget would then stop.

use std::collections::HashMap;

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::{Selector, SelectorExt};
use tranche_runtime::{Change, ObjectRef};

use super::claim::Who;

pub struct Budget {
    uid: String,
    pods: Selector,
    pub allowed: usize,
    reported: usize,
}

#[derive(Default)]
pub struct Budgets {
    by_namespace: HashMap<String, Vec<Budget>>,
    /// Rises whenever more may be evicted than before.
    pub revision: u64,
}

impl Budgets {
    pub fn covering<'a>(&'a self, who: &'a Who) -> impl Iterator<Item = &'a Budget> {
        let near = self
            .by_namespace
            .get(&who.id.namespace)
            .into_iter()
            .flatten();
        near.filter(|budget| budget.pods.matches(&who.labels))
    }

    fn covering_mut<'a>(&'a mut self, who: &'a Who) -> impl Iterator<Item = &'a mut Budget> {
        let near = self
            .by_namespace
            .get_mut(&who.id.namespace)
            .into_iter()
            .flatten();
        near.filter(|budget| budget.pods.matches(&who.labels))
    }

    /// Counts an eviction before the budget's own status does.
    pub fn spend(&mut self, who: &Who) {
        for budget in self.covering_mut(who) {
            budget.allowed = budget.allowed.saturating_sub(1);
        }
    }

    /// Undoes [`Self::spend`], for an eviction that did not happen.
    pub fn refund(&mut self, who: &Who) {
        for budget in self.covering_mut(who) {
            budget.allowed = (budget.allowed + 1).min(budget.reported);
        }
    }

    pub fn changed(&mut self, change: Change<PodDisruptionBudget>) {
        let (id, now) = match change {
            Change::Apply(object) => (ObjectRef::of(&object), Budget::read(object)),
            Change::Delete(id) => (id, None),
            Change::InitDone { .. } => return,
        };
        let near = self.by_namespace.entry(id.namespace.clone()).or_default();
        let before = near
            .iter()
            .position(|it| it.uid == id.uid)
            .map(|at| near.swap_remove(at));
        self.revision += u64::from(before.is_some_and(|before| {
            now.as_ref()
                .is_none_or(|now| now.allowed > before.allowed || now.pods != before.pods)
        }));
        near.extend(now);
        if near.is_empty() {
            self.by_namespace.remove(&id.namespace);
        }
    }
}

impl Budget {
    /// One with no selector covers no pod.
    fn read(object: PodDisruptionBudget) -> Option<Self> {
        let current = object
            .status
            .filter(|it| it.observed_generation >= object.metadata.generation);
        let allowed = current
            .and_then(|it| it.disruptions_allowed.try_into().ok())
            .unwrap_or(0);
        let pods = object.spec?.selector?.try_into().ok()?;
        Some(Self {
            uid: object.metadata.uid?,
            pods,
            allowed,
            reported: allowed,
        })
    }
}
