//! Finds the pods that Tranche itself is failing. A pod that waits for room is no fault.

use k8s_openapi::{
    api::core::v1::{Event, Pod},
    jiff::Timestamp,
};
use kube::ResourceExt;
use tranche_api::{
    names::{LIMITED, PARKED},
    placement::Placement,
    pod_condition,
    reasons::ParkedReason,
};
use tranche_node_agent::messages::StartDelay;

use super::check::{Check, Level};
use crate::{
    model::objects::{device_plugin_error, false_condition, is_terminating, namespace_of, node_of},
    scheduling::pending::{Cause, PendingStatus},
    terminal::format_names,
};

/// The scheduler looks at a new pod within a second. The rest allows for a wrong clock on this machine.
const FIRST_ATTEMPT_TIMEOUT_SECONDS: i64 = 30;

const RUN_WHY: &str = "Run `tranche why NAMESPACE/POD` for details.";

/// `not_writable` are the events about pods whose updates the API server refuses, and `namespace` is
/// the release's.
pub fn check(pods: &[Pod], not_writable: &[Event], namespace: &str, now: Timestamp) -> Vec<Check> {
    let read_log = |container| {
        format!(
            "Read the {container}'s log: kubectl logs -n {namespace} \
             -l app.kubernetes.io/component=operator -c {container}"
        )
    };
    let checks = [
        find(pods, Level::Fail, &read_log("scheduler"), |pod| {
            ignored_by_scheduler(pod, now)
        }),
        find(pods, Level::Fail, &read_log("operator"), |pod| {
            pending_because(pod, &Cause::SchedulerError)
        }),
        find(
            pods,
            Level::Fail,
            "Delete the pod. Until then, its node takes no other pod with a share.",
            unreadable_placement,
        ),
        find(pods, Level::Fail, RUN_WHY, |pod| {
            update_refused(pod, not_writable)
        }),
        find(pods, Level::Fail, RUN_WHY, start_refused),
        find(pods, Level::Note, RUN_WHY, limit_not_enforced),
        find(pods, Level::Note, RUN_WHY, has_no_room),
    ];
    checks.into_iter().flatten().collect()
}

/// One check that names the pods with a fault, and describes the fault of the first.
fn find(
    pods: &[Pod],
    level: Level,
    fix: &str,
    fault_of: impl Fn(&Pod) -> Option<String>,
) -> Option<Check> {
    let mut names = Vec::new();
    let mut first_fault = None;
    for pod in pods {
        if let Some(fault) = fault_of(pod) {
            names.push(format!("{}/{}", namespace_of(pod), pod.name_any()));
            first_fault.get_or_insert(fault);
        }
    }
    let message = format!("{}: {}", format_names(&names), first_fault?);
    Some(Check::new(level, "pods", message).fix(fix))
}

fn pending_because(pod: &Pod, cause: &Cause) -> Option<String> {
    if node_of(pod).is_some() || is_terminating(pod) {
        return None;
    }
    let status = PendingStatus::recorded(pod);
    (status.cause == *cause).then_some(status.message)
}

fn ignored_by_scheduler(pod: &Pod, now: Timestamp) -> Option<String> {
    let age = now.as_second() - pod.creation_timestamp()?.0.as_second();
    pending_because(pod, &Cause::NotAttempted).filter(|_| age >= FIRST_ATTEMPT_TIMEOUT_SECONDS)
}

fn unreadable_placement(pod: &Pod) -> Option<String> {
    node_of(pod)?;
    Some(Placement::of(pod).err()?.to_string())
}

fn update_refused(pod: &Pod, not_writable: &[Event]) -> Option<String> {
    if node_of(pod).is_some() {
        return None;
    }
    let mut events = not_writable.iter();
    let event = events.find(|event| event.involved_object.uid == pod.metadata.uid)?;
    event.message.clone()
}

/// A [`StartDelay`] is no fault: it passes by itself, or is reported with the node.
fn start_refused(pod: &Pod) -> Option<String> {
    let message = device_plugin_error(pod)?;
    StartDelay::find(message).is_none().then(|| message.into())
}

fn limit_not_enforced(pod: &Pod) -> Option<String> {
    let condition = false_condition(pod, LIMITED)?;
    Some(format!(
        "the GPU memory limit is not being enforced: {}",
        condition.message
    ))
}

fn has_no_room(pod: &Pod) -> Option<String> {
    let reason = pod_condition(pod, PARKED)?.reason.as_deref()?;
    (reason == ParkedReason::NoRoom.as_str()).then(|| "parked, with no room to wake".into())
}
