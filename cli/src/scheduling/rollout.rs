//! A deadlocked rolling update: the new pod needs an old pod's memory, and the old pod leaves only
//! once the new one is ready.

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Pod},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use tranche_core::Bytes;

use super::capacity::booked_by;
use crate::model::{
    objects::{controller_of, is_ready, is_terminating, node_of},
    snapshot::Snapshot,
};

pub struct StalledRollout<'a> {
    pub deployment: &'a Deployment,
    /// The pods that are to be replaced.
    pub old_pods: Vec<&'a Pod>,
}

impl<'a> StalledRollout<'a> {
    /// The update that a Pending pod is part of, unless that update is still making progress.
    pub fn of(pending: &Pod, snapshot: &'a Snapshot) -> Option<Self> {
        let new_replica_set = &controller_of(pending)?.uid;
        let mut deployments = snapshot.deployments.iter();
        let deployment = deployments.find(|deployment| owns(deployment, pending))?;
        let (new_pods, old_pods): (Vec<&Pod>, Vec<&Pod>) = snapshot
            .pods
            .iter()
            .filter(|pod| node_of(pod).is_some() && owns(deployment, pod))
            .partition(|pod| controller_of(*pod).is_some_and(|set| set.uid == *new_replica_set));
        let is_older = |pod: &&Pod| pod.creation_timestamp() <= pending.creation_timestamp();
        let is_stalled = old_pods.iter().any(is_older)
            && new_pods.iter().all(|pod| is_ready(pod))
            && !old_pods.iter().any(|pod| is_terminating(pod));
        is_stalled.then_some(Self {
            deployment,
            old_pods,
        })
    }

    pub fn replaces(&self, pod: &Pod) -> bool {
        self.old_pods.iter().any(|old| old.uid() == pod.uid())
    }

    /// What each old pod has booked of each of its cards.
    pub fn old_bookings(&self) -> impl Iterator<Item = Bytes> {
        self.old_pods
            .iter()
            .flat_map(|pod| booked_by(pod).into_values())
    }

    /// Whether the Deployment starts new pods before it stops old ones, as it does by default.
    pub fn surges(&self) -> bool {
        let max_surge = self.deployment.spec.as_ref().and_then(|spec| {
            let rolling_update = spec.strategy.as_ref()?.rolling_update.as_ref()?;
            rolling_update.max_surge.as_ref()
        });
        match max_surge {
            Some(IntOrString::Int(count)) => *count > 0,
            Some(IntOrString::String(percent)) => percent != "0%",
            None => true,
        }
    }
}

/// ReplicaSets are not fetched. A Deployment names each of its own `NAME-HASH`, which is enough.
fn owns(deployment: &Deployment, pod: &Pod) -> bool {
    let replica_set = controller_of(pod).filter(|owner| owner.kind == "ReplicaSet");
    let name_and_hash = replica_set.and_then(|set| set.name.rsplit_once('-'));
    let selects_pod = || {
        let spec = deployment.spec.as_ref();
        let selector = spec.and_then(|spec| Selector::try_from(spec.selector.clone()).ok());
        selector.is_some_and(|selector| selector.matches(pod.labels()))
    };
    name_and_hash.map(|(name, _)| name) == deployment.metadata.name.as_deref()
        && deployment.metadata.namespace == pod.metadata.namespace
        && selects_pod()
}
