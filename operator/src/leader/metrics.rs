//! The metrics that depend on which replica leads.

use prometheus_client::{encoding::EncodeLabelSet, metrics::gauge::ConstGauge, registry::Registry};
use tranche_runtime::metrics::register_gauge;
use tranche_scheduler::{QuotaReport, Stats};

use super::context::{CurrentLeader, now};

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct QuotaLabels {
    namespace: String,
    quota: String,
}

/// Only the leader reports on bookings, waiting pods and quotas.
pub fn register_metrics(leader: &CurrentLeader, registry: &mut Registry) {
    let session = leader.borrow().clone();
    registry.register(
        "leader",
        "Whether this replica places pods",
        ConstGauge::new(i64::from(session.is_some())),
    );
    if let Some(ctx) = session {
        let stats = ctx.scheduler.lock().stats(now());
        register_stats(stats, registry);
        let quotas = ctx.scheduler.lock().quota_reports();
        register_quotas(&quotas, registry);
    }
}

fn register_stats(stats: Stats, registry: &mut Registry) {
    registry.register(
        "bookings",
        "Pods for which GPU memory is booked or reserved",
        ConstGauge::new(stats.bookings as u64),
    );
    registry.register(
        "waiting_pods",
        "Pods with a share that wait to be placed",
        ConstGauge::new(stats.waiting_pods as u64),
    );
    registry.register(
        "longest_wait_seconds",
        "The longest that a pod which is still waiting has waited for GPU memory",
        ConstGauge::new(stats.longest_wait),
    );
}

fn register_quotas(quotas: &[QuotaReport], registry: &mut Registry) {
    let mut gauge = |name, help, value: fn(&QuotaReport) -> Option<u64>| {
        let family = register_gauge::<QuotaLabels>(registry, name, help);
        for quota in quotas {
            if let Some(value) = value(quota) {
                let labels = QuotaLabels {
                    namespace: quota.key.namespace.clone(),
                    quota: quota.key.name.clone(),
                };
                family.get_or_create(&labels).set(value);
            }
        }
    };
    gauge("quota_limit_bytes", "The quota's limit", |quota| {
        Some(quota.limit?.0)
    });
    gauge("quota_guaranteed_bytes", "The quota's guarantee", |quota| {
        Some(quota.guarantee.0)
    });
    gauge(
        "quota_booked_bytes",
        "The sum of the shares of the quota's pods",
        |quota| Some(quota.booked.0),
    );
    gauge(
        "quota_used_bytes",
        "The GPU memory that the quota's pods hold",
        |quota| Some(quota.used.0),
    );
    gauge(
        "quota_waiting_pods",
        "The quota's pods that wait to be placed",
        |quota| Some(quota.waiting_pods as u64),
    );
}
