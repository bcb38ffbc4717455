//! The scheduler extender protocol: `filter`, `preempt` and `bind`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Office, books::Claim, term::Term};
use crate::follow::Id;

/// The scheduler starts asking as soon as it leads, a moment before the books are whole.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_BODY: usize = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct FilterArgs {
    pod: Pod,
    node_names: Vec<String>,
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
            post(async |State(office), Json(args)| answer(filter(office, args).await)),
        )
        .route(
            "/preempt",
            post(async |State(office), Json(args)| answer(preempt(office, args).await)),
        )
        .route("/bind", post(async |State(office), Json(args)| answer(bind(office, args).await)))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(office)
}

fn answer(result: Result<Value>) -> Json<Value> {
    Json(result.unwrap_or_else(|error| json!({"Error": format!("{error:#}")})))
}

async fn term(mut office: Office) -> Result<Arc<Term>> {
    let term = tokio::time::timeout(PATIENCE, office.wait_for(Option::is_some)).await;
    term.ok().and_then(|term| term.ok()?.clone()).context("the operator is still reading its books")
}

async fn filter(office: Office, FilterArgs { pod, node_names }: FilterArgs) -> Result<Value> {
    let term = term(office).await?;
    let fitting = Claim::of(&pod)
        .map_err(|problems| problems.to_string())
        .and_then(|claim| term.books.lock().reserve(&claim, &node_names, Instant::now()));
    let (mut fitting, why) = match fitting {
        Ok(fitting) => (fitting, "another is a better fit".to_owned()),
        Err(why) => (Vec::new(), why),
    };
    // The scheduler puts the number of nodes in front.
    let why = format!("node(s) refused: {why}");
    if !pod.spec.as_ref().is_some_and(has_preferences) {
        fitting.truncate(1);
    }
    // Unresolvable, because the scheduler would otherwise evict pods without freeing any one card.
    let chosen: HashSet<_> = fitting.iter().copied().collect();
    let refused: HashMap<_, _> =
        node_names.iter().filter(|node| !chosen.contains(node)).map(|node| (node, &why)).collect();
    Ok(json!({"NodeNames": fitting, "FailedAndUnresolvableNodes": refused}))
}

/// Whether the pod says which nodes it would rather have. If so, the scheduler gets to choose.
fn has_preferences(spec: &PodSpec) -> bool {
    let affinity = json!(spec.affinity);
    let prefers = |kind: &str| {
        let terms = affinity[kind]["preferredDuringSchedulingIgnoredDuringExecution"].as_array();
        terms.is_some_and(|terms| !terms.is_empty())
    };
    ["nodeAffinity", "podAffinity", "podAntiAffinity"].into_iter().any(prefers)
        || spec
            .topology_spread_constraints
            .iter()
            .flatten()
            .any(|rule| rule.when_unsatisfiable == "ScheduleAnyway")
}

/// Lets the scheduler evict for CPU or memory only where the pod would then find a card too.
async fn preempt(office: Office, args: PreemptArgs) -> Result<Value> {
    let (term, claim) = (term(office).await?, Claim::of(&args.pod)?);
    let mut candidates = args.node_name_to_meta_victims;
    let mut books = term.books.lock();
    candidates.retain(|node, victims| {
        let uids: Vec<_> =
            victims.pods.iter().flatten().map(|victim| victim.uid.as_str()).collect();
        books.fits_without(&claim, node, &uids)
    });
    Ok(json!({"NodeNameToMetaVictims": candidates}))
}

async fn bind(office: Office, args: BindArgs) -> Result<Value> {
    let id = Id { namespace: args.pod_namespace, name: args.pod_name, uid: args.pod_uid };
    // In a task of its own, so that it ends even if the scheduler hangs up.
    tokio::spawn(super::bind::bind(term(office).await?, id, args.node)).await??;
    Ok(json!({}))
}
