//! What a pod waits for. The scheduler's message is as old as its last try, so the figures are worked out
//! afresh where the user may see enough, and are otherwise said to be old.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{names::QUOTA_GATE, pod_condition};
use tranche_core::Bytes;

use super::room::{Room, Seeker, Site};
use crate::facts::{Facts, read_amount};

/// The operator's reason follows this in the scheduler's message.
const OURS: &str = "node(s) refused: ";
const GATED: &str = "its quota has no room, so it is hidden from autoscalers";

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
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

pub struct Wait {
    pub obstacle: Obstacle,
    pub reason: String,
}

impl Wait {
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
            [QUOTA_GATE] => return wait(Obstacle::QuotaGate, GATED),
            ref gates => {
                let reason = format!("it is held by the scheduling gate {}", gates.join(" and "));
                return wait(Obstacle::OtherGate, &reason);
            }
        }
        let scheduled = pod_condition(pod, "PodScheduled");
        let (cause, message) = match scheduled.map(|told| (told.reason.as_deref(), &told.message)) {
            Some((cause, Some(message))) if cause != Some("SchedulingGated") => (cause, message),
            _ => return wait(Obstacle::Unseen, "the scheduler has not looked at it yet"),
        };
        if cause == Some("SchedulerError") {
            return wait(
                Obstacle::SchedulerError,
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
            None => wait(Obstacle::NoNode, message),
        }
    }

    /// The same, brought up to date. `sites` is None if the user may not see cards.
    pub fn now(pod: &Pod, facts: &Facts, sites: Option<&[Site]>) -> Self {
        let mut told = Self::as_told(pod);
        let Some(seeker) = Seeker::of(pod) else {
            return told;
        };
        let present = match &told.obstacle {
            Obstacle::Unseen | Obstacle::OtherGate | Obstacle::Departures => return told,
            Obstacle::QuotaGate => {
                let least = seeker.size_on(Bytes::ZERO).times(seeker.cards());
                return by_quota(pod, facts, None, least).unwrap_or(told);
            }
            Obstacle::QuotaFull { quota, needed, .. } => sites
                .and_then(|sites| too_large(&seeker, sites))
                .or_else(|| by_quota(pod, facts, Some(quota), *needed)),
            Obstacle::CardsFull { .. } | Obstacle::CardsTooSmall { .. } => {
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
        if matches!(told.obstacle, Obstacle::CardsTooSmall { .. }) && has_large_card() {
            told.obstacle = Obstacle::OtherRoom;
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

fn classify(reason: &str) -> Obstacle {
    let word_after = |text| reason.split_once(text)?.1.split([' ', ')', ';']).next();
    let amount_after = |text| word_after(text).and_then(read_amount);
    let says = |text| reason.contains(text);
    if let Some(quota) = word_after(" and quota ").map(String::from) {
        if says("allows a pod at most") {
            return Obstacle::QuotaTooSmall {
                quota,
                most: amount_after("at most "),
            };
        }
        let needed = amount_after("needs ").unwrap_or_default();
        return Obstacle::QuotaFull {
            quota,
            needed,
            left: amount_after(" has "),
        };
    }
    let phrases = [
        ("is held for it", Obstacle::Departures),
        (
            "no card is that large",
            Obstacle::CardsTooSmall {
                largest: amount_after(" has "),
            },
        ),
        (
            "the most free on",
            Obstacle::CardsFull {
                most_free: amount_after(" is "),
            },
        ),
        ("no card is on offer", Obstacle::NoCardOnOffer),
        ("gpu-model", Obstacle::NoSuchModel),
        ("no node has more than", Obstacle::TooFewCards),
        ("apart from", Obstacle::Apart),
        ("annotations take", Obstacle::Annotations),
    ];
    let known = phrases.into_iter().find(|(phrase, _)| says(phrase));
    known.map_or(Obstacle::OtherRoom, |(_, obstacle)| obstacle)
}

/// The quota that has least left, of those that have too little. `named` is the one that was blamed.
fn by_quota(pod: &Pod, facts: &Facts, named: Option<&str>, needed: Bytes) -> Option<Wait> {
    let binding = facts.quotas_of(pod).filter(|standing| {
        standing.rules.gpus.selects_all() || standing.quota.metadata.name.as_deref() == named
    });
    let short = binding.filter(|standing| standing.left().is_some_and(|left| left < needed));
    let standing =
        short.min_by_key(|standing| (standing.limit >= Some(needed), standing.left()))?;
    let (quota, limit, booked) = (standing.quota.name_any(), standing.limit?, standing.booked?);
    let left = limit - booked;
    Some(Wait {
        reason: format!(
            "the pod needs {needed} of GPU memory and quota {quota} has {left} left ({booked} of {limit} booked)"
        ),
        obstacle: if needed > limit {
            Obstacle::QuotaTooSmall {
                quota,
                most: Some(limit),
            }
        } else {
            Obstacle::QuotaFull {
                quota,
                needed,
                left: Some(left),
            }
        },
    })
}

fn too_large(seeker: &Seeker, sites: &[Site]) -> Option<Wait> {
    if sites.iter().any(|site| seeker.fits_once_back(site)) {
        return None;
    }
    let (_, room) = seeker.best_by(sites, |room| room.card.capacity())?;
    let largest = room.card.capacity();
    // A small fraction can be too little of a card.
    (seeker.size_on(largest) > largest).then(|| Wait {
        obstacle: Obstacle::CardsTooSmall {
            largest: Some(largest),
        },
        reason: format!(
            "{} and no card is that large (the largest that it can use has {largest})",
            asked(seeker)
        ),
    })
}

fn full(seeker: &Seeker, sites: &[Site]) -> Option<Wait> {
    let open = || sites.iter().filter(|site| site.is_open);
    let (site, room) = seeker.best_by(open(), |room: &Room| room.free())?;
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
    Some(Wait {
        obstacle: Obstacle::CardsFull {
            most_free: Some(free),
        },
        reason: format!(
            "{} and the most free on {place}{kind} is {free} (of {capacity}, on {node})",
            asked(seeker)
        ),
    })
}

fn asked(seeker: &Seeker) -> String {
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
    use crate::samples::pod;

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
            assert_eq!(Wait::as_told(&pod.build()).reason, ours);
        }
    }
}
