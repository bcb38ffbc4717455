//! A small pod that takes all the GPU memory that it can. It runs Tranche's own image.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, LogParams, PostParams},
};
use serde_json::json;
use tranche_api::{
    names::{GPU_MEMORY, LIMITED},
    pod_condition,
};
use tranche_core::Bytes;
use tranche_node_agent::self_test::{LIMIT, SUBCOMMAND, read_answer};

use super::{Check, Report};
use crate::{
    cluster::Cluster,
    why::{Cause, PendingStatus},
};

const PATIENCE: Duration = Duration::from_secs(90);
/// How long a pod that has been refused a place is given to find one.
const PLACING: Duration = Duration::from_secs(10);

pub fn pod(agents: &DaemonSet, node: Option<&str>) -> Result<Pod> {
    let model = agents
        .spec
        .as_ref()
        .and_then(|spec| spec.template.spec.as_ref());
    let both = model.and_then(|model| Some((model, model.containers.first()?)));
    let (model, container) = both.context("the agents' DaemonSet has no image")?;
    let pod = json!({
        "metadata": {"generateName": "tranche-doctor-", "annotations": {GPU_MEMORY: LIMIT.to_string()}},
        "spec": {
            "nodeName": node,
            "restartPolicy": "Never",
            // It ends by itself if this command is killed.
            "activeDeadlineSeconds": 2 * PATIENCE.as_secs(),
            "automountServiceAccountToken": false,
            "imagePullSecrets": model.image_pull_secrets,
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "trial",
                "image": container.image,
                "imagePullPolicy": container.image_pull_policy,
                "args": [SUBCOMMAND],
                // It keeps its memory until its input ends.
                "stdin": true,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
            "terminationGracePeriodSeconds": 1,
        },
    });
    Ok(serde_json::from_value(pod)?)
}

pub async fn run(report: &mut Report, cluster: &Cluster, pod: &Pod) {
    let pods = cluster.here::<Pod>();
    let name = match cluster.ask(pods.create(&PostParams::default(), pod)).await {
        Ok(pod) => pod.name_any(),
        Err(error) => {
            return report.add(Check::fail(
                "pod",
                format!("it cannot be created: {error:#}"),
                "",
            ));
        }
    };
    let outcome = tokio::select! {
        outcome = watch(cluster, &name) => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    match outcome {
        Ok(found) => report.add(Check::ok("pod", found)),
        Err(error) => report.add(Check::fail("pod", format!("{error:#}"), "")),
    }
    if let Err(error) = cluster
        .ask(pods.delete(&name, &DeleteParams::default()))
        .await
    {
        let fix = format!("Run: kubectl delete pod -n {} {name}", cluster.namespace);
        report.add(Check::note("pod", format!("{error:#}"), fix));
    }
}

async fn watch(cluster: &Cluster, name: &str) -> Result<String> {
    let (pods, began) = (cluster.here::<Pod>(), Instant::now());
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let pod = cluster.ask(pods.get(name)).await?;
        let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) else {
            let patience = if pod_condition(&pod, "PodScheduled").is_some() {
                PLACING
            } else {
                PATIENCE / 3
            };
            let PendingStatus { obstacle, reason } = PendingStatus::as_told(&pod);
            let is_ours = matches!(obstacle, Cause::Unseen | Cause::SchedulerError);
            let fix = if is_ours {
                "See the operator's logs"
            } else {
                "Make room, or add --no-pod"
            };
            ensure!(
                began.elapsed() < patience,
                "a pod of {LIMIT} found no place: {reason}. {fix}"
            );
            continue;
        };
        let status = pod.status.clone().unwrap_or_default();
        let state = status
            .container_statuses
            .iter()
            .flatten()
            .find_map(|it| it.state.clone())
            .unwrap_or_default();
        if state.running.is_some() {
            let said = cluster
                .ask(pods.logs(name, &LogParams::default()))
                .await
                .context("its log cannot be read")?;
            if let Some(line) = said.lines().find(|line| !line.starts_with("tranche: "))
                && let Some(limited) = pod_condition(&pod, LIMITED)
            {
                let [seen, taken] = read_answer(line).with_context(|| {
                    format!("on {node}, check node.injection and node.driverRoot")
                })?;
                let found = format!(
                    "on {node}, a pod of {LIMIT} saw a card of {seen}, and got {taken} beside its context"
                );
                ensure!(
                    seen == LIMIT && taken > Bytes::ZERO && taken <= LIMIT,
                    "its limit does not hold: {found}"
                );
                ensure!(
                    limited.status == "True",
                    "on {node}, {}",
                    limited.message.as_deref().unwrap_or_default()
                );
                return Ok(found);
            }
        }
        let ended = state
            .terminated
            .map(|it| it.message.or(it.reason).unwrap_or_default());
        if let Some(why) = ended.or(status.message) {
            bail!("it failed on {node}: {why}");
        }
        let why = state
            .waiting
            .and_then(|it| it.message.or(it.reason))
            .unwrap_or("it or its agent says nothing".into());
        ensure!(
            began.elapsed() < PATIENCE,
            "it did not finish on {node}: {why}"
        );
    }
}
