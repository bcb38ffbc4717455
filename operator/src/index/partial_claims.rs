//! The pods whose status names some of the claims that were made for them, but not all.

use std::{collections::HashMap, mem};

use k8s_openapi::api::core::v1::{Pod, PodResourceClaimStatus};
use tranche_runtime::{Change, ObjectRef};

/// What the status of each does name.
#[derive(Default)]
pub struct PartialClaims(HashMap<ObjectRef, Vec<PodResourceClaimStatus>>);

impl PartialClaims {
    pub fn observe(&mut self, change: &Change<Pod>) {
        let Change::Apply(pod) = change else { return };
        let claims = pod.spec.iter().flat_map(|spec| &spec.resource_claims);
        let templates = claims
            .flatten()
            .flat_map(|it| &it.resource_claim_template_name);
        let status = pod.status.as_ref();
        let Some(named) = status.and_then(|it| it.resource_claim_statuses.as_ref()) else {
            return;
        };
        if (1..templates.count()).contains(&named.len()) {
            self.0.insert(ObjectRef::of(pod), named.clone());
        } else {
            self.0.remove(&ObjectRef::of(pod));
        }
    }

    /// A pod is given again only after it has changed.
    pub fn take(&mut self) -> HashMap<ObjectRef, Vec<PodResourceClaimStatus>> {
        mem::take(&mut self.0)
    }
}
