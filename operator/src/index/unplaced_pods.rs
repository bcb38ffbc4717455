//! The pods that keep their own scheduler, and have no cards yet.

use std::{collections::HashMap, sync::Arc, time::Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{
    has_ended,
    names::OWN_SCHEDULER,
    own_scheduler::{Reservation, no_room_label},
    pod_condition,
};
use tranche_runtime::{Change, ObjectRef};
use tranche_scheduler::PodInfo;

use super::pods::{awaits_placement, pod_info};

/// One version of such a pod.
pub struct UnplacedPod {
    pub id: ObjectRef,
    pub info: Arc<PodInfo>,
    pub seen: Instant,
    /// Set once its scheduler has bound it.
    pub node: Option<String>,
    pub reservation: Option<Reservation>,
    /// Whether its scheduler or the leader has found no place for it, at least once.
    pub has_waited: bool,
    pub no_room_label: String,
}

/// By UID.
#[derive(Default)]
pub struct UnplacedPods(HashMap<String, Arc<UnplacedPod>>);

impl UnplacedPods {
    pub fn observe(&mut self, change: &Change<Pod>) {
        match change {
            Change::Apply(pod) => {
                let uid = pod.uid().unwrap_or_default();
                self.0.remove(&uid);
                self.0
                    .extend(UnplacedPod::of(pod).map(|pod| (uid, Arc::new(pod))));
            }
            Change::Delete(pod) => drop(self.0.remove(&pod.uid)),
            Change::InitDone { .. } => {}
        }
    }

    /// The oldest first.
    pub fn all(&self) -> Vec<Arc<UnplacedPod>> {
        let mut pods: Vec<_> = self.0.values().cloned().collect();
        pods.sort_by(|a, b| (a.info.created, &a.id.name).cmp(&(b.info.created, &b.id.name)));
        pods
    }
}

impl UnplacedPod {
    fn of(pod: &Pod) -> Option<Self> {
        if !awaits_placement(pod) || has_ended(pod) || pod.metadata.deletion_timestamp.is_some() {
            return None;
        }
        let reservation = Reservation::of(pod);
        let scheduled = pod_condition(pod, "PodScheduled").and_then(|it| it.reason.as_deref());
        Some(Self {
            id: ObjectRef::of(pod),
            info: pod_info(pod).ok()?,
            seen: Instant::now(),
            node: pod
                .spec
                .as_ref()?
                .node_name
                .clone()
                .filter(|node| !node.is_empty()),
            has_waited: reservation.is_some() || scheduled == Some("Unschedulable"),
            reservation,
            no_room_label: no_room_label(pod.labels().get(OWN_SCHEDULER)?),
        })
    }
}
