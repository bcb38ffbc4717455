//! A pod that has hit its limit, so that one of its allocations was refused.

use k8s_openapi::api::core::v1::Event;
use tranche_api::{PoolUse, RefusedRequest, names::GPU_MEMORY, reasons::EventReason};
use tranche_core::{Bytes, CUDA_CONTEXT};
use tranche_node_agent::messages::RefusalEvent;

use super::{
    finding::{Finding, Topic},
    parking,
    placed::PlacedPod,
    resizing::how_to_raise,
};
use crate::{
    model::{advice, objects::last_event_message},
    terminal::{format_bytes, noun_and_names},
};

const USE_LESS: &str = "Or have the program use less GPU memory.";

/// The last refusal of each pool, by what the node has reported.
pub fn from_node(placed: &PlacedPod) -> Vec<Finding> {
    let usage = placed.last_usage().iter();
    usage
        .filter_map(|usage| from_usage(placed, usage))
        .collect()
}

fn from_usage(placed: &PlacedPod, usage: &PoolUse) -> Option<Finding> {
    let request = usage.last_refusal?;
    let pool = placed.placement.pools.get(usage.pool)?;
    let limit = Bytes(usage.limit_bytes);
    let may_lack_room = pool.is_elastic() && request.needed() <= limit;
    let what = if may_lack_room {
        "has been refused GPU memory"
    } else {
        "has hit its limit"
    };
    let summary = format!("Pod {} {what} {}.", placed.name, times(usage.refusals));
    let limit_detail = if placed.placement.pools.len() > 1 {
        let containers = noun_and_names("container", &pool.containers);
        format!("The GPU memory limit of {containers} is {limit}.")
    } else {
        format!("Its GPU memory limit is {limit}.")
    };
    let finding = Finding::new(Topic::LimitHit, summary)
        .detail(limit_detail)
        .detail(describe_request(request));
    if may_lack_room {
        return Some(parking::explain_refusal(finding, placed, pool, request));
    }
    if request.needed() <= limit {
        let finding = finding
            .detail("The limit has been raised since, and that request would now fit.")
            .fixes(advice::restart_after_raise(placed.pod, &pool.containers));
        return Some(finding);
    }
    let finding = finding
        .fixes(how_to_raise(placed, pool, &usage.uuid, request.needed()))
        .fix(format!(
            "Or use less: smaller batches, or fewer processes. Each process's CUDA context takes \
             up to {CUDA_CONTEXT}."
        ))
        .fix("If the program kept running, it probably freed a cache and tried again, which is harmless.");
    Some(finding)
}

/// The last refusal that an event records. `placed` is None if the pod no longer exists.
pub fn from_events(pod: &str, events: &[&Event], placed: Option<&PlacedPod>) -> Option<Finding> {
    let message = last_event_message(events, EventReason::Refused)?;
    let Some(event) = RefusalEvent::parse(message) else {
        let finding = Finding::new(Topic::LimitHit, format!("Pod {pod} has hit its limit."))
            .quote("Event", message)
            .fix(format!("Raise its {GPU_MEMORY}."))
            .fix(USE_LESS);
        return Some(finding);
    };
    // The agent does not write an event for every refusal.
    let summary = format!(
        "Pod {pod} has hit its limit at least {}.",
        times(event.count)
    );
    let finding = Finding::new(Topic::LimitHit, summary)
        .detail(format!(
            "At the time, its GPU memory limit was {}.",
            event.limit
        ))
        .detail(describe_request(event.request));
    let needed = event.request.needed();

    // The event does not say which pool it was, so the advice is exact only if there is one.
    if let Some(placed) = placed
        && let [pool] = &placed.placement.pools[..]
        && let Some(part) = pool.cards.first()
    {
        let limit = Bytes(part.limit);
        return Some(if needed <= limit && pool.is_elastic() {
            parking::explain_refusal(finding, placed, pool, event.request)
        } else if needed <= limit {
            finding
                .detail(format!(
                    "The limit has been raised to {limit} since, and that request would now fit."
                ))
                .fixes(advice::restart_after_raise(placed.pod, &pool.containers))
        } else {
            finding
                .fixes(how_to_raise(placed, pool, &part.uuid, needed))
                .fix(USE_LESS)
        });
    }
    let finding = finding
        .fix(format!(
            "Raise its {GPU_MEMORY} to at least {}.",
            advice::round_up(needed)
        ))
        .fixes(placed.and_then(|placed| advice::restart_after_raise(placed.pod, &[])))
        .fix(USE_LESS);
    Some(finding)
}

fn describe_request(request: RefusedRequest) -> String {
    let held = match request.held_bytes {
        0 => "nothing".into(),
        bytes => format_bytes(bytes),
    };
    format!(
        "The last refused request was for {}, with {held} already in use. That takes a limit of {}.",
        format_bytes(request.asked_bytes),
        request.needed()
    )
}

fn times(count: u64) -> String {
    match count {
        1 => "once".into(),
        _ => format!("{count} times"),
    }
}
