//! The operator's metrics. Those of the books come from the leader alone.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::Instant,
};

use axum::{
    Router,
    extract::Request,
    middleware::{Next, from_fn},
};
use tranche_runtime::metrics::{Counts, Page, Timings};

#[derive(Clone, Default)]
pub struct Metrics {
    pub webhook: Timings,
    pub placement: Timings,
    pub evictions: Counts,
    /// In Unix seconds, or zero until there is a certificate.
    pub certificate_expires: Arc<AtomicI64>,
}

impl Metrics {
    pub fn fill(&self, page: &mut Page) {
        page.timings(
            "webhook_duration_seconds",
            "How long the webhook took to answer",
            &self.webhook,
        );
        page.timings(
            "placement_duration_seconds",
            "How long the scheduler waited for an answer",
            &self.placement,
        );
        page.counts(
            "evictions",
            "Pods that the operator has evicted",
            &self.evictions,
        );
        if let expires @ 1.. = self.certificate_expires.load(Relaxed) {
            let help = "When the webhook's certificate expires";
            page.gauge("certificate_expiry_timestamp_seconds", help, &[], expires);
        }
    }
}

/// Times each route, under its name as the label `call`.
pub fn timed(routes: Router, timings: &Timings) -> Router {
    let timings = timings.clone();
    routes.route_layer(from_fn(move |request: Request, next: Next| {
        let (timings, began) = (timings.clone(), Instant::now());
        async move {
            let path = request.uri().path().to_owned();
            let response = next.run(request).await;
            timings.observe(&[("call", path.trim_start_matches('/'))], began.elapsed());
            response
        }
    }))
}
