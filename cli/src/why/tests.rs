use insta::assert_snapshot;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};
use tranche_api::{
    RefusedRequest,
    names::{APART, GPUS, PARKED, RESIZED},
    reasons::EventReason,
};
use tranche_core::{Bytes, unschedulable::Unschedulable};
use tranche_node_agent::messages::RefusalEvent;

use super::{finding::render, pod::explain_name, subject::WorkloadKind, workload::Workload};
use crate::{
    fixtures::{
        NodeBuilder, PodBuilder, amount, demand, event, node, owner, pod, quota, read, snapshot,
        team_quota,
    },
    model::snapshot::{Scope, Snapshot},
};

fn why(pod: &Pod, events: &[Event], snapshot: &Snapshot) -> String {
    render(&explain_name(&pod.name_any(), Some(pod), events, snapshot))
}

#[track_caller]
fn check(output: &str, present: &[&str], absent: &[&str]) {
    for text in present {
        assert!(output.contains(text), "{text:?} is not in:\n{output}");
    }
    for text in absent {
        assert!(!output.contains(text), "{text:?} is in:\n{output}");
    }
}

/// What a user who may read only the namespace `team` sees.
fn as_team_member(mut snapshot: Snapshot) -> Snapshot {
    snapshot
        .pods
        .retain(|pod| pod.metadata.namespace.as_deref() == Some("team"));
    Snapshot {
        nodes: None,
        scope: Scope::OneNamespace,
        pdbs: Vec::new(),
        ..snapshot
    }
}

/// A pod that was refused because the emptiest card had only so much free.
fn short_of(size: &str, free: &str) -> PodBuilder {
    pod("p", size).refused(Unschedulable::InsufficientGpuMemory {
        demand: demand(size),
        most_free: amount(free),
        capacity: Bytes::gib(80),
        node: "n".into(),
    })
}

fn larger_than(size: &str, largest: &str) -> PodBuilder {
    pod("p", size).refused(Unschedulable::CardsTooSmall {
        demand: demand(size),
        largest: amount(largest),
    })
}

fn in_quota(size: &str) -> PodBuilder {
    pod("p", size).over_quota(size, "1Gi")
}

#[test]
fn a_pod_that_can_never_fit_is_not_told_to_wait() {
    let all = snapshot([node("n", &[80]), node("m", &[24])], []);
    let never = [
        "no card is that large",
        "Waiting will not help",
        "80Gi, or less",
    ];
    check(
        &why(&short_of("100Gi", "24Gi").build(), &[], &all),
        &never,
        &["automatically"],
    );
    let refused = larger_than("100Gi", "80Gi");
    check(
        &why(&refused.build(), &[], &Snapshot::default()),
        &never,
        &["automatically"],
    );
    let confined =
        short_of("30Gi", "24Gi").with("spec/nodeSelector", json!({"kubernetes.io/hostname": "m"}));
    check(
        &why(&confined.build(), &[], &all),
        &["the largest has 24Gi"],
        &["automatically"],
    );

    let all = Snapshot {
        quotas: vec![quota(json!({"limit": "10Gi", "booked": "0"}))],
        ..all
    };
    let gated = pod("p", "12Gi").with(
        "spec/schedulingGates",
        json!([{"name": "tranche.dev/quota"}]),
    );
    for large in [in_quota("12Gi"), gated] {
        check(
            &why(&large.build(), &[], &all),
            &["never allows", "10Gi, or less"],
            &["automatically"],
        );
    }
}

#[test]
fn figures_are_of_the_present_or_are_said_to_be_old() {
    let waiting = short_of("64Gi", "10Gi").build();
    let beside = |size| snapshot([node("n", &[80])], [pod("other", size).on("n", 0).build()]);
    check(
        &why(&waiting, &[], &beside("40Gi")),
        &["is 40Gi (of 80Gi"],
        &["10Gi", "last scheduling attempt"],
    );
    check(
        &why(&waiting, &[], &beside("1Gi")),
        &["last scheduling attempt", "n now has room"],
        &["evict"],
    );
    check(
        &why(&waiting, &[], &Snapshot::default()),
        &["at the last scheduling attempt"],
        &[],
    );

    let quotas = vec![quota(json!({"limit": "10Gi", "booked": "7Gi"}))];
    let output = why(
        &in_quota("4Gi").build(),
        &[],
        &Snapshot {
            quotas,
            ..Snapshot::default()
        },
    );
    check(
        &output,
        &[
            "has only 3Gi left (limit: 10Gi, booked: 7Gi)",
            "3Gi, or less",
        ],
        &["last scheduling attempt"],
    );
}

#[test]
fn a_smaller_size_is_advised_only_if_it_is_of_use() {
    for (size, free, advised) in [
        ("64Gi", "11Gi", None),
        ("1Gi", "512Mi", None),
        ("64Gi", "41000Mi", Some("40Gi")),
    ] {
        let output = why(&short_of(size, free).build(), &[], &Snapshot::default());
        let advice = output
            .split_once("gpu-memory: ")
            .and_then(|(_, rest)| rest.split(',').next());
        assert_eq!(advice, advised, "{output}");
    }
    let pair = pod("p", "20Gi")
        .annotated(GPUS, "2")
        .over_quota("40Gi", "30Gi");
    check(
        &why(&pair.build(), &[], &Snapshot::default()),
        &["15Gi, or less"],
        &[],
    );
}

#[test]
fn a_node_that_has_room_and_takes_no_pods_is_named() {
    let output = |spare: NodeBuilder, waiting: PodBuilder| {
        let full = [pod("other", "70Gi").on("n", 0).build()];
        why(
            &waiting.build(),
            &[],
            &snapshot([node("n", &[80]), spare], full),
        )
    };
    let (spare, waiting) = (|| node("spare", &[80]), || short_of("64Gi", "10Gi"));
    check(
        &output(spare().cordoned(), waiting()),
        &["kubectl uncordon spare"],
        &[],
    );
    check(
        &output(spare().not_ready(), waiting()),
        &["spare has room for the pod, but", "NotReady"],
        &[],
    );
    check(
        &output(node("spare", &[24]).cordoned(), waiting()),
        &[],
        &["spare"],
    );
    let confined = waiting().with("spec/nodeSelector", json!({"kubernetes.io/hostname": "n"}));
    check(&output(spare().cordoned(), confined), &[], &["spare"]);
    let unschedulable = "0/2 nodes are available: 2 node(s) were unschedulable.";
    let filtered = pod("p", "64Gi").condition("PodScheduled", "Unschedulable", unschedulable);
    check(
        &output(spare().cordoned(), filtered),
        &["kubectl uncordon spare"],
        &["not the cause"],
    );
}

#[test]
fn the_pods_whose_moving_would_make_room_are_named() {
    let output = |sizes: &[&str]| {
        let neighbours = sizes
            .iter()
            .map(|size| pod(&format!("of{size}"), size).on("n", 0).build());
        why(
            &short_of("64Gi", "0").build(),
            &[],
            &snapshot([node("n", &[80]), node("m", &[24])], neighbours),
        )
    };
    check(
        &output(&["2Gi", "8Gi", "12Gi"]),
        &["Restarting pod of8Gi would make room on node n"],
        &[],
    );
    check(
        &output(&["12Gi", "11Gi", "10Gi"]),
        &["Restarting pods of12Gi and of11Gi would"],
        &[],
    );
    check(&output(&["20Gi", "21Gi"]), &[], &["Restarting"]);
}

#[test]
fn a_rolling_update_that_waits_for_its_own_pods_is_told_the_fix() {
    let of_set = |pod: PodBuilder, set| {
        pod.owned_by("ReplicaSet", set)
            .with("metadata/labels/app", json!("api"))
            .annotated(APART, "app")
    };
    let with = |old: PodBuilder| Snapshot {
        quotas: vec![quota(json!({"limit": "60Gi", "booked": "50Gi"}))],
        deployments: vec![read(json!({
            "metadata": {"name": "api", "namespace": "team"},
            "spec": {"selector": {"matchLabels": {"app": "api"}}, "template": {}},
        }))],
        ..snapshot([node("n", &[80])], [old.on("n", 0).ready().build()])
    };
    let old = || of_set(pod("old", "50Gi"), "api-1");
    let apart = pod("p", "1Gi").refused(Unschedulable::AntiAffinity {
        demand: demand("1Gi"),
    });
    for new in [in_quota("50Gi"), short_of("50Gi", "30Gi"), apart] {
        let new = of_set(new, "api-2").build();
        for stalled in [with(old()), as_team_member(with(old()))] {
            check(
                &why(&new, &[], &stalled),
                &["maxSurge: 0", "deployment api -p"],
                &["automatically"],
            );
        }
        let leaving = old().with("metadata/deletionTimestamp", json!("2001-01-01T00:00:00Z"));
        for moving in [leaving, of_set(pod("twin", "50Gi"), "api-2")] {
            check(
                &why(&new, &[], &with(moving)),
                &["automatically"],
                &["maxSurge"],
            );
        }
    }
}

#[test]
fn a_guarantee_is_recommended_only_to_a_pod_that_lacks_one() {
    let with = |guaranteed: &str| Snapshot {
        quotas: vec![quota(json!({"guaranteed": guaranteed, "booked": "0"}))],
        pdbs: vec![read(json!({
            "metadata": {"name": "keep", "namespace": "rival"},
            "spec": {"selector": {}},
            "status": {"disruptionsAllowed": 0},
        }))],
        ..snapshot(
            [node("n", &[80])],
            [pod("borrower", "80Gi")
                .with("metadata/namespace", json!("rival"))
                .on("n", 0)
                .build()],
        )
    };
    let output = |snapshot| why(&short_of("40Gi", "0").build(), &[], &snapshot);
    let recommended = "or a guarantee in its quota";
    check(&output(with("0")), &[recommended], &["Budget"]);
    check(
        &output(with("40Gi")),
        &["PodDisruptionBudget rival/keep"],
        &[recommended],
    );
    check(
        &output(as_team_member(with("40Gi"))),
        &["within its quota's guarantee", "Budget"],
        &[recommended],
    );
    check(&output(with("20Gi")), &["within the 20Gi"], &[recommended]);
}

#[test]
fn a_scheduler_that_fails_is_not_blamed_on_the_pod() {
    let failed = pod("p", "1Gi").condition("PodScheduled", "SchedulerError", "connection refused");
    check(
        &why(&failed.build(), &[], &Snapshot::default()),
        &["refused", "doctor"],
        &["CPU"],
    );
}

/// Of a pod on the node `n`, which reports that it uses so many MiB.
fn why_placed(pod: PodBuilder, mib: u64, change: impl Fn(NodeBuilder) -> NodeBuilder) -> String {
    let pod = pod.build();
    why(
        &pod,
        &[],
        &snapshot([change(node("n", &[24]).using(&pod, mib))], []),
    )
}

fn placed(size: &str) -> PodBuilder {
    pod("p", size).on("n", 0)
}

fn exited(code: i32) -> Value {
    json!({"terminated": {"exitCode": code}})
}

#[test]
fn only_a_healthy_pod_is_said_to_have_no_problem() {
    let healthy = "has no GPU memory problem";
    let as_it_is = |node| node;
    check(
        &why_placed(placed("8Gi"), 1024, as_it_is),
        &[healthy, "uses 1Gi", "1536Mi is enough"],
        &[],
    );
    check(
        &why_placed(placed("8Gi"), 0, as_it_is),
        &[healthy, "has not used"],
        &["is enough"],
    );
    let crowd = |node: NodeBuilder| {
        node.with("gpuNode/status/cards/0/bookedBytes", json!(8u64 << 30))
            .with(
                "gpuNode/status/cards/0/unbookedUseBytes",
                json!(20u64 << 30),
            )
    };
    let old_limit = |node: NodeBuilder| {
        node.with(
            "gpuNode/status/pods/0/grants/0/limitBytes",
            json!(8u64 << 30),
        )
        .with(
            "gpuNode/status/stuckResizes",
            json!([{"uid": "p", "revision": 1, "message": "no space"}]),
        )
    };
    let beside = |state| placed("8Gi").container("trainer", state);
    let killed = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
    for (output, found) in [
        (
            why_placed(placed("8Gi"), 1024, NodeBuilder::not_ready),
            "NotReady",
        ),
        (
            why_placed(placed("8Gi"), 1024, crowd),
            "4Gi of the booked memory",
        ),
        (
            why_placed(placed("2Gi"), 1024, old_limit),
            "still enforces 8Gi.\n  Reason: no space",
        ),
        (
            why_placed(placed("2Gi").booking(5248), 5248, as_it_is),
            "lowered to 2Gi, but it still uses 5.1Gi",
        ),
        (
            why(
                &placed("2Gi").booking(5248).build(),
                &[],
                &Snapshot::default(),
            ),
            "5.1Gi is still booked",
        ),
        (
            why_placed(beside(json!({"running": {}})), 0, as_it_is),
            "only to container app.\n  The share has not been used",
        ),
        (
            why_placed(beside(exited(1)), 1024, as_it_is),
            "has no GPU, because the pod's share belongs to container app",
        ),
        (
            why_placed(placed("8Gi").container("app", exited(3)), 0, as_it_is),
            "the card itself was full",
        ),
        (
            why_placed(placed("8Gi").container("app", killed), 0, as_it_is),
            "too much host memory",
        ),
    ] {
        check(&output, &[found], &[healthy, "no sign", "uses 1Gi"]);
    }
}

#[test]
fn a_user_who_cannot_see_cards_hears_of_a_failed_card_or_node() {
    for (reason, found) in [
        (EventReason::CardFailed.as_str(), "XID 79"),
        ("NodeNotReady", "NotReady"),
    ] {
        let output = why(
            &placed("1Gi").build(),
            &[event("p", reason, "XID 79")],
            &Snapshot::default(),
        );
        check(&output, &[found], &["no GPU memory problem"]);
    }
}

#[test]
fn a_user_who_cannot_see_cards_hears_of_use_refusals_and_the_teams_quota() {
    let explain = |pod: PodBuilder, quotas| {
        let snapshot = Snapshot {
            quotas,
            ..as_team_member(snapshot([], [pod.clone().build()]))
        };
        why(&pod.build(), &[], &snapshot)
    };
    let refused = placed("4Gi").reporting(3072, 2);
    check(
        &explain(refused.clone(), Vec::new()),
        &["hit its limit 2 times", "pod p tranche.dev/gpu-memory=6Gi"],
        &[],
    );
    let ended = refused.with("status/phase", "Failed".into());
    check(
        &explain(ended, Vec::new()),
        &["create the pod again with tranche.dev/gpu-memory: 6Gi"],
        &["annotate"],
    );
    let full = team_quota(
        json!({"limit": "10Gi"}),
        json!({"limit": "10Gi", "booked": "0"}),
    );
    let gated = pod("p", "12Gi").with(
        "spec/schedulingGates",
        json!([{"name": "tranche.dev/quota"}]),
    );
    check(
        &explain(gated, vec![full]),
        &[
            "cluster quota \"vision\"",
            "kubectl edit clustergpumemoryquota vision",
        ],
        &[],
    );
}

#[test]
fn a_large_card_counts_though_it_is_new_cordoned_or_away() {
    let refused = larger_than("64Gi", "24Gi");
    let output = |large| {
        why(
            &refused.clone().build(),
            &[],
            &snapshot([node("n", &[24]), large], []),
        )
    };
    let wrong = ["will not help", "automatically", "evict"];
    check(
        &output(node("large", &[80]).cordoned()),
        &["kubectl uncordon large"],
        &wrong,
    );
    check(
        &output(node("large", &[80])),
        &["large now has room"],
        &wrong,
    );
    let cards = json!([{"uuid": "u", "model": "L4", "capacityBytes": 80u64 << 30, "since": "2001-01-01T00:00:00Z"}]);
    let away = node("large", &[])
        .unavailable("Maintenance", "in maintenance")
        .with("gpuNode/status/away", cards);
    check(
        &output(away),
        &["large has a large enough card, but that card is out of service: in maintenance"],
        &wrong,
    );
}

#[test]
fn advice_to_raise_says_what_stands_in_the_way_and_when_to_restart() {
    let refused = |gib: u64| {
        move |node: NodeBuilder| {
            let last = json!({"askedBytes": gib << 30, "heldBytes": 0});
            node.with("gpuNode/status/pods/0/grants/0/lastRefusal", last)
        }
    };
    let raise = "pod p tranche.dev/gpu-memory=6Gi";
    check(
        &why_placed(placed("2Gi"), 0, refused(6)),
        &[raise, "only after a restart"],
        &["wait"],
    );
    let variable =
        json!([{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "expandable_segments:True"}]);
    for size in ["2Gi", "8Gi"] {
        let expandable = placed(size).with("spec/containers/0/env", variable.clone());
        check(
            &why_placed(expandable, 0, refused(6)),
            &["With expandable_segments:True"],
            &[],
        );
    }
    check(
        &why_placed(placed("2Gi"), 0, refused(30)),
        &["has only 24Gi"],
        &["kubectl annotate"],
    );
    let full =
        |node| refused(6)(node).with("gpuNode/status/cards/0/bookedBytes", json!(23u64 << 30));
    check(
        &why_placed(placed("2Gi"), 0, full),
        &[raise, "has 1Gi free"],
        &[],
    );

    let too_much = placed("2Gi")
        .annotated("tranche.dev/gpu-memory", "30Gi")
        .condition(RESIZED, "NoRoom", "");
    check(
        &why_placed(too_much, 0, |node| node),
        &["has only 24Gi"],
        &["automatically"],
    );
}

fn refusal_event() -> Event {
    let refusal = RefusalEvent {
        limit: Bytes::mib(256),
        request: RefusedRequest {
            asked_bytes: 400 << 20,
            held_bytes: 0,
        },
        count: 1,
    };
    event("p", EventReason::Refused.as_str(), &refusal.to_string())
}

#[test]
fn a_refusal_that_only_an_event_records_is_in_the_past() {
    let events = [refusal_event()];
    let output = |size| why(&placed(size).build(), &events, &Snapshot::default());
    check(
        &output("256Mi"),
        &["limit was 256Mi", "gpu-memory=1Gi"],
        &["is 256Mi"],
    );
    check(
        &output("4Gi"),
        &["raised to 4Gi"],
        &["is 256Mi", "annotate"],
    );
}

fn why_workload(kind: WorkloadKind, fields: Value, pods: Vec<Pod>, events: &[Event]) -> String {
    let object = |name: &str, owners: Value| {
        let mut object = fields.clone();
        object["metadata"] = json!({"name": name, "uid": name, "ownerReferences": owners});
        read(object)
    };
    let children = vec![object("w-1", owner(kind.as_str(), "w"))];
    let mut workload = Workload::new(kind, object("w", json!([])), children, Vec::new());
    workload.pods = pods;
    render(&workload.explain(events, &Snapshot::default()))
}

#[test]
fn a_workload_says_why_its_pods_are_refused_while_it_lacks_them() {
    let refusal = |creator| [event(creator, "FailedCreate", "Error creating: too large")];
    let replicas = |count: u32| json!({"spec": {"replicas": count}});
    let output = why_workload(
        WorkloadKind::Deployment,
        replicas(1),
        vec![],
        &refusal("w-1"),
    );
    check(
        &output,
        &["Deployment w cannot create pods.\n  Reason: too large"],
        &[],
    );
    let output = why_workload(
        WorkloadKind::Job,
        json!({"spec": {}}),
        vec![],
        &refusal("w"),
    );
    check(
        &output,
        &["Job w cannot create pods.\n  Reason: too large"],
        &[],
    );
    let failure = json!([{"type": "ReplicaFailure", "status": "True", "message": "denied"}]);
    let lasting = json!({"spec": {"replicas": 1}, "status": {"conditions": failure}});
    check(
        &why_workload(WorkloadKind::Deployment, lasting, vec![], &[]),
        &["cannot create pods.\n  Reason: denied"],
        &[],
    );

    let made = vec![placed("1Gi").owned_by("StatefulSet", "w").build()];
    let output = why_workload(WorkloadKind::StatefulSet, replicas(1), made, &refusal("w"));
    check(&output, &["p has no GPU memory problem"], &["too large"]);
    let output = why_workload(
        WorkloadKind::Job,
        json!({"spec": {"suspend": true}}),
        vec![],
        &refusal("w"),
    );
    check(&output, &["Job w has no pods"], &["too large"]);
}

#[test]
fn a_workloads_pods_that_are_alike_are_explained_once() {
    let mut pods = vec![placed("1Gi").build()];
    pods.extend(vec![in_quota("4Gi").build(); 3]);
    let evictions = ["w-abcde", "w-other-abcde"]
        .map(|name| event(name, EventReason::Preempted.as_str(), "evicted"));
    let output = why_workload(WorkloadKind::Job, json!({"spec": {}}), pods, &evictions);
    assert!(output.starts_with("Pod p is Pending"), "{output}");
    assert_eq!(output.matches("is Pending").count(), 1);
    check(
        &output,
        &[
            "2 other pods are in the same state as pod p",
            "p has no GPU memory problem",
            "An earlier pod, w-abcde, was evicted",
        ],
        &["w-other"],
    );
}

#[test]
fn a_resize_beyond_a_quotas_maximum_is_not_told_to_wait() {
    let output = |max: &str| {
        let mut limited = quota(json!({}));
        limited.rules.max = max.parse().ok();
        let resizing = placed("2Gi")
            .annotated("tranche.dev/gpu-memory", "8Gi")
            .condition(RESIZED, "OverQuota", "");
        let snapshot = Snapshot {
            quotas: vec![limited],
            ..snapshot([node("n", &[24])], [])
        };
        why(&resizing.build(), &[], &snapshot)
    };
    for max in ["4Gi", "25%"] {
        check(&output(max), &["perPod.max"], &["automatically"]);
    }
    check(&output("8Gi"), &["automatically"], &["perPod.max"]);
}

/// Outputs, one after the other.
fn transcript(outputs: &[String]) -> String {
    outputs.join("\n-----\n\n")
}

#[test]
fn output_for_pending_pods() {
    let small = pod("small", "20Gi").on("node1", 0).build();
    let nodes = [
        node("node1", &[80]),
        node("node2", &[24]),
        node("node3", &[80]).cordoned(),
    ];
    let cluster = snapshot(nodes, [small]);
    let with_quota = Snapshot {
        quotas: vec![quota(json!({"limit": "10Gi", "booked": "7Gi"}))],
        ..Snapshot::default()
    };
    let no_cpu = "0/2 nodes are available: 2 Insufficient cpu. preemption: not helpful.";
    let no_cpu = pod("p", "1Gi").condition("PodScheduled", "Unschedulable", no_cpu);
    let output = transcript(&[
        why(&short_of("64Gi", "0").build(), &[], &cluster),
        why(&short_of("100Gi", "0").build(), &[], &cluster),
        why(&in_quota("4Gi").build(), &[], &with_quota),
        why(&no_cpu.build(), &[], &Snapshot::default()),
    ]);
    assert_snapshot!(output, @r#"
    Pod p is Pending.
      Reason: the pod needs 64Gi of GPU memory, but the most free on one card is 60Gi (of 80Gi, on node node1)
      - The pod starts automatically when there is room. `tranche top -A` shows what other pods have booked.
      - Node node3 has room for the pod, but is cordoned: kubectl uncordon node3
      - Restarting pod small would make room on node node1, because it fits on another card.
      - Or create the pod again with tranche.dev/gpu-memory: 60Gi, or less.
      - With a higher priority, or a guarantee in its quota, the pod could evict others.

    -----

    Pod p is Pending.
      Reason: the pod needs 100Gi of GPU memory, but no card is that large (the largest has 80Gi)
      - Waiting will not help, unless a node with a larger card joins.
      - If the program can use several cards, ask for a smaller share of each with tranche.dev/gpus.
      - Or create the pod again with tranche.dev/gpu-memory: 80Gi, or less.

    -----

    Pod p is Pending.
      Reason: the pod needs 4Gi of GPU memory, but quota "q" has only 3Gi left (limit: 10Gi, booked: 7Gi)
      - The pod starts automatically when other pods in the quota end or shrink. `tranche top -n team` shows those of this namespace.
      - An administrator can raise the quota: kubectl edit gpumemoryquota q -n team
      - Or create the pod again with tranche.dev/gpu-memory: 3Gi, or less.

    -----

    Pod p is Pending.
      Reason: at the last scheduling attempt, 0/2 nodes are available: 2 Insufficient cpu
      - GPU memory is not the cause. Check the pod's CPU and memory requests, node selector, tolerations and volumes.
    "#);
}

#[test]
fn output_for_placed_pods() {
    let refused = |node: NodeBuilder| {
        let last = json!({"askedBytes": 6u64 << 30, "heldBytes": 530 << 20});
        node.with("gpuNode/status/pods/0/grants/0/lastRefusal", last)
            .with("gpuNode/status/pods/0/grants/0/refusals", json!(2))
    };
    let output = transcript(&[
        why_placed(placed("20Gi"), 2688, |node| node),
        why_placed(placed("4Gi"), 1024, refused),
        why_placed(placed("2Gi").booking(5248), 5248, |node| node),
        why_placed(placed("8Gi").container("trainer", exited(1)), 0, |node| {
            node
        }),
        why_placed(placed("8Gi"), 0, NodeBuilder::not_ready),
    ]);
    assert_snapshot!(output, @r"
    Pod p has no GPU memory problem.
      Its limit is 20Gi on card n-0. It uses 2.6Gi now, and its peak was 2.6Gi.
      - If that peak is typical, 3584Mi is enough: kubectl annotate --overwrite -n team pod p tranche.dev/gpu-memory=3584Mi

    -----

    Pod p has hit its limit 2 times.
      Its GPU memory limit is 4Gi.
      The last refused request was for 6Gi, with 530Mi already in use. That takes a limit of 6912Mi.
      - Raise the limit to at least 7Gi: kubectl annotate --overwrite -n team pod p tranche.dev/gpu-memory=7Gi
      - Some programs see a higher limit only after a restart: JAX, TensorFlow, vLLM, and PyTorch with expandable_segments or cudaMallocAsync.
      - Or use less: smaller batches, or fewer processes. Each process's CUDA context takes up to 530Mi.
      - If the program kept running, it probably freed a cache and tried again, which is harmless.

    -----

    Pod p has not finished shrinking: its limit was lowered to 2Gi, but it still uses 5.1Gi.
      It can allocate nothing until it is under the limit, and what it uses stays booked.
      - Have the program free memory, restart the program, or raise the limit again.

    -----

    In pod p, container trainer exited with code 1.
      It has no GPU, because the pod's share belongs to container app.
      - Read its log: kubectl logs -n team p -c trainer
      - If container trainer needs the GPU, list it in the annotation tranche.dev/containers, and create the pod again.

    -----

    Pod p is on node n, which has stopped reporting on its GPUs.
      Reason: the node is NotReady
      - Run `tranche doctor` to see what is wrong with the node.
    ");
}

#[test]
fn output_for_a_deleted_pod() {
    let message = "evicted because a pod of higher priority needs its GPU memory";
    let events = [
        refusal_event(),
        event("p", EventReason::Preempted.as_str(), message),
    ];
    let output = render(&explain_name("p", None, &events, &Snapshot::default()));
    assert_snapshot!(output, @r"
    Pod p has hit its limit at least once.
      At the time, its GPU memory limit was 256Mi.
      The last refused request was for 400Mi, with nothing already in use. That takes a limit of 512Mi.
      - Raise its tranche.dev/gpu-memory to at least 1Gi.
      - Or have the program use less GPU memory.

    Pod p was evicted.
      Event: evicted because a pod of higher priority needs its GPU memory
      - Give the pod a higher priorityClassName, or a PodDisruptionBudget.
      - Or keep the namespace's pods within their quota's `guaranteed` amount.

    Pod p no longer exists. All of the above comes from its events.
    ");
}

#[test]
fn a_parked_pod_has_a_problem_only_while_it_cannot_wake() {
    let in_state = |reason: &str| {
        let pod = pod("p", "20Gi").on("n", 0).elastic("1Gi");
        pod.condition(PARKED, reason, "the agent's words").build()
    };
    let on = |node: NodeBuilder, pod: &Pod| {
        why(
            pod,
            &[],
            &snapshot([node.holding(pod, 0, 8192)], [pod.clone()]),
        )
    };
    for (reason, said) in [
        ("Parked", "with a share of 1Gi. It has 8Gi parked"),
        ("Waking", "waits for its turn"),
        (
            "NoRoom",
            "has no room to wake it.\n  Reason: the agent's words",
        ),
        (
            "CannotPark",
            "cannot be parked.\n  Reason: the agent's words",
        ),
    ] {
        check(
            &on(node("n", &[24]), &in_state(reason)),
            &[said],
            &["is enough"],
        );
    }
    check(
        &on(node("n", &[24]).not_ready(), &in_state("Parked")),
        &["until its node's agent is back"],
        &[],
    );
}

#[test]
fn a_refused_elastic_pod_is_told_which_of_its_sizes_to_raise() {
    for (peak_gib, said) in [
        (3, "pod p tranche.dev/gpu-memory=6Gi"),
        (6, "pod p tranche.dev/gpu-memory-limit=12Gi"),
    ] {
        let pod = pod("p", "8Gi")
            .on("n", 0)
            .elastic("1Gi")
            .reporting(peak_gib << 10, 1)
            .build();
        let output = why(&pod, &[], &as_team_member(snapshot([], [pod.clone()])));
        check(&output, &[said], &["would now fit"]);
    }
}
