//! Binding a pod and its placement in one write, without ever losing track of the outcome.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

use anyhow::{Result, anyhow, ensure};
use kube::api::PostParams;
use serde::de::IgnoredAny;
use serde_json::json;
use tranche_api::names::PLACEMENT;
use tranche_controller::Id;

use super::term::{RETRY, Term, now};
use crate::books::Claim;

/// Books cards on `node` and binds the pod there. It must be run to its end.
pub async fn bind(term: Arc<Term>, id: Id, node: String) -> Result<()> {
    let reserved = term.books.lock().reserved_claim(&id.uid);
    if let Some(claim) = reserved {
        // The scheduler's copy of the pod nearly always is the latest, which saves reading it.
        match attempt(&term, &id, &claim, &node).await {
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 409) =>
                {}
            result => return result,
        }
    }
    let pod = term.pods(&id).get(&id.name).await?;
    ensure!(Id::of(&pod) == id, "the pod has been replaced");
    attempt(&term, &id, &*Claim::of(&pod)?, &node).await
}

async fn attempt(term: &Arc<Term>, id: &Id, claim: &Claim, node: &str) -> Result<()> {
    let (placement, seen) = {
        let mut books = term.books.lock();
        let placement = books.begin_bind(claim, node, now()).map_err(|why| anyhow!(why))?;
        (placement, books.seen_at(&id.uid, claim.version()).unwrap_or_else(Instant::now))
    };
    let _turn = term.binds.acquire().await;
    term.confirm(seen).await.inspect_err(|_| term.books.lock().bind_ended(&id.uid, false))?;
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
    let result =
        pods.create_subresource::<_, IgnoredAny>("binding", &id.name, &params, &binding).await;
    match &result {
        Ok(_) => term.books.lock().bind_ended(&id.uid, true),
        Err(kube::Error::Api(status)) if (400..500).contains(&status.code) => {
            term.books.lock().bind_ended(&id.uid, false)
        }
        Err(_) => _ = tokio::spawn(settle(Arc::downgrade(term), id.clone())),
    }
    Ok(result.map(drop)?)
}

/// Finds out what became of a bind that got no clear answer. The touch voids it if it is still on
/// its way. Ends with the term, since the next leader's fence does the same.
async fn settle(term: Weak<Term>, id: Id) {
    while let Some(term) = term.upgrade() {
        match term.touch(&id).await {
            Ok(pod) => {
                let bound =
                    pod.and_then(|pod| pod.spec?.node_name).is_some_and(|node| !node.is_empty());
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
