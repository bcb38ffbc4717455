//! The cluster's nodes, each from two objects: the agent's `GpuNode`, and Kubernetes' own `Node`.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::ResourceExt;
use tranche_api::{
    Card, GpuNode, GpuNodeStatus, PoolUse, WithheldCard, containers, names::SLICES,
    reasons::ReadyReason,
};
use tranche_core::Bytes;
use tranche_runtime::Lenient;

/// The node conditions under which the kubelet admits no pod.
const PRESSURE_CONDITIONS: [&str; 3] = ["DiskPressure", "MemoryPressure", "PIDPressure"];

#[derive(Default)]
pub struct Nodes {
    pub with_agent: Vec<NodeInfo>,
    /// The nodes that have no `GpuNode`.
    pub without_agent: Vec<Node>,
    pub unreadable: Vec<UnreadableGpuNode>,
}

/// A node that has an agent.
pub struct NodeInfo {
    pub name: String,
    pub gpu_node: GpuNode,
    /// None if the user may not read Nodes.
    pub node: Option<Node>,
}

pub struct UnreadableGpuNode {
    pub name: String,
    pub error: String,
}

impl Nodes {
    /// Pairs each `GpuNode` with the `Node` of the same name.
    pub fn new(gpu_nodes: Vec<Lenient<GpuNode>>, nodes: Vec<Node>) -> Self {
        let mut unpaired: HashMap<_, _> = nodes
            .into_iter()
            .map(|node| (node.name_any(), node))
            .collect();
        let mut all = Self::default();
        for gpu_node in gpu_nodes {
            let name = gpu_node.name_any();
            let node = unpaired.remove(&name);
            if let Some(error) = gpu_node.problem() {
                let error = error.into();
                all.unreadable.push(UnreadableGpuNode { name, error });
            } else if let Some(gpu_node) = gpu_node.into_readable() {
                all.with_agent.push(NodeInfo {
                    name,
                    gpu_node,
                    node,
                });
            }
        }
        all.without_agent.extend(unpaired.into_values());
        all.without_agent.sort_by_key(ResourceExt::name_any);
        all
    }

    pub fn get(&self, name: &str) -> Option<&NodeInfo> {
        self.with_agent.iter().find(|node| node.name == name)
    }
}

impl NodeInfo {
    /// What the agent last reported.
    pub fn status(&self) -> Option<&GpuNodeStatus> {
        self.gpu_node.status.as_ref()
    }

    fn node_condition(&self, type_: &str) -> Option<&NodeCondition> {
        let conditions = self.node.as_ref()?.status.as_ref()?.conditions.as_ref()?;
        conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// What Kubernetes says of the node, if it is NotReady.
    pub fn why_not_ready(&self) -> Option<String> {
        let ready = self.node_condition("Ready")?;
        if ready.status == "True" {
            return None;
        }
        Some(match ready.message.as_deref() {
            None | Some("") => "the node is NotReady".into(),
            Some(detail) => format!("the node is NotReady ({})", detail.trim_end_matches('.')),
        })
    }

    /// Whether the `GpuNode` offers cards of which the kubelet knows nothing, as when the agent has died.
    pub fn kubelet_lacks_slices(&self) -> bool {
        let Some(status) = self.node.as_ref().and_then(|node| node.status.as_ref()) else {
            return false;
        };
        let allocatable = status.allocatable.as_ref();
        let slices = allocatable.and_then(|resources| resources.get(SLICES));
        self.gpu_node.is_ready() && slices.map_or(0, containers::whole_number) == 0
    }

    /// Why the `GpuNode`'s figures are out of date, if they are.
    pub fn why_stale(&self) -> Option<String> {
        if let Some(why) = self.why_not_ready() {
            return Some(why);
        }
        if self.kubelet_lacks_slices() {
            return Some("the kubelet has lost contact with the node's agent".into());
        }
        match self.gpu_node.ready_reason()? {
            ReadyReason::AgentStopped | ReadyReason::AgentAway | ReadyReason::NodeNotReady => {
                Some(self.gpu_node.readiness()?.message.clone())
            }
            _ => None,
        }
    }

    pub fn is_current(&self) -> bool {
        self.why_stale().is_none()
    }

    /// Why no pod with a share can be placed here. A cordon does not count.
    pub fn why_unavailable(&self) -> Option<String> {
        if let Some(why) = self.why_stale() {
            return Some(why);
        }
        let Some(ready) = self.gpu_node.readiness() else {
            return Some("the node's agent has not reported yet".into());
        };
        if ready.status != "True" {
            return Some(ready.message.clone());
        }
        let pressure = PRESSURE_CONDITIONS.into_iter().find(|type_| {
            self.node_condition(type_)
                .is_some_and(|condition| condition.status == "True")
        })?;
        Some(format!("the node reports {pressure}"))
    }

    pub fn is_cordoned(&self) -> bool {
        let spec = self.node.as_ref().and_then(|node| node.spec.as_ref());
        spec.is_some_and(|spec| spec.unschedulable == Some(true))
    }

    /// Whether a pod with a share can be placed here now.
    pub fn is_schedulable(&self) -> bool {
        !self.is_cordoned() && self.why_unavailable().is_none()
    }

    /// Whether the agent found no driver, as on the many nodes that have no GPU.
    pub fn has_no_driver(&self) -> bool {
        self.gpu_node.ready_reason() == Some(ReadyReason::NoDriver)
    }

    pub fn card(&self, uuid: &str) -> Option<&Card> {
        self.gpu_node.cards().iter().find(|card| card.uuid == uuid)
    }

    pub fn failed_cards(&self) -> impl Iterator<Item = &WithheldCard> {
        let withheld = self.status().map_or(&[][..], |status| &status.withheld);
        withheld.iter().filter(|card| card.has_failed())
    }

    /// What the agent last reported of a pod: one entry for each card of each of its pools.
    pub fn usage_of(&self, pod_uid: &str) -> &[PoolUse] {
        let pods = self.status().map_or(&[][..], |status| &status.pods);
        let pod = pods.iter().find(|pod| pod.uid == pod_uid);
        pod.map_or(&[], |pod| &pod.grants)
    }
}

/// How much of a card's booked memory is held by processes that have not booked it.
pub fn shortfall(card: &Card) -> Option<Bytes> {
    let unbooked_use = Bytes(card.unbooked_use_bytes);
    let excess = Bytes(card.booked_bytes) + unbooked_use - card.capacity();
    let shortfall = excess.min(unbooked_use);
    (shortfall > Bytes::ZERO).then_some(shortfall)
}
