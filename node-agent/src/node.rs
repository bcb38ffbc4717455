//! What the agent needs to know of its `Node`.

use std::{collections::BTreeMap, convert::Infallible};

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, runtime::watcher::Config};
use tokio::sync::watch;
use tranche_api::{DriverChange, NodeReadiness, names::NODE_MAINTENANCE};
use tranche_runtime::{Change, watch_objects};

use crate::report::Unready;

/// The label by which NVIDIA's GPU Operator runs its device plugin on a node, or does not.
pub const PLUGIN_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";

#[derive(Clone, Default, PartialEq)]
pub struct OwnNode {
    pub annotations: BTreeMap<String, String>,
    pub runs_plugin: Option<bool>,
    /// Why the agent must not hold the driver.
    pub hands_off: Option<Unready>,
    pub readiness: NodeReadiness,
    pub kubelet_port: u16,
    /// Such as `containerd://2.1.4`.
    pub runtime: String,
}

impl OwnNode {
    fn of(node: Node) -> Self {
        let readiness = NodeReadiness::of(&node);
        let (labels, status) = (
            node.metadata.labels.unwrap_or_default(),
            node.status.unwrap_or_default(),
        );
        let annotations = node.metadata.annotations.unwrap_or_default();
        let is_off =
            |text: &str| ["false", "no", "off", "0"].contains(&&*text.trim().to_lowercase());
        let by_hand = annotations.get(NODE_MAINTENANCE).filter(|text| !is_off(text)).map(|_| Unready {
            reason: "Maintenance",
            message: format!("the agent lets go of the driver until the node's annotation {NODE_MAINTENANCE} is removed"),
        });
        let by_operator = DriverChange::of(&labels).map(|_| Unready {
            reason: "DriverChange",
            message: "the agent lets go of the driver until NVIDIA's GPU Operator has done with it"
                .into(),
        });
        let port = status
            .daemon_endpoints
            .and_then(|all| all.kubelet_endpoint?.port.try_into().ok());
        Self {
            annotations,
            readiness,
            runs_plugin: labels.get(PLUGIN_LABEL).map(|it| it != "false"),
            hands_off: by_hand.or(by_operator),
            kubelet_port: port.filter(|port| *port != 0).unwrap_or(10250),
            runtime: status
                .node_info
                .map(|info| info.container_runtime_version)
                .unwrap_or_default(),
        }
    }

    /// Keeps `latest` current.
    pub async fn follow(
        client: Client,
        name: &str,
        latest: &watch::Sender<Option<Self>>,
    ) -> Infallible {
        let own = Config::default().fields(&format!("metadata.name={name}"));
        let changed = |change| {
            if let Change::Apply(node) = change {
                latest.send_if_modified(|before| before.replace(Self::of(node)) != *before);
            }
        };
        watch_objects(Api::all(client), own, changed).await
    }
}
