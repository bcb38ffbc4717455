//! Each node's state, driver, runtime and cards. Nodes that are alike are named together.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::ResourceExt;
use tranche_api::{GpuNodeStatus, WithheldCard, names::NODE_MAINTENANCE};
use tranche_core::Bytes;

use super::{Check, Level};
use crate::{
    advice,
    nodes::{NodeInfo, Nodes, shortfall},
    terminal::{short, some_of},
};

/// The labels by which GPU Feature Discovery, GKE, EKS, Karpenter and AKS mark a node with GPUs.
const GPU_LABELS: [&str; 5] = [
    "nvidia.com/gpu.present",
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "karpenter.k8s.aws/instance-gpu-count",
    "kubernetes.azure.com/accelerator",
];
/// The reasons for which an administrator has closed a node, or will see it open by itself.
const INTENDED: [&str; 6] = [
    "NoCardsChosen",
    "Maintenance",
    "DriverChange",
    "Restarting",
    "AgentStopped",
    "SelfTesting",
];
/// How long a kubelet is given to report the slices of an agent that has become ready.
const REPORTING_SECONDS: i64 = 30;

pub fn check(fleet: &Nodes, now: Timestamp) -> Vec<Check> {
    let mut groups = BTreeMap::<Check, Vec<String>>::new();
    let has_gpus = fleet.hosts.iter().any(|host| host.report.is_ready());
    for host in &fleet.hosts {
        let is_marked = host.node.as_ref().is_some_and(is_marked);
        let checks = if host.has_no_driver() && has_gpus && !is_marked {
            vec![Check::note(
                "driver",
                "none was found, as on a node with no GPU",
                "",
            )]
        } else {
            check_host(host, now)
        };
        for check in checks {
            groups.entry(check).or_default().push(host.name.clone());
        }
    }
    for node in fleet.bare_nodes.iter().filter(|node| is_marked(node)) {
        let fix = "To share them, change node.nodeSelector or node.tolerations.";
        let check = Check::note("agents", "has GPUs and no agent", fix);
        groups.entry(check).or_default().push(node.name_any());
    }
    for (name, error) in &fleet.unreadable {
        let fix = "Delete the GpuNode, and its agent writes it again.";
        let check = Check::fail("node", format!("its GpuNode cannot be read: {error}"), fix);
        groups.entry(check).or_default().push(name.clone());
    }
    let named = groups.into_iter().map(|(check, names)| Check {
        found: format!("{}: {}", some_of(&names), check.found),
        ..check
    });
    let is_offered =
        |host: &NodeInfo| host.is_open() || (is_settling(host, now) && !host.is_cordoned());
    let none_offered = (!fleet.hosts.iter().any(is_offered)).then(|| {
        Check::fail(
            "card",
            "none is on offer, so no pod with a share can start",
            "",
        )
    });
    named.chain(none_offered).collect()
}

fn is_marked(node: &Node) -> bool {
    GPU_LABELS.iter().any(|key| {
        node.labels()
            .get(*key)
            .is_some_and(|value| value != "false")
    })
}

/// Whether its agent has only just become ready, and the kubelet has yet to say so.
fn is_settling(host: &NodeInfo, now: Timestamp) -> bool {
    let since = host
        .report
        .readiness()
        .map(|ready| ready.last_transition_time.0.as_second());
    host.lacks_slices()
        && host.outage().is_none()
        && since.is_some_and(|since| now.as_second() - since < REPORTING_SECONDS)
}

fn check_host(host: &NodeInfo, now: Timestamp) -> Vec<Check> {
    let describe = "See: kubectl describe node";
    if let Some(outage) = host.outage() {
        return vec![Check::fail("node", outage, describe)];
    }
    if is_settling(host, now) {
        return vec![Check::note(
            "node",
            "its kubelet has yet to report the agent's slices",
            "",
        )];
    }
    let (Some(status), Some(ready)) = (&host.report.status, host.report.readiness()) else {
        return vec![Check::fail(
            "node",
            "its agent has not reported",
            "See that agent's log.",
        )];
    };
    let found = format!("{}: {}", ready.reason, ready.message);
    let level = if INTENDED.contains(&&*ready.reason) {
        Level::Note
    } else {
        Level::Fail
    };
    if let Some(silence) = host.silence() {
        return vec![if host.lacks_slices() {
            Check::fail("node", silence, "See that agent's log.")
        } else {
            Check::new(level, "node", found, "")
        }];
    }
    let mut checks = setup(host, status);
    checks.extend(match &*ready.reason {
        "Ready" => host
            .closure()
            .map(|pressure| Check::fail("node", pressure, describe)),
        "CardsFailed" => None,
        "NoDriver" | "UnsupportedDriver" | "SelfTestFailed" => {
            Some(Check::fail("driver", found, ""))
        }
        "NoInjection" => Some(Check::fail("runtime", found, "")),
        _ => Some(Check::new(level, "node", found, "")),
    });
    if host.is_cordoned() {
        checks.push(Check::note("node", "cordoned, so it takes no pods", ""));
    }
    for stuck in &status.stuck_resizes {
        checks.push(Check::fail(
            "node",
            format!("a resize cannot be applied: {}", stuck.message),
            "",
        ));
    }
    checks.extend(cards(status, &ready.reason));
    checks.dedup();
    checks
}

fn setup(host: &NodeInfo, status: &GpuNodeStatus) -> Vec<Check> {
    let (Some(driver), Some(injection)) = (&status.driver_version, &status.injection) else {
        return Vec::new();
    };
    let capacity: Bytes = status.cards.iter().map(|card| card.capacity()).sum();
    let info = host
        .node
        .as_ref()
        .and_then(|node| node.status.as_ref()?.node_info.as_ref());
    let runtime = info.map_or("", |info| &info.container_runtime_version);
    vec![
        Check::ok(
            "driver",
            format!("{driver}, with {} to share", short(capacity.0)),
        ),
        Check::ok("runtime", format!("{runtime}, given cards by {injection}")),
    ]
}

/// `reason` is that of the node's readiness.
fn cards(status: &GpuNodeStatus, reason: &str) -> Vec<Check> {
    let mut checks = Vec::new();
    for card in &status.withheld {
        match &*card.reason {
            _ if card.has_failed() => checks.push(Check::fail(
                "card",
                &card.message,
                format!(
                    "Reboot the node; or annotate it with {NODE_MAINTENANCE}=true, reset the card, and remove that."
                ),
            )),
            "NotChosen" => {}
            WithheldCard::CONTESTED if reason == "CardsContested" => {}
            _ => checks.push(Check::note("card", format!("{}, so it is not shared", card.message), "")),
        }
    }
    for holder in &status.pods_without_share {
        let (level, whose) = if holder.on_booked_memory {
            (Level::Fail, ", some of which other pods have booked")
        } else {
            (Level::Note, "")
        };
        let spared = holder
            .exemption
            .as_ref()
            .map(|why| format!("; it is not evicted, because {why}"));
        let found = format!(
            "the pod {}/{} has no share, and holds {} of {}{whose}{}",
            holder.namespace,
            holder.name,
            short(holder.used_bytes),
            holder.uuid,
            spared.unwrap_or_default()
        );
        checks.push(Check::new(level, "card", found, advice::WITHOUT_SHARE));
    }
    for card in &status.cards {
        let mut holders = status.pods_without_share.iter();
        let is_explained = holders.any(|pod| pod.uuid == card.uuid && pod.on_booked_memory);
        if let Some(missing) = shortfall(card).filter(|_| !is_explained) {
            checks.push(Check::fail(
                "card",
                format!(
                    "{} of what is booked on {} is held by something that has not booked it",
                    short(missing.0),
                    card.uuid
                ),
                "Its pods can run out within their shares. nvidia-smi on the node shows the processes.",
            ));
        }
    }
    checks
}
