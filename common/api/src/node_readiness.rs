//! Reads a `Node`'s own `Ready` condition.

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Time};

/// A node's `Ready` condition, as the operator and the node's agent both read it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeReadiness {
    /// If the node is not ready, the message for its `GpuNode`'s `Ready` condition.
    pub complaint: Option<String>,
    /// When the condition last changed.
    pub since: Option<Time>,
}

impl NodeReadiness {
    /// Reads the condition. A node that has none yet counts as ready.
    pub fn of(node: &Node) -> Self {
        let conditions = node
            .status
            .as_ref()
            .and_then(|status| status.conditions.as_deref());
        let mut conditions = conditions.unwrap_or_default().iter();
        let Some(ready) = conditions.find(|condition| condition.type_ == "Ready") else {
            return Self::default();
        };
        let name = node.metadata.name.as_deref().unwrap_or_default();
        Self {
            complaint: (ready.status != "True")
                .then(|| format!("the node is not ready; see kubectl describe node {name}")),
            since: ready.last_transition_time.clone(),
        }
    }
}
