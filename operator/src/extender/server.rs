//! The extender's routes.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use axum::{Json, Router, body::Bytes, extract::State, routing::post};
use serde_json::{Value, json};
use tokio::time::timeout;
use tranche_runtime::http::{Limits, Server};

use super::{
    bind::{BindingArgs, bind},
    filter::filter,
    preempt::{PreemptionArgs, preempt},
    prioritize::prioritize,
};
use crate::{
    leader::{Context, CurrentLeader},
    metrics::{Metrics, timed},
};

/// How long a request waits for the session. `kube-scheduler` starts to call as soon as it has the
/// Lease, which is a moment before the operator has read the cluster.
const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
/// `kube-scheduler` binds each pod on a connection of its own, and keeps an idle one for 90 s.
const LIMITS: Limits = Limits {
    body: 16 << 20,
    answer: Duration::from_secs(30),
    idle: Duration::from_secs(120),
    connections: 4096,
};

/// Serves until it is dropped.
pub async fn serve(address: SocketAddr, leader: CurrentLeader, metrics: &Metrics) -> Result<()> {
    let routes = Router::new()
        .route(
            "/filter",
            post(async |State(leader), body: Bytes| respond(on_filter(leader, &body).await)),
        )
        .route(
            "/prioritize",
            post(async |Json(args)| Json(prioritize(&args))),
        )
        .route(
            "/preempt",
            post(async |State(leader), Json(args)| respond(on_preempt(leader, args).await)),
        )
        .route(
            "/bind",
            post(async |State(leader), Json(args)| respond(on_bind(leader, args).await)),
        )
        .with_state(leader);
    let server = Server::open(address, LIMITS)?;
    server.serve(timed(routes, &metrics.extender)).await
}

async fn on_filter(leader: CurrentLeader, body: &[u8]) -> Result<Value> {
    let args = serde_json::from_slice(body)?;
    Ok(filter(session(leader).await?, args).await)
}

async fn on_preempt(leader: CurrentLeader, args: PreemptionArgs) -> Result<Value> {
    let ctx = session(leader).await?;
    preempt(&ctx, args)
}

async fn on_bind(leader: CurrentLeader, args: BindingArgs) -> Result<Value> {
    let ctx = session(leader).await?;
    // In a task of its own, the bind runs to its end even if `kube-scheduler` hangs up.
    tokio::spawn(bind(ctx, args)).await??;
    Ok(json!({}))
}

async fn session(mut leader: CurrentLeader) -> Result<Arc<Context>> {
    let session = match timeout(SESSION_TIMEOUT, leader.wait_for(Option::is_some)).await {
        Ok(Ok(session)) => session.clone(),
        _ => None,
    };
    session.context("Tranche's operator is still reading the state of the cluster; the scheduler will try again")
}

/// The protocol reports a failure in the body, with the status 200.
fn respond(result: Result<Value>) -> Json<Value> {
    Json(result.unwrap_or_else(|error| json!({"Error": format!("{error:#}")})))
}
