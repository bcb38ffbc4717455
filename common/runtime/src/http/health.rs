//! The endpoints that the kubelet probes.

use axum::{Router, http::StatusCode, routing::get};

/// Routes for `/livez`, which always succeeds, and `/readyz`, which succeeds while `is_ready` does.
pub fn health(is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static) -> Router {
    let readiness = async move || {
        if is_ready() {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    Router::new()
        .route("/livez", get(async || ()))
        .route("/readyz", get(readiness))
}
