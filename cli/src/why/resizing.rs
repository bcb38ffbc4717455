//! How to give a placed pod another size, and why a resize has not finished.

use tranche_api::{has_ended, names::RESIZED, placement::PlacedPool, reasons::ResizeReason};
use tranche_core::{Bytes, Share};

use super::{
    finding::{Finding, RUN_DOCTOR, Topic},
    placed::PlacedPod,
};
use crate::{
    model::{
        advice,
        objects::{controller_of, false_condition, namespace_of},
        quota::QuotaInfo,
    },
    scheduling::request::PodRequest,
};

/// How to give a pool at least `needed` of a card, and what would delay or prevent that.
pub fn how_to_raise(
    placed: &PlacedPod,
    pool: &PlacedPool,
    uuid: &str,
    needed: Bytes,
) -> Vec<String> {
    let card = placed.card(uuid);
    let capacity = card.map_or(Bytes::MAX, |card| card.capacity());
    if needed > capacity {
        let setting = advice::size_setting(placed.pod, pool, advice::round_up(needed));
        return vec![format!(
            "Its card has only {capacity}. To get a larger card, create the pod again with {setting}"
        )];
    }
    let size = advice::round_up(needed).min(capacity);
    let mut fixes = vec![format!(
        "Raise the limit to at least {size}: {}",
        how_to_resize(placed, pool, size)
    )];

    let part = pool.cards.iter().find(|part| part.uuid == uuid);
    let increase = size - Bytes(part.map_or(0, |part| part.booked));
    if let Some(card) = card {
        let free = capacity - Bytes(card.booked_bytes) - Bytes(card.unbooked_use_bytes);
        if free < increase && !has_ended(placed.pod) {
            fixes.push(format!(
                "The new limit will have to wait for room, because the card has {free} free."
            ));
        }
    }
    let quotas = placed.snapshot.quotas_of(placed.pod);
    let caps_limit = |quota: &&QuotaInfo| !pool.is_elastic() || quota.rules.elastic_limit.is_none();
    for quota in quotas
        .filter(|quota| quota.covers_all_cards())
        .filter(caps_limit)
    {
        let name = &quota.name;
        if let Some(max) = quota.rules.max.filter(|max| max.of(capacity) < size) {
            fixes.push(format!(
                "An administrator must first raise the perPod.max of {name}, which allows a pod at \
                 most {max}."
            ));
        } else if let Some(left) = quota
            .headroom()
            .filter(|left| *left < increase && !pool.is_elastic())
        {
            fixes.push(format!(
                "The new limit will have to wait for room in {name}, which has {left} free."
            ));
        }
    }
    fixes.extend(advice::restart_after_raise(placed.pod, &pool.containers));
    if controller_of(placed.pod).is_some() {
        fixes.push("Change the pod template too, or the next pod gets the old limit.".into());
    }
    fixes
}

/// A command that resizes the pool, or else an instruction. It goes after a colon.
pub fn how_to_resize(placed: &PlacedPod, pool: &PlacedPool, size: Bytes) -> String {
    match advice::size_annotation(placed.pod, pool) {
        Some(key) if !has_ended(placed.pod) => format!(
            "kubectl annotate --overwrite -n {} pod {} {key}={size}",
            namespace_of(placed.pod),
            placed.name
        ),
        _ => format!(
            "create the pod again with {}",
            advice::size_setting(placed.pod, pool, size)
        ),
    }
}

/// A new size that the operator has not booked, or that the node has not applied.
pub fn unfinished_resize(placed: &PlacedPod) -> Option<Finding> {
    waiting_for_operator(placed).or_else(|| waiting_for_node(placed))
}

fn waiting_for_operator(placed: &PlacedPod) -> Option<Finding> {
    let condition = false_condition(placed.pod, RESIZED)?;
    let request = PodRequest::of(placed.pod);
    if request
        .as_ref()
        .is_some_and(|asked| asked.request.compute != placed.placement.compute)
    {
        let summary = format!(
            "Pod {} is waiting for its new compute weight or limit.",
            placed.name
        );
        let finding = Finding::new(Topic::Resizing, summary).quote("Reason", condition.message);
        return Some(finding.fix("The pod gets it automatically once that cause has gone."));
    }
    let reason = ResizeReason::parse(condition.reason);
    let awaited = match (reason, placed.placement.compute) {
        // The condition does not say which of them has changed.
        (Some(ResizeReason::Applying), Some(_)) => {
            "GPU memory limit, compute weight or compute limit"
        }
        _ => "GPU memory limit",
    };
    let summary = format!("Pod {} is waiting for its new {awaited}.", placed.name);
    let finding = Finding::new(Topic::Resizing, summary).quote("Reason", condition.message);

    let capacity = placed.cards().map(|card| card.capacity()).min();
    if let (Some(request), Some(capacity)) = (&request, capacity) {
        let mut pools = request.request.pools.iter();
        if pools.any(|pool| pool.need.limit_on(capacity) > capacity) {
            return Some(finding.fix(format!(
                "Its card has only {capacity}. Ask for less, or create the pod again to get a \
                 larger card."
            )));
        }
    }
    let is_over_maximum =
        request.is_some_and(|request| exceeds_pod_maximum(placed, &request, capacity));
    Some(finding.fix(match reason {
        Some(ResizeReason::Applying) => RUN_DOCTOR,
        Some(ResizeReason::TooSmall) => "Ask for a larger size.",
        Some(ResizeReason::OverQuota) if is_over_maximum => {
            "Ask for less, or have an administrator raise the quota's perPod.max."
        }
        // Without the card's capacity, a fraction cannot be compared with `perPod.max`.
        Some(ResizeReason::OverQuota) => {
            "The pod gets its new limit automatically once its quota allows that. `tranche top` \
             shows what the quota's pods have booked."
        }
        _ => {
            "The pod gets its new limit automatically when there is room. `tranche top` shows what \
             other pods have booked."
        }
    }))
}

/// Whether the pod now asks for more than a quota's `perPod.max`. `capacity` is that of its card.
fn exceeds_pod_maximum(placed: &PlacedPod, request: &PodRequest, capacity: Option<Bytes>) -> bool {
    placed.snapshot.quotas_of(placed.pod).any(|quota| {
        let per_card = match quota.rules.elastic_limit {
            Some(_) => request.booking_on(capacity.unwrap_or_default()),
            None => request.size_on(capacity.unwrap_or_default()),
        };
        quota.rules.max.is_some_and(|max| match max {
            Share::Amount(max) => per_card.times(request.card_count()) > max,
            Share::Fraction(_) => capacity.is_some_and(|capacity| per_card > max.of(capacity)),
        })
    })
}

fn waiting_for_node(placed: &PlacedPod) -> Option<Finding> {
    let (placed_limit, enforced) = placed.parts().into_iter().find_map(|(part, usage)| {
        let enforced = usage?.limit_bytes;
        (enforced != part.limit).then_some((Bytes(part.limit), Bytes(enforced)))
    })?;
    let summary = format!(
        "Pod {} has been given a limit of {placed_limit}, but its node still enforces {enforced}.",
        placed.name
    );
    let mut finding = Finding::new(Topic::Resizing, summary);
    let mut stuck = placed.node?.status()?.stuck_resizes.iter();
    if let Some(stuck) = stuck.find(|stuck| placed.pod.metadata.uid.as_ref() == Some(&stuck.uid)) {
        finding = finding.quote("Reason", &stuck.message);
    }
    Some(finding.fix(RUN_DOCTOR))
}

/// A pool that has not freed enough memory to be under its lowered limit.
pub fn unfinished_shrink(placed: &PlacedPod) -> Option<Finding> {
    let mut parts = placed.parts().into_iter();
    let why = parts.find_map(|(part, usage)| advice::describe_unfinished_shrink(part, usage))?;
    let summary = format!("Pod {} has not finished shrinking: {why}.", placed.name);
    let finding = Finding::new(Topic::Shrinking, summary)
        .detail(
            "It can allocate nothing until it is under the limit, and what it uses stays booked.",
        )
        .fix("Have the program free memory, restart the program, or raise the limit again.");
    Some(finding)
}
