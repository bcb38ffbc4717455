//! Evicting a pod that holds GPU memory which another has booked.

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::json;
use tranche_api::{condition, reasons::EventReason};
use tranche_runtime::ObjectRef;

/// What an evicted pod gets, whatever it asked for: other pods are short of memory meanwhile.
const GRACE_SECONDS: u32 = 5;

/// Not through the eviction API, where a pod's own disruption budget could prevent it. The pod gets these
/// `conditions`, and one that says why it is disrupted.
pub async fn evict(
    client: &Client,
    pod: &ObjectRef,
    reason: EventReason,
    message: &str,
    mut conditions: Vec<Condition>,
) -> kube::Result<()> {
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    let this_pod = Preconditions {
        uid: Some(pod.uid.clone()),
        resource_version: None,
    };
    let params = DeleteParams::default()
        .grace_period(GRACE_SECONDS)
        .preconditions(this_pod);
    // A pod that will stay must not be marked as disrupted, which Jobs act on.
    api.delete(&pod.name, &params.clone().dry_run()).await?;
    conditions.push(condition(
        &[],
        "DisruptionTarget",
        true,
        reason.as_str(),
        message.into(),
    ));
    if let Err(error) = write_conditions(client, pod, &conditions).await {
        tracing::warn!(pod.namespace, pod.name, %error, "cannot record why a pod is evicted");
    }
    api.delete(&pod.name, &params).await?;
    Ok(())
}

pub async fn write_conditions(
    client: &Client,
    pod: &ObjectRef,
    conditions: &[impl serde::Serialize],
) -> kube::Result<()> {
    if conditions.is_empty() {
        return Ok(());
    }
    // A UID cannot be changed, so naming it keeps this off a successor of the same name.
    let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": conditions}});
    Api::<Pod>::namespaced(client.clone(), &pod.namespace)
        .patch_status(&pod.name, &PatchParams::default(), &Patch::Strategic(patch))
        .await?;
    Ok(())
}
