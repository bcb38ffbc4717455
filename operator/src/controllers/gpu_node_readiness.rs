//! Marks a `GpuNode` as not ready when its agent is not there to do so.
//!
//! Only the agent ever marks it as ready again.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tranche_api::{
    GpuNode, NodeReadiness, condition, containers, names::SLICES, reasons::ReadyReason,
};
use tranche_runtime::{Change, ObjectRef, watch_objects};

use super::trigger::Trigger;
use crate::leader::{Context, MAX_PARALLEL_WRITES};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// How long a node may have no slices while its `GpuNode` says that it is ready. A kubelet takes up to
/// 10 s to report an agent that has registered.
const AGENT_TIMEOUT: Duration = Duration::from_secs(30);

/// The scheduler keeps neither conditions nor versions, so this controller has watches of its own.
pub async fn run(ctx: &Context) {
    let reports = Mutex::new(Reports::default());
    let changes = watch::Sender::new(());
    let gpu_nodes = Api::<GpuNode>::all(ctx.client.clone());
    let watch_nodes = watch_objects(
        Api::all(ctx.client.clone()),
        watcher::Config::default(),
        |change| {
            reports.lock().node_changed(change);
            changes.send_replace(());
        },
    );
    let watch_gpu_nodes = watch_objects(gpu_nodes.clone(), watcher::Config::default(), |change| {
        reports.lock().gpu_node_changed(change);
        changes.send_replace(());
    });
    let correct = async {
        let mut trigger = Trigger::new(&changes, MIN_INTERVAL);
        loop {
            let corrections = reports.lock().corrections(Instant::now());
            if corrections.is_empty() && !reports.lock().is_waiting_for_slices() {
                trigger.next_change().await;
                continue;
            }
            stream::iter(corrections)
                .for_each_concurrent(MAX_PARALLEL_WRITES, |(node, patch)| {
                    write(&gpu_nodes, node, patch)
                })
                .await;
            trigger.next_interval().await;
        }
    };
    tokio::select! {
        () = correct => {}
        never = watch_nodes => match never {},
        never = watch_gpu_nodes => match never {},
    }
}

async fn write(gpu_nodes: &Api<GpuNode>, node: String, patch: Value) {
    match gpu_nodes
        .patch_status(&node, &PatchParams::default(), &Patch::Merge(patch))
        .await
    {
        Ok(_) => tracing::info!(node, "marked a GpuNode as not ready"),
        // It has gone or changed, and the watch will say how.
        Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {}
        Err(error) => tracing::warn!(node, %error, "cannot mark a GpuNode as not ready"),
    }
}

/// What a `Node` says.
struct KubeletReport {
    uid: String,
    readiness: NodeReadiness,
    has_slices: bool,
}

/// A `GpuNode` that says that it is ready.
struct AgentReport {
    uid: String,
    version: Option<String>,
    conditions: Vec<Condition>,
    no_slices_since: Option<Instant>,
}

/// Both maps are keyed by the node's name.
#[derive(Default)]
struct Reports {
    kubelets: HashMap<String, KubeletReport>,
    agents: HashMap<String, AgentReport>,
}

impl Reports {
    fn node_changed(&mut self, change: Change<Node>) {
        match change {
            Change::Apply(node) => {
                let ObjectRef { name, uid, .. } = ObjectRef::of(&node);
                let slices = node
                    .status
                    .as_ref()
                    .and_then(|status| status.allocatable.as_ref()?.get(SLICES));
                let report = KubeletReport {
                    uid,
                    readiness: NodeReadiness::of(&node),
                    has_slices: slices.is_some_and(|slices| containers::whole_number(slices) > 0),
                };
                self.kubelets.insert(name, report);
            }
            Change::Delete(ObjectRef { name, uid, .. }) => {
                if self
                    .kubelets
                    .get(&name)
                    .is_some_and(|report| report.uid == uid)
                {
                    self.kubelets.remove(&name);
                }
            }
            Change::InitDone { .. } => {}
        }
    }

    fn gpu_node_changed(&mut self, change: Change<GpuNode>) {
        match change {
            Change::Apply(gpu_node) => {
                let ObjectRef { name, uid, .. } = ObjectRef::of(&gpu_node);
                self.agents.remove(&name);
                if gpu_node.is_ready() {
                    let report = AgentReport {
                        uid,
                        version: gpu_node.resource_version(),
                        conditions: gpu_node.status.unwrap_or_default().conditions,
                        // The agent that wrote this was there a moment ago.
                        no_slices_since: None,
                    };
                    self.agents.insert(name, report);
                }
            }
            Change::Delete(ObjectRef { name, uid, .. }) => {
                if self
                    .agents
                    .get(&name)
                    .is_some_and(|report| report.uid == uid)
                {
                    self.agents.remove(&name);
                }
            }
            Change::InitDone { .. } => {}
        }
    }

    fn is_waiting_for_slices(&self) -> bool {
        self.agents
            .values()
            .any(|agent| agent.no_slices_since.is_some())
    }

    /// A patch for each `GpuNode` that wrongly says that it is ready, with its name.
    fn corrections(&mut self, now: Instant) -> Vec<(String, Value)> {
        let mut corrections = Vec::new();
        for (name, agent) in &mut self.agents {
            if let Some(kubelet) = self.kubelets.get(name)
                && let Some(patch) = agent.correction(kubelet, now)
            {
                corrections.push((name.clone(), patch));
            }
        }
        corrections
    }
}

impl AgentReport {
    /// The patch fails if the agent has written since this report.
    fn correction(&mut self, kubelet: &KubeletReport, now: Instant) -> Option<Value> {
        if kubelet.has_slices {
            self.no_slices_since = None;
        } else {
            self.no_slices_since.get_or_insert(now);
        }
        let (reason, message) = match &kubelet.readiness.complaint {
            Some(message) => (ReadyReason::NodeNotReady, message.clone()),
            None if now - self.no_slices_since? >= AGENT_TIMEOUT => (
                ReadyReason::AgentAway,
                "the kubelet has lost contact with Tranche's agent; check this node's pod of the DaemonSet tranche-node".into(),
            ),
            None => return None,
        };
        let mut conditions = self.conditions.clone();
        let ready = conditions
            .iter_mut()
            .find(|condition| condition.type_ == GpuNode::READY)?;
        *ready = condition(&[], GpuNode::READY, false, reason.as_str(), message);
        Some(json!({
            "metadata": {"resourceVersion": self.version},
            "status": {"conditions": conditions},
        }))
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

    fn reason(reports: &mut Reports, now: Instant) -> Option<String> {
        let (_, patch) = reports.corrections(now).pop()?;
        patch["status"]["conditions"][0]["reason"]
            .as_str()
            .map(String::from)
    }

    #[test]
    fn only_a_ready_report_of_a_node_that_is_not_ready_is_corrected() {
        for (node_ready, says_ready, expected) in [
            ("True", true, None),
            ("Unreports", true, Some("NodeNotReady")),
            ("False", true, Some("NodeNotReady")),
            ("Unreports", false, None),
        ] {
            let mut reports = Reports::default();
            reports.gpu_node_changed(gpu_node(says_ready));
            assert_eq!(reason(&mut reports, Instant::now()), None);
            reports.node_changed(node(node_ready, "96"));
            assert_eq!(
                reason(&mut reports, Instant::now()).as_deref(),
                expected,
                "{node_ready}"
            );
        }
    }

    #[test]
    fn an_agent_is_away_once_the_kubelet_has_had_no_slices_for_a_while() {
        let mut reports = Reports::default();
        let start = Instant::now();
        reports.gpu_node_changed(gpu_node(true));
        for (second, slices, expected) in [
            (0, "0", None),
            (29, "0", None),
            (30, "1k", None),
            (40, "0", None),
            (70, "0", Some("AgentAway")),
        ] {
            reports.node_changed(node("True", slices));
            let found = reason(&mut reports, start + Duration::from_secs(second));
            assert_eq!(found.as_deref(), expected, "at {second} s");
        }
    }
}
