//! Gives a slot back to a claim that has lost its own although its pod has a node.
//!
//! `kube-scheduler` gives up a pod's claims when a bind seems to fail, and the pod can be bound all the
//! same, as when the API server restarts. Kubernetes never allocates the claims of a bound pod, so it would
//! keep its booking and never start.

use std::time::Duration;

use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;
use tranche_api::names::DRA_DRIVER;

use crate::{index::UnstartedPod, leader::Context};

const INTERVAL: Duration = Duration::from_secs(1);
/// Kubernetes frees only a claim that has this.
const FINALIZER: &str = "resource.kubernetes.io/delete-protection";
/// Slots stand for nothing, so no harm is done if another claim has this one too.
const SLOT: &str = "slot-0";

pub async fn run(ctx: &Context) {
    loop {
        let pods = ctx.unstarted_pods.lock().take_due();
        for pod in &pods {
            for claim in &pod.claims {
                if let Err(error) = allocate_if_lost(ctx, pod, claim).await {
                    tracing::warn!(pod.id.namespace, claim, %error, "cannot check the claim of a pod that has not started");
                }
            }
        }
        sleep(INTERVAL).await;
    }
}

async fn allocate_if_lost(ctx: &Context, pod: &UnstartedPod, name: &str) -> kube::Result<()> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
        "resource.k8s.io",
        "v1",
        "ResourceClaim",
    ));
    let api = Api::<DynamicObject>::namespaced_with(ctx.client.clone(), &pod.id.namespace, &kind);
    let claim = api.get_opt(name).await?;
    let Some(mut claim) = claim.filter(|claim| claim.data["status"]["allocation"].is_null()) else {
        return Ok(());
    };
    let params = PatchParams::default();
    let finalizer = Patch::Strategic(json!({"metadata": {"finalizers": [FINALIZER]}}));
    if !claim.finalizers().iter().any(|it| it == FINALIZER) {
        claim = api.patch(name, &params, &finalizer).await?;
    }
    let request = &claim.data["spec"]["devices"]["requests"][0]["name"];
    let slot = json!({"request": request, "driver": DRA_DRIVER, "pool": pod.node, "device": SLOT});
    let on_node = json!({"key": "metadata.name", "operator": "In", "values": [pod.node]});
    let status = Patch::Merge(json!({
        "metadata": {"resourceVersion": claim.resource_version()},
        "status": {
            "allocation": {
                "devices": {"results": [slot]},
                "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
            },
            "reservedFor": [{"resource": "pods", "name": pod.id.name, "uid": pod.id.uid}],
        },
    }));
    api.patch_status(name, &params, &status).await?;
    tracing::info!(
        pod.id.namespace,
        pod.id.name,
        "gave a bound pod's claim a slot again"
    );
    Ok(())
}
