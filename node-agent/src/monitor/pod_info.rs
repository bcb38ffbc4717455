//! What Kubernetes says of a pod that holds memory which it has not booked. It may have been given
//! that card in another way.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{Api, Client, ResourceExt, api::ListParams};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tranche_api::{
    containers,
    names::{PLACEMENT, SLICES},
};
use tranche_device_plugin::{ContainerDevices, Kubelet};
use tranche_runtime::ObjectRef;

use crate::{driver::Card, neighbours};

/// On the API server's copy of a static pod: the UID under which the pod runs.
const MIRROR_OF: &str = "kubernetes.io/config.mirror";
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(3);

/// By the UID in the pod's cgroup. Nothing in a profile changes while its pod lives.
pub type Profiles = Mutex<HashMap<String, Profile>>;

#[derive(Clone, Debug)]
pub struct Profile {
    pub id: ObjectRef,
    pub has_placement: bool,
    /// The cards that another device plugin gave it.
    pub given: BTreeSet<String>,
    /// Whether it may have been given other cards, which the kubelet does not name.
    pub may_have_more: bool,
    /// Why it is never evicted for using a card without a share.
    pub exemption: Option<&'static str>,
}

impl Profile {
    /// `devices` are those that the kubelet lists for the pod.
    fn of(pod: &Pod, devices: &[ContainerDevices], cards: &[Card]) -> Self {
        let no_spec = PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&no_spec);
        let is_given = |card: &&Card| {
            let mut others = devices.iter().filter(|held| held.resource_name != SLICES);
            others.any(|held| {
                held.device_ids
                    .iter()
                    .any(|id| neighbours::may_be(&held.resource_name, id, card))
            })
        };
        let has_claims = spec
            .resource_claims
            .as_ref()
            .is_some_and(|claims| !claims.is_empty());
        // The kubelet lists nothing for an ordinary init container, or for a resource that a claim
        // stands in for.
        let last_stage = spec.init_containers.as_ref().map_or(0, Vec::len);
        let has_unlisted = containers::staged(spec).any(|(container, stages)| {
            let is_listed = |resource: &str| {
                stages.contains(&last_stage)
                    && devices.iter().any(|held| held.resource_name == resource)
            };
            containers::resources(container).any(|(resource, quantity)| {
                is_gpu(resource) && containers::whole_number(quantity) > 0 && !is_listed(resource)
            })
        });
        let exemption = if pod.annotations().contains_key(MIRROR_OF) {
            Some("it is a static pod")
        } else if pod
            .owner_references()
            .iter()
            .any(|owner| owner.kind == "DaemonSet")
        {
            Some("it belongs to a DaemonSet")
        } else if spec
            .priority_class_name
            .as_ref()
            .is_some_and(|name| name.starts_with("system-"))
        {
            Some("it has a system priority class")
        } else if has_claims {
            Some("a resource claim may have given it the card")
        } else if has_unlisted {
            Some("another device plugin may have given it the card")
        } else {
            None
        };
        Self {
            id: ObjectRef::of(pod),
            has_placement: pod.annotations().contains_key(PLACEMENT),
            given: cards
                .iter()
                .filter(is_given)
                .map(|card| card.uuid.to_string())
                .collect(),
            may_have_more: has_claims || has_unlisted,
            exemption,
        }
    }
}

/// Whether another device plugin may hand out cards under this resource.
fn is_gpu(resource: &str) -> bool {
    resource.starts_with("nvidia.com/") || resource.contains("gpu")
}

/// Makes a profile for each UID in `wanted`.
pub async fn look_up(
    client: Client,
    kubelet: &Kubelet,
    cards: &[Card],
    profiles: &Profiles,
    mut wanted: watch::Receiver<BTreeSet<String>>,
) -> Infallible {
    while wanted.changed().await.is_ok() {
        let mut missing = wanted.borrow_and_update().clone();
        missing.retain(|uid| !profiles.lock().contains_key(uid));
        if missing.is_empty() {
            continue;
        }
        // The API server cannot be asked for a UID, so the kubelet gives the names.
        let outlines = kubelet.pods().await.unwrap_or_else(|error| {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot tell which pods hold GPU memory"
            );
            Vec::new()
        });
        for id in outlines.iter().map(ObjectRef::of) {
            if !missing.contains(&id.uid) {
                continue;
            }
            match fetch(&client, kubelet, &id).await {
                Ok(Some((pod, devices))) => {
                    missing.remove(&id.uid);
                    profiles
                        .lock()
                        .insert(id.uid, Profile::of(&pod, &devices, cards));
                }
                Ok(None) => {}
                Err(error) => {
                    let error = format!("{error:#}");
                    tracing::warn!(id.namespace, id.name, error, "cannot tell a pod's cards");
                }
            }
        }
        if !missing.is_empty() {
            sleep(RETRY).await;
        }
    }
    std::future::pending().await
}

/// The whole pod and its devices, unless it has been deleted.
async fn fetch(
    client: &Client,
    kubelet: &Kubelet,
    id: &ObjectRef,
) -> Result<Option<(Pod, Vec<ContainerDevices>)>> {
    // The agent may list pods, and not get one.
    let by_name = ListParams::default().fields(&format!("metadata.name={}", id.name));
    let pods = Api::<Pod>::namespaced(client.clone(), &id.namespace);
    let listed = timeout(PATIENCE, pods.list(&by_name))
        .await
        .context("no answer")??;
    let is_it = |pod: &Pod| {
        pod.annotations()
            .get(MIRROR_OF)
            .or(pod.metadata.uid.as_ref())
            == Some(&id.uid)
    };
    let Some(pod) = listed.into_iter().find(is_it) else {
        return Ok(None);
    };
    let asks_others = pod.spec.iter().flat_map(containers::all).any(|container| {
        containers::resources(container).any(|(name, _)| name.contains('/') && name != SLICES)
    });
    let devices = if asks_others {
        kubelet.devices_of(&id.namespace, &id.name).await?
    } else {
        Vec::new()
    };
    Ok(Some((pod, devices)))
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::allotment::tests::cards;

    pub fn profile(metadata: Value, spec: Value, devices: &[ContainerDevices]) -> Profile {
        let pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        Profile::of(&pod, devices, &cards())
    }

    fn asking(resource: &str, count: &str) -> Value {
        json!([{"name": "c", "resources": {"limits": {resource: count}}}])
    }

    #[test]
    fn only_the_cards_that_the_kubelet_names_are_given() {
        let second = cards()[1].uuid.to_string();
        let devices = [
            ContainerDevices {
                resource_name: "nvidia.com/gpu".into(),
                device_ids: vec![second.clone()],
            },
            ContainerDevices {
                resource_name: SLICES.into(),
                device_ids: vec!["0".into()],
            },
        ];
        let app = asking("nvidia.com/gpu", "1");
        let found = profile(json!({}), json!({"containers": app}), &devices);
        assert_eq!((found.given, found.may_have_more), ([second].into(), false));
        assert_eq!(found.exemption, None);

        let both = json!({"containers": app, "initContainers": app});
        assert!(profile(json!({}), both, &devices).may_have_more);
    }

    #[test]
    fn some_pods_are_exempt() {
        let owned_by = |kind| json!({"ownerReferences": [{"apiVersion": "v1", "kind": kind, "name": "o", "uid": "u"}]});
        let none = json!({});
        for (metadata, spec, expected) in [
            (&none, json!({}), None),
            (
                &owned_by("ReplicaSet"),
                json!({"priorityClassName": "high"}),
                None,
            ),
            (
                &none,
                json!({"containers": asking("nvidia.com/gpu", "0")}),
                None,
            ),
            (
                &none,
                json!({"containers": asking("example.com/dongle", "1")}),
                None,
            ),
            (&owned_by("DaemonSet"), json!({}), Some("DaemonSet")),
            (
                &json!({"annotations": {MIRROR_OF: "abc"}}),
                json!({}),
                Some("static"),
            ),
            (
                &none,
                json!({"priorityClassName": "system-node-critical"}),
                Some("system"),
            ),
            (
                &none,
                json!({"resourceClaims": [{"name": "gpu"}]}),
                Some("claim"),
            ),
            (
                &none,
                json!({"initContainers": asking("nvidia.com/gpu", "1")}),
                Some("plugin"),
            ),
            (
                &none,
                json!({"containers": asking("nvidia.com/gpu", "1")}),
                Some("plugin"),
            ),
        ] {
            match (
                profile(metadata.clone(), spec.clone(), &[]).exemption,
                expected,
            ) {
                (Some(why), Some(word)) => assert!(why.contains(word), "{why}"),
                (found, _) => assert_eq!(found, expected, "{metadata} {spec}"),
            }
        }
    }
}
