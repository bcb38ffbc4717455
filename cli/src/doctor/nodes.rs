//! Checks each node's state, driver, runtime and cards. Nodes with the same result share one line.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::ResourceExt;
use tranche_api::{
    GpuNodeStatus, PodWithoutShare, WithheldCard,
    names::{CLOUD_GPU_LABELS, NODE_MAINTENANCE},
    reasons::{ReadyReason, WithheldReason},
};
use tranche_core::Bytes;

use super::check::{Check, Level};
use crate::{
    model::{
        advice,
        nodes::{NodeInfo, Nodes, shortfall},
    },
    terminal::{format_bytes, format_names},
};

/// The labels by which GPU Feature Discovery and Karpenter mark a node with GPUs, beside the clouds'.
const OTHER_GPU_LABELS: [&str; 2] = [
    "nvidia.com/gpu.present",
    "karpenter.k8s.aws/instance-gpu-count",
];
/// How long a kubelet may take to report the slices of an agent that has become ready.
const SLICE_REPORT_TIMEOUT_SECONDS: i64 = 30;

const DESCRIBE_NODE: &str = "Run `kubectl describe node` for details.";
const READ_AGENT_LOG: &str = "Read the log of the tranche-node pod on that node.";

pub fn check(nodes: &Nodes, now: Timestamp) -> Vec<Check> {
    let mut names_by_check = BTreeMap::<Check, Vec<String>>::new();
    let mut add = |name: &str, check| names_by_check.entry(check).or_default().push(name.into());

    let cluster_has_gpus = nodes.with_agent.iter().any(|node| node.gpu_node.is_ready());
    for node in &nodes.with_agent {
        let should_have_gpu = !cluster_has_gpus || node.node.as_ref().is_some_and(has_gpu_label);
        if node.has_no_driver() && !should_have_gpu {
            let message = "no NVIDIA driver was found, which is normal on a node without a GPU";
            add(&node.name, Check::note("driver", message));
            continue;
        }
        for check in check_node(node, now) {
            add(&node.name, check);
        }
    }
    for node in nodes
        .without_agent
        .iter()
        .filter(|node| has_gpu_label(node))
    {
        let check = Check::note("agents", "the node has GPUs, but no agent runs on it")
            .fix("To share them, change the chart values node.nodeSelector or node.tolerations.");
        add(&node.name_any(), check);
    }
    for node in &nodes.unreadable {
        let check = Check::fail(
            "node",
            format!("its GpuNode cannot be read: {}", node.error),
        )
        .fix("Delete the GpuNode. The node's agent will create it again.");
        add(&node.name, check);
    }

    let mut checks = Vec::new();
    for (mut check, names) in names_by_check {
        check.message = format!("{}: {}", format_names(&names), check.message);
        checks.push(check);
    }
    let will_take_pods = |node: &NodeInfo| {
        node.is_schedulable() || (awaits_slices(node, now) && !node.is_cordoned())
    };
    if !nodes.with_agent.iter().any(will_take_pods) {
        let message = "no card is available, so no pod with a share can start";
        checks.push(Check::fail("card", message));
    }
    checks
}

fn has_gpu_label(node: &Node) -> bool {
    let keys = CLOUD_GPU_LABELS.iter().chain(&OTHER_GPU_LABELS);
    let mut values = keys.filter_map(|key| node.labels().get(*key));
    values.any(|value| value != "false")
}

/// Whether the agent has only just become ready, and the kubelet has yet to report its slices.
fn awaits_slices(node: &NodeInfo, now: Timestamp) -> bool {
    let is_newly_ready = node.gpu_node.readiness().is_some_and(|ready| {
        now.as_second() - ready.last_transition_time.0.as_second() < SLICE_REPORT_TIMEOUT_SECONDS
    });
    is_newly_ready && node.kubelet_lacks_slices() && node.why_not_ready().is_none()
}

fn check_node(node: &NodeInfo, now: Timestamp) -> Vec<Check> {
    if let Some(why) = node.why_not_ready() {
        return vec![Check::fail("node", why).fix(DESCRIBE_NODE)];
    }
    if awaits_slices(node, now) {
        let message = "the agent has just started, and the kubelet has not reported its slices yet";
        return vec![Check::note("node", message)];
    }
    let (Some(status), Some(ready)) = (node.status(), node.gpu_node.readiness()) else {
        let check = Check::fail("node", "the node's agent has not reported yet");
        return vec![check.fix(READ_AGENT_LOG)];
    };
    let reason = node.gpu_node.ready_reason();
    let not_ready = not_ready_check(reason, format!("{}: {}", ready.reason, ready.message));
    if let Some(why) = node.why_stale() {
        if node.kubelet_lacks_slices() {
            return vec![Check::fail("node", why).fix(READ_AGENT_LOG)];
        }
        return vec![not_ready];
    }

    let mut checks = driver_and_runtime(node, status);
    match reason {
        Some(ReadyReason::Ready) => {
            if let Some(pressure) = node.why_unavailable() {
                checks.push(Check::fail("node", pressure).fix(DESCRIBE_NODE));
            }
        }
        // Each failed card has a check of its own.
        Some(ReadyReason::CardsFailed) => {}
        _ => checks.push(not_ready),
    }
    if node.is_cordoned() {
        checks.push(Check::note(
            "node",
            "the node is cordoned, so it takes no new pods",
        ));
    }
    checks.extend(node.node.as_ref().and_then(failing_validator));
    for resize in &status.stuck_resizes {
        let message = format!("a pod's new limit cannot be applied: {}", resize.message);
        checks.push(Check::fail("node", message));
    }
    let withheld = status.withheld.iter();
    checks.extend(withheld.filter_map(|card| withheld_card(card, reason)));
    checks.extend(status.pods_without_share.iter().map(pod_without_share));
    checks.extend(unexplained_shortfalls(status));
    checks.dedup();
    checks
}

/// The GPU Operator sets both labels. With its plugin off for the whole cluster, it leaves the
/// plugin's label true.
fn failing_validator(node: &Node) -> Option<Check> {
    let label = |key| node.labels().get(key).map(String::as_str);
    let is_plugin_off = label("nvidia.com/gpu.deploy.device-plugin") == Some("false");
    let is_validated = label("nvidia.com/gpu.deploy.operator-validator") == Some("true");
    (is_plugin_off && is_validated).then(|| {
        let message = "NVIDIA's device plugin is turned off by a label, so the GPU Operator's \
                       validator fails here, and each driver upgrade takes 10 minutes longer";
        Check::note("node", message).fix(
            "If all GPU nodes are shared, set devicePlugin.enabled=false in the GPU Operator's \
             chart, and then remove the label nvidia.com/gpu.deploy.device-plugin.",
        )
    })
}

/// `reason` is None if it is one that this release does not know.
fn not_ready_check(reason: Option<ReadyReason>, message: String) -> Check {
    use ReadyReason::*;
    match reason {
        Some(NoDriver | UnsupportedDriver | SelfTestFailed) => Check::fail("driver", message),
        Some(NoInjection) => Check::fail("runtime", message),
        // An administrator has asked for these, or they pass by themselves.
        Some(
            NoCardsChosen | Maintenance | DriverChange | Restarting | AgentStopped | SelfTesting,
        ) => Check::note("node", message),
        _ => Check::fail("node", message),
    }
}

fn driver_and_runtime(node: &NodeInfo, status: &GpuNodeStatus) -> Vec<Check> {
    let (Some(version), Some(injection)) = (&status.driver_version, &status.injection) else {
        return Vec::new();
    };
    let capacity: Bytes = status.cards.iter().map(|card| card.capacity()).sum();
    let capacity = format_bytes(capacity.0);
    let node_status = node.node.as_ref().and_then(|node| node.status.as_ref());
    let system = node_status.and_then(|status| status.node_info.as_ref());
    let runtime = system.map_or("an unknown runtime", |system| {
        &system.container_runtime_version
    });
    vec![
        Check::ok(
            "driver",
            format!("version {version}, with {capacity} of GPU memory to share"),
        ),
        Check::ok(
            "runtime",
            format!("{runtime}, with the injection mode {injection}"),
        ),
    ]
}

fn withheld_card(card: &WithheldCard, node_reason: Option<ReadyReason>) -> Option<Check> {
    if card.has_failed() {
        return Some(Check::fail("card", &card.message).fix(format!(
            "Reboot the node. Or annotate it with {NODE_MAINTENANCE}=true, reset the card, and \
             remove the annotation."
        )));
    }
    match card.known_reason() {
        Some(WithheldReason::NotChosen) => None,
        // The node's own check says the same.
        Some(WithheldReason::Contested) if node_reason == Some(ReadyReason::CardsContested) => None,
        _ => Some(Check::note(
            "card",
            format!("a card is not shared: {}", card.message),
        )),
    }
}

fn pod_without_share(pod: &PodWithoutShare) -> Check {
    let mut message = format!(
        "pod {}/{} has no share, but uses {} of card {}",
        pod.namespace,
        pod.name,
        format_bytes(pod.used_bytes),
        pod.uuid,
    );
    let mut level = Level::Note;
    if pod.on_booked_memory {
        level = Level::Fail;
        message += ". Other pods have booked some of that memory";
    }
    if let Some(why) = &pod.exemption {
        message += &format!(". The pod is not evicted: {why}");
    }
    Check::new(level, "card", message).fix(advice::GIVE_IT_A_SHARE)
}

/// The cards whose booked memory is in use by something other than a pod without a share.
fn unexplained_shortfalls(status: &GpuNodeStatus) -> Vec<Check> {
    let mut checks = Vec::new();
    for card in &status.cards {
        let mut pods = status.pods_without_share.iter();
        let is_explained = pods.any(|pod| pod.uuid == card.uuid && pod.on_booked_memory);
        if !is_explained && let Some(missing) = shortfall(card) {
            let message = format!(
                "processes that have not booked it are using {} of the booked memory on card {}",
                format_bytes(missing.0),
                card.uuid
            );
            checks.push(Check::fail("card", message).fix(
                "Pods on the card can run out of memory below their limits. Run nvidia-smi on the \
                 node to find the processes.",
            ));
        }
    }
    checks
}
