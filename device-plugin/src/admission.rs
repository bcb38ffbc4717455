//! Which pod is the kubelet admitting? Its calls to a plugin do not say.
//!
//! It admits one pod at a time, and asks for that pod's containers in order. So the pod is the only
//! active one with a container that asks for slices and has not been allocated any.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{containers, names::SLICES};

use crate::proto::{ContainerResources, PodResources};

/// A pod that the kubelet is admitting.
#[derive(Debug)]
pub struct Admission {
    pub pod: Pod,
    /// The containers that the kubelet has yet to ask about, in order.
    pub remaining: VecDeque<SliceRequest>,
}

/// How many slices a container asks for.
#[derive(Debug)]
pub struct SliceRequest {
    pub container: String,
    pub count: u64,
}

/// Finds the pod, or fails rather than guess. `is_allocated` takes a pod's UID and a container.
pub fn identify(
    pods: &[Pod],
    active: &[PodResources],
    is_allocated: impl Fn(&str, &str) -> bool,
) -> Result<Admission> {
    let mut candidates: Vec<_> = pods
        .iter()
        .filter_map(|pod| Candidate::of(pod, active, &is_allocated))
        // The init containers of a running pod finished long ago.
        .filter(|candidate| !(candidate.only_init_remains && is_running(candidate.pod)))
        .collect();
    if candidates.is_empty() {
        // A kubelet that has lost its checkpoint asks again for pods that were allocated before.
        candidates = pods
            .iter()
            .filter_map(|pod| Candidate::of(pod, active, |_, _| false))
            .filter(|candidate| !candidate.only_init_remains)
            .collect();
    }
    match <[Candidate; 1]>::try_from(candidates) {
        Ok([candidate]) => Ok(Admission {
            pod: candidate.pod.clone(),
            remaining: candidate.remaining,
        }),
        Err(candidates) => bail!(
            "cannot tell which pod the kubelet is admitting, because {} pods are waiting for \
             slices; create the pod again",
            candidates.len()
        ),
    }
}

/// An active pod with containers that have not been allocated their slices.
struct Candidate<'a> {
    pod: &'a Pod,
    remaining: VecDeque<SliceRequest>,
    /// Whether they are all ordinary init containers, which the kubelet's list never shows.
    only_init_remains: bool,
}

impl<'a> Candidate<'a> {
    fn of(
        pod: &'a Pod,
        active: &[PodResources],
        is_allocated: impl Fn(&str, &str) -> bool,
    ) -> Option<Self> {
        let uid = pod.uid()?;
        let listed_pod = active.iter().find(|listed| {
            listed.name == pod.name_any()
                && Some(&listed.namespace) == pod.metadata.namespace.as_ref()
        })?;
        let listed = |name: &str| {
            let mut containers = listed_pod.containers.iter();
            containers.find(|container| container.name == name)
        };

        let mut remaining: VecDeque<_> = containers::all(pod.spec.as_ref()?)
            .map(|container| SliceRequest {
                container: container.name.clone(),
                count: containers::count(container, SLICES),
            })
            .filter(|request| request.count > 0)
            .collect();
        // The list never shows ordinary init containers, but they come before those that it does.
        let last_allocated = remaining.iter().rposition(|request| {
            listed(&request.container).is_some_and(holds_slices)
                || is_allocated(&uid, &request.container)
        });
        if let Some(last) = last_allocated {
            remaining.drain(..=last);
        }
        if remaining.is_empty() {
            return None;
        }
        let only_init_remains = remaining
            .iter()
            .all(|request| listed(&request.container).is_none());
        Some(Self {
            pod,
            remaining,
            only_init_remains,
        })
    }
}

fn holds_slices(container: &ContainerResources) -> bool {
    container
        .devices
        .iter()
        .any(|devices| devices.resource_name == SLICES && !devices.device_ids.is_empty())
}

fn is_running(pod: &Pod) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    phase == Some("Running")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::proto::ContainerDevices;

    fn pod(name: &str) -> Pod {
        let container = |name| json!({"name": name, "resources": {"limits": {SLICES: "4"}}});
        let spec = json!({"initContainers": [container("init")], "containers": [{"name": "log"}, container("app")]});
        serde_json::from_value(
            json!({"metadata": {"namespace": "n", "name": name, "uid": name}, "spec": spec}),
        )
        .unwrap()
    }

    fn active(name: &str, holds: bool) -> PodResources {
        let devices = holds.then(|| ContainerDevices {
            resource_name: SLICES.into(),
            device_ids: vec!["0".into()],
        });
        let containers = vec![ContainerResources {
            name: "app".into(),
            devices: devices.into_iter().collect(),
        }];
        PodResources {
            namespace: "n".into(),
            name: name.into(),
            containers,
        }
    }

    fn next(active: &[PodResources], is_allocated: impl Fn(&str, &str) -> bool) -> Result<String> {
        let admission = identify(&["old", "rejected", "new"].map(pod), active, is_allocated)?;
        Ok(format!(
            "{}/{}",
            admission.pod.name_any(),
            admission.remaining[0].container
        ))
    }

    #[test]
    fn pods_of_equal_size_are_told_apart() {
        let active = [active("old", true), active("new", false)];
        assert_eq!(next(&active, |uid, _| uid == "old").unwrap(), "new/init");
        assert_eq!(
            next(&active, |uid, name| uid == "old" || name == "init").unwrap(),
            "new/app"
        );
    }

    #[test]
    fn either_side_may_have_lost_its_records() {
        let active = [active("old", true), active("new", false)];
        assert_eq!(next(&active, |_, _| false).unwrap(), "new/init");
        assert_eq!(next(&active, |_, _| true).unwrap(), "new/init");
    }

    #[test]
    fn two_candidates_are_not_guessed_between() {
        assert!(next(&[active("old", false), active("new", false)], |_, _| false).is_err());
    }
}
