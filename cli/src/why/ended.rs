//! A pod that has been evicted or has failed. Its events outlast it.

use k8s_openapi::api::core::v1::{Event, Pod};
use tranche_api::names::{
    GPU_MEMORY, SLICES,
    events::{
        CARD_EVICTED, DRIVER_UPGRADE, OVER_LIMIT, PREEMPTED, RECLAIMED, REFUSED,
        TAKEN_WITHOUT_SHARE,
    },
};
use tranche_core::Bytes;

use super::{Finding, Topic, placed::Placed};
use crate::{advice, snapshot::read_amount};

pub const AROUND_THE_GUARD: &str = "Its program gets round the guard, as one on musl does. Set LD_PRELOAD=/.tranche/lib/libtranche_guard.so in it, or use a glibc image.";

/// The message of the last event with this reason.
pub fn last_told<'a>(events: &[&'a Event], reason: &str) -> Option<&'a str> {
    events
        .iter()
        .rfind(|event| event.reason.as_deref() == Some(reason))?
        .message
        .as_deref()
}

/// The last eviction that Tranche has told of.
pub fn eviction(events: &[&Event]) -> Option<Finding> {
    events.iter().rev().find_map(|event| {
        let fixes: &[&str] = match event.reason.as_deref()? {
            RECLAIMED => &[
                "Only what is within a quota's `guaranteed` is safe from this. An administrator can raise that.",
                "A PodDisruptionBudget protects a pod too.",
            ],
            PREEMPTED => &[
                "Give it a higher priorityClassName, or a PodDisruptionBudget.",
                "Or keep its team within a quota's `guaranteed`.",
            ],
            DRIVER_UPGRADE => {
                &["Run it under a Deployment or a Job, which replaces it on another node."]
            }
            CARD_EVICTED => &["Its controller replaces it on another card."],
            OVER_LIMIT => {
                &[AROUND_THE_GUARD, &format!("Or raise its {GPU_MEMORY} to what it holds.")]
            }
            TAKEN_WITHOUT_SHARE => &[advice::WITHOUT_SHARE],
            _ => return None,
        };
        Some(Finding::new(Topic::Eviction, format!("was {}", event.message.as_deref()?), fixes))
    })
}

/// The last refusal that an event tells of. `placed` is None if the pod has gone.
pub fn refusal(events: &[&Event], placed: Option<&Placed>) -> Option<Finding> {
    let message = last_told(events, REFUSED)?;
    let what = message
        .trim_start_matches("the pod ")
        .replace(", now ", ", then ")
        .replace("refusals so far", "refusals by then");
    let needed = message
        .split_once("at least ")
        .and_then(|(_, rest)| rest.split(' ').next());
    let needed = needed.and_then(read_amount);
    // The event does not say which pool it was.
    let only_pool = placed.and_then(|placed| match &placed.placement.pools[..] {
        [pool] => Some((placed, pool, pool.cards.first()?)),
        _ => None,
    });
    let fixes = match (needed, only_pool) {
        (Some(needed), Some((placed, pool, grant))) if needed <= Bytes(grant.limit) => {
            let raised = format!(
                "The limit has been raised to {}, and that request would now fit it.",
                Bytes(grant.limit)
            );
            [raised]
                .into_iter()
                .chain(advice::restart(placed.pod, &pool.containers))
                .collect()
        }
        (Some(needed), Some((placed, pool, grant))) => {
            let mut fixes = placed.raise(pool, &grant.uuid, needed);
            fixes.push("Or have it use less.".into());
            fixes
        }
        _ => {
            let size = needed.map_or("that".into(), |needed| advice::rounded(needed).to_string());
            let raise = format!("Raise its {GPU_MEMORY} to {size} or more, or have it use less.");
            let restart = placed.and_then(|placed| advice::restart(placed.pod, &[]));
            [raise].into_iter().chain(restart).collect()
        }
    };
    Some(Finding {
        topic: Topic::Refusal,
        what,
        fixes,
    })
}

/// What the kubelet says of a pod that it would not run.
pub fn by_status(pod: &Pod) -> Option<Finding> {
    let status = pod
        .status
        .as_ref()
        .filter(|status| status.phase.as_deref() == Some("Failed"))?;
    let (reason, message) = (
        status.reason.as_deref()?,
        status.message.as_deref().unwrap_or_default(),
    );
    Some(
        if reason == "UnexpectedAdmissionError" || reason.ends_with(SLICES) {
            Finding::new(
                Topic::Failure,
                format!(
                    "was failed by the kubelet, which could not get its share from the node's agent, as after a reboot or a crash: {message}"
                ),
                &[
                    "Create it again; it holds no GPU memory. A Deployment or a Job does that by itself.",
                    "If new pods fail too, run `tranche doctor`.",
                ],
            )
        } else {
            let what = format!("has failed ({reason}): {message}");
            Finding::new(Topic::Failure, what, &["GPU memory was not the cause."])
        },
    )
}
