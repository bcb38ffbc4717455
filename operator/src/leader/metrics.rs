//! The metrics that depend on which replica leads.

use prometheus_client::{encoding::EncodeLabelSet, metrics::gauge::ConstGauge, registry::Registry};
use tranche_core::{Bytes, QuotaName};
use tranche_runtime::metrics::register_gauge;
use tranche_scheduler::{QuotaReport, Stats};

use super::{
    context::{CurrentLeader, now},
    memberships::Membership,
};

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
        let booked = ctx.scheduler.lock().booked_by_node();
        register_bookings(booked, registry);
        let teams = ctx.scheduler.lock().teams();
        register_teams(ctx.memberships.lock().update(teams, now()), registry);
    }
}

/// From these, `tranche usage` knows which nodes should be reporting.
fn register_bookings(by_node: Vec<(String, Bytes)>, registry: &mut Registry) {
    let total: Bytes = by_node.iter().map(|(_, booked)| *booked).sum();
    registry.register(
        "booked_bytes",
        "The GPU memory that all pods have booked",
        ConstGauge::new(total.0),
    );
    let family = register_gauge(
        registry,
        "node_booked_bytes",
        "The GPU memory that a node's pods have booked",
    );
    for (node, booked) in by_node {
        family.get_or_create(&[("node", node)]).set(booked.0);
    }
}

fn register_teams(memberships: Vec<Membership>, registry: &mut Registry) {
    let family = register_gauge(
        registry,
        "namespace_team",
        "The team that a namespace is in",
    );
    for Membership {
        namespace,
        team,
        since,
    } in memberships
    {
        let labels = [
            ("namespace", namespace),
            ("team", team),
            ("since", since.to_string()),
        ];
        family.get_or_create(&labels).set(1);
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
        let namespaced = register_gauge(registry, name, help);
        // These have names of their own, so that a sum over namespaces counts no pod twice.
        let cluster = register_gauge(registry, &format!("cluster_{name}"), help);
        for report in quotas {
            let Some(value) = value(report) else {
                continue;
            };
            let quota = report.name.as_str().to_owned();
            match report.name {
                QuotaName::Cluster(_) => _ = cluster.get_or_create(&[("quota", quota)]).set(value),
                // Most namespaces never have a pod with a share.
                QuotaName::Default if report.booked == Bytes::ZERO && report.waiting_pods == 0 => {}
                QuotaName::Default | QuotaName::Namespaced(_) => {
                    let namespace = report.key.namespace.clone();
                    namespaced
                        .get_or_create(&QuotaLabels { namespace, quota })
                        .set(value);
                }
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
        "quota_elastic_limit_bytes",
        "The quota's elasticLimit",
        |quota| Some(quota.elastic_limit?.0),
    );
    gauge(
        "quota_elastic_total_bytes",
        "The sum of the limits of the quota's elastic pods",
        |quota| Some(quota.elastic_total.0).filter(|total| *total > 0),
    );
    gauge(
        "quota_waiting_pods",
        "The quota's pods that wait to be placed",
        |quota| Some(quota.waiting_pods as u64),
    );
}
