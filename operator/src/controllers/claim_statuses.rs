//! Frees the pods with several claims that are caught by kubernetes/kubernetes#138407.
//!
//! Once such a pod's status lacks one claim, Kubernetes' controller applies only the missing entry, which
//! removes the others, and so on for ever. The pod can neither start nor end. Applying the entries that it
//! has makes the operator their second owner, so that the controller's next write leaves them.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::trigger::Trigger;
use crate::leader::Context;

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// It owns nothing else, since an apply gives up whatever it leaves out.
const FIELD_MANAGER: &str = "tranche-claim-statuses";

pub async fn run(ctx: &Context) {
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    loop {
        let pods = ctx.partial_claims.lock().take();
        for (pod, named) in pods {
            let patch = Patch::Apply(json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"uid": pod.uid},
                "status": {"resourceClaimStatuses": named},
            }));
            let api = Api::<Pod>::namespaced(ctx.client.clone(), &pod.namespace);
            let params = PatchParams::apply(FIELD_MANAGER);
            if let Err(error) = api.patch_status(&pod.name, &params, &patch).await {
                tracing::warn!(pod.namespace, pod.name, %error, "cannot keep a pod's claims in its status");
            }
        }
        trigger.next_change().await;
    }
}
