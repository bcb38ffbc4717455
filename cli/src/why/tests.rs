use k8s_openapi::api::core::v1::{Event, Pod};
use serde_json::{Value, json};
use tranche_api::names::{APART, GPUS, RESIZED, events};

use super::{Kind, Paragraph, Workload, pod::explain, sites, write};
use crate::{
    fixtures::{SampleHost, SamplePod, event, facts, host, owner, pod, quota, read},
    snapshot::{Scope, Snapshot},
};

fn why(pod: &Pod, events: &[Event], facts: &Snapshot) -> String {
    let events: Vec<_> = events.iter().collect();
    let findings = explain(pod, &events, facts, sites(facts).as_deref());
    let about = |finding| Paragraph {
        subject: "it".into(),
        finding,
    };
    write(&findings.into_iter().map(about).collect::<Vec<_>>())
}

#[track_caller]
fn check(said: &str, present: &[&str], absent: &[&str]) {
    for text in present {
        assert!(said.contains(text), "{text:?} is not in:\n{said}");
    }
    for text in absent {
        assert!(!said.contains(text), "{text:?} is in:\n{said}");
    }
}

/// As a member of the team sees them.
fn hidden(mut facts: Snapshot) -> Snapshot {
    facts
        .pods
        .retain(|pod| pod.metadata.namespace.as_deref() == Some("team"));
    Snapshot {
        fleet: None,
        reach: Scope::OneNamespace,
        budgets: Vec::new(),
        ..facts
    }
}

/// A pod that was told that a card had so much free.
fn short_of(size: &str, free: &str) -> SamplePod {
    let why =
        format!("{size} of GPU memory and the most free on one card is {free} (of 80Gi, on n)");
    pod("p", size).refused(&why)
}

fn in_quota(size: &str) -> SamplePod {
    pod("p", size).refused(&format!(
        "{size} of GPU memory and quota q has 1Gi left (9Gi of 10Gi booked)"
    ))
}

#[test]
fn a_pod_that_can_never_fit_is_not_told_to_wait() {
    let all = facts([host("n", &[80]), host("m", &[24])], []);
    let never = [
        "no card is that large",
        "Waiting will not help",
        "80Gi, or less",
    ];
    check(
        &why(&short_of("100Gi", "24Gi").build(), &[], &all),
        &never,
        &["by itself"],
    );
    let told = pod("p", "100Gi").refused(
        "100Gi and the most free on one card is 0; no card is that large (the largest has 80Gi)",
    );
    check(
        &why(&told.build(), &[], &Snapshot::default()),
        &never,
        &["by itself"],
    );
    let confined =
        short_of("30Gi", "24Gi").with("spec/nodeSelector", json!({"kubernetes.io/hostname": "m"}));
    check(
        &why(&confined.build(), &[], &all),
        &["can use has 24Gi"],
        &["by itself"],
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
            &["by itself"],
        );
    }
}

#[test]
fn figures_are_of_the_present_or_are_said_to_be_old() {
    let waiting = short_of("64Gi", "10Gi").build();
    let beside = |size| facts([host("n", &[80])], [pod("other", size).on("n", 0).build()]);
    check(
        &why(&waiting, &[], &beside("40Gi")),
        &["is 40Gi (of 80Gi"],
        &["10Gi", "last tried"],
    );
    check(
        &why(&waiting, &[], &beside("1Gi")),
        &["last tried", "n now has room"],
        &["evict"],
    );
    check(
        &why(&waiting, &[], &Snapshot::default()),
        &["when the scheduler last tried"],
        &[],
    );

    let quotas = vec![quota(json!({"limit": "10Gi", "booked": "7Gi"}))];
    let said = why(
        &in_quota("4Gi").build(),
        &[],
        &Snapshot {
            quotas,
            ..Snapshot::default()
        },
    );
    check(
        &said,
        &["has 3Gi left (7Gi of 10Gi booked)", "3Gi, or less"],
        &["last tried"],
    );
}

#[test]
fn a_smaller_size_is_advised_only_if_it_is_of_use() {
    for (size, free, advised) in [
        ("64Gi", "11Gi", None),
        ("1Gi", "512Mi", None),
        ("64Gi", "41000Mi", Some("40Gi")),
    ] {
        let said = why(&short_of(size, free).build(), &[], &Snapshot::default());
        let advice = said
            .split_once("gpu-memory: ")
            .and_then(|(_, rest)| rest.split(',').next());
        assert_eq!(advice, advised, "{said}");
    }
    let pair = pod("p", "20Gi")
        .annotated(GPUS, "2")
        .refused("40Gi and quota q has 30Gi left");
    check(
        &why(&pair.build(), &[], &Snapshot::default()),
        &["15Gi, or less"],
        &[],
    );
}

#[test]
fn a_node_that_has_room_and_takes_no_pods_is_named() {
    let said = |spare: SampleHost, waiting: SamplePod| {
        let full = [pod("other", "70Gi").on("n", 0).build()];
        why(
            &waiting.build(),
            &[],
            &facts([host("n", &[80]), spare], full),
        )
    };
    let (spare, waiting) = (|| host("spare", &[80]), || short_of("64Gi", "10Gi"));
    check(
        &said(spare().cordoned(), waiting()),
        &["kubectl uncordon spare"],
        &[],
    );
    check(
        &said(spare().down(), waiting()),
        &["spare has room for it, but", "NotReady"],
        &[],
    );
    check(
        &said(host("spare", &[24]).cordoned(), waiting()),
        &[],
        &["spare"],
    );
    let confined = waiting().with("spec/nodeSelector", json!({"kubernetes.io/hostname": "n"}));
    check(&said(spare().cordoned(), confined), &[], &["spare"]);
    let unschedulable = "0/2 nodes are available: 2 node(s) were unschedulable.";
    let filtered = pod("p", "64Gi").condition("PodScheduled", "Unschedulable", unschedulable);
    check(
        &said(spare().cordoned(), filtered),
        &["kubectl uncordon spare"],
        &["not in its way"],
    );
}

#[test]
fn the_pods_whose_moving_would_make_room_are_named() {
    let said = |sizes: &[&str]| {
        let tenants = sizes
            .iter()
            .map(|size| pod(&format!("of{size}"), size).on("n", 0).build());
        why(
            &short_of("64Gi", "0").build(),
            &[],
            &facts([host("n", &[80]), host("m", &[24])], tenants),
        )
    };
    check(
        &said(&["2Gi", "8Gi", "12Gi"]),
        &["Restarting of8Gi would make room on n"],
        &[],
    );
    check(
        &said(&["12Gi", "11Gi", "10Gi"]),
        &["Restarting of12Gi and of11Gi would"],
        &[],
    );
    check(&said(&["20Gi", "21Gi"]), &[], &["Restarting"]);
}

#[test]
fn a_rolling_update_that_waits_for_its_own_pods_is_told_the_cure() {
    let of_set = |pod: SamplePod, set| {
        pod.made_by("ReplicaSet", set)
            .with("metadata/labels/app", json!("api"))
            .annotated(APART, "app")
    };
    let with = |old: SamplePod| Snapshot {
        quotas: vec![quota(json!({"limit": "60Gi", "booked": "50Gi"}))],
        deployments: vec![read(json!({
            "metadata": {"name": "api", "namespace": "team"},
            "spec": {"selector": {"matchLabels": {"app": "api"}}, "template": {}},
        }))],
        ..facts([host("n", &[80])], [old.on("n", 0).ready().build()])
    };
    let old = || of_set(pod("old", "50Gi"), "api-1");
    let apart =
        pod("p", "1Gi").refused("1Gi and each card with room has a pod that it must be apart from");
    for new in [in_quota("50Gi"), short_of("50Gi", "30Gi"), apart] {
        let new = of_set(new, "api-2").build();
        for stalled in [with(old()), hidden(with(old()))] {
            check(
                &why(&new, &[], &stalled),
                &["maxSurge: 0", "deployment api -p"],
                &["by itself"],
            );
        }
        let leaving = old().with("metadata/deletionTimestamp", json!("2001-01-01T00:00:00Z"));
        for moving in [leaving, of_set(pod("twin", "50Gi"), "api-2")] {
            check(
                &why(&new, &[], &with(moving)),
                &["by itself"],
                &["maxSurge"],
            );
        }
    }
}

#[test]
fn a_guarantee_is_recommended_only_to_a_pod_that_lacks_one() {
    let with = |guaranteed: &str| Snapshot {
        quotas: vec![quota(json!({"guaranteed": guaranteed, "booked": "0"}))],
        budgets: vec![read(json!({
            "metadata": {"name": "keep", "namespace": "rival"},
            "spec": {"selector": {}},
            "status": {"disruptionsAllowed": 0},
        }))],
        ..facts(
            [host("n", &[80])],
            [pod("borrower", "80Gi")
                .with("metadata/namespace", json!("rival"))
                .on("n", 0)
                .build()],
        )
    };
    let said = |facts| why(&short_of("40Gi", "0").build(), &[], &facts);
    let recommended = "or a guarantee in its quota";
    check(&said(with("0")), &[recommended], &["Budget"]);
    check(
        &said(with("40Gi")),
        &["PodDisruptionBudget rival/keep"],
        &[recommended],
    );
    check(
        &said(hidden(with("40Gi"))),
        &["within its quota's guarantee", "Budget"],
        &[recommended],
    );
    check(&said(with("20Gi")), &["past the 20Gi"], &[recommended]);
}

#[test]
fn a_scheduler_that_fails_is_not_blamed_on_the_pod() {
    let failed = pod("p", "1Gi").condition("PodScheduled", "SchedulerError", "connection refused");
    check(
        &why(&failed.build(), &[], &Snapshot::default()),
        &["refused", "doctor"],
        &["Check its CPU"],
    );
}

/// Of a pod on the node `n`, which reports that it uses so many MiB.
fn why_placed(pod: SamplePod, mib: u64, change: impl Fn(SampleHost) -> SampleHost) -> String {
    let pod = pod.build();
    why(
        &pod,
        &[],
        &facts([change(host("n", &[24]).using(&pod, mib))], []),
    )
}

fn placed(size: &str) -> SamplePod {
    pod("p", size).on("n", 0)
}

fn exited(code: i32) -> Value {
    json!({"terminated": {"exitCode": code}})
}

#[test]
fn only_a_sound_pod_lacks_no_gpu_memory() {
    let (well, as_it_is) = ("lacks no GPU memory", |node| node);
    check(
        &why_placed(placed("8Gi"), 1024, as_it_is),
        &[well, "uses 1Gi", "1536Mi would do"],
        &[],
    );
    check(
        &why_placed(placed("8Gi"), 0, as_it_is),
        &[well, "has not used"],
        &["would do"],
    );
    let crowd = |node: SampleHost| {
        node.with("report/status/cards/0/bookedBytes", json!(8u64 << 30))
            .with("report/status/cards/0/unbookedUseBytes", json!(20u64 << 30))
    };
    let old_limit = |node: SampleHost| {
        node.with(
            "report/status/pods/0/grants/0/limitBytes",
            json!(8u64 << 30),
        )
        .with(
            "report/status/stuckResizes",
            json!([{"uid": "p", "revision": 1, "message": "no space"}]),
        )
    };
    let beside = |state| placed("8Gi").container("trainer", state);
    let killed = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
    for (said, found) in [
        (
            why_placed(placed("8Gi"), 1024, SampleHost::down),
            "NotReady",
        ),
        (
            why_placed(placed("8Gi"), 1024, crowd),
            "4Gi of what is booked",
        ),
        (
            why_placed(placed("2Gi"), 1024, old_limit),
            "a limit of 8Gi: no space",
        ),
        (
            why_placed(placed("2Gi").booking(5248), 5248, as_it_is),
            "cut to 2Gi and still holds 5.1Gi",
        ),
        (
            why(
                &placed("2Gi").booking(5248).build(),
                &[],
                &Snapshot::default(),
            ),
            "a booking of 5.1Gi",
        ),
        (
            why_placed(beside(json!({"running": {}})), 0, as_it_is),
            "app, which has not used the card",
        ),
        (
            why_placed(beside(exited(1)), 1024, as_it_is),
            "has no card: the share is in app",
        ),
        (
            why_placed(placed("8Gi").container("app", exited(3)), 0, as_it_is),
            "the card itself was full",
        ),
        (
            why_placed(placed("8Gi").container("app", killed), 0, as_it_is),
            "the host's memory",
        ),
    ] {
        check(&said, &[found], &[well, "no sign", "uses 1Gi"]);
    }
}

#[test]
fn a_user_who_cannot_see_cards_hears_of_a_failed_card_or_node() {
    for (reason, found) in [
        (events::CARD_FAILED, "XID 79"),
        ("NodeNotReady", "NotReady"),
    ] {
        let said = why(
            &placed("1Gi").build(),
            &[event("p", reason, "XID 79")],
            &Snapshot::default(),
        );
        check(&said, &[found], &["lacks no"]);
    }
}

#[test]
fn a_large_card_counts_though_it_is_new_cordoned_or_away() {
    let told = pod("p", "64Gi").refused("64Gi and no card is that large (the largest has 24Gi)");
    let said = |large| {
        why(
            &told.clone().build(),
            &[],
            &facts([host("n", &[24]), large], []),
        )
    };
    let wrong = ["will not help", "by itself", "evict"];
    check(
        &said(host("large", &[80]).cordoned()),
        &["kubectl uncordon large"],
        &wrong,
    );
    check(&said(host("large", &[80])), &["large now has room"], &wrong);
    let cards = json!([{"uuid": "u", "model": "L4", "capacityBytes": 80u64 << 30, "since": "2001-01-01T00:00:00Z"}]);
    let away = host("large", &[])
        .closed("Maintenance", "in maintenance")
        .with("report/status/away", cards);
    check(
        &said(away),
        &["large has a card for it that is away for now: in maintenance"],
        &wrong,
    );
}

#[test]
fn advice_to_raise_says_what_stands_in_the_way_and_when_to_restart() {
    let refused = |gib: u64| {
        move |node: SampleHost| {
            let last = json!({"askedBytes": gib << 30, "heldBytes": 0});
            node.with("report/status/pods/0/grants/0/lastRefusal", last)
        }
    };
    let raise = "pod p tranche.dev/gpu-memory=6Gi";
    check(
        &why_placed(placed("2Gi"), 0, refused(6)),
        &[raise, "Restart the program to use a raise if"],
        &["wait"],
    );
    let variable =
        json!([{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "expandable_segments:True"}]);
    for size in ["2Gi", "8Gi"] {
        let expandable = placed(size).with("spec/containers/0/env", variable.clone());
        check(
            &why_placed(expandable, 0, refused(6)),
            &["raise: with expandable_segments:True"],
            &[],
        );
    }
    check(
        &why_placed(placed("2Gi"), 0, refused(30)),
        &["has only 24Gi"],
        &["kubectl annotate"],
    );
    let full =
        |node| refused(6)(node).with("report/status/cards/0/bookedBytes", json!(23u64 << 30));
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
        &["by itself"],
    );
}

#[test]
fn a_refusal_that_only_an_event_tells_of_is_in_the_past() {
    let message = "the pod has hit its GPU memory limit, now 256Mi: it was refused 400Mi more while it held 0, which takes a share of at least 512Mi (refusals so far: 1)";
    let events = [event("p", events::REFUSED, message)];
    let said = |size| why(&placed(size).build(), &events, &Snapshot::default());
    check(
        &said("256Mi"),
        &["then 256Mi", "gpu-memory=1Gi"],
        &["now 256Mi"],
    );
    check(&said("4Gi"), &["raised to 4Gi"], &["now 256Mi", "annotate"]);
}

fn why_workload(kind: Kind, fields: Value, pods: Vec<Pod>, events: &[Event]) -> String {
    let object = |name: &str, owners: Value| {
        let mut object = fields.clone();
        object["metadata"] = json!({"name": name, "uid": name, "ownerReferences": owners});
        read(object)
    };
    let delegates = kind
        .delegate()
        .map(|_| object("w-1", owner("Deployment", "w")));
    let (object, delegates) = (object("w", json!([])), delegates.into_iter().collect());
    write(
        &Workload {
            kind,
            object,
            delegates,
            pods,
        }
        .explain(events, &Snapshot::default()),
    )
}

#[test]
fn a_workload_says_why_its_pods_are_refused_while_it_lacks_them() {
    let refusal = |maker| [event(maker, "FailedCreate", "Error creating: too large")];
    let replicas = |count: u32| json!({"spec": {"replicas": count}});
    let said = why_workload(Kind::Deployment, replicas(1), vec![], &refusal("w-1"));
    check(&said, &["deployment/w cannot create pods: too large"], &[]);
    let said = why_workload(Kind::Job, json!({"spec": {}}), vec![], &refusal("w"));
    check(&said, &["job/w cannot create pods: too large"], &[]);
    let failure = json!([{"type": "ReplicaFailure", "status": "True", "message": "denied"}]);
    let lasting = json!({"spec": {"replicas": 1}, "status": {"conditions": failure}});
    check(
        &why_workload(Kind::Deployment, lasting, vec![], &[]),
        &["cannot create pods: denied"],
        &[],
    );

    let made = vec![placed("1Gi").made_by("StatefulSet", "w").build()];
    let said = why_workload(Kind::StatefulSet, replicas(1), made, &refusal("w"));
    check(&said, &["p lacks no GPU memory"], &["too large"]);
    let said = why_workload(
        Kind::Job,
        json!({"spec": {"suspend": true}}),
        vec![],
        &refusal("w"),
    );
    check(&said, &["job/w has no pods"], &["too large"]);
}

#[test]
fn a_workloads_pods_that_are_alike_are_explained_once() {
    let mut pods = vec![placed("1Gi").build()];
    pods.extend(vec![in_quota("4Gi").build(); 3]);
    let evictions =
        ["w-abcde", "w-other-abcde"].map(|name| event(name, events::PREEMPTED, "evicted"));
    let said = why_workload(Kind::Job, json!({"spec": {}}), pods, &evictions);
    assert!(
        said.starts_with("p, like 2 other pods, is waiting"),
        "{said}"
    );
    assert_eq!(said.matches("is waiting").count(), 1);
    check(
        &said,
        &["p lacks no", "An earlier pod, w-abcde, was evicted"],
        &["w-other"],
    );
}
