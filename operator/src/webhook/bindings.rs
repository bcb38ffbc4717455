//! Admits another scheduler's Binding only if the leader has room for the pod on that node.
//!
//! `tranche_api::own_scheduler` has the steps. The question and the answer go through the pod's status,
//! so that any replica can ask.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::{Json, Router, extract::State, routing::post};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::Patch,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    },
    runtime::wait::await_condition,
};
use serde_json::json;
use tokio::time::timeout;
use tranche_api::{
    names::OWN_SCHEDULER,
    own_scheduler::{Reservation, no_room_label},
};
use tranche_core::unschedulable::NODES_REFUSED;
use tranche_runtime::{Lenient, ObjectRef};

use crate::pods::Pods;

/// The API server waits for 10 s in all, and then admits the Binding.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes(client: Client) -> Router {
    let endpoint = async |State(client), Json(review): Json<AdmissionReview<DynamicObject>>| {
        let response = match review.try_into() {
            Ok(request) => match admit(&client, &request).await {
                Ok(()) => AdmissionResponse::from(&request),
                Err(error) => AdmissionResponse::from(&request).deny(format!("{error:#}")),
            },
            Err(error) => AdmissionResponse::invalid(error),
        };
        Json(response.into_review())
    };
    Router::new()
        .route("/bindings", post(endpoint))
        .with_state(client)
}

/// Every Binding of that scheduler comes here, and only one for a pod with a share is ever refused.
async fn admit(client: &Client, request: &AdmissionRequest<DynamicObject>) -> Result<()> {
    let (Some(binding), Some(namespace), false) =
        (&request.object, &request.namespace, request.dry_run)
    else {
        return Ok(());
    };
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let Ok(Ok(pod)) = timeout(LOOKUP_TIMEOUT, pods.get(&binding.name_any())).await else {
        return Ok(());
    };
    let is_bound = pod
        .spec
        .as_ref()
        .is_some_and(|spec| spec.node_name.is_some());
    let node = binding.data["target"]["name"].as_str();
    let (Some(id), Some(node), false) = (pod.labels().get(OWN_SCHEDULER), node, is_bound) else {
        return Ok(());
    };
    let answer = timeout(ANSWER_TIMEOUT, async {
        reserve(client, &ObjectRef::of(&pod), node).await?;
        check_unlabelled(client, node, id).await
    });
    answer
        .await
        .map_err(|_| anyhow!("the leader of Tranche's operator did not answer in time"))?
}

async fn reserve(client: &Client, pod: &ObjectRef, node: &str) -> Result<()> {
    let pods = Pods::new(client.clone());
    let question = Reservation::Asked(node.into());
    let patch =
        json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [question.to_condition()]}});
    pods.patch_status(pod, &Patch::Strategic(patch)).await?;
    let is_answered =
        |latest: Option<&Pod>| latest.and_then(Reservation::of).as_ref() != Some(&question);
    let answered = await_condition(pods.api(pod), &pod.name, is_answered).await?;
    match answered.as_ref().and_then(Reservation::of) {
        Some(Reservation::Reserved(reserved)) if reserved == node => Ok(()),
        Some(Reservation::NoRoom(why)) => bail!("{NODES_REFUSED}{why}"),
        _ => bail!("node {node} has no room for the pod's share of a GPU"),
    }
}

/// The scheduler may have chosen the node just before it got the label. The kubelet would fail the pod.
async fn check_unlabelled(client: &Client, node: &str, id: &str) -> Result<()> {
    let nodes = Lenient::api(Api::<Node>::all(client.clone()));
    let object = nodes
        .get(node)
        .await?
        .into_readable()
        .context("the node cannot be read")?;
    ensure!(
        !object.labels().contains_key(&no_room_label(id)),
        "node {node} had no room for the pod's share of a GPU a moment ago"
    );
    Ok(())
}
