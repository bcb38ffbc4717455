//! Reads a cluster, part by part, and has each judged.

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
use tranche_api::names::{SCHEDULER, events::NOT_WRITABLE};

use super::{
    Check, Options, Report, nodes, objects, release,
    scheduler::{self, OperatorState},
    test_pod,
};
use crate::{
    cluster::{Cluster, code_of, if_visible},
    nodes::Nodes,
    snapshot::{self, Scope},
};

const OURS: &str = "app.kubernetes.io/name=tranche";
/// How long an operator whose scheduler has just come to lead is given to read its books.
const TAKING_OFFICE: Duration = Duration::from_secs(10);
/// A firewall may keep the API server from the operator's metrics.
const METRICS_PATIENCE: Duration = Duration::from_secs(3);

pub async fn check(report: &mut Report, mut cluster: Cluster, options: &Options) {
    if let Err(error) = check_all(report, &mut cluster, options).await {
        let fix = match code_of(&error) {
            Some(401) => "Log in again.",
            Some(403) => "Run this as an administrator of the cluster.",
            _ => {
                "Check that `kubectl get nodes` works. To check this machine instead, add --local."
            }
        };
        report.add(Check::fail("cluster", format!("{error:#}"), fix));
    }
}

async fn check_all(report: &mut Report, cluster: &mut Cluster, options: &Options) -> Result<()> {
    let version = cluster.ask(cluster.client.apiserver_version()).await?;
    report.add(release::kubernetes(&version, &cluster.address));
    let ours = || ListParams::default().labels(OURS);
    let agents = cluster
        .list(cluster.all::<DaemonSet>(), ours())
        .await?
        .pop();
    let operator = cluster
        .list(cluster.all::<Deployment>(), ours())
        .await?
        .pop();
    let namespace = agents.as_ref().and_then(ResourceExt::namespace);
    let Some(namespace) = namespace.or_else(|| operator.as_ref()?.namespace()) else {
        report.add(Check::fail(
            "release",
            "Tranche is not installed",
            "Install its Helm chart.",
        ));
        return Ok(());
    };
    cluster.namespace = namespace;
    report.add_all(objects::check(cluster, operator.as_ref()).await?);
    let (Some(agents), Some(operator)) = (agents, operator) else {
        return Ok(());
    };

    let own_pods = cluster.list(cluster.here::<Pod>(), ours()).await?;
    report.add_all(release::operator(&operator, &own_pods));
    let has_operator = release::ready_replicas(&operator) > 0;
    let trial = test_pod::pod(&agents, options.node.as_deref())?;
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let admitted = cluster
        .ask(cluster.here::<Pod>().create(&dry_run, &trial))
        .await;
    report.add(release::webhook(admitted, &operator));

    let lease = cluster
        .ask(cluster.here::<Lease>().get_opt(SCHEDULER))
        .await?;
    let leader = lease
        .as_ref()
        .and_then(|lease| scheduler::leader(lease, Timestamp::now()));
    let office = match own_pods
        .iter()
        .find(|pod| pod.metadata.name.as_deref() == leader)
    {
        Some(pod) => office_of(cluster, pod).await,
        None => OperatorState::Unknown,
    };
    report.add(scheduler::scheduler(leader, office, &cluster.namespace));
    report.add_all(release::scheduler_release(&operator, &version));
    report.add(release::agents(&agents, &own_pods));

    // A missing CRD has been reported.
    let fleet = match Nodes::fetch(cluster, None).await {
        Err(error) if code_of(&error) == Some(404) => None,
        fleet => Some(fleet?),
    };
    report.add_all(
        fleet
            .iter()
            .flat_map(|fleet| nodes::check(fleet, Timestamp::now())),
    );
    let pods =
        if_visible(snapshot::sharers(cluster, Scope::AllNamespaces).await)?.unwrap_or_default();
    let unwritable = ListParams::default().fields(&format!("reason={NOT_WRITABLE}"));
    let unwritable = if_visible(cluster.list(cluster.all(), unwritable).await)?.unwrap_or_default();
    report.add_all(scheduler::pods(
        &pods,
        &unwritable,
        &cluster.namespace,
        Timestamp::now(),
    ));

    let has_cards = fleet.is_some_and(|fleet| fleet.hosts.iter().any(|host| host.is_open()));
    if !options.no_pod && has_cards && has_operator {
        test_pod::run(report, cluster, &trial).await;
    } else {
        report.add(Check::note("pod", "no trial pod was run", ""));
    }
    Ok(())
}

/// Asks the operator beside the leading scheduler whether it places pods.
async fn office_of(cluster: &Cluster, pod: &Pod) -> OperatorState {
    let pods = Request::new(format!("/api/v1/namespaces/{}/pods", cluster.namespace));
    let began = Instant::now();
    loop {
        let ask = async {
            let port = format!("{}:8080", pod.name_any());
            let request = pods.get_subresource("proxy/metrics", &port).ok()?;
            cluster.client.request_text(request).await.ok()
        };
        let metrics = tokio::time::timeout(METRICS_PATIENCE, ask)
            .await
            .ok()
            .flatten();
        let office = OperatorState::of(pod, metrics.as_deref());
        if office != OperatorState::Vacant || began.elapsed() > TAKING_OFFICE {
            return office;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
