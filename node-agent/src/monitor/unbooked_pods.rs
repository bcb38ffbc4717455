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
    delivery::is_own_claim,
    names::{PLACEMENT, SLICES},
};
use tranche_device_plugin::{Devices, Kubelet};
use tranche_runtime::ObjectRef;

use crate::{channels::changed, host::driver::Card, inventory::may_name_card};

/// On the API server's copy of a static pod: the UID under which the pod runs.
const MIRROR_OF: &str = "kubernetes.io/config.mirror";
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// By the UID in the pod's cgroup. Nothing in an entry changes while its pod lives.
pub type PodInfoCache = Mutex<HashMap<String, PodInfo>>;

#[derive(Clone, Debug)]
pub struct PodInfo {
    pub id: ObjectRef,
    pub has_placement: bool,
    /// The UUIDs of the cards that another device plugin gave it.
    pub given_cards: BTreeSet<String>,
    /// Whether it may have been given other cards, which the kubelet does not name.
    pub may_have_more_cards: bool,
    /// Why it is never evicted for using a card without a share.
    pub exemption: Option<&'static str>,
}

impl PodInfo {
    /// `devices` are those that the kubelet lists for the pod.
    fn of(pod: &Pod, devices: &[Devices], cards: &[Card]) -> Self {
        let no_spec = PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&no_spec);
        let is_given = |card: &&Card| {
            devices
                .iter()
                .any(|held| held.resource_name != SLICES && may_name_card(held, card))
        };
        let mut claims = spec.resource_claims.iter().flatten();
        let has_claims = claims.any(|claim| !is_own_claim(claim));
        let has_unlisted = asks_for_unlisted_cards(spec, devices);
        let priority_class = spec.priority_class_name.as_deref().unwrap_or_default();
        let mut owners = pod.owner_references().iter();
        let exemption = if pod.annotations().contains_key(MIRROR_OF) {
            Some("it is a static pod")
        } else if owners.any(|owner| owner.kind == "DaemonSet") {
            Some("it belongs to a DaemonSet")
        } else if priority_class.starts_with("system-") {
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
            given_cards: cards
                .iter()
                .filter(is_given)
                .map(|card| card.uuid.to_string())
                .collect(),
            may_have_more_cards: has_claims || has_unlisted,
            exemption,
        }
    }
}

/// The kubelet lists nothing for an ordinary init container, or for a resource that a claim stands
/// in for.
fn asks_for_unlisted_cards(spec: &PodSpec, devices: &[Devices]) -> bool {
    let last_stage = spec.init_containers.as_ref().map_or(0, Vec::len);
    containers::staged(spec).any(|(container, stages)| {
        let is_listed = |resource: &str| {
            stages.contains(&last_stage)
                && devices.iter().any(|held| held.resource_name == resource)
        };
        containers::resources(container).any(|(resource, quantity)| {
            is_gpu(resource) && containers::whole_number(quantity) > 0 && !is_listed(resource)
        })
    })
}

/// Whether another device plugin may hand out cards under this resource.
fn is_gpu(resource: &str) -> bool {
    resource.starts_with("nvidia.com/") || resource.contains("gpu")
}

/// Adds to the cache each pod whose UID is in `wanted`.
pub async fn look_up_pods(
    client: &Client,
    kubelet: &Kubelet,
    cards: &[Card],
    cache: &PodInfoCache,
    mut wanted: watch::Receiver<BTreeSet<String>>,
) -> Infallible {
    loop {
        changed(&mut wanted).await;
        let mut missing = wanted.borrow_and_update().clone();
        missing.retain(|uid| !cache.lock().contains_key(uid));
        if missing.is_empty() {
            continue;
        }
        // The API server cannot be asked for a UID, so the kubelet gives the names.
        let listed = kubelet.pods().await.unwrap_or_else(|error| {
            let error = format!("{error:#}");
            tracing::warn!(error, "cannot tell which pods hold GPU memory");
            Vec::new()
        });
        for id in listed.iter().map(ObjectRef::of) {
            if !missing.contains(&id.uid) {
                continue;
            }
            match fetch(client, kubelet, cards, &id).await {
                Ok(Some(info)) => {
                    missing.remove(&id.uid);
                    cache.lock().insert(id.uid, info);
                }
                Ok(None) => {}
                Err(error) => {
                    let error = format!("{error:#}");
                    tracing::warn!(
                        id.namespace,
                        id.name,
                        error,
                        "cannot tell which cards a pod was given"
                    );
                }
            }
        }
        if !missing.is_empty() {
            sleep(RETRY_INTERVAL).await;
        }
    }
}

/// It is `None` if the pod has been deleted.
async fn fetch(
    client: &Client,
    kubelet: &Kubelet,
    cards: &[Card],
    id: &ObjectRef,
) -> Result<Option<PodInfo>> {
    // The agent may list pods, and not get one.
    let by_name = ListParams::default().fields(&format!("metadata.name={}", id.name));
    let pods = Api::<Pod>::namespaced(client.clone(), &id.namespace);
    let listed = timeout(LIST_TIMEOUT, pods.list(&by_name))
        .await
        .context("the API server did not answer")??;
    let has_uid = |pod: &Pod| {
        let mirrored_uid = pod.annotations().get(MIRROR_OF);
        mirrored_uid.or(pod.metadata.uid.as_ref()) == Some(&id.uid)
    };
    let Some(pod) = listed.into_iter().find(has_uid) else {
        return Ok(None);
    };
    let devices = kubelet.devices_of(&pod).await?;
    Ok(Some(PodInfo::of(&pod, &devices, cards)))
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::host::driver::tests::cards;

    pub fn describe(metadata: Value, spec: Value, devices: &[Devices]) -> PodInfo {
        let pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        PodInfo::of(&pod, devices, &cards())
    }

    fn asking(resource: &str, count: &str) -> Value {
        json!([{"name": "c", "resources": {"limits": {resource: count}}}])
    }

    #[test]
    fn only_the_cards_that_the_kubelet_names_are_given() {
        let second = cards()[1].uuid.to_string();
        let devices = [
            Devices {
                resource_name: "nvidia.com/gpu".into(),
                device_ids: vec![second.clone()],
            },
            Devices {
                resource_name: SLICES.into(),
                device_ids: vec!["0".into()],
            },
        ];
        let app = asking("nvidia.com/gpu", "1");
        let found = describe(json!({}), json!({"containers": app}), &devices);
        assert_eq!(
            (found.given_cards, found.may_have_more_cards),
            ([second].into(), false)
        );
        assert_eq!(found.exemption, None);

        let both = json!({"containers": app, "initContainers": app});
        assert!(describe(json!({}), both, &devices).may_have_more_cards);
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
                describe(metadata.clone(), spec.clone(), &[]).exemption,
                expected,
            ) {
                (Some(why), Some(word)) => assert!(why.contains(word), "{why}"),
                (found, _) => assert_eq!(found, expected, "{metadata} {spec}"),
            }
        }
    }
}
