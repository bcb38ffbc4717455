use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{
    Check, Level, nodes, release,
    scheduler::{self, OperatorState},
};
use crate::fixtures::{SampleHost, SamplePod, event, fleet, host, pod, read};

fn at_level(level: Level, checks: Vec<Check>) -> Vec<String> {
    checks
        .into_iter()
        .filter(|check| check.level == level)
        .map(|check| check.found)
        .collect()
}

/// What is found of a node beside a sound one.
fn of_node(level: Level, node: SampleHost) -> Vec<String> {
    at_level(
        level,
        nodes::check(&fleet([host("sound", &[24]), node]), Timestamp::now()),
    )
}

#[test]
fn a_node_that_stops_pods_fails() {
    let node = || host("n", &[24]);
    assert_eq!(of_node(Level::Fail, node()), [""; 0]);
    let pressure = json!([{"type": "DiskPressure", "status": "True"}]);
    let stuck = json!([{"uid": "p", "revision": 1, "message": "no space"}]);
    let crowded = node()
        .with("report/status/cards/0/bookedBytes", json!(20u64 << 30))
        .with("report/status/cards/0/unbookedUseBytes", json!(6u64 << 30));
    for (faulty, found) in [
        (node().down(), "n: the node is NotReady"),
        (
            node().without_slices(),
            "n: its kubelet has no word from the agent",
        ),
        (
            node().closed("StateUnusable", "the disk is full"),
            "n: StateUnusable: the disk is full",
        ),
        (
            node().closed("AgentAway", "it has gone"),
            "n: AgentAway: it has gone",
        ),
        (
            node().with("node/status/conditions", pressure),
            "n: the node has DiskPressure",
        ),
        (
            node().with("report/status", json!(null)),
            "n: its agent has not reported",
        ),
        (
            node().with("report/status/stuckResizes", stuck),
            "n: a resize cannot be applied: no space",
        ),
        (
            crowded,
            "n: 2Gi of what is booked on n-0 is held by something that has not booked it",
        ),
    ] {
        assert_eq!(of_node(Level::Fail, faulty), [found]);
    }
}

#[test]
fn a_node_that_is_meant_to_be_closed_fails_only_if_it_is_the_last() {
    let node = || host("n", &[24]);
    for closed in [
        node().cordoned(),
        node().closed("Maintenance", ""),
        node().closed("NoDriver", "").down(),
    ] {
        assert_eq!(of_node(Level::Note, closed.clone()).len(), 1);
        assert_eq!(of_node(Level::Fail, closed.clone()), [""; 0]);
        let alone = at_level(
            Level::Fail,
            nodes::check(&fleet([closed]), Timestamp::now()),
        );
        assert!(alone.last().unwrap().starts_with("none is on offer"));
    }
}

#[test]
fn a_kubelet_has_time_to_report_a_new_agents_slices() {
    let since = "report/status/conditions/0/lastTransitionTime";
    let new = host("n", &[24])
        .without_slices()
        .with(since, json!(Timestamp::now()));
    assert_eq!(
        at_level(Level::Fail, nodes::check(&fleet([new]), Timestamp::now())),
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
            host("n", &[24]).with("report/status/podsWithoutShare", holders),
        );
        assert!(found[0].starts_with("n: the pod a/b has no share, and holds 1Gi of n-0"));
    }
}

#[test]
fn a_scheduler_whose_operator_places_nothing_fails() {
    let level = |ready: bool, metrics| {
        let statuses = json!([{"name": "operator", "ready": ready}]);
        let leader = pod("leader", "1Gi")
            .with("status/containerStatuses", statuses)
            .build();
        scheduler::scheduler(Some("leader"), OperatorState::of(&leader, metrics), "").level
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
    let failures = |pod: SamplePod| {
        at_level(
            Level::Fail,
            scheduler::pods(
                &[pod.build()],
                &[event("frozen", "", "cannot update")],
                "",
                Timestamp::now(),
            ),
        )
    };
    let p = || pod("p", "1Gi");
    let waiting = |message| json!({"waiting": {"message": message}});
    for sound in [
        p().on("n", 0),
        p().refused("1Gi of GPU memory and quota q has 0 left"),
        p().with("metadata/creationTimestamp", json!(Timestamp::now())),
        p().with("spec/schedulingGates", json!([{"name": "queue"}])),
        p().on("n", 0).container("app", waiting("no such image")),
        p().on("n", 0).container(
            "app",
            waiting("PreStartContainer: a deleted pod still runs there"),
        ),
    ] {
        assert_eq!(failures(sound), [""; 0]);
    }
    for (stopped, found) in [
        (
            p().refused("1Gi").with("metadata/uid", json!("frozen")),
            "cannot update",
        ),
        (p(), "the scheduler has not looked at it yet"),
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
        release::scheduler_release(&operator, &read(json!({"minor": "35+"}))).is_some()
    };
    assert_eq!(
        ["v1.33.9", "v1.34.0", "v1.35.1-eks", "v1.36.0", "latest"].map(fails),
        [true, false, false, true, false]
    );
}
