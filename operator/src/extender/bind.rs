//! `bind`: writes a pod's node and its placement in one request, and never loses track of the outcome.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use backon::Retryable;
use kube::api::PostParams;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use tranche_api::names::PLACEMENT;
use tranche_runtime::ObjectRef;
use tranche_scheduler::{BindOutcome, PodInfo};

use crate::{
    index,
    leader::{Context, Timing, now},
};

/// After this long a bind can no longer land. It is twice the time for which an API server works on a
/// request.
const BIND_TIMEOUT: Duration = Duration::from_secs(120);
const CONFLICT: u16 = 409;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct BindingArgs {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

/// Books cards on the node and binds the pod there. If it were cancelled, the booking would leak.
pub async fn bind(ctx: Arc<Context>, args: BindingArgs) -> Result<()> {
    let id = ObjectRef {
        namespace: args.pod_namespace,
        name: args.pod_name,
        uid: args.pod_uid,
    };
    // The version that `filter` saw is nearly always the latest, which saves reading the pod.
    let reserved = ctx.scheduler.lock().reserved_pod(&id.uid);
    if let Some(info) = reserved {
        let result = try_bind(&ctx, &id, &info, &args.node).await;
        if !result.as_ref().is_err_and(is_conflict) {
            return result;
        }
    }
    let pod = ctx
        .pods
        .get(&id)
        .await?
        .context("the pod has been deleted or replaced")?;
    let info = index::pod_info(&pod)?;
    try_bind(&ctx, &id, &info, &args.node).await
}

fn is_conflict(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == CONFLICT)
}

async fn try_bind(
    ctx: &Arc<Context>,
    id: &ObjectRef,
    info: &Arc<PodInfo>,
    node: &str,
) -> Result<()> {
    let (placement, seen) = {
        let mut scheduler = ctx.scheduler.lock();
        let assignment = scheduler.begin_bind(info, node, now())?;
        let seen = scheduler.seen_at(&id.uid, &info.version);
        (
            index::placement(&assignment),
            seen.unwrap_or_else(Instant::now),
        )
    };
    let _permit = ctx.bind_permits.acquire().await;
    if let Err(error) = ctx.fence.confirm(seen).await {
        ctx.scheduler
            .lock()
            .finish_bind(&id.uid, BindOutcome::Failed);
        return Err(error);
    }
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {
            "name": id.name,
            "uid": id.uid,
            "resourceVersion": info.version,
            "annotations": {PLACEMENT: placement.to_annotation()},
        },
        "target": {"kind": "Node", "name": node},
    });
    let api = ctx.pods.api(id);
    let result = api
        .create_subresource::<_, IgnoredAny>("binding", &id.name, &PostParams::default(), &binding)
        .await;
    match &result {
        Ok(_) => ctx
            .scheduler
            .lock()
            .finish_bind(&id.uid, BindOutcome::Bound),
        Err(kube::Error::Api(status)) if status.code == CONFLICT => {
            ctx.scheduler.lock().reserve_again(info, now());
        }
        Err(kube::Error::Api(status)) if (400..500).contains(&status.code) => {
            ctx.scheduler
                .lock()
                .finish_bind(&id.uid, BindOutcome::Failed);
        }
        Err(_) => {
            let timing = ctx.config.timing;
            tokio::spawn(resolve_unknown_outcome(
                Arc::downgrade(ctx),
                id.clone(),
                timing,
            ));
        }
    }
    result?;
    Ok(())
}

/// Finds out what became of a bind that got no clear response, and makes it fail if it is still in
/// flight. If the pod refuses every update, the bind is waited out instead.
///
/// This ends with the session, because the next leader does the same as it takes over.
async fn resolve_unknown_outcome(session: Weak<Context>, id: ObjectRef, timing: Timing) {
    let began = Instant::now();
    let resolve = || async {
        let Some(ctx) = session.upgrade() else {
            return Ok(());
        };
        let pod = match ctx.pods.invalidate_writes(&id).await {
            Err(_) if began.elapsed() > BIND_TIMEOUT => ctx.pods.get(&id).await?,
            result => result?,
        };
        let node = pod.and_then(|pod| pod.spec?.node_name);
        let outcome = match node {
            Some(node) if !node.is_empty() => BindOutcome::Bound,
            _ => BindOutcome::Failed,
        };
        ctx.scheduler.lock().finish_bind(&id.uid, outcome);
        Ok(())
    };
    let log = |error: &kube::Error, _| {
        tracing::warn!(id.namespace, id.name, %error, "cannot find out whether a pod was bound; trying again");
    };
    // The retries have no limit, so no error comes back.
    let _ = resolve.retry(timing.backoff()).notify(log).await;
}
