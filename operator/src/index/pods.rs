//! Pods.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use tranche_api::{
    containers, has_ended, host_memory,
    names::{APART, CLAIMED_SLICES, OWN_SCHEDULER, PARKED, PLACEMENT, QUOTA_GATE, RESIZED},
    placement::{self, NoRoomForPlacement, Placement, PlacementError},
    pod_condition,
    reasons::{EventReason, ParkedReason, ResizeReason},
    request::{Problems, Request},
};
use tranche_core::unschedulable::Unschedulable;
use tranche_runtime::Change;
use tranche_scheduler::{
    BoundPod, Deletion, Event, EvictionCause, Gate, PendingPod, PodInfo, PodMeta, Requested,
    ResizeStatus,
};

use super::{objects::key_of, placements::assignment};

pub fn pod_event(change: &Change<Pod>) -> Option<Event> {
    let pod = match change {
        Change::Apply(pod) => pod,
        Change::Delete(id) => return Some(Event::PodDeleted(id.uid.clone())),
        Change::InitDone { began } => return Some(Event::PodsListed(*began)),
    };
    let spec = pod.spec.as_ref()?;
    let node = spec
        .node_name
        .as_ref()
        .filter(|node| !node.is_empty() && !awaits_placement(pod));
    if has_ended(pod) || (node.is_none() && pod.metadata.deletion_timestamp.is_some()) {
        return Some(Event::PodEnded(pod.uid().unwrap_or_default()));
    }
    Some(match node {
        Some(node) => Event::PodBound(bound_pod(pod, spec, node)),
        None => Event::PodPending(pending_pod(pod, spec)),
    })
}

/// Whether a pod keeps its own scheduler, and has no cards yet. It counts as pending even if it is bound.
pub fn awaits_placement(pod: &Pod) -> bool {
    pod.labels().contains_key(OWN_SCHEDULER) && !pod.annotations().contains_key(PLACEMENT)
}

/// What a pod asks for.
pub fn pod_info(pod: &Pod) -> Result<Arc<PodInfo>, Problems> {
    let empty = PodSpec::default();
    read_info(pod, pod.spec.as_ref().unwrap_or(&empty), pod_meta(pod))
}

pub fn eviction_reason(cause: EvictionCause) -> EventReason {
    match cause {
        EvictionCause::Reclaimed | EvictionCause::ReclaimedOverBudget => EventReason::Reclaimed,
        EvictionCause::Preempted => EventReason::Preempted,
    }
}

pub fn resize_reason(status: ResizeStatus) -> ResizeReason {
    match status {
        ResizeStatus::Resized => ResizeReason::Resized,
        ResizeStatus::Applying => ResizeReason::Applying,
        ResizeStatus::NoRoom => ResizeReason::NoRoom,
        ResizeStatus::OverQuota => ResizeReason::OverQuota,
        ResizeStatus::TooSmall => ResizeReason::TooSmall,
    }
}

fn pod_meta(pod: &Pod) -> Arc<PodMeta> {
    let replica_set = pod.owner_references().iter().find(|owner| {
        owner.controller == Some(true) && ["ReplicaSet", "StatefulSet"].contains(&&*owner.kind)
    });
    let priority = pod.spec.as_ref().and_then(|spec| spec.priority);
    Arc::new(PodMeta {
        key: key_of(pod),
        labels: pod.labels().clone(),
        priority: priority.unwrap_or(0),
        anti_affinity: pod.annotations().get(APART).map(|key| key.trim().into()),
        replica_of: replica_set.map(|owner| owner.uid.clone()),
    })
}

fn read_info(pod: &Pod, spec: &PodSpec, meta: Arc<PodMeta>) -> Result<Arc<PodInfo>, Problems> {
    let request = Request::read(&pod.metadata, spec)?;
    let defect = match placement::check_room(&pod.metadata, &request) {
        Ok(()) => None,
        Err(NoRoomForPlacement { taken, most }) => {
            Some(Unschedulable::AnnotationsTooLarge { taken, most })
        }
    };
    Ok(Arc::new(PodInfo {
        meta,
        version: pod.resource_version().unwrap_or_default(),
        created: pod
            .creation_timestamp()
            .map_or(0, |time| time.0.as_second()),
        requests: request.needs(),
        containers: request
            .pools
            .into_iter()
            .map(|pool| pool.containers)
            .collect(),
        selector: request.selector,
        slices: containers::pod_slices(spec),
        claimed_slices: containers::pod_count(spec, CLAIMED_SLICES),
        compute: request.compute,
        host_memory: host_memory::of_pod(spec),
        may_preempt: spec.preemption_policy.as_deref() != Some("Never"),
        defect,
    }))
}

fn pending_pod(pod: &Pod, spec: &PodSpec) -> PendingPod {
    let meta = pod_meta(pod);
    let gate = match spec.scheduling_gates.as_deref().unwrap_or_default() {
        [] => Gate::Open,
        [only] if only.name == QUOTA_GATE => Gate::Quota,
        _ => Gate::Other,
    };
    let scheduled = pod_condition(pod, "PodScheduled");
    let reason = scheduled.and_then(|condition| condition.reason.as_deref());
    PendingPod {
        info: read_info(pod, spec, meta.clone()).ok(),
        meta,
        version: pod.resource_version().unwrap_or_default(),
        gate,
        has_failed_scheduling: reason.is_some_and(|reason| reason != "SchedulingGated"),
    }
}

fn bound_pod(pod: &Pod, spec: &PodSpec, node: &str) -> BoundPod {
    let meta = pod_meta(pod);
    let placement = Placement::of(pod);
    let (mut cards, mut limits) = (Vec::new(), Vec::new());
    if let Ok(placement) = &placement {
        cards.extend(placement.booked(spec));
        if placement.is_elastic() {
            limits.extend(placement.limits(spec));
        }
    }
    let requested = Requested {
        // The node gives no card to a pod with no placement.
        is_unknown: !matches!(placement, Ok(_) | Err(PlacementError::Missing)),
        slices: containers::pod_slices(spec),
        claimed_slices: containers::pod_count(spec, CLAIMED_SLICES),
        compute: placement
            .as_ref()
            .ok()
            .and_then(|placement| placement.compute),
        ..Requested::new(cards, limits, host_memory::of_pod(spec))
    };
    let parked = pod_condition(pod, PARKED).and_then(|parked| parked.reason.as_deref());
    let placed_at = pod_condition(pod, "PodScheduled")
        .and_then(|condition| condition.last_transition_time.as_ref())
        .or(pod.metadata.creation_timestamp.as_ref());
    let deletion = pod
        .metadata
        .deletion_timestamp
        .as_ref()
        .map(|time| Deletion {
            deadline: time.0.as_second(),
            grace_period: pod.metadata.deletion_grace_period_seconds,
        });
    let pending_resize = pod_condition(pod, RESIZED).filter(|resized| resized.status == "False");
    BoundPod {
        info: read_info(pod, spec, meta.clone()).ok(),
        meta,
        version: pod.resource_version().unwrap_or_default(),
        node: node.into(),
        assignment: placement.as_ref().ok().map(assignment),
        requested,
        placed_at: placed_at.map_or(0, |time| time.0.as_second()),
        deletion,
        has_no_room: parked == Some(ParkedReason::NoRoom.as_str()),
        pending_resize_message: pending_resize
            .map(|resized| resized.message.clone().unwrap_or_default()),
    }
}
