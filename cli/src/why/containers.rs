//! A placed pod's containers: those that cannot start, have failed, or have no part in its share.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus};
use tranche_api::names::CONTAINERS;

use super::{
    finding::{Finding, Topic},
    placed::PlacedPod,
};
use crate::{
    model::{
        kubernetes_messages::is_from_device_plugin,
        objects::{container_statuses, namespace_of},
    },
    terminal::noun_and_names,
};

pub fn how_to_share(containers: &[&str]) -> String {
    format!(
        "If container {} needs the GPU, list it in the annotation {CONTAINERS}, and create the pod \
         again.",
        containers.join(" or ")
    )
}

/// A share that may have gone to the wrong container: there is another, and no use has been seen.
pub fn unused_share(placed: &PlacedPod) -> Option<Finding> {
    let without_card = placed.containers_without_card();
    let usage = placed.current_usage();
    if without_card.is_empty() || usage.iter().any(|usage| usage.peak_bytes > 0) {
        return None;
    }
    let owners = noun_and_names("container", &placed.containers_with_share());
    let summary = format!("Pod {} gives its share only to {owners}.", placed.name);
    let mut finding = Finding::new(Topic::UnusedShare, summary);
    if !usage.is_empty() {
        finding = finding.detail("The share has not been used so far.");
    }
    Some(finding.fix(how_to_share(&without_card)))
}

pub fn not_started(placed: &PlacedPod) -> Vec<Finding> {
    let explain = |status: &ContainerStatus| {
        let waiting = status.state.as_ref()?.waiting.as_ref()?;
        let message = waiting.message.as_ref()?;
        // `failures` explains the crash itself.
        if waiting.reason.as_deref() == Some("CrashLoopBackOff") {
            return None;
        }
        let fix = if is_from_device_plugin(message) {
            "The kubelet keeps trying. If this does not clear up, run `tranche doctor`."
        } else {
            "GPU memory is not the cause."
        };
        let summary = format!(
            "Pod {} cannot start container {}.",
            placed.name, status.name
        );
        let finding = Finding::new(Topic::ContainerNotStarted, summary);
        Some(finding.quote("Reason", message).fix(fix))
    };
    container_statuses(placed.pod).filter_map(explain).collect()
}

/// The containers that exited with an error and are not running now. This is for a pod that has
/// neither hit its limit nor been evicted.
pub fn failures(placed: &PlacedPod) -> Vec<Finding> {
    container_statuses(placed.pod)
        .filter_map(|status| Some(explain_exit(placed, &status.name, failed_exit(status)?)))
        .collect()
}

fn failed_exit(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    let state = status.state.as_ref()?;
    let exit = match &state.terminated {
        Some(exit) => exit,
        None if state.running.is_some() => return None,
        None => status.last_state.as_ref()?.terminated.as_ref()?,
    };
    (exit.exit_code != 0).then_some(exit)
}

fn explain_exit(placed: &PlacedPod, container: &str, exit: &ContainerStateTerminated) -> Finding {
    let pod = &placed.name;
    let code = exit.exit_code;
    let summary = format!("In pod {pod}, container {container} exited with code {code}.");
    let finding = Finding::new(Topic::ContainerExited, summary);
    let namespace = namespace_of(placed.pod);
    let read_log = format!("Read its log: kubectl logs -n {namespace} {pod} -c {container}");
    let with_share = placed.containers_with_share();

    if exit.reason.as_deref() == Some("OOMKilled") {
        finding
            .detail("It was killed for using too much host memory. GPU memory is not the cause.")
            .fix("Raise the container's resources.limits.memory.")
    } else if placed.containers_without_card().contains(&container) {
        let owners = noun_and_names("container", &with_share);
        finding
            .detail(format!(
                "It has no GPU, because the pod's share belongs to {owners}."
            ))
            .fix(read_log)
            .fix(how_to_share(&[container]))
    } else if with_share.contains(&container) {
        finding
            .detail("There is no report that it hit its GPU memory limit.")
            .fix(read_log)
            .fix(
                "If the log says that GPU memory ran out, the card itself was full: a deleted pod \
                 that was still exiting, or a process without a share, held this pod's memory. Run \
                 the pod again, and run `tranche doctor` if it fails the same way.",
            )
    } else {
        finding.fix(read_log)
    }
}
