//! Puts Tranche's `ResourceClaimTemplate` in each namespace where a pod waits for its claims to be made.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::{Duration, Instant},
};

use kube::{
    Api, CustomResource,
    api::{Patch, PatchParams},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tranche_api::names::CLAIM_TEMPLATE;

use super::trigger::Trigger;
use crate::leader::{Context, FIELD_MANAGER};

const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// Every new pod lacks its claims for a moment, so a template is applied no more often than this.
const TIME_BETWEEN_WRITES: Duration = Duration::from_secs(10);

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(
    group = "resource.k8s.io",
    version = "v1",
    kind = "ResourceClaimTemplate",
    namespaced,
    schema = "disabled"
)]
struct TemplateSpec {
    spec: Value,
}

pub async fn run(ctx: &Context) {
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    let mut written_at = HashMap::<String, Instant>::new();
    loop {
        let namespaces = ctx.awaiting_claims.lock().namespaces();
        written_at.retain(|_, at| at.elapsed() < TIME_BETWEEN_WRITES);
        if namespaces.is_empty() {
            trigger.next_change().await;
            continue;
        }
        for namespace in namespaces {
            if let Entry::Vacant(entry) = written_at.entry(namespace) {
                apply(ctx, entry.key()).await;
                entry.insert(Instant::now());
            }
        }
        trigger.next_interval().await;
    }
}

async fn apply(ctx: &Context, namespace: &str) {
    let request = json!({"name": "slot", "exactly": {"deviceClassName": CLAIM_TEMPLATE}});
    let spec = json!({"devices": {"requests": [request]}});
    let template = ResourceClaimTemplate::new(CLAIM_TEMPLATE, TemplateSpec { spec });
    let api = Api::<ResourceClaimTemplate>::namespaced(ctx.client.clone(), namespace);
    let (params, patch) = (PatchParams::apply(FIELD_MANAGER), Patch::Apply(template));
    if let Err(error) = api.patch(CLAIM_TEMPLATE, &params, &patch).await {
        tracing::warn!(namespace, %error, "cannot write the ResourceClaimTemplate");
    }
}
