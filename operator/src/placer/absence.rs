//! Saying that a `GpuNode` is not ready, where its agent is not there to say so.
//!
//! Only the agent ever says that it is ready again.

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher::Config,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;
use tranche_api::{GpuNode, NodeReadiness, condition, containers, names::SLICES};
use tranche_runtime::{Change, ObjectRef, watch_objects};

use super::term::{PARALLEL, RETRY};

/// How long a node may have no slices while its agent says that it is ready. A kubelet takes up to
/// 10 s to report an agent that has come.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn run(client: Client) -> Infallible {
    let (known, gpu_nodes) = (
        Mutex::new(Known::default()),
        Api::<GpuNode>::all(client.clone()),
    );
    let correct = async {
        loop {
            sleep(RETRY).await;
            let due = known.lock().corrections(Instant::now());
            let write = stream::iter(due).for_each_concurrent(PARALLEL, async |(node, patch)| {
                match gpu_nodes
                    .patch_status(&node, &PatchParams::default(), &Patch::Merge(patch))
                    .await
                {
                    Ok(_) => tracing::info!(node, "marked a GpuNode as not ready"),
                    // The watch will bring what has become of it.
                    Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {}
                    Err(error) => {
                        tracing::warn!(node, %error, "cannot mark a GpuNode as not ready")
                    }
                }
            });
            write.await;
        }
    };
    tokio::select! {
        never = correct => never,
        never = watch_objects(Api::all(client), Config::default(), |change| known.lock().node_changed(change)) => never,
        never = watch_objects(gpu_nodes.clone(), Config::default(), |change| known.lock().gpu_node_changed(change)) => never,
    }
}

/// What a kubelet's `Node` says.
struct Signs {
    uid: String,
    readiness: NodeReadiness,
    has_slices: bool,
}

/// A `GpuNode` that says that it is ready.
struct Report {
    uid: String,
    version: Option<String>,
    conditions: Vec<Condition>,
    /// Since when its node has had no slices all the same.
    doubted_since: Option<Instant>,
}

/// By the node's name.
#[derive(Default)]
struct Known {
    nodes: HashMap<String, Signs>,
    reports: HashMap<String, Report>,
}

impl Known {
    fn node_changed(&mut self, change: Change<Node>) {
        match change {
            Change::Apply(node) => {
                let allocatable = node.status.iter().flat_map(|status| &status.allocatable);
                let has_slices = allocatable
                    .filter_map(|resources| resources.get(SLICES))
                    .any(|slices| containers::whole_number(slices) > 0);
                let ObjectRef { name, uid, .. } = ObjectRef::of(&node);
                self.nodes.insert(
                    name,
                    Signs {
                        uid,
                        readiness: NodeReadiness::of(&node),
                        has_slices,
                    },
                );
            }
            Change::Delete(ObjectRef { name, uid, .. }) => {
                if self.nodes.get(&name).is_some_and(|signs| signs.uid == uid) {
                    self.nodes.remove(&name);
                }
            }
            Change::InitDone { .. } => {}
        }
    }

    fn gpu_node_changed(&mut self, change: Change<GpuNode>) {
        match change {
            Change::Apply(gpu_node) => {
                let ObjectRef { name, uid, .. } = ObjectRef::of(&gpu_node);
                self.reports.remove(&name);
                if gpu_node.is_ready() {
                    let version = gpu_node.resource_version();
                    let conditions = gpu_node.status.unwrap_or_default().conditions;
                    // Whoever wrote this was there a moment ago.
                    self.reports.insert(
                        name,
                        Report {
                            uid,
                            version,
                            conditions,
                            doubted_since: None,
                        },
                    );
                }
            }
            Change::Delete(ObjectRef { name, uid, .. }) => {
                if self
                    .reports
                    .get(&name)
                    .is_some_and(|report| report.uid == uid)
                {
                    self.reports.remove(&name);
                }
            }
            Change::InitDone { .. } => {}
        }
    }

    /// A patch for each `GpuNode` that wrongly says that it is ready. It fails if the agent has
    /// written since.
    fn corrections(&mut self, now: Instant) -> Vec<(String, Value)> {
        let correct = |(name, report): (&String, &mut Report)| {
            let signs = self.nodes.get(name)?;
            report.doubted_since = (!signs.has_slices).then(|| report.doubted_since.unwrap_or(now));
            let (reason, message) = match &signs.readiness.complaint {
                Some(message) => (GpuNode::NODE_NOT_READY, message.clone()),
                None if now - report.doubted_since? >= PATIENCE => (
                    GpuNode::AGENT_AWAY,
                    "the kubelet has lost the node's agent; see its pod of the DaemonSet tranche-node"
                        .into(),
                ),
                None => return None,
            };
            let mut conditions = report.conditions.clone();
            let ready = conditions
                .iter_mut()
                .find(|each| each.type_ == GpuNode::READY)?;
            *ready = condition(&[], GpuNode::READY, false, reason, message);
            let patch = json!({
                "metadata": {"resourceVersion": report.version},
                "status": {"conditions": conditions},
            });
            Some((name.clone(), patch))
        };
        self.reports.iter_mut().filter_map(correct).collect()
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::{GpuNodeSpec, GpuNodeStatus};

    use super::*;

    fn node(ready: &str, slices: &str) -> Change<Node> {
        let conditions = json!([{"type": "Ready", "status": ready}]);
        let status = json!({"conditions": conditions, "allocatable": {SLICES: slices}});
        let node = json!({"metadata": {"name": "n"}, "status": status});
        Change::Apply(serde_json::from_value(node).unwrap())
    }

    fn gpu_node(is_ready: bool) -> Change<GpuNode> {
        let conditions = vec![condition(
            &[],
            GpuNode::READY,
            is_ready,
            "Own",
            String::new(),
        )];
        let status = Some(GpuNodeStatus {
            conditions,
            ..GpuNodeStatus::default()
        });
        Change::Apply(GpuNode {
            status,
            ..GpuNode::new("n", GpuNodeSpec {})
        })
    }

    fn reason(known: &mut Known, now: Instant) -> Option<String> {
        let (_, patch) = known.corrections(now).pop()?;
        patch["status"]["conditions"][0]["reason"]
            .as_str()
            .map(String::from)
    }

    #[test]
    fn only_a_ready_report_of_a_node_that_is_not_ready_is_corrected() {
        for (node_ready, says_ready, expected) in [
            ("True", true, None),
            ("Unknown", true, Some("NodeNotReady")),
            ("False", true, Some("NodeNotReady")),
            ("Unknown", false, None),
        ] {
            let mut known = Known::default();
            known.gpu_node_changed(gpu_node(says_ready));
            assert_eq!(reason(&mut known, Instant::now()), None);
            known.node_changed(node(node_ready, "96"));
            assert_eq!(
                reason(&mut known, Instant::now()).as_deref(),
                expected,
                "{node_ready}"
            );
        }
    }

    #[test]
    fn an_agent_is_away_once_the_kubelet_has_had_no_slices_for_a_while() {
        let (mut known, start) = (Known::default(), Instant::now());
        known.gpu_node_changed(gpu_node(true));
        for (second, slices, expected) in [
            (0, "0", None),
            (29, "0", None),
            (30, "1k", None),
            (40, "0", None),
            (70, "0", Some("AgentAway")),
        ] {
            known.node_changed(node("True", slices));
            let found = reason(&mut known, start + Duration::from_secs(second));
            assert_eq!(found.as_deref(), expected, "at {second} s");
        }
    }
}
