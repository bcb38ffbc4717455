//! The figures for quotas' statuses and for metrics.

use std::collections::HashMap;

use tranche_core::{Bytes, QuotaName};

use crate::{
    backing::{Backing, Backings},
    cache::{quota::Quota, store::Cache},
    queue::waiting::Queue,
    types::object::{ObjectKey, Seconds, Timestamp},
};

/// How much the scheduler has in hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    /// How many pods have booked GPU memory, or are nominated for some.
    pub bookings: usize,
    /// How many wait to be placed, for any reason.
    pub waiting_pods: usize,
    /// The longest that one of them has waited for GPU memory.
    pub longest_wait: Seconds,
}

/// Where one quota stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuotaReport {
    /// The quota. That of a default quota has only the namespace.
    pub key: ObjectKey,
    /// Its kind and its name.
    pub name: QuotaName,
    /// The namespaces that it covers, in no order.
    pub namespaces: Vec<String>,
    /// Its limit as an amount, if it has one.
    pub limit: Option<Bytes>,
    /// Its guarantee as an amount.
    pub guarantee: Bytes,
    /// The sum of its pods' shares.
    pub booked: Bytes,
    /// What its pods hold, as their nodes last reported it.
    pub used: Bytes,
    /// Its `elasticLimit` as an amount, if it has one.
    pub elastic_limit: Option<Bytes>,
    /// What the limits of its elastic pods add up to.
    pub elastic_total: Bytes,
    /// How many of its pods wait to be placed, for any reason.
    pub waiting_pods: usize,
    /// Whether the cards can meet its guarantee, if it has one.
    pub backing: Option<Backing>,
}

pub fn stats(cache: &Cache, queue: &Queue, now: Timestamp) -> Stats {
    let earliest = queue.queued().map(|queued| queued.queued_at).min();
    Stats {
        bookings: cache.indexes().node_of.len(),
        waiting_pods: queue.unschedulable().count(),
        longest_wait: earliest.map_or(0, |queued_at| now - queued_at),
    }
}

pub fn quota_reports(cache: &Cache, queue: &Queue) -> Vec<QuotaReport> {
    let nodes = cache.nodes();
    let mut waiting = HashMap::<&ObjectKey, usize>::new();
    for quota in queue
        .unschedulable()
        .flat_map(|pod| cache.quotas().covering(pod))
    {
        *waiting.entry(&quota.key).or_default() += 1;
    }
    let backings = Backings::new(cache);
    let report = |quota: &Quota| QuotaReport {
        key: quota.key.clone(),
        name: quota.name(),
        namespaces: quota.namespaces.iter().cloned().collect(),
        limit: quota.spec.limit.map(|_| quota.limit(nodes)),
        guarantee: quota.guarantee(nodes),
        booked: quota.usage.booked,
        used: quota.usage.used,
        elastic_limit: quota.elastic_limit(nodes),
        elastic_total: quota.usage.limits,
        waiting_pods: waiting.get(&quota.key).copied().unwrap_or(0),
        backing: backings.of(quota),
    };
    cache.quotas().all().map(report).collect()
}

/// What is booked on each node that has any booking, by its name.
pub fn booked_by_node(cache: &Cache) -> Vec<(String, Bytes)> {
    let nodes = cache.nodes().all().iter();
    nodes
        .filter_map(|node| {
            let bound = node.bookings.iter().filter(|pod| pod.is_bound());
            let booked: Bytes = bound.map(|pod| pod.requested.total()).sum();
            (booked > Bytes::ZERO).then(|| (node.name.clone(), booked))
        })
        .collect()
}

/// The name of each namespace, and of its team.
pub fn teams(cache: &Cache) -> Vec<(String, String)> {
    let namespaces = cache.quotas().namespaces();
    namespaces
        .map(|(name, _)| (name.clone(), cache.team(name).id.label()))
        .collect()
}
