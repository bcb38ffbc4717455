//! Which pod is the kubelet admitting? Its calls to a plugin do not say.
//!
//! It admits one pod at a time, and asks for that pod's containers in order. So the pod is the only
//! active one with a container that asks for slices and has not been served.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{containers, names::SLICES};

use crate::proto::PodResources;

/// A pod, and its containers that are still to be served, with the slices that each asks for.
#[derive(Debug)]
pub struct Admission {
    pub pod: Pod,
    pub remaining: VecDeque<(String, u64)>,
}

/// Finds the pod, or fails rather than guess. `assigned` takes a pod's UID and a container.
pub fn identify(
    pods: &[Pod],
    active: &[PodResources],
    assigned: impl Fn(&str, &str) -> bool,
) -> Result<Admission> {
    let mut found = unserved(pods, active, assigned, true);
    if found.is_empty() {
        // A kubelet that has lost its checkpoint asks again for pods that were served before.
        found = unserved(pods, active, |_, _| false, false);
    }
    match <[Admission; 1]>::try_from(found) {
        Ok([admission]) => Ok(admission),
        Err(found) => bail!(
            "cannot tell which pod is being admitted: {} could be",
            found.len()
        ),
    }
}

fn unserved(
    pods: &[Pod],
    active: &[PodResources],
    assigned: impl Fn(&str, &str) -> bool,
    even_started: bool,
) -> Vec<Admission> {
    let admission = |pod: &Pod| {
        let named = |other: &&PodResources| {
            other.name == pod.name_any()
                && Some(&other.namespace) == pod.metadata.namespace.as_ref()
        };
        let listed = &active.iter().find(named)?.containers;
        let holds = |name: &str| {
            let holdings = listed
                .iter()
                .filter(|holder| holder.name == name)
                .flat_map(|holder| &holder.devices);
            holdings
                .filter(|holding| holding.resource_name == SLICES)
                .any(|holding| !holding.device_ids.is_empty())
        };
        let asking = containers::all(pod.spec.as_ref()?)
            .map(|c| (c.name.clone(), containers::count(c, SLICES)));
        let mut remaining: VecDeque<_> = asking.filter(|(_, slices)| *slices > 0).collect();
        // The list never shows ordinary init containers, but they come before those that it does.
        let uid = pod.uid()?;
        let served = remaining
            .iter()
            .rposition(|(name, _)| holds(name) || assigned(&uid, name));
        remaining.drain(..served.map_or(0, |last| last + 1));
        let only_init = remaining
            .iter()
            .all(|(name, _)| listed.iter().all(|holder| holder.name != *name));
        let running = pod
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref())
            == Some("Running");
        let long_done = only_init && (running || !even_started);
        (!remaining.is_empty() && !long_done).then(|| Admission {
            pod: pod.clone(),
            remaining,
        })
    };
    pods.iter().filter_map(admission).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::proto::{ContainerDevices, ContainerResources};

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

    fn next(active: &[PodResources], assigned: impl Fn(&str, &str) -> bool) -> Result<String> {
        let admission = identify(&["old", "rejected", "new"].map(pod), active, assigned)?;
        Ok(format!(
            "{}/{}",
            admission.pod.name_any(),
            admission.remaining[0].0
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
