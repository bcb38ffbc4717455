//! Binding a pod and its placement in one write, without ever losing track of the outcome.

use std::sync::{Arc, Weak};

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::PostParams};
use serde::de::IgnoredAny;
use serde_json::json;
use tranche_api::names::PLACEMENT;

use super::{
    books::Claim,
    term::{RETRY, Term},
};
use crate::follow::Id;

/// Books cards on `node` and binds the pod there. It must be run to its end.
pub async fn bind(term: Arc<Term>, id: Id, node: String) -> Result<()> {
    let pods = Api::<Pod>::namespaced(term.client.clone(), &id.namespace);
    let pod = pods.get(&id.name).await?;
    ensure!(Id::of(&pod) == id, "the pod has been replaced");
    // Asked after the pod was read, so that the next leader's fence is sure to void this bind.
    ensure!(term.is_current().await?, "this replica no longer leads");

    let claim = Claim::of(&pod)?;
    let placement = term.books.lock().begin_bind(&claim, &node).map_err(|why| anyhow!(why))?;
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {
            "name": id.name,
            "uid": id.uid,
            "resourceVersion": pod.metadata.resource_version,
            "annotations": {PLACEMENT: placement.to_annotation()},
        },
        "target": {"kind": "Node", "name": node},
    });
    let result = pods
        .create_subresource::<_, IgnoredAny>("binding", &id.name, &PostParams::default(), &binding)
        .await;
    match &result {
        Ok(_) => term.books.lock().bind_ended(&id.uid, true),
        Err(kube::Error::Api(status)) if (400..500).contains(&status.code) => {
            term.books.lock().bind_ended(&id.uid, false)
        }
        Err(_) => _ = tokio::spawn(settle(Arc::downgrade(&term), id)),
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
