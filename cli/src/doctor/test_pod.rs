//! A small pod that takes all the GPU memory that it can, to prove that its limit works. It runs
//! `tranche fill` from Tranche's own image.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ContainerState, Pod},
};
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
use tranche_node_agent::host::self_test::{LIMIT, SUBCOMMAND, read_answer};

use super::check::{Check, Report};
use crate::{
    cluster::client::Cluster,
    model::objects::{container_statuses, node_of},
    scheduling::pending::{Cause, PendingStatus},
};

/// How long the whole test may take.
const TEST_TIMEOUT: Duration = Duration::from_secs(90);
/// How long the scheduler may take to look at the pod.
const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the pod may wait for a node once the scheduler has looked at it.
const SCHEDULING_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub fn manifest(agents: &DaemonSet, node: Option<&str>) -> Result<Pod> {
    let no_image = "the agents' DaemonSet has no image";
    let spec = agents.spec.as_ref().context(no_image)?;
    let agent_pod = spec.template.spec.as_ref().context(no_image)?;
    let agent = agent_pod.containers.first().context(no_image)?;
    let pod = json!({
        "metadata": {
            "generateName": "tranche-doctor-",
            "annotations": {GPU_MEMORY: LIMIT.to_string()},
        },
        "spec": {
            "nodeName": node,
            "restartPolicy": "Never",
            // The pod ends by itself if this command is killed.
            "activeDeadlineSeconds": 2 * TEST_TIMEOUT.as_secs(),
            "automountServiceAccountToken": false,
            "imagePullSecrets": agent_pod.image_pull_secrets,
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "test",
                "image": agent.image,
                "imagePullPolicy": agent.image_pull_policy,
                "args": [SUBCOMMAND],
                // The process keeps its memory until its input ends.
                "stdin": true,
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "capabilities": {"drop": ["ALL"]},
                },
            }],
            "terminationGracePeriodSeconds": 1,
        },
    });
    Ok(serde_json::from_value(pod)?)
}

/// Creates the pod, reports what came of it, and deletes it.
pub async fn run(report: &mut Report, cluster: &Cluster, pod: &Pod) {
    let pods = cluster.namespaced::<Pod>();
    let name = match cluster.send(pods.create(&PostParams::default(), pod)).await {
        Ok(pod) => pod.name_any(),
        Err(error) => {
            let message = format!("the test pod cannot be created: {error:#}");
            return report.add(Check::fail("pod", message));
        }
    };
    report.add(tokio::select! {
        result = wait_for_result(cluster, &name) => {
            result.unwrap_or_else(|error| Check::fail("pod", format!("{error:#}")))
        }
        _ = tokio::signal::ctrl_c() => Check::fail("pod", "the test was interrupted"),
    });
    if let Err(error) = cluster
        .send(pods.delete(&name, &DeleteParams::default()))
        .await
    {
        let message = format!("the test pod could not be deleted: {error:#}");
        let fix = format!("Run: kubectl delete pod -n {} {name}", cluster.namespace);
        report.add(Check::note("pod", message).fix(fix));
    }
}

async fn wait_for_result(cluster: &Cluster, name: &str) -> Result<Check> {
    let pods = cluster.namespaced::<Pod>();
    let started = Instant::now();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let pod = cluster.send(pods.get(name)).await?;
        let mut log = String::new();
        if container_state(&pod).running.is_some() {
            log = cluster
                .send(pods.logs(name, &LogParams::default()))
                .await
                .context("the test pod's log cannot be read")?;
        }
        if let Some(check) = judge(&pod, &log, started.elapsed()) {
            return Ok(check);
        }
    }
}

fn container_state(pod: &Pod) -> ContainerState {
    let state = container_statuses(pod).find_map(|status| status.state.clone());
    state.unwrap_or_default()
}

/// The test's result, or None if it is worth waiting longer. `log` is empty until the pod runs.
pub fn judge(pod: &Pod, log: &str, elapsed: Duration) -> Option<Check> {
    let Some(node) = node_of(pod) else {
        return judge_pending(pod, elapsed);
    };
    // The guard's own lines start with its name.
    let output = log.lines().find(|line| !line.starts_with("tranche: "));
    if let Some(output) = output
        && let Some(limited) = pod_condition(pod, LIMITED)
    {
        return Some(match judge_output(node, output) {
            Ok(check) if limited.status == "True" => check,
            Ok(_) => {
                let why = limited.message.as_deref().unwrap_or_default();
                let message = format!("on {node}, the test pod's limit is not enforced: {why}");
                Check::fail("pod", message)
            }
            Err(failure) => failure,
        });
    }

    let state = container_state(pod);
    let exit = state
        .terminated
        .map(|exit| exit.message.or(exit.reason).unwrap_or_default());
    if let Some(why) = exit.or_else(|| pod.status.as_ref()?.message.clone()) {
        return Some(Check::fail(
            "pod",
            format!("the test pod failed on {node}: {why}"),
        ));
    }
    if elapsed < TEST_TIMEOUT {
        return None;
    }
    let why = state
        .waiting
        .and_then(|waiting| waiting.message.or(waiting.reason));
    let why = why.unwrap_or("it printed nothing, or the agent did not confirm its limit".into());
    Some(Check::fail(
        "pod",
        format!("the test pod did not finish on {node}: {why}"),
    ))
}

fn judge_pending(pod: &Pod, elapsed: Duration) -> Option<Check> {
    let timeout = match pod_condition(pod, "PodScheduled") {
        Some(_) => SCHEDULING_TIMEOUT,
        None => FIRST_ATTEMPT_TIMEOUT,
    };
    if elapsed < timeout {
        return None;
    }
    let status = PendingStatus::recorded(pod);
    let fix = match status.cause {
        Cause::NotAttempted | Cause::SchedulerError => "Read the operator's logs.",
        _ => "Make room for it, or add --no-pod to skip this check.",
    };
    let message = format!(
        "a test pod of {LIMIT} could not be scheduled: {}",
        status.message
    );
    Some(Check::fail("pod", message).fix(fix))
}

/// Judges the line that `tranche fill` prints.
fn judge_output(node: &str, output: &str) -> Result<Check, Check> {
    let [card_size, taken] = read_answer(output).map_err(|error| {
        Check::fail("pod", format!("the test pod failed on {node}: {error:#}"))
            .fix("Check the chart values node.injection and node.driverRoot.")
    })?;
    let outcome = format!(
        "on {node}, a test pod with a limit of {LIMIT} saw a card of {card_size}, and could \
         allocate {taken} on top of its CUDA context"
    );
    if card_size == LIMIT && taken > Bytes::ZERO && taken <= LIMIT {
        Ok(Check::ok("pod", outcome))
    } else {
        Err(Check::fail(
            "pod",
            format!("the limit does not work: {outcome}"),
        ))
    }
}
