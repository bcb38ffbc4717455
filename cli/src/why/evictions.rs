//! A pod that Tranche has evicted. The events about it outlast the pod.

use k8s_openapi::api::core::v1::Event;
use tranche_api::{names::GPU_MEMORY, reasons::EventReason};

use super::finding::{Finding, LOAD_THE_GUARD, Topic};
use crate::model::{advice, objects::event_reason};

/// The last eviction among some events. `pod` names the pod at the start of a sentence.
pub fn last_eviction(pod: &str, events: &[&Event]) -> Option<Finding> {
    events.iter().rev().find_map(|event| eviction(pod, event))
}

/// None if the event is not about an eviction.
pub fn eviction(pod: &str, event: &Event) -> Option<Finding> {
    let finding = Finding::new(Topic::Evicted, format!("{pod} was evicted."))
        .quote("Event", event.message.as_deref()?);
    Some(match event_reason(event)? {
        EventReason::Reclaimed => finding
            .fix(
                "Memory beyond a quota's `guaranteed` amount is borrowed, and can be taken back. An \
                 administrator can raise that amount.",
            )
            .fix("Or protect the pod with a PodDisruptionBudget."),
        EventReason::Preempted => finding
            .fix("Give the pod a higher priorityClassName, or a PodDisruptionBudget.")
            .fix("Or keep the namespace's pods within their quota's `guaranteed` amount."),
        EventReason::DriverUpgrade => {
            finding.fix("Run the pod from a Deployment or a Job, which replaces it on another node.")
        }
        EventReason::CardEvicted | EventReason::NoRoomEvicted => finding.fix("Its controller replaces it on another card."),
        EventReason::BurstEvicted => finding
            .fix("A pod that cannot be parked keeps its burst only until another pod books that memory.")
            .fix(format!("Remove the cause, or raise its {GPU_MEMORY} to what it uses.")),
        EventReason::OverLimit => finding
            .fix(LOAD_THE_GUARD)
            .fix(format!("Or raise its {GPU_MEMORY} to what it uses.")),
        EventReason::TakenWithoutShare => finding.fix(advice::GIVE_IT_A_SHARE),
        _ => return None,
    })
}
