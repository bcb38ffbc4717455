//! A cluster's cards, pods and quotas, as far as the user may see them.

use std::collections::HashMap;

use anyhow::{Result, bail};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::ResourceExt;
use tranche_api::{GrantUse, names::LIMITED, placement::Placement, pod_condition};

use super::{
    Options,
    view::{CardRow, Figures, PoolRow, QuotaRow, View, Waiting},
};
use crate::{
    advice,
    cluster::{Cluster, code_of, if_visible},
    nodes::{NodeInfo, Nodes, shortfall},
    snapshot::{self, QuotaInfo, Scope, Snapshot, node_of},
    terminal::short,
    why::{self, PendingStatus},
};

/// By their names.
type Hosts<'a> = HashMap<&'a str, &'a NodeInfo>;

pub async fn look(cluster: &Cluster, options: &Options) -> Result<View> {
    let reach = if options.all_namespaces {
        Scope::AllNamespaces
    } else {
        Scope::OneNamespace
    };
    let (fleet, pods, quotas) = tokio::join!(
        Nodes::fetch(cluster, None),
        snapshot::sharers(cluster, reach),
        snapshot::quotas(cluster, reach),
    );
    if fleet
        .as_ref()
        .is_err_and(|error| code_of(error) == Some(404))
    {
        bail!(
            "Tranche is not installed at {}, or has lost its CRD, as `tranche doctor` can tell; for this machine's cards, add --local",
            cluster.address
        );
    }
    let (pods, fleet, quotas) = (pods?, if_visible(fleet)?, quotas?);
    let facts = Snapshot {
        fleet,
        pods,
        reach,
        quotas,
        ..Snapshot::default()
    };
    let ready_before = Timestamp::now().checked_sub(options.suggest_after);
    let mut view = view(&facts, ready_before.unwrap_or(Timestamp::MIN));
    if facts.pods.is_empty() && !options.all_namespaces {
        view.notes.push(format!(
            "No pod in the namespace {} has a share. -A shows all namespaces.",
            cluster.namespace
        ));
    }
    Ok(view)
}

/// A smaller size is suggested only for a pod that was ready before `ready_before`.
fn view(facts: &Snapshot, ready_before: Timestamp) -> View {
    let mut view = View {
        names_namespaces: facts.reach == Scope::AllNamespaces,
        ..View::default()
    };
    let mut hosts = Hosts::new();
    if let Some(fleet) = &facts.fleet {
        for host in &fleet.hosts {
            add_host(&mut view, host);
            hosts.insert(&host.name, host);
        }
        for (name, error) in &fleet.unreadable {
            view.notes
                .push(format!("{name}: its GpuNode cannot be read: {error}"));
        }
    } else {
        view.notes.push(
            "Cards and use are hidden from you. The ClusterRole tranche-observer shows them."
                .into(),
        );
    }

    let sites = why::sites(facts);
    let mut by_namespace = HashMap::<_, Vec<_>>::new();
    for pod in &facts.pods {
        by_namespace
            .entry(&pod.metadata.namespace)
            .or_default()
            .push(pod);
        let why = match (node_of(pod), Placement::of(pod)) {
            (Some(node), Ok(placement)) => {
                add_pools(
                    &mut view,
                    pod,
                    &placement,
                    hosts.get(node).copied(),
                    ready_before,
                );
                continue;
            }
            (Some(_), Err(error)) => error.to_string(),
            (None, _) => PendingStatus::now(pod, facts, sites.as_deref()).reason,
        };
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        view.waiting.push(Waiting {
            namespace,
            name,
            why,
        });
    }

    for quota in &facts.quotas {
        let near = by_namespace
            .get(&quota.metadata.namespace)
            .map_or(&[][..], Vec::as_slice);
        let mut row = quota_row(&QuotaInfo::of(quota), near, &hosts);
        if facts.fleet.is_none() {
            (row.figures.peak_bytes, row.figures.refusals) = (None, None);
        }
        view.quotas.push(row);
    }
    view
}

fn add_host(view: &mut View, host: &NodeInfo) {
    let (name, Some(status)) = (&host.name, &host.report.status) else {
        return;
    };
    let is_current = host.silence().is_none();
    let closure = host.closure();
    let state = closure
        .clone()
        .or(host.is_cordoned().then(|| "the node is cordoned".into()));
    for card in &status.cards {
        let grants = status.pods.iter().flat_map(|pod| &pod.grants);
        let crowding = shortfall(card).map(|missing| {
            format!(
                "{} of what is booked is held by something else",
                short(missing.0)
            )
        });
        view.cards.push(CardRow {
            node: Some(name.clone()),
            uuid: card.uuid.clone(),
            model: card.model.clone(),
            booked_bytes: card.booked_bytes,
            figures: Figures::over(
                Some(card.capacity_bytes),
                is_current.then_some(card.used_bytes),
                grants.filter(|grant| grant.uuid == card.uuid),
            ),
            problem: state.clone().or(crowding),
        });
    }
    let mut notes: Vec<_> = host
        .failed_cards()
        .map(|card| card.message.clone())
        .collect();
    // Most clusters have many nodes with no GPU, and failed cards have been listed.
    let is_news = host
        .report
        .readiness()
        .is_none_or(|ready| ready.reason != "CardsFailed");
    notes.extend(closure.filter(|_| !host.has_no_driver() && (is_news || !is_current)));
    for holder in status.pods_without_share.iter().filter(|_| is_current) {
        let (pod, held) = (
            format!("{}/{}", holder.namespace, holder.name),
            short(holder.used_bytes),
        );
        notes.push(format!(
            "the pod {pod} has no share, and holds {held} of {}",
            holder.uuid
        ));
    }
    view.notes
        .extend(notes.into_iter().map(|note| format!("{name}: {note}")));
}

fn add_pools(
    view: &mut View,
    pod: &Pod,
    placement: &Placement,
    host: Option<&NodeInfo>,
    ready_before: Timestamp,
) {
    let silence = host.and_then(NodeInfo::silence);
    let reporter = host.filter(|_| silence.is_none());
    let used = reporter.map_or(&[][..], |host| {
        host.grants_of(&pod.uid().unwrap_or_default())
    });
    let ready = pod_condition(pod, "Ready").filter(|ready| ready.status == "True");
    let since = ready.and_then(|ready| ready.last_transition_time.as_ref());
    let is_settled = since.is_some_and(|since| since.0 <= ready_before);
    let unlimited = pod_condition(pod, LIMITED).filter(|limited| limited.status == "False");
    let problem = silence.or(unlimited.and_then(|limited| limited.message.clone()));
    for (number, pool) in placement.pools.iter().enumerate() {
        let own: Vec<_> = used.iter().filter(|seen| seen.pool == number).collect();
        let suggested = advice::smaller(&own).filter(|_| is_settled);
        for grant in &pool.cards {
            let limit_bytes = Some(grant.limit);
            let seen = own.iter().copied().find(|seen| seen.uuid == grant.uuid);
            let known = |seen: &GrantUse| {
                Figures::over(limit_bytes, Some(seen.used_bytes), [seen].into_iter())
            };
            let failed =
                host.and_then(|host| host.failed_cards().find(|card| card.uuid == grant.uuid));
            let unapplied = seen.filter(|seen| seen.limit_bytes != grant.limit);
            let problem = problem
                .clone()
                .or(failed.map(|card| card.message.clone()))
                .or(unapplied.map(|seen| {
                    format!(
                        "its node has yet to change the limit of {}",
                        short(seen.limit_bytes)
                    )
                }))
                .or(advice::held_after_cut(grant, seen).map(|what| format!("it {what}")));
            view.pools.push(PoolRow {
                namespace: pod.namespace(),
                name: pod.name_any(),
                containers: pool.containers.clone(),
                is_one_of_several: placement.pools.len() > 1,
                node: node_of(pod).map(String::from),
                card: grant.uuid.clone(),
                figures: seen.map_or(
                    Figures {
                        limit_bytes,
                        ..Figures::default()
                    },
                    known,
                ),
                suggested_bytes: suggested
                    .map(|size| size.0)
                    .filter(|size| *size < grant.limit),
                problem,
            });
        }
    }
}

fn quota_row(standing: &QuotaInfo, pods: &[&Pod], hosts: &Hosts) -> QuotaRow {
    let (quota, rules) = (standing.quota, &standing.rules);
    let mut grants = Vec::new();
    for pod in pods.iter().filter(|pod| rules.covers(pod.labels())) {
        let Some(host) = node_of(pod).and_then(|node| hosts.get(node)) else {
            continue;
        };
        let labels = host.node.as_ref().map(ResourceExt::labels);
        grants.extend(
            host.grants_of(&pod.uid().unwrap_or_default())
                .iter()
                .filter(|grant| {
                    rules
                        .gpus
                        .selects(labels, host.card(&grant.uuid).map(|card| &*card.model))
                }),
        );
    }
    let [limit, used, booked_bytes, guaranteed_bytes] = [
        standing.limit,
        standing.used,
        standing.booked,
        standing.guaranteed,
    ]
    .map(|amount| amount.map(|amount| amount.0));
    QuotaRow {
        namespace: quota.namespace().unwrap_or_default(),
        name: quota.name_any(),
        booked_bytes,
        guaranteed_bytes,
        waiting_pods: quota
            .status
            .as_ref()
            .map_or(0, |status| status.waiting_pods),
        figures: Figures::over(limit, used, grants.into_iter()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{facts, host, pod};

    fn view_of(facts: &Snapshot) -> View {
        view(facts, Timestamp::MAX)
    }

    #[test]
    fn a_node_that_is_not_ready_has_no_present_figures() {
        let idle = || pod("idle", "20Gi").on("n", 0).ready().build();
        let node = || host("n", &[24]).using(&idle(), 1024);
        let well = view_of(&facts([node()], [idle()]));
        assert_eq!(
            (&well.cards[0].problem, &well.pools[0].problem),
            (&None, &None)
        );
        assert_eq!(well.pools[0].suggested_bytes, Some(1536 << 20));

        for (silent, why) in [
            (node().down(), "NotReady"),
            (node().without_slices(), "no word"),
        ] {
            let view = view_of(&facts([silent], [idle()]));
            let (card, pool) = (&view.cards[0], &view.pools[0]);
            assert!(card.problem.as_ref().unwrap().contains(why) && view.notes[0].contains(why));
            assert_eq!(pool.problem, card.problem);
            let figures = [
                card.figures.used_bytes,
                pool.figures.used_bytes,
                pool.suggested_bytes,
            ];
            assert_eq!(figures, [None; 3]);
        }
    }

    #[test]
    fn a_pod_that_holds_more_than_it_was_cut_to_is_marked() {
        let cut = pod("cut", "2Gi").on("n", 0).booking(5248).build();
        let view = view_of(&facts([host("n", &[24]).using(&cut, 5248)], [cut]));
        assert_eq!(
            view.pools[0].problem.as_deref(),
            Some("it was cut to 2Gi and still holds 5.1Gi")
        );
    }
}
