use std::time::Duration;

use anyhow::anyhow;
use insta::assert_snapshot;
use k8s_openapi::{api::apps::v1::Deployment, jiff::Timestamp};
use serde_json::json;
use tranche_api::names::LIMITED;
use tranche_node_agent::messages::StartDelay;

use super::{
    check::{Check, Level},
    nodes, pods, release,
    scheduler::{self, OperatorState},
    test_pod,
};
use crate::fixtures::{self, NodeBuilder, PodBuilder, event, node, pod, read};

fn printed(checks: impl IntoIterator<Item = Check>) -> String {
    let text: String = checks.into_iter().map(|check| check.to_string()).collect();
    console::strip_ansi_codes(&text).into()
}

fn at_level(level: Level, checks: Vec<Check>) -> Vec<String> {
    checks
        .into_iter()
        .filter(|check| check.level == level)
        .map(|check| check.message)
        .collect()
}

/// The messages about a node that stands beside a healthy one.
fn of_node(level: Level, checked: NodeBuilder) -> Vec<String> {
    at_level(
        level,
        nodes::check(
            &fixtures::nodes([node("healthy", &[24]), checked]),
            Timestamp::now(),
        ),
    )
}

#[test]
fn a_node_that_stops_pods_fails() {
    let node = || node("n", &[24]);
    assert_eq!(of_node(Level::Fail, node()), [""; 0]);
    let pressure = json!([{"type": "DiskPressure", "status": "True"}]);
    let stuck = json!([{"uid": "p", "revision": 1, "message": "no space"}]);
    let crowded = node()
        .with("gpuNode/status/cards/0/bookedBytes", json!(20u64 << 30))
        .with("gpuNode/status/cards/0/unbookedUseBytes", json!(6u64 << 30));
    for (faulty, found) in [
        (node().not_ready(), "n: the node is NotReady"),
        (
            node().without_slices(),
            "n: the kubelet has lost contact with the node's agent",
        ),
        (
            node().unavailable("StateUnusable", "the disk is full"),
            "n: StateUnusable: the disk is full",
        ),
        (
            node().unavailable("AgentAway", "it has gone"),
            "n: AgentAway: it has gone",
        ),
        (
            node().with("node/status/conditions", pressure),
            "n: the node reports DiskPressure",
        ),
        (
            node().with("gpuNode/status", json!(null)),
            "n: the node's agent has not reported yet",
        ),
        (
            node().with("gpuNode/status/stuckResizes", stuck),
            "n: a pod's new limit cannot be applied: no space",
        ),
        (
            crowded,
            "n: processes that have not booked it are using 2Gi of the booked memory on card n-0",
        ),
    ] {
        assert_eq!(of_node(Level::Fail, faulty), [found]);
    }
}

#[test]
fn a_node_that_is_meant_to_take_no_pods_fails_only_if_it_is_the_last() {
    let node = || node("n", &[24]);
    for unavailable in [
        node().cordoned(),
        node().unavailable("Maintenance", ""),
        node().unavailable("NoDriver", "").not_ready(),
    ] {
        assert_eq!(of_node(Level::Note, unavailable.clone()).len(), 1);
        assert_eq!(of_node(Level::Fail, unavailable.clone()), [""; 0]);
        let alone = at_level(
            Level::Fail,
            nodes::check(&fixtures::nodes([unavailable]), Timestamp::now()),
        );
        assert!(alone.last().unwrap().starts_with("no card is available"));
    }
}

#[test]
fn a_kubelet_has_time_to_report_a_new_agents_slices() {
    let since = "gpuNode/status/conditions/0/lastTransitionTime";
    let new = node("n", &[24])
        .without_slices()
        .with(since, json!(Timestamp::now()));
    assert_eq!(
        at_level(
            Level::Fail,
            nodes::check(&fixtures::nodes([new]), Timestamp::now())
        ),
        [""; 0]
    );
}

#[test]
fn a_pod_with_no_share_on_a_shared_card_is_named() {
    for (on_booked_memory, level) in [(false, Level::Note), (true, Level::Fail)] {
        let holders = json!([{
            "namespace": "a", "name": "b", "uid": "u", "uuid": "n-0", "usedBytes": 1 << 30,
            "onBookedMemory": on_booked_memory,
        }]);
        let found = of_node(
            level,
            node("n", &[24]).with("gpuNode/status/podsWithoutShare", holders),
        );
        assert!(found[0].starts_with("n: pod a/b has no share, but uses 1Gi of card n-0"));
    }
}

#[test]
fn a_scheduler_whose_operator_places_nothing_fails() {
    let level = |ready: bool, metrics| {
        let statuses = json!([{"name": "operator", "ready": ready}]);
        let leader = pod("leader", "1Gi")
            .with("status/containerStatuses", statuses)
            .build();
        scheduler::check(Some("leader"), OperatorState::of(&leader, metrics), "").level
    };
    assert_eq!(
        level(true, Some("# HELP tranche_leader 0\ntranche_leader 1\n")),
        Level::Ok
    );
    assert_eq!(level(true, None), Level::Ok);
    assert_eq!(level(true, Some("tranche_leader 0\n")), Level::Fail);
    assert_eq!(level(false, None), Level::Fail);
}

#[test]
fn pods_that_tranche_itself_holds_up_fail() {
    let failures = |pod: PodBuilder| {
        at_level(
            Level::Fail,
            pods::check(
                &[pod.build()],
                &[event("not-writable", "", "cannot update")],
                "",
                Timestamp::now(),
            ),
        )
    };
    let p = || pod("p", "1Gi");
    let delay = StartDelay::MemoryStillHeld.message("a deleted pod still runs there");
    let waiting = |message: &str| json!({"waiting": {"message": message}});
    for healthy in [
        p().on("n", 0),
        p().over_quota("1Gi", "0"),
        p().with("metadata/creationTimestamp", json!(Timestamp::now())),
        p().with("spec/schedulingGates", json!([{"name": "queue"}])),
        p().on("n", 0).container("app", waiting("no such image")),
        p().on("n", 0)
            .container("app", waiting(&format!("PreStartContainer: {delay}"))),
    ] {
        assert_eq!(failures(healthy), [""; 0]);
    }
    for (stopped, found) in [
        (
            p().over_quota("1Gi", "0")
                .with("metadata/uid", json!("not-writable")),
            "cannot update",
        ),
        (p(), "the scheduler has not looked at the pod yet"),
        (
            p().condition("PodScheduled", "SchedulerError", "still reading"),
            "still reading",
        ),
        (
            p().on("n", 0).annotated("tranche.dev/placement", "{"),
            "cannot be read",
        ),
        (
            p().on("n", 0)
                .container("app", waiting("PreStartContainer: no space")),
            "no space",
        ),
    ] {
        let failures = failures(stopped);
        assert!(
            failures[0].starts_with("team/p: ") && failures[0].contains(found),
            "{failures:?}"
        );
    }
}

#[test]
fn a_scheduler_of_another_release_fails() {
    let fails = |tag: &str| {
        let containers =
            json!([{"name": "scheduler", "image": format!("host:5000/scheduler:{tag}")}]);
        let spec = json!({"selector": {}, "template": {"spec": {"containers": containers}}});
        let operator = read(json!({"metadata": {}, "spec": spec}));
        release::scheduler_version(&operator, &read(json!({"minor": "35+"}))).is_some()
    };
    assert_eq!(
        ["v1.33.9", "v1.34.0", "v1.35.1-eks", "v1.36.0", "latest"].map(fails),
        [true, false, false, true, false]
    );
}

fn operator(ready: i32) -> Deployment {
    read(json!({
        "metadata": {"namespace": "tranche"},
        "spec": {"replicas": 2, "selector": {}, "template": {}},
        "status": {"readyReplicas": ready},
    }))
}

#[test]
fn the_report_on_nodes_groups_those_that_are_alike() {
    let working = |name| {
        node(name, &[24])
            .with("gpuNode/status/driverVersion", json!("580.65"))
            .with("gpuNode/status/injection", json!("cdi"))
            .with(
                "node/status/nodeInfo",
                json!({"containerRuntimeVersion": "containerd://2.1"}),
            )
    };
    let failed = json!([{"uuid": "u", "reason": "Unhealthy", "message": "GPU 1 had XID 79"}]);
    let all = fixtures::nodes([
        working("node1").with(
            "node/metadata/labels",
            json!({
                "nvidia.com/gpu.deploy.device-plugin": "false",
                "nvidia.com/gpu.deploy.operator-validator": "true",
            }),
        ),
        working("node2").cordoned(),
        working("node3").with("gpuNode/status/withheld", failed),
        working("node4").without_slices(),
        node("cpu1", &[]).unavailable("NoDriver", ""),
    ]);
    let output = printed(nodes::check(&all, Timestamp::now()));
    assert_snapshot!(output, @r"
    ok    driver     node1, node2, node3: version 580.65, with 24Gi of GPU memory to share
    ok    runtime    node1, node2, node3: containerd://2.1, with the injection mode cdi
    note  driver     cpu1: no NVIDIA driver was found, which is normal on a node without a GPU
    note  node       node1: NVIDIA's device plugin is turned off by a label, so the GPU Operator's validator fails here, and each driver upgrade takes 10 minutes longer
                     If all GPU nodes are shared, set devicePlugin.enabled=false in the GPU Operator's chart, and then remove the label nvidia.com/gpu.deploy.device-plugin.
    note  node       node2: the node is cordoned, so it takes no new pods
    FAIL  card       node3: GPU 1 had XID 79
                     Reboot the node. Or annotate it with tranche.dev/maintenance=true, reset the card, and remove the annotation.
    FAIL  node       node4: the kubelet has lost contact with the node's agent
                     Read the log of the tranche-node pod on that node.
    ");
}

#[test]
fn the_report_on_a_broken_release_names_each_fix() {
    let waiting = json!({"waiting": {"reason": "ImagePullBackOff"}});
    let replica = pod("tranche-operator-1", "1Gi")
        .with(
            "metadata/labels",
            json!({"app.kubernetes.io/component": "operator"}),
        )
        .container("scheduler", waiting)
        .with(
            "status/containerStatuses/0/image",
            json!("kube-scheduler:v1.34.0"),
        )
        .build();
    let mut checks = release::operator(&operator(1), &[replica]);
    for error in [
        "failed calling webhook: connection refused",
        "failed calling webhook: x509: certificate signed by unknown authority",
    ] {
        checks.push(release::webhook(Err(anyhow!(error)), &operator(1)));
    }
    checks.push(scheduler::check(None, OperatorState::Unknown, "tranche"));
    let leader = Some("tranche-operator-2");
    checks.push(scheduler::check(leader, OperatorState::Standby, "tranche"));
    let output = printed(checks);
    assert_snapshot!(output, @r"
    note  operator   1 of 2 replicas are ready in namespace tranche
                     Pod tranche-operator-1 cannot pull kube-scheduler:v1.34.0. Check the chart values scheduler.image and imagePullSecrets.
    FAIL  webhook    failed calling webhook: connection refused
                     Check that firewalls and NetworkPolicies let the control plane reach the operator's pods on the port in the chart value webhook.port. If the control plane cannot reach pods at all, as on EKS with Calico or Cilium, set webhook.hostNetwork=true.
    FAIL  webhook    failed calling webhook: x509: certificate signed by unknown authority
                     The API server does not trust the webhook's certificate. If you use Argo CD or Flux, have it ignore caBundle. If you use cert-manager, check its cainjector.
    FAIL  scheduler  no replica is the leader, so pods with a share stay Pending
                     Read its log: kubectl logs -n tranche deployment/tranche-operator -c scheduler
    FAIL  scheduler  tranche-operator-2 is the leader, but its operator has not started to place pods, so pods with a share stay Pending
                     Read its log: kubectl logs -n tranche tranche-operator-2 -c operator
    ");
}

#[test]
fn the_test_pod_passes_only_if_its_limit_held() {
    let judge = |pod: PodBuilder, log: &str, seconds| {
        test_pod::judge(&pod.build(), log, Duration::from_secs(seconds))
    };
    let running = || {
        let limited = json!([{"type": LIMITED, "status": "True"}]);
        pod("p", "1Gi")
            .on("node1", 0)
            .with("status/conditions", limited)
    };
    let pending = || pod("p", "1Gi").over_quota("1Gi", "0");
    assert_eq!(judge(running(), "", 1), None);
    assert_eq!(judge(pending(), "", 1), None);
    let results = [
        judge(running(), "tranche: refused\n1073741824 536870912\n", 1),
        judge(running(), "25769803776 1342177280\n", 1),
        judge(running(), "libcuda.so.1 was not found\n", 1),
        judge(running(), "", 90),
        judge(pending(), "", 10),
    ];
    let output = printed(results.map(Option::unwrap));
    assert_snapshot!(output, @r#"
    ok    pod        on node1, a test pod with a limit of 1Gi saw a card of 1Gi, and could allocate 512Mi on top of its CUDA context
    FAIL  pod        the limit does not work: on node1, a test pod with a limit of 1Gi saw a card of 24Gi, and could allocate 1280Mi on top of its CUDA context
    FAIL  pod        the test pod failed on node1: CUDA did not work under the guard: libcuda.so.1 was not found
                     Check the chart values node.injection and node.driverRoot.
    FAIL  pod        the test pod did not finish on node1: it printed nothing, or the agent did not confirm its limit
    FAIL  pod        a test pod of 1Gi could not be scheduled: the pod needs 1Gi of GPU memory, but quota "q" has none left (limit: 9Gi, booked: 9Gi)
                     Make room for it, or add --no-pod to skip this check.
    "#);
}
