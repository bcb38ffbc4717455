//! `Node`s and `GpuNode`s.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tranche_api::{
    DriverChange, GpuNode, GpuNodeStatus, PodUse, PoolUse, containers, host_memory,
    names::{
        AUTOSCALER_GPU, CLAIMED_SLICES, CLOUD_GPU_LABELS, CONTESTED_TAINT, SCALE_DOWN_BLOCKED,
        SLICES, STARTUP_TAINT, WHOLE_CARDS,
    },
    reasons::WithheldReason,
};
use tranche_core::Bytes;
use tranche_runtime::Change;
use tranche_scheduler::{
    Card, CardReport, CardUsage, Event, NodeSpec, PodUsage, ScaleDown, StuckResize, Taint,
};

use super::objects::{key, key_of};

pub fn node_event(change: &Change<Node>) -> Option<Event> {
    match change {
        Change::Apply(node) => Some(Event::NodeApplied(key_of(node), node_spec(node))),
        Change::Delete(id) => Some(Event::NodeDeleted(key(id))),
        Change::InitDone { .. } => None,
    }
}

pub fn gpu_node_event(change: &Change<GpuNode>) -> Option<Event> {
    match change {
        Change::Apply(node) => {
            let report = node.status.as_ref().map(|status| card_report(node, status));
            Some(Event::GpuNodeApplied(key_of(node), report))
        }
        Change::Delete(id) => Some(Event::GpuNodeDeleted(key(id))),
        Change::InitDone { .. } => None,
    }
}

pub fn taint_key(taint: Taint) -> &'static str {
    match taint {
        Taint::Contested => CONTESTED_TAINT,
        Taint::Startup => STARTUP_TAINT,
    }
}

fn node_spec(node: &Node) -> NodeSpec {
    let spec = node.spec.as_ref();
    let status = node.status.as_ref();
    let quantity = |resource| status.and_then(|status| status.allocatable.as_ref()?.get(resource));
    let allocatable = |resource| quantity(resource).map_or(0, containers::whole_number);
    let has_gpu_label = CLOUD_GPU_LABELS
        .iter()
        .any(|key| node.labels().contains_key(*key));
    let taints = spec
        .and_then(|spec| spec.taints.as_deref())
        .unwrap_or_default();
    let is_present = |ours: &Taint| taints.iter().any(|taint| taint.key == taint_key(*ours));
    let is_cordoned = spec.is_some_and(|spec| spec.unschedulable == Some(true));
    NodeSpec {
        labels: node.labels().clone(),
        slices: allocatable(SLICES),
        claimed_slices: quantity(CLAIMED_SLICES).map(containers::whole_number),
        host_memory: quantity("memory").map_or(Bytes::ZERO, host_memory::bytes),
        taints: [Taint::Contested, Taint::Startup]
            .into_iter()
            .filter(is_present)
            .collect(),
        is_cordoned,
        awaits_driver_upgrade: is_cordoned
            && DriverChange::of(node.labels()) == Some(DriverChange::Upgrade),
        scale_down: if node.annotations().contains_key(SCALE_DOWN_BLOCKED) {
            ScaleDown::Blocked
        } else {
            ScaleDown::Allowed
        },
        autoscaler_awaits_gpu: has_gpu_label
            && allocatable(WHOLE_CARDS) == 0
            && allocatable(AUTOSCALER_GPU) == 0,
    }
}

fn card_report(node: &GpuNode, status: &GpuNodeStatus) -> CardReport {
    let withheld = status.withheld.iter();
    let contested = withheld
        .clone()
        .filter(|card| card.known_reason() == Some(WithheldReason::Contested));
    let failed = withheld.filter(|card| card.has_failed());
    let stuck_resizes = status.stuck_resizes.iter().map(|stuck| StuckResize {
        uid: stuck.uid.clone(),
        revision: stuck.revision,
        message: stuck.message.clone(),
    });
    CardReport {
        is_ready: node.is_ready(),
        serves_elastic_pods: status.elastic_memory,
        divides_compute: status.compute,
        cards: status.cards.iter().map(card).collect(),
        away: status.away.iter().map(|away| card(&away.card())).collect(),
        contested: contested.map(|card| card.uuid.clone()).collect(),
        failed: failed.map(|card| card.uuid.clone()).collect(),
        pods: status.pods.iter().map(pod_usage).collect(),
        stuck_resizes: stuck_resizes.collect(),
    }
}

fn card(card: &tranche_api::Card) -> Card {
    Card {
        uuid: card.uuid.clone(),
        model: card.model.clone(),
        capacity: card.capacity(),
        unbooked_use: Bytes(card.unbooked_use_bytes),
    }
}

fn pod_usage(pod: &PodUse) -> PodUsage {
    let card_usage = |part: &PoolUse| CardUsage {
        pool: part.pool,
        uuid: part.uuid.clone(),
        limit: Bytes(part.limit_bytes),
        used: Bytes(part.used_bytes),
    };
    PodUsage {
        uid: pod.uid.clone(),
        revision: pod.revision,
        cards: pod.grants.iter().map(card_usage).collect(),
    }
}
