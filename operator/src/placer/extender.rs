//! The scheduler extender protocol: `filter`, `preempt` and `bind`.

use std::{borrow::Cow, collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{Json, Router, body::Bytes, extract::State, routing::post};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tranche_runtime::{ObjectRef, http::Limits};

use super::{
    Office,
    evict::evict,
    term::{Term, now},
};
use tranche_scheduler::{Claim, Refusal};

/// The scheduler starts asking as soon as it leads, a moment before the books are whole.
const PATIENCE: Duration = Duration::from_secs(10);
/// The scheduler binds each pod on a connection of its own, and keeps an idle one for 90 s.
pub const LIMITS: Limits = Limits {
    body: 16 << 20,
    answer: Duration::from_secs(30),
    idle: Duration::from_secs(120),
    connections: 4096,
};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct FilterArgs<'a> {
    pod: Pod,
    #[serde(borrow)]
    node_names: Vec<Name<'a>>,
}

/// One of thousands in each question, so it is not copied.
#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl AsRef<str> for Name<'_> {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PreemptArgs {
    pod: Pod,
    node_name_to_meta_victims: HashMap<String, Victims>,
}

#[derive(Deserialize, Serialize)]
struct Victims {
    #[serde(rename = "Pods")]
    pods: Option<Vec<Victim>>,
    #[serde(rename = "NumPDBViolations")]
    budget_violations: i64,
}

#[derive(Deserialize, Serialize)]
struct Victim {
    #[serde(rename = "UID")]
    uid: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BindArgs {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

pub fn routes(office: Office) -> Router {
    Router::new()
        .route(
            "/filter",
            post(async |State(office), body: Bytes| answer(filter(office, &body).await)),
        )
        .route(
            "/preempt",
            post(async |State(office), Json(args)| answer(preempt(office, args).await)),
        )
        .route(
            "/bind",
            post(async |State(office), Json(args)| answer(bind(office, args).await)),
        )
        .with_state(office)
}

fn answer(result: Result<Value>) -> Json<Value> {
    Json(result.unwrap_or_else(|error| json!({"Error": format!("{error:#}")})))
}

async fn term(mut office: Office) -> Result<Arc<Term>> {
    let term = tokio::time::timeout(PATIENCE, office.wait_for(Option::is_some)).await;
    term.ok()
        .and_then(|term| term.ok()?.clone())
        .context("the operator is still reading its books")
}

async fn filter(office: Office, body: &[u8]) -> Result<Value> {
    let FilterArgs { pod, node_names } = serde_json::from_slice(body)?;
    let term = term(office).await?;
    // The scheduler would otherwise run ahead of the API server without bound.
    drop(term.binds.acquire().await);
    let all = pod.spec.as_ref().is_some_and(has_preferences);
    let fitting = Claim::of(&pod)
        .map_err(|problems| problems.to_string().into())
        .and_then(|claim| term.books.lock().reserve(&claim, &node_names, all, now()));
    let Refusal { why, eviction } = match fitting {
        Ok(nodes) => return Ok(json!({"NodeNames": nodes})),
        Err(refusal) => refusal,
    };
    if let Some(eviction) = eviction {
        tokio::spawn(evict(term, eviction));
    }
    // The scheduler puts the number of nodes in front.
    let why = format!("node(s) refused: {why}");
    // Unresolvable, because the scheduler would otherwise evict pods without freeing any one card.
    let refused: HashMap<_, _> = node_names.iter().map(|node| (&node.0, &why)).collect();
    Ok(json!({"NodeNames": [], "FailedAndUnresolvableNodes": refused}))
}

/// Whether the pod says which nodes it would rather have. If so, the scheduler gets to choose.
fn has_preferences(spec: &PodSpec) -> bool {
    let affinity = json!(spec.affinity);
    let prefers = |kind: &str| {
        let terms = affinity[kind]["preferredDuringSchedulingIgnoredDuringExecution"].as_array();
        terms.is_some_and(|terms| !terms.is_empty())
    };
    ["nodeAffinity", "podAffinity", "podAntiAffinity"]
        .into_iter()
        .any(prefers)
        || spec
            .topology_spread_constraints
            .iter()
            .flatten()
            .any(|rule| rule.when_unsatisfiable == "ScheduleAnyway")
}

/// Lets the scheduler evict for CPU or memory only where the pod would then find a card too, and
/// has it evict those in the way of that.
async fn preempt(office: Office, args: PreemptArgs) -> Result<Value> {
    let (term, claim) = (term(office).await?, Claim::of(&args.pod)?);
    let mut offered = args.node_name_to_meta_victims;
    let uids = |(node, victims): (&String, &mut Victims)| {
        (
            node.clone(),
            victims
                .pods
                .take()
                .into_iter()
                .flatten()
                .map(|pod| pod.uid)
                .collect(),
        )
    };
    let mut plans = offered.iter_mut().map(uids).collect();
    term.books
        .lock()
        .complete_victims(&claim, &mut plans, now());
    let kept = plans.into_iter().filter_map(|(node, uids)| {
        let pods = Some(uids.into_iter().map(|uid| Victim { uid }).collect());
        offered
            .remove_entry(&node)
            .map(|(node, victims)| (node, Victims { pods, ..victims }))
    });
    Ok(json!({"NodeNameToMetaVictims": kept.collect::<HashMap<_, _>>()}))
}

async fn bind(office: Office, args: BindArgs) -> Result<Value> {
    let id = ObjectRef {
        namespace: args.pod_namespace,
        name: args.pod_name,
        uid: args.pod_uid,
    };
    // In a task of its own, so that it ends even if the scheduler hangs up.
    tokio::spawn(super::bind::bind(term(office).await?, id, args.node)).await??;
    Ok(json!({}))
}
