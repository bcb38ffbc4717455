//! `PodDisruptionBudget`s.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use tranche_runtime::Change;
use tranche_scheduler::{Event, PdbSpec};

use super::objects::{key, key_of, label_selector};

pub fn pdb_event(change: &Change<PodDisruptionBudget>) -> Option<Event> {
    match change {
        Change::Apply(pdb) => Some(match pdb_spec(pdb) {
            Some(spec) => Event::PdbApplied(spec),
            None => Event::PdbDeleted(key_of(pdb)),
        }),
        Change::Delete(id) => Some(Event::PdbDeleted(key(id))),
        Change::InitDone { .. } => None,
    }
}

/// A budget with no selector protects no pod. One whose status is out of date allows no eviction.
fn pdb_spec(pdb: &PodDisruptionBudget) -> Option<PdbSpec> {
    let selector = pdb.spec.as_ref()?.selector.clone()?.try_into().ok()?;
    let status = pdb.status.as_ref();
    let current = status.filter(|status| status.observed_generation >= pdb.metadata.generation);
    let allowed = current.and_then(|status| status.disruptions_allowed.try_into().ok());
    Some(PdbSpec {
        key: key_of(pdb),
        pods: label_selector(selector),
        disruptions_allowed: allowed.unwrap_or(0),
    })
}
