//! Accessors for Kubernetes' own objects, whose every field is optional.

use k8s_openapi::{
    api::core::v1::{ContainerStatus, Event, Pod},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
    jiff::Timestamp,
};
use kube::ResourceExt;
use tranche_api::{pod_condition, reasons::EventReason};

use super::kubernetes_messages::is_from_device_plugin;

/// The node that a pod is bound to.
pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// The object that created and manages this one.
pub fn controller_of(object: &impl ResourceExt) -> Option<&OwnerReference> {
    let mut owners = object.owner_references().iter();
    owners.find(|owner| owner.controller == Some(true))
}

pub fn namespace_of(object: &impl ResourceExt) -> String {
    object.namespace().unwrap_or_default()
}

pub fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub fn is_ready(pod: &Pod) -> bool {
    pod_condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// When a pod became ready, if it is.
pub fn ready_since(pod: &Pod) -> Option<Timestamp> {
    let ready = pod_condition(pod, "Ready").filter(|ready| ready.status == "True")?;
    Some(ready.last_transition_time.as_ref()?.0)
}

/// A condition whose status is `False`. A missing field is empty.
pub struct FalseCondition<'a> {
    pub reason: &'a str,
    pub message: &'a str,
}

pub fn false_condition<'a>(pod: &'a Pod, type_: &str) -> Option<FalseCondition<'a>> {
    let condition = pod_condition(pod, type_).filter(|condition| condition.status == "False")?;
    Some(FalseCondition {
        reason: condition.reason.as_deref().unwrap_or_default(),
        message: condition.message.as_deref().unwrap_or_default(),
    })
}

/// The statuses of a pod's init containers, and then of its other containers.
pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod
        .status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten()
}

/// The kubelet's message about a container that the node's agent does not let start.
pub fn device_plugin_error(pod: &Pod) -> Option<&str> {
    container_statuses(pod)
        .filter_map(|status| status.state.as_ref()?.waiting.as_ref()?.message.as_deref())
        .find(|message| is_from_device_plugin(message))
}

/// The reason of an event, if it is one of Tranche's.
pub fn event_reason(event: &Event) -> Option<EventReason> {
    EventReason::parse(event.reason.as_deref()?)
}

/// The message of the last event that has this reason.
pub fn last_event_message<'a>(events: &[&'a Event], reason: EventReason) -> Option<&'a str> {
    let event = events
        .iter()
        .rfind(|event| event_reason(event) == Some(reason))?;
    event.message.as_deref()
}

/// When an event last happened.
pub fn event_time(event: &Event) -> Option<Timestamp> {
    let created = event.metadata.creation_timestamp.as_ref();
    let last = event.last_timestamp.as_ref();
    let series = event.series.as_ref();
    let repeated = series.and_then(|series| series.last_observed_time.as_ref());
    let times = [
        created.map(|time| time.0),
        last.map(|time| time.0),
        repeated.map(|time| time.0),
    ];
    times.into_iter().flatten().max()
}
