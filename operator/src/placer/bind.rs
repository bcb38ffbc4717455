//! Binding a pod and its placement in one write, without ever losing track of the outcome.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use serde::de::IgnoredAny;
use serde_json::json;
use tranche_api::names::PLACEMENT;
use tranche_runtime::{Lenient, ObjectRef};

use super::term::{RETRY, Term, now};
use tranche_scheduler::Claim;

/// Twice the time for which an API server works on a request.
const LONGEST_BIND: Duration = Duration::from_secs(120);

/// Books cards on `node` and binds the pod there. It must be run to its end.
pub async fn bind(term: Arc<Term>, id: ObjectRef, node: String) -> Result<()> {
    let reserved = term.books.lock().reserved_claim(&id.uid);
    if let Some(claim) = reserved {
        // The scheduler's copy of the pod nearly always is the latest, which saves reading it.
        match attempt(&term, &id, &claim, &node).await {
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 409) =>
                {}
            result => return result,
        }
    }
    let pod = read(&term, &id)
        .await?
        .context("the pod has gone or been replaced")?;
    attempt(&term, &id, &*Claim::of(&pod)?, &node).await
}

async fn attempt(term: &Arc<Term>, id: &ObjectRef, claim: &Claim, node: &str) -> Result<()> {
    let (placement, seen) = {
        let mut books = term.books.lock();
        let placement = books
            .begin_bind(claim, node, now())
            .map_err(|why| anyhow!(why))?;
        (
            placement,
            books
                .seen_at(&id.uid, claim.version())
                .unwrap_or_else(Instant::now),
        )
    };
    let _turn = term.binds.acquire().await;
    term.confirm(seen)
        .await
        .inspect_err(|_| term.books.lock().bind_ended(&id.uid, false))?;
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {
            "name": id.name,
            "uid": id.uid,
            "resourceVersion": claim.version(),
            "annotations": {PLACEMENT: placement.to_annotation()},
        },
        "target": {"kind": "Node", "name": node},
    });
    let (pods, params) = (term.pods(id), PostParams::default());
    let result = pods
        .create_subresource::<_, IgnoredAny>("binding", &id.name, &params, &binding)
        .await;
    match &result {
        Ok(_) => term.books.lock().bind_ended(&id.uid, true),
        Err(kube::Error::Api(status)) if (400..500).contains(&status.code) => {
            term.books.lock().bind_ended(&id.uid, false)
        }
        Err(_) => _ = tokio::spawn(settle(Arc::downgrade(term), id.clone())),
    }
    Ok(result.map(drop)?)
}

async fn read(term: &Term, id: &ObjectRef) -> kube::Result<Option<Pod>> {
    let pod = Lenient::api(term.pods(id)).get_opt(&id.name).await?;
    Ok(pod
        .and_then(Lenient::into_readable)
        .filter(|pod| ObjectRef::of(pod) == *id))
}

/// Finds out what became of a bind that got no clear answer, and voids it if it is still on its way.
/// If the pod refuses every change, the bind is waited out. Ends with the term, since the next
/// leader's fence does the same.
async fn settle(term: Weak<Term>, id: ObjectRef) {
    let began = tokio::time::Instant::now();
    while let Some(term) = term.upgrade() {
        let outcome = match term.void(&id).await {
            Err(_) if began.elapsed() > LONGEST_BIND => read(&term, &id).await,
            outcome => outcome,
        };
        match outcome {
            Ok(pod) => {
                let bound = pod
                    .and_then(|pod| pod.spec?.node_name)
                    .is_some_and(|node| !node.is_empty());
                return term.books.lock().bind_ended(&id.uid, bound);
            }
            Err(error) => {
                tracing::warn!(id.namespace, id.name, %error, "the outcome of a bind is unknown")
            }
        }
        drop(term);
        tokio::time::sleep(RETRY).await;
    }
}
