//! The view of a cluster's cards, pods and quotas, as far as the user may read them.

use std::{cmp::Reverse, collections::HashMap};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::ResourceExt;
use tranche_api::{
    PoolUse,
    names::LIMITED,
    placement::{PlacedCard, Placement},
    reasons::ReadyReason,
};
use tranche_core::{Bytes, QuotaName};

use super::view::{
    AdviceRow, CardRow, Extent, Figures, PendingRow, PoolRow, QuotaKind, QuotaRow, View,
};
use crate::{
    model::{
        advice,
        nodes::{NodeInfo, shortfall},
        objects::{false_condition, namespace_of, node_of, ready_since},
        quota::QuotaInfo,
        snapshot::{Scope, Snapshot},
        usage::{current_usage, last_usage},
        workload_advice::size_advice,
    },
    scheduling::{capacity::node_capacities, pending::PendingStatus},
    terminal::format_bytes,
};

type NodesByName<'a> = HashMap<&'a str, &'a NodeInfo>;

/// A smaller size is suggested only for a pod that became ready before `ready_before`.
pub fn cluster_view(snapshot: &Snapshot, namespace: &str, ready_before: Timestamp) -> View {
    let mut view = View {
        extent: match snapshot.scope {
            Scope::OneNamespace => Extent::OneNamespace,
            Scope::AllNamespaces => Extent::AllNamespaces,
        },
        ..View::default()
    };
    let mut nodes_by_name = NodesByName::new();
    if let Some(nodes) = &snapshot.nodes {
        for node in &nodes.with_agent {
            nodes_by_name.insert(&node.name, node);
            view.cards.extend(card_rows(node));
            for note in node_notes(node) {
                view.notes.push(format!("{}: {note}", node.name));
            }
        }
        for node in &nodes.unreadable {
            let note = format!("{}: its GpuNode cannot be read: {}", node.name, node.error);
            view.notes.push(note);
        }
    } else {
        view.notes.push(
            "The pods' figures can be a minute old, and cards are not shown. For more, an \
             administrator can give you the ClusterRole tranche-observer."
                .into(),
        );
    }
    add_pods(&mut view, snapshot, &nodes_by_name, ready_before);
    view.quotas = quota_rows(snapshot, &nodes_by_name);
    view.advice = advice_rows(snapshot, &nodes_by_name, ready_before);
    if snapshot.scope == Scope::OneNamespace {
        let mut unlabelled = Pod::default();
        unlabelled.metadata.namespace = Some(namespace.into());
        view.largest_share_bytes = snapshot
            .largest_share(&unlabelled, |_| true)
            .map(|size| size.0);
        if snapshot.pods.is_empty() && snapshot.finished.is_empty() {
            view.notes.push(format!(
                "No pod in namespace {namespace} has a GPU share. Add -A to see all namespaces."
            ));
        }
    }
    view
}

fn node_in<'a>(nodes: &NodesByName<'a>, pod: &Pod) -> Option<&'a NodeInfo> {
    nodes.get(node_of(pod)?).copied()
}

fn card_rows(node: &NodeInfo) -> Vec<CardRow> {
    let Some(status) = node.status() else {
        return Vec::new();
    };
    let is_current = node.is_current();
    let cordon = node.is_cordoned().then(|| "the node is cordoned".into());
    let node_problem = node.why_unavailable().or(cordon);
    let mut rows = Vec::new();
    for card in &status.cards {
        let pools = status.pods.iter().flat_map(|pod| &pod.grants);
        let card_problem = shortfall(card).map(|missing| {
            let missing = format_bytes(missing.0);
            format!("processes that have not booked it are using {missing} of the booked memory")
        });
        rows.push(CardRow {
            node: Some(node.name.clone()),
            uuid: card.uuid.clone(),
            model: card.model.clone(),
            booked_bytes: card.booked_bytes,
            figures: Figures::with_totals(
                Some(card.capacity_bytes),
                is_current.then_some(card.used_bytes),
                pools.filter(|pool| pool.uuid == card.uuid),
            ),
            utilization_percent: card.utilization_percent.filter(|_| is_current),
            problem: node_problem.clone().or(card_problem),
        });
    }
    rows
}

fn node_notes(node: &NodeInfo) -> Vec<String> {
    let Some(status) = node.status() else {
        return Vec::new();
    };
    let is_current = node.is_current();
    let failed = node.failed_cards();
    let mut notes: Vec<_> = failed.map(|card| card.message.clone()).collect();

    let repeats_failed_cards =
        is_current && node.gpu_node.ready_reason() == Some(ReadyReason::CardsFailed);
    // Most clusters have many nodes without a GPU, and those are not worth a note.
    if !node.has_no_driver() && !repeats_failed_cards {
        notes.extend(node.why_unavailable());
    }
    if is_current {
        for pod in &status.pods_without_share {
            notes.push(format!(
                "pod {}/{} has no share, but uses {} of card {}",
                pod.namespace,
                pod.name,
                format_bytes(pod.used_bytes),
                pod.uuid
            ));
        }
    }
    notes
}

fn add_pods(view: &mut View, snapshot: &Snapshot, nodes: &NodesByName, ready_before: Timestamp) {
    let capacities = node_capacities(snapshot);
    for pod in &snapshot.pods {
        let pending_row = |why| PendingRow {
            namespace: namespace_of(pod),
            name: pod.name_any(),
            why,
            job: None,
        };
        let Some(node) = node_of(pod) else {
            let status = PendingStatus::current(pod, snapshot, capacities.as_deref());
            view.pending.push(pending_row(status.message));
            continue;
        };
        match Placement::of(pod) {
            Ok(placement) => {
                let rows = pool_rows(pod, &placement, nodes.get(node).copied(), ready_before);
                view.pools.extend(rows);
            }
            Err(error) => view.pending.push(pending_row(error.to_string())),
        }
    }
    let mut finished: Vec<_> = snapshot.finished.iter().collect();
    finished.sort_by_key(|pod| Reverse(pod.creation_timestamp()));
    for pod in finished {
        if let Ok(placement) = Placement::of(pod) {
            let rows = pool_rows(pod, &placement, node_in(nodes, pod), ready_before);
            view.finished.extend(rows.into_iter().map(|row| PoolRow {
                problem: None,
                state: None,
                gpu_time_percent: None,
                ..row
            }));
        }
    }
}

fn pool_rows(
    pod: &Pod,
    placement: &Placement,
    node: Option<&NodeInfo>,
    ready_before: Timestamp,
) -> Vec<PoolRow> {
    let pod_usage = current_usage(pod, node);
    let has_run_long_enough = ready_since(pod).is_some_and(|since| since <= ready_before);
    let mut rows = Vec::new();
    for (index, pool) in placement.pools.iter().enumerate() {
        let pool_usage: Vec<_> = pod_usage
            .iter()
            .filter(|usage| usage.pool == index)
            .collect();
        let suggestion = advice::smaller_size(&pool_usage).filter(|_| has_run_long_enough);
        for part in &pool.cards {
            let limit_bytes = Some(part.limit);
            let usage = pool_usage
                .iter()
                .copied()
                .find(|usage| usage.uuid == part.uuid);
            let figures = match usage {
                Some(usage) => Figures::with_totals(limit_bytes, Some(usage.used_bytes), [usage]),
                None => Figures {
                    limit_bytes,
                    ..Figures::default()
                },
            };
            rows.push(PoolRow {
                namespace: pod.namespace(),
                name: pod.name_any(),
                containers: pool.containers.clone(),
                pod_has_other_pools: placement.pools.len() > 1,
                node: node_of(pod).map(String::from),
                card: part.uuid.clone(),
                figures,
                share_bytes: part.share,
                compute: placement.compute,
                gpu_time_percent: usage.and_then(|usage| usage.gpu_time_percent),
                state: usage.and_then(|usage| Some(usage.elastic.as_ref()?.state.clone())),
                suggested_bytes: suggestion
                    .map(|size| size.0)
                    .filter(|size| *size < part.limit),
                problem: pool_problem(pod, node, part, usage),
                job: None,
            });
        }
    }
    rows
}

/// The most serious problem of one pool on one card.
fn pool_problem(
    pod: &Pod,
    node: Option<&NodeInfo>,
    part: &PlacedCard,
    usage: Option<&PoolUse>,
) -> Option<String> {
    if let Some(why) = node.and_then(NodeInfo::why_stale) {
        return Some(why);
    }
    if let Some(limited) = false_condition(pod, LIMITED)
        && !limited.message.is_empty()
    {
        return Some(limited.message.into());
    }
    if let Some(node) = node
        && let Some(card) = node.failed_cards().find(|card| card.uuid == part.uuid)
    {
        return Some(card.message.clone());
    }
    if let Some(usage) = usage
        && usage.limit_bytes != part.limit
    {
        let old_limit = format_bytes(usage.limit_bytes);
        return Some(format!(
            "its node still enforces the old limit of {old_limit}"
        ));
    }
    advice::describe_unfinished_shrink(part, usage)
}

fn advice_rows(
    snapshot: &Snapshot,
    nodes: &NodesByName,
    ready_before: Timestamp,
) -> Vec<AdviceRow> {
    let pods = snapshot.pods.iter().chain(&snapshot.finished);
    let usage_of = |pod: &Pod| current_usage(pod, node_in(nodes, pod));
    let advice = size_advice(pods, usage_of, ready_before).into_iter();
    advice
        .map(|advice| AdviceRow {
            namespace: advice.namespace,
            workload: advice.workload.to_string(),
            containers: advice.containers,
            peak_bytes: advice.peak.0,
            limit_bytes: advice.limit.0,
            suggested_bytes: advice.suggested.0,
            how: advice.how,
        })
        .collect()
}

fn quota_rows(snapshot: &Snapshot, nodes: &NodesByName) -> Vec<QuotaRow> {
    let mut pods_by_namespace = HashMap::<_, Vec<_>>::new();
    for pod in &snapshot.pods {
        pods_by_namespace
            .entry(namespace_of(pod))
            .or_default()
            .push(pod);
    }
    let mut rows = Vec::new();
    for quota in &snapshot.quotas {
        let namespaces = quota.namespaces.iter();
        let pods = namespaces
            .filter_map(|name| pods_by_namespace.get(name))
            .flatten();
        let pods: Vec<_> = pods.copied().filter(|pod| quota.covers(pod)).collect();
        let (kind, namespace) = match quota.name {
            QuotaName::Namespaced(_) => (QuotaKind::Namespaced, quota.namespaces.first()),
            // Nearly every namespace may have it.
            QuotaName::Default if pods.is_empty() && snapshot.scope == Scope::AllNamespaces => {
                continue;
            }
            QuotaName::Default => (QuotaKind::Default, quota.namespaces.first()),
            QuotaName::Cluster(_) => (QuotaKind::Cluster, None),
        };
        let mut figures = Figures {
            limit_bytes: quota.limit.map(|limit| limit.0),
            used_bytes: quota.used.map(|used| used.0),
            ..Figures::default()
        };
        if let Some(usages) = usage_in_quota(quota, &pods, snapshot, nodes) {
            let used: Bytes = usages.iter().map(|usage| Bytes(usage.used_bytes)).sum();
            figures = Figures::with_totals(
                figures.limit_bytes,
                figures.used_bytes.or(Some(used.0)),
                &usages,
            );
        }
        rows.push(QuotaRow {
            namespace: namespace.cloned().unwrap_or_default(),
            name: quota.name.as_str().into(),
            kind,
            booked_bytes: quota.booked.map(|booked| booked.0),
            guaranteed_bytes: quota.guaranteed.map(|guaranteed| guaranteed.0),
            waiting_pods: quota.status.waiting_pods,
            figures,
        });
    }
    rows
}

/// The use of the pools that a quota counts, unless the user cannot see all of it.
fn usage_in_quota(
    quota: &QuotaInfo,
    pods: &[&Pod],
    snapshot: &Snapshot,
    nodes: &NodesByName,
) -> Option<Vec<PoolUse>> {
    if quota.is_cluster_quota() && snapshot.scope == Scope::OneNamespace {
        return None;
    }
    let mut counted = Vec::new();
    for pod in pods.iter().filter(|pod| node_of(pod).is_some()) {
        let node = node_in(nodes, pod);
        let mut usages = last_usage(pod, node);
        if snapshot.nodes.is_none() && (usages.is_empty() || !quota.covers_all_cards()) {
            return None;
        }
        if let Some(node) = node {
            let labels = node.node.as_ref().map(ResourceExt::labels);
            usages.retain(|usage| {
                let model = node.card(&usage.uuid).map(|card| &*card.model);
                quota.rules.gpus.selects(labels, model)
            });
        }
        counted.extend(usages);
    }
    Some(counted)
}
