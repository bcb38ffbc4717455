//! Pods that keep their own scheduler. That scheduler chooses the node, and Tranche the cards.
//!
//! 1. The API server sends the scheduler's Binding to any replica's webhook, which writes the chosen node
//!    in the pod's condition [`RESERVED`].
//! 2. The leader reserves memory there if it can, and answers in the same condition. The webhook then
//!    admits or refuses the Binding.
//! 3. Once the pod is bound, the leader books the memory and writes the placement. Until then the agent
//!    does not prepare the pod's claims, so a Binding that was never checked overbooks nothing.
//!
//! So that the scheduler does not choose the same node again, the pod has a required affinity against a
//! node label of its own. The leader puts that on nodes only while the pod waits, because the kubelet
//! checks the affinity of a bound pod too.

use k8s_openapi::api::core::v1::{Pod, PodCondition};
use kube::ResourceExt;

use crate::{
    condition::pod_condition,
    names::{NO_ROOM_FOR, OWN_SCHEDULER, RESERVED, SCHEDULER},
};

/// Whether Tranche chooses a pod's cards, under any scheduler.
pub fn is_placed_by_tranche(pod: &Pod) -> bool {
    let scheduler = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.scheduler_name.as_deref());
    scheduler == Some(SCHEDULER) || pod.labels().contains_key(OWN_SCHEDULER)
}

/// The node label that keeps away the pod whose [`OWN_SCHEDULER`] label has this value.
pub fn no_room_label(id: &str) -> String {
    format!("{NO_ROOM_FOR}{id}")
}

/// What the condition [`RESERVED`] says. A variant's name is its reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reservation {
    /// The pod's scheduler has chosen the node of this name, and the leader has yet to answer.
    Asked(String),
    /// Memory is reserved or booked for the pod on the node of this name.
    Reserved(String),
    /// The pod does not fit, for this reason.
    NoRoom(String),
    /// It now fits on some node, and its scheduler has yet to choose one.
    Waiting,
}

impl Reservation {
    /// None if the pod has no such condition, or one that this release cannot read.
    pub fn of(pod: &Pod) -> Option<Self> {
        let condition = pod_condition(pod, RESERVED)?;
        let message = condition.message.as_deref().unwrap_or_default();
        let node = || Some(message.rsplit_once(" node ")?.1.to_owned());
        match condition.reason.as_deref()? {
            "Asked" => node().map(Self::Asked),
            "Reserved" => node().map(Self::Reserved),
            "NoRoom" => Some(Self::NoRoom(message.into())),
            "Waiting" => Some(Self::Waiting),
            _ => None,
        }
    }

    /// The condition to write.
    pub fn to_condition(&self) -> PodCondition {
        let (status, reason, message) = match self {
            Self::Asked(node) => (
                "Unknown",
                "Asked",
                format!("the pod's scheduler has chosen node {node}"),
            ),
            Self::Reserved(node) => (
                "True",
                "Reserved",
                format!("the pod has room on node {node}"),
            ),
            Self::NoRoom(why) => ("False", "NoRoom", why.clone()),
            Self::Waiting => (
                "False",
                "Waiting",
                "a card has room, and the pod waits for its scheduler".into(),
            ),
        };
        PodCondition {
            type_: RESERVED.into(),
            status: status.into(),
            reason: Some(reason.into()),
            message: Some(message),
            ..PodCondition::default()
        }
    }
}
