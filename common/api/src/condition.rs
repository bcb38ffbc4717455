//! Making and finding status conditions.

use k8s_openapi::{
    api::core::v1::{Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

/// Makes a condition. If `before` has one of the same type and status, its transition time is kept.
pub fn condition(
    before: &[Condition],
    type_: &str,
    is_true: bool,
    reason: &str,
    message: String,
) -> Condition {
    let status = if is_true { "True" } else { "False" };
    let unchanged = before
        .iter()
        .find(|old| old.type_ == type_ && old.status == status);
    let last_transition_time = match unchanged {
        Some(old) => old.last_transition_time.clone(),
        None => as_stored(Timestamp::now()),
    };
    Condition {
        type_: type_.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        last_transition_time,
        observed_generation: None,
    }
}

/// Finds a pod's condition of the given type.
pub fn pod_condition<'a>(pod: &'a Pod, type_: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == type_)
}

/// Rounds a time down to whole seconds, as the API server does, so that it reads back equal.
pub(crate) fn as_stored(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}
