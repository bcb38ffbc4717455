//! The operator: admits pods that ask for GPU memory, places them, and keeps the quotas.
//!
//! Every replica serves the webhook. The one whose `kube-scheduler` holds the Lease is also the
//! placer, which keeps the [`books`] and answers that scheduler as its extender.

#![forbid(unsafe_code)]

pub mod books;
mod placer;
mod webhook;

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use kube::Client;
use tokio::sync::watch;
use tranche_controller::http;
use tranche_core::Policy;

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
    /// Where /livez and /readyz are served
    #[arg(long, default_value = "0.0.0.0:8080")]
    health_address: SocketAddr,
    /// How long each of the webhook's certificates lasts
    #[arg(long, default_value = "90days", value_parser = webhook::parse_lifetime)]
    certificate_lifetime: Duration,
    /// The policy of a pod that does not choose one: pack or spread
    #[arg(long, default_value_t)]
    pod_policy: Policy,
    #[command(flatten)]
    admission: webhook::Settings,
}

/// Runs until `stop`, or until a part cannot go on.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let client = Client::try_default().await.context("cannot reach Kubernetes")?;
    let (set_ready, ready) = watch::channel(false);
    let health = http::health(move || *ready.borrow());
    tokio::select! {
        result = http::serve(options.health_address, health) => result,
        result = webhook::run(client.clone(), &options, set_ready) => result,
        result = placer::run(client, &options) => result,
        () = stop => Ok(()),
    }
}
