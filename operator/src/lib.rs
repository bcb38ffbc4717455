//! The operator: admits pods that ask for GPU memory, places them, and keeps the quotas.
//!
//! Every replica serves the webhook. The one whose `kube-scheduler` holds the Lease is also the
//! placer, which keeps the [`books`] and answers that scheduler as its extender.

#![forbid(unsafe_code)]

mod metrics;
mod placer;
mod webhook;

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use kube::{Client, Config};
use tokio::sync::watch;
use tranche_core::Policy;
use tranche_runtime::http::{self, Limits, Server};

/// The options of `tranche operator`.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Name of the webhook's Service, Secret and configurations, and of the scheduler's Lease
    #[arg(long, default_value = "tranche")]
    name: String,
    /// This pod's host name, by which its scheduler signs the Lease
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
    /// A Secret of type kubernetes.io/tls to serve instead, which another program keeps and has trusted
    #[arg(long, value_name = "NAME")]
    tls_secret: Option<String>,
    #[command(flatten)]
    driver_upgrades: placer::DriverUpgrades,
    /// How long a card is Unhealthy or Lost before its Deployment and StatefulSet pods are evicted
    #[arg(long, default_value = "6m", value_parser = humantime::parse_duration)]
    evict_from_failed_card_after: Duration,
    /// The policy of a pod that does not choose one: pack or spread
    #[arg(long, default_value_t)]
    pod_policy: Policy,
    #[command(flatten)]
    admission: webhook::Settings,
}

/// Runs until `stop`, or until a part cannot go on.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let mut config = Config::infer().await.context("cannot reach Kubernetes")?;
    // The client would take a disruption budget's refusal for a busy server, and ask again for minutes.
    // And a bind's second answer would hide its first. Every write here has its own way to try again.
    config.default_retry = false;
    let client = Client::try_from(config)?;
    let (set_ready, ready) = watch::channel(false);
    let (set_office, office) = watch::channel(None);
    let metrics = metrics::Metrics::default();
    let fill = {
        let (metrics, office) = (metrics.clone(), office.clone());
        move |page: &mut _| {
            metrics.fill(page);
            placer::fill(&office, page);
        }
    };
    let status = http::health(move || *ready.borrow())
        .merge(placer::scheduler_probe::route(options.scheduler_address)?)
        .merge(tranche_runtime::metrics::route(fill));
    tokio::select! {
        result = Server::open(options.health_address, Limits::STATUS)?.serve(status) => result,
        result = webhook::run(client.clone(), &options, &metrics, set_ready, stop) => result,
        result = placer::run(client, &options, &metrics, set_office) => result,
    }
}
