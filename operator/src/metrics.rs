//! The metrics that every replica keeps for as long as it runs. The leader adds its own to them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::Instant,
};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
};
use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{counter::Counter, family::Family, gauge::ConstGauge, histogram::Histogram},
    registry::Registry,
};

const BUCKETS_IN_SECONDS: [f64; 12] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1., 2.5, 10.,
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RequestLabels {
    /// The request's path, without its leading slash.
    call: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct EvictionLabels {
    /// The reason of the event on the evicted pod.
    cause: &'static str,
}

/// How long a server took to respond, by route.
#[derive(Clone)]
pub struct RequestDurations(Family<RequestLabels, Histogram>);

impl Default for RequestDurations {
    fn default() -> Self {
        Self(Family::new_with_constructor(|| {
            Histogram::new(BUCKETS_IN_SECONDS)
        }))
    }
}

#[derive(Clone, Default)]
pub struct Metrics {
    pub webhook: RequestDurations,
    pub extender: RequestDurations,
    /// In Unix seconds, or zero until there is a certificate.
    pub certificate_expires: Arc<AtomicI64>,
    evictions: Family<EvictionLabels, Counter>,
}

impl Metrics {
    /// The number of evictions for one cause. The first call creates the series at zero. Make that call
    /// before any eviction, or Prometheus does not see the first one as an increase.
    pub fn evictions(&self, cause: &'static str) -> Counter {
        self.evictions
            .get_or_create_owned(&EvictionLabels { cause })
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "webhook_duration_seconds",
            "How long the webhook took to answer",
            self.webhook.0.clone(),
        );
        registry.register(
            "placement_duration_seconds",
            "How long the scheduler waited for an answer",
            self.extender.0.clone(),
        );
        registry.register(
            "evictions",
            "Pods that the operator has evicted",
            self.evictions.clone(),
        );
        let expires = self.certificate_expires.load(Relaxed);
        if expires > 0 {
            registry.register(
                "certificate_expiry_timestamp_seconds",
                "When the webhook's certificate expires",
                ConstGauge::new(expires),
            );
        }
    }
}

/// Records how long each request to one of `routes` takes.
pub fn timed(routes: Router, durations: &RequestDurations) -> Router {
    routes.route_layer(from_fn_with_state(durations.clone(), time_request))
}

async fn time_request(
    State(durations): State<RequestDurations>,
    request: Request,
    next: Next,
) -> Response {
    let began = Instant::now();
    let call = request.uri().path().trim_start_matches('/').to_owned();
    let response = next.run(request).await;
    let histogram = durations.0.get_or_create(&RequestLabels { call });
    histogram.observe(began.elapsed().as_secs_f64());
    response
}
