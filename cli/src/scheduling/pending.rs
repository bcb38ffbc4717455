//! What a Pending pod waits for.
//!
//! The reason on the pod is as old as the scheduler's last attempt. Its figures are worked out again
//! where the user may read enough, and are otherwise said to be old.

use std::mem::discriminant;

use k8s_openapi::api::core::v1::Pod;
use tranche_api::{names::QUOTA_GATE, own_scheduler::Reservation, pod_condition};
use tranche_core::{
    Bytes, QuotaName,
    unschedulable::{Demand, Diagnosis, NODES_REFUSED, QuotaBalance, Unschedulable},
};

use super::{capacity::NodeCapacity, request::PodRequest};
use crate::model::{kubernetes_messages, snapshot::Snapshot};

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// The scheduler has not looked at the pod.
    NotAttempted,
    /// The scheduler got no answer from the operator, or could not bind the pod.
    SchedulerError,
    /// kube-scheduler's own filters left no node.
    NoNode,
    /// Tranche's scheduling gate holds the pod, for a quota that the user cannot read.
    QuotaGate,
    /// Another program's scheduling gate holds the pod.
    OtherGate,
    /// The operator refused the pod.
    Refused(Diagnosis),
    /// The operator refused the pod for a reason that no longer holds, or that this release does
    /// not know.
    RefusedOtherwise,
    /// The pod needs more than the whole of a quota's present limit.
    LargerThanQuota(QuotaBalance),
}

impl Cause {
    /// Whether the pod lacks room on the cards or in a quota, so that a smaller one might start.
    pub fn is_shortage(&self) -> bool {
        match self {
            Self::Refused(diagnosis) => matches!(
                diagnosis.reason,
                Unschedulable::QuotaExceeded { .. } | Unschedulable::InsufficientGpuMemory { .. }
            ),
            _ => matches!(self, Self::QuotaGate | Self::LargerThanQuota(_)),
        }
    }

    /// Whether two causes differ only in their figures.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Refused(first), Self::Refused(second)) => {
                first.reason.token() == second.reason.token()
            }
            _ => discriminant(self) == discriminant(other),
        }
    }
}

pub struct PendingStatus {
    pub cause: Cause,
    /// The cause in words, without a capital or a full stop.
    pub message: String,
}

impl PendingStatus {
    fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self {
            cause,
            message: message.into(),
        }
    }

    /// What the pod's own spec and status say.
    pub fn recorded(pod: &Pod) -> Self {
        if let Some(gated) = Self::of_gates(pod) {
            return gated;
        }
        // The pod's own scheduler does not know the reason.
        if let Some(Reservation::NoRoom(why)) = Reservation::of(pod) {
            let quoted = || Self::new(Cause::RefusedOtherwise, &why);
            return Diagnosis::parse(&why).map_or_else(quoted, Self::refused);
        }
        let scheduled = pod_condition(pod, "PodScheduled");
        let reason = scheduled.and_then(|condition| condition.reason.as_deref());
        let message = scheduled.and_then(|condition| condition.message.as_deref());
        match (reason, message) {
            // A gate's condition stays on the pod until the scheduler replaces it.
            (Some("SchedulingGated"), _) | (_, None) => Self::new(
                Cause::NotAttempted,
                "the scheduler has not looked at the pod yet",
            ),
            (Some("SchedulerError"), Some(message)) if !message.contains(NODES_REFUSED) => {
                Self::new(
                    Cause::SchedulerError,
                    format!("the scheduler failed: {message}"),
                )
            }
            (_, Some(message)) => match (Diagnosis::parse(message), Diagnosis::text_in(message)) {
                (Some(diagnosis), _) => Self::refused(diagnosis),
                (None, Some(text)) => Self::new(Cause::RefusedOtherwise, text),
                (None, None) => {
                    Self::new(Cause::NoNode, kubernetes_messages::filter_results(message))
                }
            },
        }
    }

    fn of_gates(pod: &Pod) -> Option<Self> {
        let gates = pod.spec.as_ref()?.scheduling_gates.as_ref()?;
        let names: Vec<_> = gates.iter().map(|gate| &*gate.name).collect();
        match names[..] {
            [] => None,
            [QUOTA_GATE] => Some(Self::new(
                Cause::QuotaGate,
                "the pod's quota is full, so a scheduling gate holds the pod until there is room",
            )),
            _ => {
                let names = names.join(" and ");
                let message = format!("the pod is held by the scheduling gate {names}");
                Some(Self::new(Cause::OtherGate, message))
            }
        }
    }

    fn refused(diagnosis: Diagnosis) -> Self {
        Self {
            message: diagnosis.sentence(),
            cause: Cause::Refused(diagnosis),
        }
    }

    /// The recorded status, brought up to date. `nodes` is None if the user may not read `GpuNode`s.
    pub fn current(pod: &Pod, snapshot: &Snapshot, nodes: Option<&[NodeCapacity]>) -> Self {
        let recorded = Self::recorded(pod);
        let Some(request) = PodRequest::of(pod) else {
            return recorded;
        };
        let nodes = nodes.unwrap_or_default();
        let diagnosis = match &recorded.cause {
            Cause::NotAttempted | Cause::OtherGate => return recorded,
            Cause::QuotaGate => {
                let least = request.booking_on(Bytes::ZERO).times(request.card_count());
                let reason = quota_exceeded(pod, snapshot, None, least);
                return reason.map_or(recorded, |reason| Self::recomputed(reason.into()));
            }
            Cause::Refused(diagnosis) => diagnosis,
            _ => return recorded.into_past(),
        };
        let reason = match &diagnosis.reason {
            Unschedulable::WaitingForEvictions { .. } => return recorded,
            Unschedulable::QuotaExceeded { needed, quota } => cards_too_small(&request, nodes)
                .or_else(|| quota_exceeded(pod, snapshot, Some(&quota.name), *needed)),
            Unschedulable::InsufficientGpuMemory { .. } | Unschedulable::CardsTooSmall { .. } => {
                cards_too_small(&request, nodes).or_else(|| cards_full(&request, nodes))
            }
            _ => None,
        };
        if let Some(reason) = reason {
            return Self::recomputed(Diagnosis {
                reason,
                is_nominated: diagnosis.is_nominated,
            });
        }
        // A node with a large enough card may have joined since.
        if matches!(diagnosis.reason, Unschedulable::CardsTooSmall { .. })
            && nodes.iter().any(|node| request.could_ever_fit(node))
        {
            return Self::new(Cause::RefusedOtherwise, recorded.message).into_past();
        }
        recorded.into_past()
    }

    /// From figures of the present, which alone can show that waiting for a quota is useless.
    fn recomputed(diagnosis: Diagnosis) -> Self {
        match &diagnosis.reason {
            Unschedulable::QuotaExceeded { needed, quota } if *needed > quota.limit => {
                Self::new(Cause::LargerThanQuota(quota.clone()), diagnosis.sentence())
            }
            _ => Self::refused(diagnosis),
        }
    }

    fn into_past(self) -> Self {
        let message = format!("at the last scheduling attempt, {}", self.message);
        Self::new(self.cause, message)
    }
}

/// Blames the tightest of the quotas that have too little left. A quota that covers only some cards
/// counts only if it is the one that the operator `blamed`.
fn quota_exceeded(
    pod: &Pod,
    snapshot: &Snapshot,
    blamed: Option<&QuotaName>,
    needed: Bytes,
) -> Option<Unschedulable> {
    let tightest = snapshot
        .quotas_of(pod)
        .filter(|quota| quota.covers_all_cards() || blamed == Some(&quota.name))
        .filter(|quota| quota.headroom().is_some_and(|headroom| headroom < needed))
        // A quota that could never hold the pod comes first.
        .min_by_key(|quota| (quota.limit >= Some(needed), quota.headroom()))?;
    let quota = QuotaBalance {
        name: tightest.name.clone(),
        limit: tightest.limit?,
        booked: tightest.booked?,
        reserved: Bytes::ZERO,
    };
    Some(Unschedulable::QuotaExceeded { needed, quota })
}

fn cards_too_small(request: &PodRequest, nodes: &[NodeCapacity]) -> Option<Unschedulable> {
    if nodes.iter().any(|node| request.could_ever_fit(node)) {
        return None;
    }
    let (_, card) = request.best_card(nodes, |card| card.capacity())?;
    let largest = card.capacity();
    // A pod can also fail to fit because its fraction of every card is below the smallest share.
    (request.size_on(largest) > largest).then(|| Unschedulable::CardsTooSmall {
        demand: demand(request),
        largest,
    })
}

fn cards_full(request: &PodRequest, nodes: &[NodeCapacity]) -> Option<Unschedulable> {
    let schedulable = || nodes.iter().filter(|node| node.is_schedulable);
    let (node, card) = request.best_card(schedulable(), |card| card.free())?;
    let has_room = request.size_on(card.capacity()) <= card.free();
    if has_room || schedulable().any(|node| request.fits(node)) {
        return None;
    }
    Some(Unschedulable::InsufficientGpuMemory {
        demand: demand(request),
        most_free: card.free(),
        capacity: card.capacity(),
        node: node.info.name.clone(),
    })
}

fn demand(request: &PodRequest) -> Demand {
    let request = &request.request;
    Demand::new(&request.needs(), request.selector.restricts_cards())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::pod;

    fn recorded(message: &str) -> PendingStatus {
        let pod = pod("p", "8Gi").condition("PodScheduled", "Unschedulable", message);
        PendingStatus::recorded(&pod.build())
    }

    #[test]
    fn the_operators_reason_is_picked_out_of_the_schedulers_message() {
        let ours = Diagnosis::from(Unschedulable::QuotaExceeded {
            needed: Bytes::gib(8),
            quota: QuotaBalance {
                name: QuotaName::Cluster("a.b".into()),
                limit: Bytes::gib(8),
                booked: Bytes::gib(4),
                reserved: Bytes::gib(4),
            },
        });
        for reasons in [
            format!(
                "1 Insufficient cpu, 2 {NODES_REFUSED}{ours}. preemption: 0/3 nodes are available."
            ),
            format!("1 {NODES_REFUSED}{ours}, 2 node(s) were unschedulable."),
        ] {
            let status = recorded(&format!("0/3 nodes are available: {reasons}"));
            assert_eq!(status.message, ours.sentence());
            assert_eq!(status.cause, Cause::Refused(ours.clone()));
        }
    }

    #[test]
    fn a_reason_from_another_release_is_quoted() {
        let status = recorded(&format!(
            "0/1 nodes are available: 1 {NODES_REFUSED}it must wait."
        ));
        assert_eq!(status.cause, Cause::RefusedOtherwise);
        assert_eq!(status.message, "it must wait");
    }
}
