//! The pods with claims that have a node, and whose sandbox is not running there.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Pod;
use tranche_api::{delivery::containers_by_claim, has_ended, pod_condition};
use tranche_runtime::{Change, ObjectRef};

/// Nearly every pod starts within this time.
const FIRST_LOOK: Duration = Duration::from_secs(10);
const LATER_LOOKS: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct UnstartedPod {
    pub id: ObjectRef,
    pub node: String,
    /// The names of the `ResourceClaim`s that were made for Tranche.
    pub claims: Vec<String>,
}

/// Each with the time at which it is next due, by its UID.
#[derive(Default)]
pub struct UnstartedPods(HashMap<String, (UnstartedPod, Instant)>);

impl UnstartedPods {
    pub fn observe(&mut self, change: &Change<Pod>) {
        match change {
            Change::Apply(pod) => {
                let uid = pod.metadata.uid.as_deref().unwrap_or_default();
                let due_at = self.0.remove(uid).map(|(_, at)| at);
                if let Some(unstarted) = UnstartedPod::of(pod) {
                    let due_at = due_at.unwrap_or_else(|| Instant::now() + FIRST_LOOK);
                    self.0.insert(uid.into(), (unstarted, due_at));
                }
            }
            Change::Delete(pod) => drop(self.0.remove(&pod.uid)),
            Change::InitDone { .. } => {}
        }
    }

    /// Those that have waited for long enough to be looked at, or to be looked at again.
    pub fn take_due(&mut self) -> Vec<UnstartedPod> {
        let now = Instant::now();
        let due = self.0.values_mut().filter(|(_, at)| *at <= now);
        due.map(|(pod, at)| {
            *at = now + LATER_LOOKS;
            pod.clone()
        })
        .collect()
    }
}

impl UnstartedPod {
    fn of(pod: &Pod) -> Option<Self> {
        let node = pod.spec.as_ref()?.node_name.as_ref()?;
        let claims: Vec<_> = containers_by_claim(pod).into_keys().collect();
        let sandbox = pod_condition(pod, "PodReadyToStartContainers");
        let is_leaving = has_ended(pod) || pod.metadata.deletion_timestamp.is_some();
        let waits = !is_leaving && sandbox.is_none_or(|it| it.status != "True");
        (waits && !claims.is_empty()).then(|| Self {
            id: ObjectRef::of(pod),
            node: node.clone(),
            claims,
        })
    }
}
