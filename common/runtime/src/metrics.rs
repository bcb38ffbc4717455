//! The `/metrics` endpoint.
//!
//! Each scrape gets a new [`Registry`], so a pod, card or quota that has gone leaves no series behind.
//! Counters and histograms that must last are kept by their owners, which register a clone of them.

use std::{
    collections::HashMap,
    fmt::Debug,
    hash::Hash,
    sync::atomic::{AtomicI64, AtomicU64},
    time::Duration,
};

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use prometheus_client::{
    encoding::{EncodeLabelSet, text::encode},
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const SECONDS: [f64; 12] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1., 2.5, 10.,
];

/// Each label's name and value.
pub type Labels<'a> = &'a [(&'static str, &'a str)];
type Series<M> = Family<Vec<(&'static str, String)>, M>;

fn owned(labels: Labels) -> Vec<(&'static str, String)> {
    labels
        .iter()
        .map(|(name, value)| (*name, (*value).into()))
        .collect()
}

/// Counts that last as long as the process. Their labels must have few values.
#[derive(Clone, Default)]
pub struct Counts(Series<Counter<u64, AtomicU64>>);

impl Counts {
    /// Adds to a count. Adding nothing makes the series, so that its first rise is seen as one.
    pub fn add(&self, labels: Labels, more: u64) {
        self.0.get_or_create(&owned(labels)).inc_by(more);
    }
}

/// The same for histograms of how long things took.
#[derive(Clone)]
pub struct Timings(Series<Histogram>);

impl Default for Timings {
    fn default() -> Self {
        Self(Family::new_with_constructor(|| Histogram::new(SECONDS)))
    }
}

impl Timings {
    /// Adds one.
    pub fn observe(&self, labels: Labels, took: Duration) {
        self.0
            .get_or_create(&owned(labels))
            .observe(took.as_secs_f64());
    }
}

/// One answer to a scrape. Names get the prefix `tranche_`, and those of counters `_total`.
pub struct Page {
    registry: Registry,
    gauges: HashMap<&'static str, Series<Gauge<i64, AtomicI64>>>,
    counters: HashMap<&'static str, Series<Counter<u64, AtomicU64>>>,
}

impl Page {
    /// The registry behind the page.
    pub fn registry(&mut self) -> &mut Registry {
        &mut self.registry
    }

    /// Adds a series to a gauge.
    pub fn gauge(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels,
        value: impl TryInto<i64>,
    ) {
        let series = family(&mut self.registry, &mut self.gauges, name, help);
        series
            .get_or_create(&owned(labels))
            .set(value.try_into().unwrap_or(i64::MAX));
    }

    /// Adds a series to a counter that is kept elsewhere.
    pub fn counter(&mut self, name: &'static str, help: &str, labels: Labels, value: u64) {
        let series = family(&mut self.registry, &mut self.counters, name, help);
        series.get_or_create(&owned(labels)).inc_by(value);
    }

    /// Adds all of some counts.
    pub fn counts(&mut self, name: &str, help: &str, counts: &Counts) {
        self.registry.register(name, help, counts.0.clone());
    }

    /// Adds all of some histograms.
    pub fn timings(&mut self, name: &str, help: &str, timings: &Timings) {
        self.registry.register(name, help, timings.0.clone());
    }
}

fn family<'a, M: Metric + Clone + Default>(
    registry: &mut Registry,
    known: &'a mut HashMap<&'static str, M>,
    name: &'static str,
    help: &str,
) -> &'a M {
    known.entry(name).or_insert_with(|| {
        let family = M::default();
        registry.register(name, help, family.clone());
        family
    })
}

/// `/metrics`, with what `fill` puts on the page.
pub fn route(fill: impl Fn(&mut Page) + Clone + Send + Sync + 'static) -> Router {
    let scrape = async move || {
        let registry = Registry::with_prefix("tranche");
        let mut page = Page {
            registry,
            gauges: HashMap::new(),
            counters: HashMap::new(),
        };
        fill(&mut page);
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &page.registry);
        ([(CONTENT_TYPE, OPEN_METRICS)], text)
    };
    Router::new().route("/metrics", get(scrape))
}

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
