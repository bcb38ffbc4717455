//! The `/metrics` endpoint.
//!
//! Each scrape gets a new [`Registry`], so a pod, card or quota that has gone leaves no series behind.
//! Counters and histograms that must last are kept by their owners, which register a clone of them.

use std::{fmt::Debug, hash::Hash, sync::atomic::AtomicU64};

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use prometheus_client::{
    encoding::{EncodeLabelSet, text::encode},
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A gauge of bytes, seconds or a number of things, with one series for each label set `L`.
pub type GaugeFamily<L> = Family<L, Gauge<u64, AtomicU64>>;

/// Registers an empty gauge and returns it. It is left out of the response unless it gets a series.
pub fn register_gauge<L>(registry: &mut Registry, name: &str, help: &str) -> GaugeFamily<L>
where
    L: EncodeLabelSet + Clone + Debug + Eq + Hash + Send + Sync + 'static,
{
    let gauge = GaugeFamily::default();
    registry.register(name, help, gauge.clone());
    gauge
}

/// The route `/metrics`, which calls `collect` on each scrape. Every name gets the prefix `tranche_`,
/// and a counter's name also gets the suffix `_total`.
pub fn router(collect: impl Fn(&mut Registry) + Clone + Send + Sync + 'static) -> Router {
    let scrape = async move || {
        let mut registry = Registry::with_prefix("tranche");
        collect(&mut registry);
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &registry);
        ([(CONTENT_TYPE, OPEN_METRICS)], text)
    };
    Router::new().route("/metrics", get(scrape))
}
