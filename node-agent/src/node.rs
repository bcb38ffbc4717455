//! What the agent needs to know of its `Node`.

use std::{collections::BTreeMap, convert::Infallible};

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt, runtime::watcher::Config};
use tokio::sync::watch;
use tranche_api::{DriverChange, NodeReadiness, names::NODE_MAINTENANCE, reasons::ReadyReason};
use tranche_runtime::{Change, watch_objects};

use crate::{channels::publish, conditions::NotReady};

/// The label by which NVIDIA's GPU Operator runs its device plugin on a node, or does not.
pub const PLUGIN_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";
const DEFAULT_KUBELET_PORT: u16 = 10250;

#[derive(Clone, Default, PartialEq)]
pub struct NodeInfo {
    pub annotations: BTreeMap<String, String>,
    /// Whether the GPU Operator runs NVIDIA's device plugin here, if a label says.
    pub runs_nvidia_plugin: Option<bool>,
    /// Why the agent must release the driver, if it must.
    pub release_driver: Option<NotReady>,
    pub readiness: NodeReadiness,
    pub kubelet_port: u16,
    /// Such as `containerd://2.1.4`.
    pub runtime: String,
}

impl NodeInfo {
    fn of(node: &Node) -> Self {
        let system = node
            .status
            .as_ref()
            .and_then(|status| status.node_info.as_ref());
        Self {
            annotations: node.annotations().clone(),
            runs_nvidia_plugin: node
                .labels()
                .get(PLUGIN_LABEL)
                .map(|value| value != "false"),
            release_driver: reason_to_release_driver(node),
            readiness: NodeReadiness::of(node),
            kubelet_port: kubelet_port(node).unwrap_or(DEFAULT_KUBELET_PORT),
            runtime: system
                .map(|system| system.container_runtime_version.clone())
                .unwrap_or_default(),
        }
    }
}

/// Keeps `latest` current.
pub async fn watch_node(
    client: Client,
    name: &str,
    latest: &watch::Sender<Option<NodeInfo>>,
) -> Infallible {
    let by_name = Config::default().fields(&format!("metadata.name={name}"));
    let on_change = |change: Change<Node>| {
        if let Change::Apply(node) = change {
            publish(latest, Some(NodeInfo::of(&node)));
        }
    };
    watch_objects(Api::all(client), by_name, on_change).await
}

fn reason_to_release_driver(node: &Node) -> Option<NotReady> {
    let is_off = |text: &str| ["false", "no", "off", "0"].contains(&&*text.trim().to_lowercase());
    let maintenance = node.annotations().get(NODE_MAINTENANCE);
    if maintenance.is_some_and(|text| !is_off(text)) {
        let message = format!(
            "the agent has released the driver for maintenance; to resume, remove the node's \
             annotation {NODE_MAINTENANCE}"
        );
        return Some(NotReady::new(ReadyReason::Maintenance, message));
    }
    DriverChange::of(node.labels()).map(|_| {
        NotReady::new(
            ReadyReason::DriverChange,
            "the agent has released the driver until NVIDIA's GPU Operator has finished changing it",
        )
    })
}

fn kubelet_port(node: &Node) -> Option<u16> {
    let endpoints = node.status.as_ref()?.daemon_endpoints.as_ref()?;
    let port = endpoints.kubelet_endpoint.as_ref()?.port;
    u16::try_from(port).ok().filter(|port| *port != 0)
}
