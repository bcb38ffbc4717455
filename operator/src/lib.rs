//! The operator: admits pods that ask for GPU memory, places them, and keeps the quotas.
//!
//! Every replica serves the webhook. The one whose `kube-scheduler` holds the Lease is the `leader`.
//! It feeds what it watches through the `index` to [`tranche_scheduler`], which makes the decisions. The
//! `extender` passes on `kube-scheduler`'s questions and binds pods, and the `controllers` make all the
//! other writes.

#![forbid(unsafe_code)]

mod index;
mod metrics;
mod pods;
mod scheduler_probe;

mod leader;
mod webhook;

mod controllers;
mod extender;

mod options;

#[cfg(test)]
mod tests;

use std::future::pending;

use anyhow::{Context, Result};
use kube::{Client, Config};
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tranche_runtime::http::{self, Limits, Server};

pub use self::options::Options;

/// Runs until `stop`, or until a part cannot go on.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let mut config = Config::infer().await.context("cannot reach Kubernetes")?;
    // The client's own retries would mistake a disruption budget's refusal for a busy server, and go on
    // for minutes. They would also hide the first response to a bind. Each write here retries for itself.
    config.default_retry = false;
    let client = Client::try_from(config)?;
    let (set_ready, ready) = watch::channel(false);
    let (set_leader, current_leader) = watch::channel(None);
    let metrics = metrics::Metrics::default();
    let collect_metrics = {
        let metrics = metrics.clone();
        let current_leader = current_leader.clone();
        move |registry: &mut Registry| {
            metrics.register(registry);
            leader::register_metrics(&current_leader, registry);
        }
    };
    let status = http::health(move || *ready.borrow())
        .merge(scheduler_probe::route(options.scheduler_address)?)
        .merge(tranche_runtime::metrics::router(collect_metrics));
    let webhook_config = options.webhook_config();
    let leader_config = options.leader_config();
    let controllers_config = options.controllers_config();
    let run_controllers =
        async |ctx: &leader::Context| controllers::run(ctx, &controllers_config).await;
    let place_pods = async {
        if options.webhook_only {
            return pending().await;
        }
        tokio::select! {
            result = extender::serve(options.extender_address, current_leader, &metrics) => result,
            result = leader::run(client.clone(), &leader_config, &metrics, set_leader, run_controllers) => result,
        }
    };
    tokio::select! {
        result = Server::open(options.health_address, Limits::STATUS)?.serve(status) => result,
        result = webhook::run(client.clone(), webhook_config, &metrics, set_ready, stop) => result,
        result = place_pods => result,
    }
}
