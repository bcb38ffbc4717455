//! With DRA, gives each container with a share a claim, which makes the kubelet call the agent.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};
use tranche_api::{containers, delivery::Delivery, names::CLAIM_TEMPLATE, request::Request};

use crate::webhook::json::{CONTAINER_LISTS, container_mut, ensure_list, items};

/// Leaves a pod with exactly the claims that it should have. `spec` and `request` must have been read
/// from it.
pub fn write(pod: &mut Value, spec: &PodSpec, request: &Request, delivery: Delivery) {
    remove(pod);
    if delivery != Delivery::Dra {
        return;
    }
    let all = containers::all(spec).enumerate();
    let holders = all.filter(|(_, container)| request.includes(&container.name));
    for (number, (index, _)) in holders.enumerate() {
        let name = format!("{CLAIM_TEMPLATE}-{number}");
        ensure_list(&mut container_mut(pod, index)["resources"]["claims"])
            .push(json!({"name": name}));
        let claim = json!({"name": name, "resourceClaimTemplateName": CLAIM_TEMPLATE});
        ensure_list(&mut pod["spec"]["resourceClaims"]).push(claim);
    }
}

/// Takes Tranche's claims out of a pod.
pub fn remove(pod: &mut Value) {
    let own: Vec<_> = items(&pod["spec"]["resourceClaims"])
        .iter()
        .filter(|claim| claim["resourceClaimTemplateName"] == CLAIM_TEMPLATE)
        .map(|claim| claim["name"].clone())
        .collect();
    if own.is_empty() {
        return;
    }
    let remove_from = |parent: &mut Value, field: &str| {
        if let Some(Value::Array(claims)) = parent.get_mut(field) {
            claims.retain(|claim| !own.contains(&claim["name"]));
            if claims.is_empty() {
                parent.as_object_mut().map(|fields| fields.remove(field));
            }
        }
    };
    remove_from(&mut pod["spec"], "resourceClaims");
    for list in CONTAINER_LISTS {
        let containers = pod["spec"].get_mut(list).and_then(Value::as_array_mut);
        for container in containers.into_iter().flatten() {
            if let Some(resources) = container.get_mut("resources") {
                remove_from(resources, "claims");
            }
        }
    }
}
