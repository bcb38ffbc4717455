//! What a `Node` says of its own readiness.

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Time};

/// A node's `Ready` condition, as the operator and the node's agent both read it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeReadiness {
    /// The message for its `GpuNode`, if the node is said not to be ready.
    pub complaint: Option<String>,
    /// When that last changed.
    pub since: Option<Time>,
}

impl NodeReadiness {
    /// That of a node.
    pub fn of(node: &Node) -> Self {
        let mut conditions = node
            .status
            .iter()
            .flat_map(|status| &status.conditions)
            .flatten();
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
