//! Starts the webhook's watches, its certificate rotator and its HTTPS server.

use std::{net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use anyhow::Result;
use kube::Client;
use tokio::sync::watch;
use tranche_runtime::http::{Limits, Server};

use super::{
    bindings, cert_rotator::CertRotator, index::Index, review::Reviewer, settings::Settings,
};
use crate::metrics::{Metrics, timed};

/// The body has room for the largest object that the API server stores, and for its old version.
/// The API server waits 10 s for an answer, and keeps an idle connection for 90 s.
const LIMITS: Limits = Limits {
    body: 7 << 20,
    answer: Duration::from_secs(10),
    idle: Duration::from_secs(120),
    connections: 512,
};

/// The webhook's part of the operator's options.
pub struct Config {
    /// The name of the webhook's Service, Secret and configurations.
    pub name: String,
    pub address: SocketAddr,
    pub certificate_lifetime: Duration,
    /// A Secret that another program keeps, to serve in place of the operator's own certificates.
    pub tls_secret: Option<String>,
    pub admission: Settings,
}

/// Serves the webhook until `stop`, and then finishes the requests in flight.
///
/// `ready` becomes true once the cards have been listed and the API server trusts a certificate.
pub async fn run(
    client: Client,
    config: Config,
    metrics: &Metrics,
    ready: watch::Sender<bool>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let index = Arc::new(Index::default());
    let routes = Reviewer::new(client.clone(), index.clone(), config.admission).into_routes();
    let routes = routes.merge(bindings::routes(client.clone()));
    let mut rotator = CertRotator::new(
        client.clone(),
        config.name,
        config.certificate_lifetime,
        config.tls_secret,
        metrics.clone(),
    );
    let serve = async {
        let mut stop = pin!(stop);
        let start = async {
            index.cards_listed().await;
            rotator.wait_for_certificate().await
        };
        let tls = tokio::select! {
            tls = start => tls,
            () = &mut stop => return Ok(()),
        };
        let server = Server::open(config.address, LIMITS)?;
        ready.send_replace(true);
        tokio::select! {
            result = server.serve_tls(timed(routes, &metrics.webhook), tls.clone(), stop) => result,
            never = rotator.run(tls) => match never {},
        }
    };
    tokio::select! {
        result = serve => result,
        never = index.watch(client) => match never {},
    }
}
