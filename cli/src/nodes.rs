//! The nodes that have an agent, by the agent's report and by what Kubernetes itself says of them.

use std::collections::HashMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::{ResourceExt, api::ListParams};
use tranche_api::{Card, GpuNode, GrantUse, WithheldCard, containers, names::SLICES};
use tranche_core::Bytes;
use tranche_runtime::Lenient;

use crate::cluster::{Cluster, if_visible};

/// The reasons of a `GpuNode` that no agent keeps up to date.
const UNATTENDED: [&str; 3] = ["AgentStopped", GpuNode::NODE_NOT_READY, GpuNode::AGENT_AWAY];

#[derive(Default)]
pub struct Nodes {
    pub hosts: Vec<NodeInfo>,
    /// The nodes that have no `GpuNode`.
    pub bare_nodes: Vec<Node>,
    /// The name of each `GpuNode` that cannot be read, and why.
    pub unreadable: Vec<(String, String)>,
}

/// One node that has an agent.
pub struct NodeInfo {
    pub name: String,
    pub report: GpuNode,
    /// None if the user may not see it.
    pub node: Option<Node>,
}

impl Nodes {
    /// Fails if the user may not see `GpuNode`s. Nodes are read if they may be. `only` names one node.
    pub async fn fetch(cluster: &Cluster, only: Option<&str>) -> Result<Self> {
        let field_selector = only.map(|name| format!("metadata.name={name}"));
        let which = ListParams {
            field_selector,
            ..ListParams::default()
        };
        let reports = Lenient::api(cluster.all::<GpuNode>());
        let (reports, nodes) = tokio::join!(
            cluster.ask(reports.list(&which)),
            cluster.list(cluster.all::<Node>(), which.clone()),
        );
        Ok(Self::new(
            reports?.items,
            if_visible(nodes)?.unwrap_or_default(),
        ))
    }

    fn new(reports: Vec<Lenient<GpuNode>>, nodes: Vec<Node>) -> Self {
        let mut nodes: HashMap<_, _> = nodes
            .into_iter()
            .map(|node| (node.name_any(), node))
            .collect();
        let mut fleet = Self::default();
        for report in reports {
            let name = report.name_any();
            let node = nodes.remove(&name);
            if let Some(problem) = report.problem() {
                fleet.unreadable.push((name, problem.into()));
            } else if let Some(report) = report.into_readable() {
                fleet.hosts.push(NodeInfo { name, report, node });
            }
        }
        fleet.bare_nodes.extend(nodes.into_values());
        fleet.bare_nodes.sort_by_key(ResourceExt::name_any);
        fleet
    }

    pub fn host(&self, name: &str) -> Option<&NodeInfo> {
        self.hosts.iter().find(|host| host.name == name)
    }
}

impl NodeInfo {
    pub fn node_condition(&self, kind: &str) -> Option<&NodeCondition> {
        let conditions = self.node.as_ref()?.status.as_ref()?.conditions.as_ref()?;
        conditions.iter().find(|condition| condition.type_ == kind)
    }

    /// What Kubernetes says of a node that is not ready.
    pub fn outage(&self) -> Option<String> {
        let ready = self
            .node_condition("Ready")
            .filter(|ready| ready.status != "True")?;
        let detail = ready
            .message
            .as_deref()
            .filter(|message| !message.is_empty());
        Some(match detail {
            Some(detail) => format!("the node is NotReady ({})", detail.trim_end_matches('.')),
            None => "the node is NotReady".into(),
        })
    }

    /// Whether the report offers cards of which the kubelet knows nothing, as when the agent has died.
    pub fn lacks_slices(&self) -> bool {
        let Some(status) = self.node.as_ref().and_then(|node| node.status.as_ref()) else {
            return false;
        };
        let slices = status.allocatable.as_ref().and_then(|all| all.get(SLICES));
        self.report.is_ready() && slices.map_or(0, containers::whole_number) == 0
    }

    /// Why the report's figures are not those of the present.
    pub fn silence(&self) -> Option<String> {
        if let Some(outage) = self.outage() {
            return Some(outage);
        }
        if self.lacks_slices() {
            return Some("its kubelet has no word from the agent".into());
        }
        let ready = self.report.readiness()?;
        UNATTENDED
            .contains(&&*ready.reason)
            .then(|| ready.message.clone())
    }

    /// Why no pod is placed here, if it is for more than a cordon.
    pub fn closure(&self) -> Option<String> {
        if let Some(silence) = self.silence() {
            return Some(silence);
        }
        match self.report.readiness() {
            None => Some("its agent has not reported yet".into()),
            Some(ready) if ready.status != "True" => Some(ready.message.clone()),
            Some(_) => {
                let pressures = ["DiskPressure", "MemoryPressure", "PIDPressure"];
                let is_under = |kind: &&str| {
                    self.node_condition(kind)
                        .is_some_and(|pressure| pressure.status == "True")
                };
                pressures
                    .into_iter()
                    .find(is_under)
                    .map(|kind| format!("the node has {kind}"))
            }
        }
    }

    pub fn is_cordoned(&self) -> bool {
        self.node
            .as_ref()
            .and_then(|node| node.spec.as_ref()?.unschedulable)
            == Some(true)
    }

    /// Whether a pod can be placed here now.
    pub fn is_open(&self) -> bool {
        !self.is_cordoned() && self.closure().is_none()
    }

    /// Whether its agent found no driver, as on the many nodes that have no GPU.
    pub fn has_no_driver(&self) -> bool {
        self.report
            .readiness()
            .is_some_and(|ready| ready.reason == "NoDriver")
    }

    pub fn card(&self, uuid: &str) -> Option<&Card> {
        self.report.cards().iter().find(|card| card.uuid == uuid)
    }

    pub fn failed_cards(&self) -> impl Iterator<Item = &WithheldCard> {
        let withheld = self
            .report
            .status
            .iter()
            .flat_map(|status| &status.withheld);
        withheld.filter(|card| card.has_failed())
    }

    /// What was last reported of one pod.
    pub fn grants_of(&self, uid: &str) -> &[GrantUse] {
        let mut pods = self.report.status.iter().flat_map(|status| &status.pods);
        pods.find(|pod| pod.uid == uid)
            .map_or(&[], |pod| &pod.grants)
    }
}

/// How much of what pods have booked of a card is held by something else.
pub fn shortfall(card: &Card) -> Option<Bytes> {
    let unbooked_use = Bytes(card.unbooked_use_bytes);
    let short = (Bytes(card.booked_bytes) + unbooked_use - card.capacity()).min(unbooked_use);
    (short > Bytes::ZERO).then_some(short)
}
