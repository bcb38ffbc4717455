//! `tranche why`: what has happened to a pod or a workload, and what would put it right.
//!
//! This file and [`Workload::fetch`] read the cluster. The rest only judge what was read.

mod containers;
mod eligibility;
mod ended;
mod obstacle;
mod pending;
mod placed;
mod pod;
mod rollout;
mod room;
mod subject;
#[cfg(test)]
mod tests;
mod workload;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use k8s_openapi::{
    api::core::v1::{Event, Pod},
    jiff::Timestamp,
};
use kube::{ResourceExt, api::ListParams};
use tranche_api::names::SHARER;
use tranche_runtime::Lenient;

pub use self::{
    containers::refused_by_agent,
    obstacle::{Cause, PendingStatus},
    room::sites,
};
use self::{
    subject::{Kind, Subject},
    workload::Workload,
};
use crate::{
    cluster::{Cluster, Connection, NO_CLUSTER, code_of, if_visible},
    nodes::Nodes,
    snapshot::{self, Scope, Snapshot, node_of},
    terminal::{plain, show},
};

#[derive(clap::Args)]
pub struct Options {
    /// A pod, as NAME, pod/NAME or NAMESPACE/NAME, or a workload, such as deploy/NAME or job/NAME; a pod
    /// that has gone is known while its events last
    #[arg(required = true, num_args = 1..=2, value_name = "NAME")]
    subject: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

/// What a finding is about. A workload's pods are alike if their findings have the same topics.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Topic {
    Crowding,
    Cut,
    Eviction,
    Exit,
    FailedCard,
    Failure,
    Gone,
    Limit,
    Misplaced,
    NoShare,
    Node,
    Refusal,
    Resize,
    Start,
    Waiting,
    Well,
}

/// One thing that has happened, as it goes after a name.
struct Finding {
    topic: Topic,
    what: String,
    fixes: Vec<String>,
}

impl Finding {
    fn new(topic: Topic, what: impl Into<String>, fixes: &[&str]) -> Self {
        Self {
            topic,
            what: what.into(),
            fixes: fixes.iter().map(|fix| (*fix).into()).collect(),
        }
    }
}

struct Paragraph {
    subject: String,
    finding: Finding,
}

fn write(paragraphs: &[Paragraph]) -> String {
    let write_one = |Paragraph { subject, finding }: &Paragraph| {
        let fixes: String = finding
            .fixes
            .iter()
            .map(|fix| format!("  - {}\n", plain(fix)))
            .collect();
        let what = plain(&finding.what);
        format!(
            "{} {}.\n{fixes}",
            plain(subject),
            what.trim_end_matches(['.', ' '])
        )
    };
    paragraphs
        .iter()
        .map(write_one)
        .collect::<Vec<_>>()
        .join("\n")
}

/// Nothing is known by a name.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NotFound(String);

pub async fn run(options: Options) -> Result<ExitCode> {
    let mut cluster = options.connection.open().await?.context(NO_CLUSTER)?;
    let mut first_error = None;
    for Subject {
        kind,
        namespace,
        name,
    } in Subject::readings(&options.subject)?
    {
        cluster.namespace = namespace.unwrap_or(cluster.namespace);
        let explained = match kind {
            Some(kind) => explain_workload(&cluster, kind, &name).await,
            None => explain_pod(&cluster, &name).await,
        };
        match explained {
            Ok(paragraphs) => {
                show(&write(&paragraphs))?;
                return Ok(ExitCode::SUCCESS);
            }
            Err(error) if error.is::<NotFound>() || code_of(&error) == Some(403) => {
                first_error.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    Err(first_error.context("name one pod or workload")?)
}

async fn explain_workload(cluster: &Cluster, kind: Kind, name: &str) -> Result<Vec<Paragraph>> {
    let workload = match Workload::fetch(cluster, kind, name).await {
        Err(error) if code_of(&error) == Some(404) => bail!(NotFound(format!(
            "there is no {} in the namespace {}; use -n for another namespace",
            kind.label(name),
            cluster.namespace
        ))),
        result => result?,
    };
    let events = events(cluster, ListParams::default()).await?;
    Ok(workload.explain(&events, &surroundings(cluster, &workload.pods).await?))
}

async fn explain_pod(cluster: &Cluster, name: &str) -> Result<Vec<Paragraph>> {
    let pod = cluster
        .ask(Lenient::api(cluster.here::<Pod>()).get_opt(name))
        .await?;
    let pod = pod.and_then(Lenient::into_readable);
    let about = format!("involvedObject.kind=Pod,involvedObject.name={name}");
    let events = events(cluster, ListParams::default().fields(&about)).await?;
    // Earlier pods may have had the name.
    let uid = pod.as_ref().map_or_else(
        || events.last()?.involved_object.uid.clone(),
        ResourceExt::uid,
    );
    let (events, earlier): (Vec<_>, Vec<_>) = events
        .iter()
        .partition(|event| event.involved_object.uid == uid);

    let mut findings = match &pod {
        Some(pod) => {
            let facts = surroundings(cluster, std::slice::from_ref(pod)).await?;
            pod::explain(pod, &events, &facts, sites(&facts).as_deref())
        }
        None => pod::explain_gone(&events),
    };
    if findings.is_empty() {
        bail!(NotFound(not_found(cluster, name).await));
    }
    findings.extend(ended::eviction(&earlier).map(|eviction| Finding {
        what: format!("replaces a pod that {}", eviction.what),
        ..eviction
    }));
    Ok(findings
        .into_iter()
        .map(|finding| Paragraph {
            subject: name.into(),
            finding,
        })
        .collect())
}

/// What bears on these pods.
async fn surroundings(cluster: &Cluster, pods: &[Pod]) -> Result<Snapshot> {
    let only_node = if let [pod] = pods { node_of(pod) } else { None };
    let (fleet, quotas) = tokio::join!(
        Nodes::fetch(cluster, only_node),
        snapshot::quotas(cluster, Scope::OneNamespace)
    );
    let mut facts = Snapshot {
        fleet: if_visible(fleet)?,
        quotas: quotas?,
        ..Snapshot::default()
    };
    if pods.iter().any(|pod| node_of(pod).is_none()) {
        facts.add_rivals(cluster).await?;
    }
    Ok(facts)
}

/// Oldest first, and none if the user may not see them.
async fn events(cluster: &Cluster, which: ListParams) -> Result<Vec<Event>> {
    let mut events = if_visible(cluster.list(cluster.here(), which).await)?.unwrap_or_default();
    events.sort_by_key(time_of);
    Ok(events)
}

/// When an event last happened.
fn time_of(event: &Event) -> Option<Timestamp> {
    let repeated = event
        .series
        .as_ref()
        .and_then(|series| series.last_observed_time.as_ref());
    let times = [
        event.last_timestamp.as_ref(),
        event.metadata.creation_timestamp.as_ref(),
    ];
    times
        .into_iter()
        .flatten()
        .map(|time| time.0)
        .chain(repeated.map(|time| time.0))
        .max()
}

async fn not_found(cluster: &Cluster, name: &str) -> String {
    let mut alike = Vec::new();
    for kind in Kind::ALL {
        let found = cluster
            .ask(workload::api(cluster, kind).get_metadata(name))
            .await;
        alike.extend(found.ok().map(|_| kind.label(name)));
    }
    let sharers = ListParams::default().labels(SHARER);
    let near = cluster
        .ask(cluster.here::<Pod>().list_metadata(&sharers))
        .await
        .into_iter()
        .flatten();
    alike.extend(
        near.map(|pod| pod.name_any()).filter(|other| {
            other.starts_with(name) || strsim::damerau_levenshtein(other, name) <= 2
        }),
    );
    alike.truncate(3);
    let hint = if alike.is_empty() {
        "use -n for another namespace".into()
    } else {
        format!("did you mean {}?", alike.join(" or "))
    };
    format!(
        "there is no pod {name} in the namespace {}, and no event of Tranche's about one; {hint}",
        cluster.namespace
    )
}
