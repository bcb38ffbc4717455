//! The pods for which Kubernetes has yet to make the claims that the webhook gave them.

use std::collections::{BTreeSet, HashMap};

use k8s_openapi::api::core::v1::Pod;
use tranche_api::delivery::{Delivery, containers_by_claim};
use tranche_runtime::{Change, ObjectRef};

/// The namespace of each, by its UID.
#[derive(Default)]
pub struct AwaitingClaims(HashMap<String, String>);

impl AwaitingClaims {
    pub fn observe(&mut self, change: &Change<Pod>) {
        match change {
            Change::Apply(pod) => {
                let ObjectRef { namespace, uid, .. } = ObjectRef::of(pod);
                let has_claims = Delivery::of(pod) == Delivery::Dra;
                if has_claims && containers_by_claim(pod).is_empty() {
                    self.0.insert(uid, namespace);
                } else {
                    self.0.remove(&uid);
                }
            }
            Change::Delete(pod) => drop(self.0.remove(&pod.uid)),
            Change::InitDone { .. } => {}
        }
    }

    pub fn namespaces(&self) -> BTreeSet<String> {
        self.0.values().cloned().collect()
    }
}
