//! What a pod waits for. The scheduler's message is as old as its last try, so the figures are worked out
//! afresh where the user may see enough, and are otherwise said to be old.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{names::QUOTA_GATE, pod_condition};
use tranche_core::Bytes;

use super::room::{CardCapacity, NodeCapacity, PodRequest};
use crate::snapshot::{Snapshot, read_amount};

/// The operator's reason follows this in the scheduler's message.
const OURS: &str = "node(s) refused: ";
const GATED: &str = "its quota has no room, so it is hidden from autoscalers";

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// The scheduler has not looked at it.
    Unseen,
    /// The scheduler got no answer from the operator, or could not bind it.
    SchedulerError,
    /// Tranche's gate, for a quota that the user cannot see.
    QuotaGate,
    OtherGate,
    /// Room is being made for it.
    Departures,
    /// A quota has too little left of its limit. `needed` is over all of the pod's cards.
    QuotaFull {
        quota: String,
        needed: Bytes,
        left: Option<Bytes>,
    },
    /// It is more than a quota's whole limit, or its `perPod.max`. A fraction gives no `most`.
    QuotaTooSmall {
        quota: String,
        most: Option<Bytes>,
    },
    /// It would not fit on an empty card.
    CardsTooSmall {
        largest: Option<Bytes>,
    },
    CardsFull {
        most_free: Option<Bytes>,
    },
    NoCardOnOffer,
    NoSuchModel,
    TooFewCards,
    Apart,
    /// Its annotations leave no room for its placement.
    Annotations,
    /// Another reason of the operator's.
    OtherRoom,
    /// The scheduler's own filters left no node.
    NoNode,
}

pub struct PendingStatus {
    pub obstacle: Cause,
    pub reason: String,
}

impl PendingStatus {
    /// What the pod was last told.
    pub fn as_told(pod: &Pod) -> Self {
        let wait = |obstacle, reason: &str| Self {
            obstacle,
            reason: reason.into(),
        };
        let gates = pod
            .spec
            .iter()
            .flat_map(|spec| spec.scheduling_gates.iter().flatten());
        match gates.map(|gate| &*gate.name).collect::<Vec<_>>()[..] {
            [] => {}
            [QUOTA_GATE] => return wait(Cause::QuotaGate, GATED),
            ref gates => {
                let reason = format!("it is held by the scheduling gate {}", gates.join(" and "));
                return wait(Cause::OtherGate, &reason);
            }
        }
        let scheduled = pod_condition(pod, "PodScheduled");
        let (cause, message) = match scheduled.map(|told| (told.reason.as_deref(), &told.message)) {
            Some((cause, Some(message))) if cause != Some("SchedulingGated") => (cause, message),
            _ => return wait(Cause::Unseen, "the scheduler has not looked at it yet"),
        };
        if cause == Some("SchedulerError") {
            return wait(
                Cause::SchedulerError,
                &format!("the scheduler failed: {message}"),
            );
        }
        let message = message
            .split(". ")
            .next()
            .unwrap_or(message)
            .trim_end_matches('.');
        match operators_part(message) {
            Some(reason) => wait(classify(reason), reason),
            None => wait(Cause::NoNode, message),
        }
    }

    /// The same, brought up to date. `sites` is None if the user may not see cards.
    pub fn now(pod: &Pod, facts: &Snapshot, sites: Option<&[NodeCapacity]>) -> Self {
        let mut told = Self::as_told(pod);
        let Some(seeker) = PodRequest::of(pod) else {
            return told;
        };
        let present = match &told.obstacle {
            Cause::Unseen | Cause::OtherGate | Cause::Departures => return told,
            Cause::QuotaGate => {
                let least = seeker.size_on(Bytes::ZERO).times(seeker.cards());
                return by_quota(pod, facts, None, least).unwrap_or(told);
            }
            Cause::QuotaFull { quota, needed, .. } => sites
                .and_then(|sites| too_large(&seeker, sites))
                .or_else(|| by_quota(pod, facts, Some(quota), *needed)),
            Cause::CardsFull { .. } | Cause::CardsTooSmall { .. } => {
                sites.and_then(|sites| too_large(&seeker, sites).or_else(|| full(&seeker, sites)))
            }
            _ => None,
        };
        // A node may have joined since.
        let has_large_card = || {
            sites
                .into_iter()
                .flatten()
                .any(|site| seeker.fits_once_back(site))
        };
        if matches!(told.obstacle, Cause::CardsTooSmall { .. }) && has_large_card() {
            told.obstacle = Cause::OtherRoom;
        }
        let (_, promise) = told.reason.split_once("; later pods").unzip();
        match (present, promise) {
            (Some(Self { obstacle, reason }), Some(rest)) => Self {
                obstacle,
                reason: format!("{reason}; later pods{rest}"),
            },
            (Some(present), None) => present,
            (None, _) => Self {
                reason: format!("when the scheduler last tried, {}", told.reason),
                ..told
            },
        }
    }
}

/// Each of the scheduler's other reasons follows a comma, and starts with its count of nodes.
fn operators_part(message: &str) -> Option<&str> {
    let (_, rest) = message.split_once(OURS)?;
    let starts_another = |(at, _): &(usize, _)| {
        let mut words = rest[at + 2..].split(' ');
        words
            .next()
            .is_some_and(|count| count.parse::<u32>().is_ok())
            && words.next() != Some("held")
    };
    Some(
        rest.match_indices(", ")
            .find(starts_another)
            .map_or(rest, |(at, _)| &rest[..at]),
    )
}

fn classify(reason: &str) -> Cause {
    let word_after = |text| reason.split_once(text)?.1.split([' ', ')', ';']).next();
    let amount_after = |text| word_after(text).and_then(read_amount);
    let says = |text| reason.contains(text);
    if let Some(quota) = word_after(" and quota ").map(String::from) {
        if says("allows a pod at most") {
            return Cause::QuotaTooSmall {
                quota,
                most: amount_after("at most "),
            };
        }
        let needed = amount_after("needs ").unwrap_or_default();
        return Cause::QuotaFull {
            quota,
            needed,
            left: amount_after(" has "),
        };
    }
    let phrases = [
        ("is held for it", Cause::Departures),
        (
            "no card is that large",
            Cause::CardsTooSmall {
                largest: amount_after(" has "),
            },
        ),
        (
            "the most free on",
            Cause::CardsFull {
                most_free: amount_after(" is "),
            },
        ),
        ("no card is on offer", Cause::NoCardOnOffer),
        ("gpu-model", Cause::NoSuchModel),
        ("no node has more than", Cause::TooFewCards),
        ("apart from", Cause::Apart),
        ("annotations take", Cause::Annotations),
    ];
    let known = phrases.into_iter().find(|(phrase, _)| says(phrase));
    known.map_or(Cause::OtherRoom, |(_, obstacle)| obstacle)
}

/// The quota that has least left, of those that have too little. `named` is the one that was blamed.
fn by_quota(
    pod: &Pod,
    facts: &Snapshot,
    named: Option<&str>,
    needed: Bytes,
) -> Option<PendingStatus> {
    let binding = facts.quotas_of(pod).filter(|standing| {
        standing.rules.gpus.selects_all() || standing.quota.metadata.name.as_deref() == named
    });
    let short = binding.filter(|standing| standing.left().is_some_and(|left| left < needed));
    let standing =
        short.min_by_key(|standing| (standing.limit >= Some(needed), standing.left()))?;
    let (quota, limit, booked) = (standing.quota.name_any(), standing.limit?, standing.booked?);
    let left = limit - booked;
    Some(PendingStatus {
        reason: format!(
            "the pod needs {needed} of GPU memory and quota {quota} has {left} left ({booked} of {limit} booked)"
        ),
        obstacle: if needed > limit {
            Cause::QuotaTooSmall {
                quota,
                most: Some(limit),
            }
        } else {
            Cause::QuotaFull {
                quota,
                needed,
                left: Some(left),
            }
        },
    })
}

fn too_large(seeker: &PodRequest, sites: &[NodeCapacity]) -> Option<PendingStatus> {
    if sites.iter().any(|site| seeker.fits_once_back(site)) {
        return None;
    }
    let (_, room) = seeker.best_by(sites, |room| room.card.capacity())?;
    let largest = room.card.capacity();
    // A small fraction can be too little of a card.
    (seeker.size_on(largest) > largest).then(|| PendingStatus {
        obstacle: Cause::CardsTooSmall {
            largest: Some(largest),
        },
        reason: format!(
            "{} and no card is that large (the largest that it can use has {largest})",
            asked(seeker)
        ),
    })
}

fn full(seeker: &PodRequest, sites: &[NodeCapacity]) -> Option<PendingStatus> {
    let open = || sites.iter().filter(|site| site.is_open);
    let (site, room) = seeker.best_by(open(), |room: &CardCapacity| room.free())?;
    let (free, capacity, node) = (room.free(), room.card.capacity(), &site.host.name);
    if open().any(|site| seeker.fits(site)) || seeker.size_on(capacity) <= free {
        return None;
    }
    let place = match seeker.cards() {
        1 => "one card".into(),
        cards => format!("each of {cards} cards"),
    };
    let kind = if seeker.request.selector.is_choosy() {
        " that it accepts"
    } else {
        ""
    };
    Some(PendingStatus {
        obstacle: Cause::CardsFull {
            most_free: Some(free),
        },
        reason: format!(
            "{} and the most free on {place}{kind} is {free} (of {capacity}, on {node})",
            asked(seeker)
        ),
    })
}

fn asked(seeker: &PodRequest) -> String {
    let shares: Vec<_> = seeker
        .request
        .pools
        .iter()
        .map(|pool| pool.need.share.to_string())
        .collect();
    match seeker.cards() {
        1 => format!("the pod needs {} of GPU memory", shares.join(" + ")),
        cards => {
            format!(
                "the pod needs {} of GPU memory on each of {cards} cards",
                shares.join(" + ")
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::pod;

    #[test]
    fn the_operators_reason_is_picked_out_of_the_schedulers() {
        let ours = "the pod needs 8Gi and quota a.b has 0 left (4Gi of 8Gi booked, 4Gi held for waiting pods)";
        for message in [
            format!(
                "0/3 nodes are available: 1 Insufficient cpu, 2 {OURS}{ours}. preemption: 0/3 nodes are available."
            ),
            format!("0/3 nodes are available: 1 {OURS}{ours}, 2 node(s) were unschedulable."),
        ] {
            let pod = pod("p", "8Gi").condition("PodScheduled", "Unschedulable", &message);
            assert_eq!(PendingStatus::as_told(&pod.build()).reason, ours);
        }
    }
}
