//! Plain HTTP ports.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use axum::{Router, http::StatusCode, routing::get};
use tokio::net::TcpListener;

/// `/livez`, and `/readyz` by the given test.
pub fn health(is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static) -> Router {
    let readiness =
        async move || if is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    Router::new().route("/livez", get(async || ())).route("/readyz", get(readiness))
}

/// Serves until it is dropped.
pub async fn serve(address: SocketAddr, routes: Router) -> Result<()> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    Ok(axum::serve(listener, routes).await?)
}
