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

#[cfg(test)]
mod tests;

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use kube::{Client, Config};
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tranche_core::Policy;
use tranche_runtime::http::{self, Limits, Server};

/// The options of `tranche operator`.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Name of the webhook's Service, Secret and configurations, and of the scheduler's Lease
    #[arg(long, default_value = "tranche")]
    name: String,
    /// This pod's host name, which its scheduler writes in the Lease as the holder
    #[arg(long, env = "HOSTNAME")]
    identity: String,
    /// Where the webhook listens
    #[arg(long, default_value = "0.0.0.0:10250")]
    webhook_address: SocketAddr,
    /// Where the scheduler's extender listens; it has no authentication, so keep it on loopback
    #[arg(long, default_value = "127.0.0.1:8888")]
    extender_address: SocketAddr,
    /// Where /metrics, /livez and /readyz are served
    #[arg(long, default_value = "0.0.0.0:8080")]
    health_address: SocketAddr,
    /// Where this replica's scheduler serves /livez, which /livez/scheduler passes on
    #[arg(long, default_value = "127.0.0.1:10259")]
    scheduler_address: SocketAddr,
    /// How long each of the webhook's certificates lasts
    #[arg(long, default_value = "90days", value_parser = webhook::parse_lifetime)]
    certificate_lifetime: Duration,
    /// Serve the certificate in this Secret of type kubernetes.io/tls instead of making one. Another
    /// program, such as cert-manager, must renew it and set the webhook's caBundle
    #[arg(long, value_name = "NAME")]
    tls_secret: Option<String>,
    #[command(flatten)]
    driver_upgrades: controllers::DriverUpgrades,
    /// How long a card is Unhealthy or Lost before its Deployment and StatefulSet pods are evicted
    #[arg(long, default_value = "6m", value_parser = humantime::parse_duration)]
    evict_from_failed_card_after: Duration,
    /// The policy of a pod that does not choose one: pack or spread
    #[arg(long, default_value_t)]
    pod_policy: Policy,
    #[command(flatten)]
    admission: webhook::Settings,
}

impl Options {
    fn webhook_config(&self) -> webhook::Config {
        webhook::Config {
            name: self.name.clone(),
            address: self.webhook_address,
            certificate_lifetime: self.certificate_lifetime,
            tls_secret: self.tls_secret.clone(),
            admission: self.admission.clone(),
        }
    }

    fn leader_config(&self) -> leader::Config {
        leader::Config {
            name: self.name.clone(),
            identity: self.identity.clone(),
            pod_policy: self.pod_policy,
            timing: leader::Timing::default(),
        }
    }

    fn controllers_config(&self) -> controllers::Config {
        let placeholders = if self.admission.autoscaler {
            controllers::Placeholders::Enabled
        } else {
            controllers::Placeholders::Disabled
        };
        controllers::Config {
            driver_upgrades: self.driver_upgrades,
            failed_card_grace: self.evict_from_failed_card_after,
            placeholders,
        }
    }
}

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
    tokio::select! {
        result = Server::open(options.health_address, Limits::STATUS)?.serve(status) => result,
        result = webhook::run(client.clone(), webhook_config, &metrics, set_ready, stop) => result,
        result = extender::serve(options.extender_address, current_leader, &metrics) => result,
        result = leader::run(client, &leader_config, &metrics, set_leader, run_controllers) => result,
    }
}
