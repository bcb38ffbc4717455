//! Limits on the size and the duration of a request.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::HttpBody,
    extract::{DefaultBodyLimit, Request, State},
    http::StatusCode,
    middleware::{Next, from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
};
use tokio::sync::Semaphore;
use tower_http::{limit::RequestBodyLimitLayer, timeout::TimeoutLayer};

pub const MAX_HEADER_BYTES: usize = 32 << 10;
/// A body counts as large if it is above this size, or does not state its size.
const LARGE_BODY_BYTES: u64 = 128 << 10;
/// Only this many large bodies are read at once, which bounds the server's memory.
const MAX_LARGE_BODIES: usize = 4;

/// What a server allows its clients.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The bytes of a request's body.
    pub body: usize,
    /// The time from a request's headers to its response.
    pub answer: Duration,
    /// The time that a connection gets to send each request's headers.
    pub idle: Duration,
    /// The connections from one address. All addresses together get four times as many. Past either
    /// bound, an old connection is closed for each new one.
    pub connections: usize,
}

impl Limits {
    /// The limits of a server that has only health checks and metrics.
    pub const STATUS: Self = Self {
        body: 0,
        answer: Duration::from_secs(10),
        idle: Duration::from_secs(10),
        connections: 32,
    };
}

/// Applies the limits on single requests to `routes`. The layer that is added last runs first.
pub fn limit_requests(routes: Router, limits: Limits) -> Router {
    let large_bodies = Arc::new(Semaphore::new(MAX_LARGE_BODIES));
    routes
        .layer(from_fn_with_state(large_bodies, queue_large_bodies))
        // The next layer takes the place of axum's own limit, which is lower than some of ours.
        .layer(DefaultBodyLimit::disable())
        .layer(RequestBodyLimitLayer::new(limits.body))
        .layer(from_fn(refuse_large_headers))
        .layer(TimeoutLayer::with_status_code(
            StatusCode::REQUEST_TIMEOUT,
            limits.answer,
        ))
}

/// The server's read buffer limits the headers too, but only roughly.
async fn refuse_large_headers(request: Request, next: Next) -> Response {
    let header_bytes: usize = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum();
    if header_bytes > MAX_HEADER_BYTES {
        return StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE.into_response();
    }
    next.run(request).await
}

async fn queue_large_bodies(
    State(large_bodies): State<Arc<Semaphore>>,
    request: Request,
    next: Next,
) -> Response {
    let max_size = request.body().size_hint().upper();
    if max_size.is_some_and(|size| size <= LARGE_BODY_BYTES) {
        return next.run(request).await;
    }
    let _permit = large_bodies.acquire().await;
    next.run(request).await
}
