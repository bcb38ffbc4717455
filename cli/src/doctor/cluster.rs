//! Fetches a cluster's objects, part by part, and has each part judged.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment},
        coordination::v1::Lease,
        core::v1::Pod,
    },
    jiff::Timestamp,
};
use kube::{
    ResourceExt,
    api::{ListParams, PostParams},
    core::Request,
};
use tranche_api::{names::SCHEDULER, reasons::EventReason};

use tranche_api::delivery::Delivery;

use super::{
    chart_objects,
    check::{Check, Report},
    nodes, pods, release, resource_quotas,
    scheduler::{self, OperatorState},
    test_pod,
};
use crate::{
    cluster::{
        client::{Cluster, FORBIDDEN, NOT_FOUND, UNAUTHORIZED, if_visible, status_code},
        fetch,
    },
    model::{nodes::NodeInfo, snapshot::Scope},
};

const RELEASE_SELECTOR: &str = "app.kubernetes.io/name=tranche";
const METRICS_PORT: u16 = 8080;
/// How long the operator beside a newly elected scheduler may take to load the cluster's pods.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(10);
/// This is short, because a firewall may keep the API server from the operator's metrics.
const METRICS_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub enum TestPod<'a> {
    Run { node: Option<&'a str> },
    Skip,
}

pub async fn check(report: &mut Report, mut cluster: Cluster, test_pod: TestPod<'_>) {
    if let Err(error) = check_parts(report, &mut cluster, test_pod).await {
        let fix = match status_code(&error) {
            Some(UNAUTHORIZED) => "Log in to the cluster again.",
            Some(FORBIDDEN) => "Run this as an administrator of the cluster.",
            _ => {
                "Check that `kubectl get nodes` works. To check this machine instead, add --local."
            }
        };
        report.add(Check::fail("cluster", format!("{error:#}")).fix(fix));
    }
}

async fn check_parts(report: &mut Report, cluster: &mut Cluster, mode: TestPod<'_>) -> Result<()> {
    let version = cluster.send(cluster.client.apiserver_version()).await?;
    report.add(release::kubernetes_version(&version, &cluster.address));

    let of_release = || ListParams::default().labels(RELEASE_SELECTOR);
    let agents = cluster
        .list(cluster.all::<DaemonSet>(), of_release())
        .await?
        .pop();
    let operator = cluster
        .list(
            cluster.all::<Deployment>(),
            of_release().fields("metadata.name=tranche-operator"),
        )
        .await?
        .pop();
    let namespace = agents.as_ref().and_then(ResourceExt::namespace);
    let Some(namespace) = namespace.or_else(|| operator.as_ref()?.namespace()) else {
        let check = Check::fail("release", "Tranche is not installed");
        report.add(check.fix("Install its Helm chart."));
        return Ok(());
    };
    cluster.namespace = namespace;
    report.add_all(chart_objects::check(cluster, operator.as_ref()).await?);
    let (Some(agents), Some(operator)) = (agents, operator) else {
        return Ok(());
    };

    let release_pods = cluster.list(cluster.namespaced(), of_release()).await?;
    report.add_all(release::operator(&operator, &release_pods));

    let pod = match mode {
        TestPod::Run { node } => test_pod::manifest(&agents, node)?,
        TestPod::Skip => test_pod::manifest(&agents, None)?,
    };
    let admitted = dry_run(cluster, &pod).await;
    let delivery = admitted.as_ref().ok().map(Delivery::of);
    report.add(release::webhook(admitted, &operator));
    if let Some(delivery) = delivery {
        let quotas = cluster.list(cluster.all(), ListParams::default()).await?;
        report.add_all(resource_quotas::check(&quotas, delivery));
    }
    report.add(check_leader(cluster, &release_pods).await?);
    report.add_all(release::scheduler_version(&operator, &version));
    report.add(release::agents(&agents, &release_pods));

    let mut has_schedulable_node = false;
    match fetch::nodes(cluster, None).await {
        Ok(all) => {
            report.add_all(nodes::check(&all, Timestamp::now()));
            has_schedulable_node = all.with_agent.iter().any(NodeInfo::is_schedulable);
        }
        // The missing CRD has been reported with the chart's other objects.
        Err(error) if status_code(&error) == Some(NOT_FOUND) => {}
        Err(error) => return Err(error),
    }
    report.add_all(check_pods(cluster).await?);

    let can_run_pod = has_schedulable_node && release::ready_replicas(&operator) > 0;
    match mode {
        TestPod::Run { .. } if can_run_pod => test_pod::run(report, cluster, &pod).await,
        _ => report.add(Check::note("pod", "no test pod was run")),
    }
    Ok(())
}

/// The pod as admission would leave it.
async fn dry_run(cluster: &Cluster, pod: &Pod) -> Result<Pod> {
    let params = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    cluster
        .send(cluster.namespaced().create(&params, pod))
        .await
}

async fn check_leader(cluster: &Cluster, release_pods: &[Pod]) -> Result<Check> {
    let lease = cluster
        .send(cluster.namespaced::<Lease>().get_opt(SCHEDULER))
        .await?;
    let leader = lease
        .as_ref()
        .and_then(|lease| scheduler::leader(lease, Timestamp::now()));
    let leader_pod = release_pods
        .iter()
        .find(|pod| pod.metadata.name.as_deref() == leader);
    let state = match leader_pod {
        Some(pod) => operator_state(cluster, pod).await,
        None => OperatorState::Unknown,
    };
    Ok(scheduler::check(leader, state, &cluster.namespace))
}

/// Asks the operator beside the leading scheduler whether it places pods.
async fn operator_state(cluster: &Cluster, pod: &Pod) -> OperatorState {
    let started = Instant::now();
    loop {
        let metrics = fetch_metrics(cluster, pod).await;
        let state = OperatorState::of(pod, metrics.as_deref());
        if state != OperatorState::Standby || started.elapsed() > TAKEOVER_TIMEOUT {
            return state;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn fetch_metrics(cluster: &Cluster, pod: &Pod) -> Option<String> {
    let pods = Request::new(format!("/api/v1/namespaces/{}/pods", cluster.namespace));
    let name_and_port = format!("{}:{METRICS_PORT}", pod.name_any());
    let request = pods.get_subresource("proxy/metrics", &name_and_port).ok()?;
    let answer = tokio::time::timeout(METRICS_TIMEOUT, cluster.client.request_text(request)).await;
    answer.ok()?.ok()
}

async fn check_pods(cluster: &Cluster) -> Result<Vec<Check>> {
    let with_share = fetch::pods_with_share(cluster, Scope::AllNamespaces).await;
    let with_share = if_visible(with_share)?.unwrap_or_default();
    let by_reason = ListParams::default().fields(&format!("reason={}", EventReason::NotWritable));
    let events = cluster.list_if_visible(cluster.all(), by_reason).await?;
    Ok(pods::check(
        &with_share,
        &events,
        &cluster.namespace,
        Timestamp::now(),
    ))
}
