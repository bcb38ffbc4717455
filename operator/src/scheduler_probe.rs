//! The liveness probe of the scheduler beside this replica.
//!
//! A scheduler whose operator hangs or keeps crashing would hold the Lease and place nothing. So its
//! probe goes through the operator, and the kubelet stops it when either does not answer. That hands
//! the Lease to another replica.

use std::net::SocketAddr;

use anyhow::Result;
use axum::{
    Router,
    http::{Request, StatusCode},
    routing::get,
};
use kube::{Client, Config};

/// `/livez/scheduler`, which passes on the answer of the scheduler at `address`.
pub fn route(address: SocketAddr) -> Result<Router> {
    let mut config = Config::new(format!("https://{address}").parse()?);
    // It signs its own certificate, and the kubelet would not check it either.
    config.accept_invalid_certs = true;
    // Otherwise it would look for the system's authorities, and the image has none.
    config.root_cert = Some(Vec::new());
    config.default_retry = false;
    let scheduler = Client::try_from(config)?;
    let probe = async move || {
        let ask = async {
            let request = Request::get("/livez").body(Vec::new())?;
            anyhow::Ok(scheduler.request_text(request).await?)
        };
        ask.await
            .map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))
    };
    Ok(Router::new().route("/livez/scheduler", get(probe)))
}
