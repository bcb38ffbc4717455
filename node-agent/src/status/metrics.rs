//! The agent's metrics. Each series has the label `node`.

use std::{
    fmt::Debug,
    hash::Hash,
    sync::{Arc, atomic::AtomicU64},
};

use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use tokio::{sync::watch, task::block_in_place};
use tranche_api::{GpuNodeStatus, PodUse};
use tranche_runtime::metrics::register_gauge;

use super::gpu_node::StatusSources;
use crate::{
    compute::TimeReport,
    elastic::ElasticReport,
    inventory::XidCounts,
    metering::{self, Reading, SharedMeter},
    policy::Evaluation,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct NodeLabels {
    node: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ReadyLabels {
    node: String,
    reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct CardLabels {
    node: String,
    card: String,
    model: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct WithheldLabels {
    node: String,
    card: String,
    reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct XidLabels {
    node: String,
    card: String,
    xid: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct PoolLabels {
    node: String,
    namespace: String,
    pod: String,
    pool: usize,
    card: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct PodCardLabels {
    node: String,
    namespace: String,
    pod: String,
    card: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct PodReasonLabels {
    node: String,
    namespace: String,
    pod: String,
    reason: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct UsageLabels {
    node: String,
    namespace: String,
    workload: String,
    model: String,
    /// When the counter started, in seconds since 1970.
    since: String,
}

/// All that goes into a scrape.
#[derive(Clone)]
pub struct MetricSources {
    pub status: StatusSources,
    pub evaluation: watch::Receiver<Option<Arc<Evaluation>>>,
    pub pods: watch::Receiver<Vec<PodUse>>,
    pub xid_counts: watch::Receiver<XidCounts>,
    pub eviction_count: watch::Receiver<u64>,
    pub elastic: watch::Receiver<Arc<ElasticReport>>,
    pub burst_eviction_count: watch::Receiver<u64>,
    pub times: watch::Receiver<Arc<TimeReport>>,
    pub meter: watch::Receiver<Option<Arc<SharedMeter>>>,
}

impl MetricSources {
    /// Fills the registry of one scrape.
    pub fn collect(&self, registry: &mut Registry) {
        let status = self.status.clone().read().to_status(&[]);
        let evaluation = self.evaluation.borrow().clone();
        self.collect_health(registry, &status);
        self.collect_cards(registry, &status, evaluation.as_deref());
        self.collect_pools(registry);
        self.collect_parking(registry);
        self.collect_times(registry, &status);
        if let Some(evaluation) = evaluation {
            self.collect_audit(registry, &evaluation);
        }
        let meter = self.meter.borrow().clone();
        if let Some(meter) = meter {
            self.collect_usage(registry, &block_in_place(|| meter.read()));
        }
    }

    fn node(&self) -> String {
        self.status.node_name.clone()
    }

    fn collect_health(&self, registry: &mut Registry, status: &GpuNodeStatus) {
        let ready = register_gauge(
            registry,
            "node_ready",
            "Whether pods can be placed on the node",
        );
        if let Some(condition) = status.conditions.first() {
            let labels = ReadyLabels {
                node: self.node(),
                reason: condition.reason.clone(),
            };
            ready
                .get_or_create(&labels)
                .set(gauge_value(condition.status == "True"));
        }

        let withheld = register_gauge(
            registry,
            "card_withheld",
            "A card on which no pod is placed",
        );
        for card in &status.withheld {
            let labels = WithheldLabels {
                node: self.node(),
                card: card.uuid.clone(),
                reason: card.reason.clone(),
            };
            withheld.get_or_create(&labels).set(1);
        }

        let xids = register_counter(registry, "card_xid_errors", "XID errors, fatal or not");
        for ((card, xid), count) in self.xid_counts.borrow().iter() {
            let labels = XidLabels {
                node: self.node(),
                card: card.clone(),
                xid: *xid,
            };
            xids.get_or_create(&labels).inc_by(*count);
        }
    }

    fn collect_cards(
        &self,
        registry: &mut Registry,
        status: &GpuNodeStatus,
        evaluation: Option<&Evaluation>,
    ) {
        let capacity = register_gauge(
            registry,
            "card_capacity_bytes",
            "How much of a card pods can book",
        );
        let unbooked_use = register_gauge(
            registry,
            "card_unbooked_use_bytes",
            "How much of a card is in use outside any booking",
        );
        let booked = register_gauge(
            registry,
            "card_booked_bytes",
            "How much of a card is booked by pods that have started",
        );
        let used = register_gauge(registry, "card_used_bytes", "How much of a card is in use");
        for card in &status.cards {
            let labels = CardLabels {
                node: self.node(),
                card: card.uuid.clone(),
                model: card.model.clone(),
            };
            capacity.get_or_create(&labels).set(card.capacity_bytes);
            unbooked_use
                .get_or_create(&labels)
                .set(card.unbooked_use_bytes);
            if let Some(Evaluation { sample, .. }) = evaluation
                && let Some(bytes) = sample.used.get(&card.uuid)
            {
                booked
                    .get_or_create(&labels)
                    .set(sample.booked(&card.uuid).0);
                used.get_or_create(&labels).set(bytes.0);
            }
        }
    }

    fn collect_pools(&self, registry: &mut Registry) {
        let limit = register_gauge(registry, "pool_limit_bytes", "A pool's limit on a card");
        let used = register_gauge(
            registry,
            "pool_used_bytes",
            "How much of a card a pool holds",
        );
        let peak = register_gauge(
            registry,
            "pool_peak_bytes",
            "The most that a pool has held of a card",
        );
        let refusals = register_counter(
            registry,
            "pool_refusals",
            "Requests that hit a pool's limit, including those after which the program freed cached \
             memory and carried on",
        );
        let [share, granted, burst, parked] = [
            (
                "pool_share_bytes",
                "What an elastic pool is guaranteed of a card",
            ),
            (
                "pool_grant_bytes",
                "What an elastic pool may hold of a card at present",
            ),
            (
                "pool_burst_bytes",
                "What an elastic pool holds of a card beyond its share",
            ),
            (
                "pool_parked_bytes",
                "What an elastic pool has moved from a card to host memory",
            ),
        ]
        .map(|(name, help)| register_gauge(registry, name, help));
        for pod in self.pods.borrow().iter() {
            for pool in &pod.grants {
                let labels = PoolLabels {
                    node: self.node(),
                    namespace: pod.namespace.clone(),
                    pod: pod.name.clone(),
                    pool: pool.pool,
                    card: pool.uuid.clone(),
                };
                limit.get_or_create(&labels).set(pool.limit_bytes);
                used.get_or_create(&labels).set(pool.used_bytes);
                peak.get_or_create(&labels).set(pool.peak_bytes);
                refusals.get_or_create(&labels).inc_by(pool.refusals);
                if let Some(elastic) = &pool.elastic {
                    share.get_or_create(&labels).set(elastic.share_bytes);
                    granted.get_or_create(&labels).set(elastic.grant_bytes);
                    burst.get_or_create(&labels).set(pool.burst().0);
                    parked.get_or_create(&labels).set(elastic.parked_bytes);
                }
            }
        }
    }

    fn collect_parking(&self, registry: &mut Registry) {
        let report = self.elastic.borrow().clone();
        let evictions = *self.burst_eviction_count.borrow();
        for (name, help, count) in [
            (
                "parkings",
                "Elastic pools that were parked",
                report.parkings,
            ),
            (
                "parking_failures",
                "Attempts to park an elastic pool that failed",
                report.failures,
            ),
            (
                "burst_evictions",
                "Elastic pods that were deleted for a booking, because they could not be parked",
                evictions,
            ),
        ] {
            register_counter(registry, name, help)
                .get_or_create(&NodeLabels { node: self.node() })
                .inc_by(count);
        }
        let state = register_gauge(
            registry,
            "pod_parking_state",
            "Where an elastic pod's GPU memory is",
        );
        for pod in report.pods.values().filter(|pod| !pod.has_ended) {
            let labels = PodReasonLabels {
                node: self.node(),
                namespace: pod.id.namespace.clone(),
                pod: pod.id.name.clone(),
                reason: pod.state.as_str(),
            };
            state.get_or_create(&labels).set(1);
        }
    }

    fn collect_times(&self, registry: &mut Registry, status: &GpuNodeStatus) {
        let times = self.times.borrow().clone();
        let of_cards = Family::<CardLabels, Gauge<f64, AtomicU64>>::default();
        for card in &status.cards {
            if let Some(report) = times.0.get(&card.uuid) {
                let labels = CardLabels {
                    node: self.node(),
                    card: card.uuid.clone(),
                    model: card.model.clone(),
                };
                of_cards
                    .get_or_create(&labels)
                    .set(report.utilization.recent);
            }
        }
        let of_pods = Family::<PodCardLabels, Gauge<f64, AtomicU64>>::default();
        for pod in self.pods.borrow().iter() {
            for pool in &pod.grants {
                if let Some(part) = times.of_pod(&pod.uid, &pool.uuid) {
                    let labels = PodCardLabels {
                        node: self.node(),
                        namespace: pod.namespace.clone(),
                        pod: pod.name.clone(),
                        card: pool.uuid.clone(),
                    };
                    of_pods.get_or_create(&labels).set(part.recent);
                }
            }
        }
        registry.register(
            "card_utilization_ratio",
            "How much of the recent time a card has been at work",
            of_cards,
        );
        registry.register(
            "pod_gpu_time_ratio",
            "An estimate of a pod's part of a card's recent time",
            of_pods,
        );
    }

    fn collect_usage(&self, registry: &mut Registry, reading: &Reading) {
        if let Some(age) = reading.age {
            let help =
                "The time since the driver last gave figures for every card that has a booking";
            let labels = NodeLabels { node: self.node() };
            register_gauge(registry, "usage_age_seconds", help)
                .get_or_create(&labels)
                .set(age.as_secs());
        }
        let mut register = |name, help, value: fn(&metering::Counter) -> f64| {
            let family = Family::<UsageLabels, Counter<f64, AtomicU64>>::default();
            for (account, counter) in reading.counters.iter() {
                let labels = UsageLabels {
                    node: self.node(),
                    namespace: account.namespace.clone(),
                    workload: account.workload.to_string(),
                    model: account.model.clone(),
                    since: counter.since.floor().to_string(),
                };
                family.get_or_create(&labels).inc_by(value(counter));
            }
            registry.register(name, help, family);
        };
        register(
            "booked_byte_seconds",
            "What a workload has booked, over time",
            |counter| counter.booked,
        );
        register(
            "used_byte_seconds",
            "What it has held according to the driver, over time",
            |counter| counter.used,
        );
        register(
            "burst_byte_seconds",
            "What it has held beyond its booking, over time",
            |counter| counter.burst,
        );
        register(
            "parked_byte_seconds",
            "What it has had parked in host memory, over time",
            |counter| counter.parked,
        );
        register(
            "gpu_seconds",
            "An estimate of the time for which it has had a card at work",
            |counter| counter.gpu_seconds,
        );
    }

    fn collect_audit(&self, registry: &mut Registry, evaluation: &Evaluation) {
        let labels = NodeLabels { node: self.node() };
        let age = register_gauge(
            registry,
            "audit_age_seconds",
            "The time since the audit's last sample",
        );
        age.get_or_create(&labels)
            .set(evaluation.at.elapsed().as_secs());
        let evictions = register_counter(
            registry,
            "audit_evictions",
            "Pods that were deleted for staying over their booking, or on booked memory with no share",
        );
        evictions
            .get_or_create(&labels)
            .inc_by(*self.eviction_count.borrow());

        let drift = register_gauge(
            registry,
            "audit_drift_bytes",
            "How much more a pod holds, according to the driver, than its guard has counted",
        );
        for pod in evaluation.sample.pods.values().filter(|pod| pod.is_live) {
            for (card, memory) in &pod.cards {
                let labels = PodCardLabels {
                    node: self.node(),
                    namespace: pod.namespace.clone(),
                    pod: pod.name.clone(),
                    card: card.clone(),
                };
                drift
                    .get_or_create(&labels)
                    .set((memory.held - memory.counted).0);
            }
        }

        let in_force = register_gauge(
            registry,
            "pod_limit_in_force",
            "Whether a pod's limit is in force",
        );
        for status in &evaluation.statuses {
            let labels = PodReasonLabels {
                node: self.node(),
                namespace: status.pod.namespace.clone(),
                pod: status.pod.name.clone(),
                reason: status.finding.reason(),
            };
            in_force
                .get_or_create(&labels)
                .set(gauge_value(status.finding.is_in_force()));
        }
    }
}

fn register_counter<L>(registry: &mut Registry, name: &str, help: &str) -> Family<L, Counter>
where
    L: EncodeLabelSet + Clone + Debug + Eq + Hash + Send + Sync + 'static,
{
    let counter = Family::default();
    registry.register(name, help, counter.clone());
    counter
}

/// Prometheus has no booleans.
fn gauge_value(is_true: bool) -> u64 {
    is_true.into()
}
