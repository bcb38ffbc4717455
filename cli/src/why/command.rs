//! The arguments of `tranche why`, and all of its fetching.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams},
};
use tranche_api::names::SHARER;
use tranche_runtime::Lenient;

use super::{
    finding::{Finding, render},
    pod,
    subject::{Subject, WorkloadKind},
    workload::Workload,
};
use crate::{
    cluster::{
        client::{Cluster, FORBIDDEN, NOT_FOUND, if_visible, status_code},
        connection::{Connection, NO_CLUSTER},
        fetch,
    },
    model::{
        objects::{event_time, node_of},
        snapshot::{Scope, Snapshot},
    },
    terminal::print,
};

/// A name is suggested if it is within so many typing mistakes of the one that was given.
const MAX_TYPOS: usize = 2;
const MAX_SUGGESTIONS: usize = 3;

#[derive(clap::Args)]
#[cfg_attr(test, derive(Debug))]
#[command(
    after_help = "A deleted pod can be explained for as long as Kubernetes keeps its events."
)]
pub struct Options {
    /// A pod (NAME, pod/NAME or NAMESPACE/NAME), or a workload such as deploy/NAME or job/NAME
    #[arg(required = true, num_args = 1..=2, value_name = "NAME")]
    subject: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

/// Nothing has the name that was given.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NotFound(String);

pub async fn run(options: Options) -> Result<()> {
    let mut cluster = options.connection.open().await?.context(NO_CLUSTER)?;
    let mut first_error = None;
    for subject in Subject::candidates(&options.subject)? {
        if let Some(namespace) = subject.namespace {
            cluster.namespace = namespace;
        }
        let findings = match subject.kind {
            Some(kind) => explain_workload(&cluster, kind, &subject.name).await,
            None => explain_pod(&cluster, &subject.name).await,
        };
        match findings {
            Ok(findings) => return Ok(print(&render(&findings))?),
            Err(error) if error.is::<NotFound>() || status_code(&error) == Some(FORBIDDEN) => {
                first_error.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    Err(first_error.context("name one pod or workload")?)
}

async fn explain_pod(cluster: &Cluster, name: &str) -> Result<Vec<Finding>> {
    let pods = Lenient::api(cluster.namespaced::<Pod>());
    let pod = cluster.send(pods.get_opt(name)).await?;
    let pod = pod.and_then(Lenient::into_readable);
    let about_pod = format!("involvedObject.kind=Pod,involvedObject.name={name}");
    let events = fetch_events(cluster, ListParams::default().fields(&about_pod)).await?;
    let snapshot = match &pod {
        Some(pod) => fetch_snapshot(cluster, std::slice::from_ref(pod)).await?,
        None => Snapshot::default(),
    };
    let findings = pod::explain_name(name, pod.as_ref(), &events, &snapshot);
    if findings.is_empty() {
        let similar = similar_names(cluster, name).await;
        let hint = if similar.is_empty() {
            "use -n for another namespace".into()
        } else {
            format!("did you mean {}?", similar.join(" or "))
        };
        bail!(NotFound(format!(
            "there is no pod {name} in namespace {}, and Tranche has no events about one; {hint}",
            cluster.namespace
        )));
    }
    Ok(findings)
}

async fn explain_workload(
    cluster: &Cluster,
    kind: WorkloadKind,
    name: &str,
) -> Result<Vec<Finding>> {
    let object = match cluster.send(workloads(cluster, kind).get(name)).await {
        Err(error) if status_code(&error) == Some(NOT_FOUND) => bail!(NotFound(format!(
            "there is no {} in namespace {}; use -n for another namespace",
            kind.qualify(name),
            cluster.namespace
        ))),
        result => result?,
    };
    let everything = ListParams::default;
    let mut children = Vec::new();
    if let Some(child_kind) = kind.child() {
        let listed = cluster
            .send(workloads(cluster, child_kind).list(&everything()))
            .await;
        children = if_visible(listed)?
            .map(|list| list.items)
            .unwrap_or_default();
    }
    let pods = cluster.list(cluster.namespaced(), everything()).await?;
    let workload = Workload::new(kind, object, children, pods);
    let events = fetch_events(cluster, everything()).await?;
    let snapshot = fetch_snapshot(cluster, &workload.pods).await?;
    Ok(workload.explain(&events, &snapshot))
}

fn workloads(cluster: &Cluster, kind: WorkloadKind) -> Api<DynamicObject> {
    Api::namespaced_with(cluster.client.clone(), &cluster.namespace, &kind.resource())
}

/// Oldest first, and empty if the user may not read events.
async fn fetch_events(cluster: &Cluster, params: ListParams) -> Result<Vec<Event>> {
    let mut events = cluster
        .list_if_visible(cluster.namespaced(), params)
        .await?;
    events.sort_by_key(event_time);
    Ok(events)
}

/// Fetches only what bears on these pods.
async fn fetch_snapshot(cluster: &Cluster, pods: &[Pod]) -> Result<Snapshot> {
    let only_node = if let [pod] = pods { node_of(pod) } else { None };
    let (nodes, quotas, available) = tokio::join!(
        fetch::nodes(cluster, only_node),
        fetch::quotas(cluster, Scope::OneNamespace),
        fetch::available_cards(cluster),
    );
    let mut snapshot = Snapshot {
        nodes: if_visible(nodes)?,
        quotas: quotas?,
        available: available?,
        ..Snapshot::default()
    };
    if pods.iter().any(|pod| node_of(pod).is_none()) {
        add_other_pods(&mut snapshot, cluster).await?;
    }
    Ok(snapshot)
}

/// Adds the pods that could be in a Pending pod's way, and the objects that keep them there.
async fn add_other_pods(snapshot: &mut Snapshot, cluster: &Cluster) -> Result<()> {
    for scope in [Scope::AllNamespaces, Scope::OneNamespace] {
        if let Some(pods) = if_visible(fetch::pods_with_share(cluster, scope).await)? {
            snapshot.pods = pods;
            snapshot.scope = scope;
            break;
        }
    }
    let (pdbs, deployments) = tokio::join!(
        cluster.list_if_visible(cluster.scoped(snapshot.scope), ListParams::default()),
        cluster.list_if_visible(cluster.namespaced(), ListParams::default()),
    );
    snapshot.pdbs = pdbs?;
    snapshot.deployments = deployments?;
    Ok(())
}

/// The workloads with this name, and the pods with a similar one. Errors only mean fewer of them.
async fn similar_names(cluster: &Cluster, name: &str) -> Vec<String> {
    let mut similar = Vec::new();
    for kind in WorkloadKind::ALL {
        if cluster
            .send(workloads(cluster, kind).get_metadata(name))
            .await
            .is_ok()
        {
            similar.push(kind.qualify(name));
        }
    }
    let with_share = ListParams::default().labels(SHARER);
    if let Ok(pods) = cluster
        .send(cluster.namespaced::<Pod>().list_metadata(&with_share))
        .await
    {
        similar.extend(pods.iter().map(ResourceExt::name_any).filter(|other| {
            other.starts_with(name) || strsim::damerau_levenshtein(other, name) <= MAX_TYPOS
        }));
    }
    similar.truncate(MAX_SUGGESTIONS);
    similar
}
