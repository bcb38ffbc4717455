//! A rolling update whose new pod needs the room of an old pod, which leaves only once the new one is ready.

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Pod},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use tranche_api::pod_condition;

use crate::snapshot::{Snapshot, controller_of, node_of};

pub struct Rollout<'a> {
    deployment: &'a Deployment,
    /// The pods that are to be replaced.
    pub old: Vec<&'a Pod>,
}

impl<'a> Rollout<'a> {
    /// The update that a waiting pod is part of, unless that is still moving.
    pub fn stalled_at(pod: &Pod, facts: &'a Snapshot) -> Option<Self> {
        let own_set = &controller_of(pod)?.uid;
        let deployment = facts
            .deployments
            .iter()
            .find(|deployment| owns(deployment, pod))?;
        let placed = facts.pods.iter().filter(|other| node_of(other).is_some());
        let (new, old): (Vec<_>, Vec<_>) = placed
            .filter(|other| owns(deployment, other))
            .partition(|other| controller_of(*other).is_some_and(|set| set.uid == *own_set));
        let is_starting = |new: &&Pod| {
            pod_condition(new, "Ready").is_none_or(|condition| condition.status != "True")
        };
        let is_leaving = |old: &&Pod| old.metadata.deletion_timestamp.is_some();
        let is_newer = |old: &&Pod| old.creation_timestamp() > pod.creation_timestamp();
        let is_stalled = !old.is_empty()
            && !new.iter().any(is_starting)
            && !old.iter().any(is_leaving)
            && !old.iter().all(is_newer);
        is_stalled.then_some(Self { deployment, old })
    }

    pub fn includes(&self, pod: &Pod) -> bool {
        self.old.iter().any(|old| old.uid() == pod.uid())
    }

    pub fn cure(&self) -> [String; 2] {
        let (name, namespace) = (
            self.deployment.name_any(),
            self.deployment.namespace().unwrap_or_default(),
        );
        let strategy = self
            .deployment
            .spec
            .as_ref()
            .and_then(|spec| spec.strategy.as_ref());
        let surge = strategy.and_then(|all| all.rolling_update.as_ref()?.max_surge.as_ref());
        let surges = match surge {
            Some(IntOrString::Int(count)) => *count > 0,
            Some(IntOrString::String(percent)) => percent != "0%",
            None => true,
        };
        let patch = format!("kubectl patch -n {namespace} deployment {name} -p");
        let cure = if surges {
            format!(
                r#"With maxSurge: 0 an old pod goes first: {patch} '{{"spec":{{"strategy":{{"rollingUpdate":{{"maxSurge":0,"maxUnavailable":1}}}}}}}}'"#
            )
        } else {
            format!(
                "Raise maxUnavailable in the strategy of {name}, so that more old pods go first."
            )
        };
        let cause = format!(
            "The old pods of the Deployment {name} are in its way, and its rolling update keeps them until this one is ready."
        );
        [cause, cure]
    }
}

/// A Deployment names each of its ReplicaSets after itself.
fn owns(deployment: &Deployment, pod: &Pod) -> bool {
    let set = controller_of(pod).filter(|owner| owner.kind == "ReplicaSet");
    let stem = set
        .and_then(|set| set.name.rsplit_once('-'))
        .map(|(stem, _)| stem);
    let selects = || {
        let selector = Selector::try_from(deployment.spec.as_ref()?.selector.clone()).ok()?;
        Some(selector.matches(pod.labels()))
    };
    stem == deployment.metadata.name.as_deref()
        && deployment.metadata.namespace == pod.metadata.namespace
        && selects() == Some(true)
}
