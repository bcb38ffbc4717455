//! API objects, as the API server would send them, through the index and into a scheduler.

use std::collections::BTreeSet;

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_api::{
    AwayCard, GpuNode, GpuNodeStatus,
    names::{
        APART, CONTESTED_TAINT, GPU_MEMORY, GPU_MODEL, GPUS, PLACEMENT, POLICY, QUOTA_GATE,
        RESIZED, SLICES,
    },
    placement::Placement,
};
use tranche_core::{Bytes, Policy, unschedulable::Unschedulable};
use tranche_runtime::Change;
use tranche_scheduler::{
    BoundPod, Candidates, CardReport, Event, Gate, LabelRequirement, PendingPod, Scheduler, Taint,
};

use super::{
    nodes::{gpu_node_event, node_event},
    pdbs::pdb_event,
    placements::{assignment, placement},
    pods::{pod_event, pod_info},
    quota_statuses::QuotaStatuses,
    quotas::quota_event,
};

/// `id` is a name, or `namespace/name`. It is the UID too.
fn object<K: DeserializeOwned>(id: &str, mut body: Value) -> K {
    let (namespace, name) = id.split_once('/').unwrap_or(("", id));
    let metadata = json!({"metadata": {"namespace": namespace, "name": name, "uid": id}});
    json_patch::merge(&mut body, &metadata);
    serde_json::from_value(body).unwrap()
}

fn pod(id: &str, share: &str, extra: &Value) -> Pod {
    let container = json!({"name": "app", "resources": {"limits": {SLICES: "1"}}});
    let mut pod = json!({
        "metadata": {"annotations": {GPU_MEMORY: share}},
        "spec": {"containers": [container]},
    });
    json_patch::merge(&mut pod, extra);
    object(id, pod)
}

/// It has one card.
fn gpu_node(name: &str, gib: u64) -> GpuNode {
    let card = json!({"uuid": format!("GPU-{name}"), "model": "Sim", "totalBytes": gib << 30, "capacityBytes": gib << 30});
    let ready = tranche_api::condition(&[], "Ready", true, "Ready", String::new());
    object(
        name,
        json!({"spec": {}, "status": {"cards": [card], "conditions": [ready]}}),
    )
}

fn event_for(extra: &Value) -> Event {
    pod_event(&Change::Apply(pod("t/p", "4Gi", extra))).unwrap()
}

fn pending(extra: &Value) -> PendingPod {
    match event_for(extra) {
        Event::PodPending(pod) => pod,
        other => panic!("{other:?}"),
    }
}

fn bound(extra: &Value) -> BoundPod {
    match event_for(extra) {
        Event::PodBound(pod) => pod,
        other => panic!("{other:?}"),
    }
}

fn report(node: GpuNode) -> Option<CardReport> {
    match gpu_node_event(&Change::Apply(node)) {
        Some(Event::GpuNodeApplied(_, report)) => report,
        other => panic!("{other:?}"),
    }
}

/// Node `a` has a card of 48 GiB, and `b` one of 80 GiB.
struct Cluster {
    scheduler: Scheduler,
    statuses: QuotaStatuses,
}

impl Cluster {
    fn new() -> Self {
        let mut scheduler = Scheduler::default();
        for (name, gib) in [("a", 48), ("b", 80)] {
            let node = object(name, json!({"status": {"allocatable": {SLICES: "1k"}}}));
            scheduler.apply(node_event(&Change::Apply(node)).unwrap());
            scheduler.apply(gpu_node_event(&Change::Apply(gpu_node(name, gib))).unwrap());
        }
        let statuses = QuotaStatuses::default();
        Self {
            scheduler,
            statuses,
        }
    }

    fn quota(&mut self, id: &str, body: Value) {
        let change = Change::Apply(object(id, body));
        self.scheduler.apply(quota_event(&change).unwrap());
        self.statuses.observe(&change);
    }

    fn status(&self, id: &str) -> Value {
        let stale = self.statuses.stale(&self.scheduler.quota_reports());
        let (_, status) = stale.iter().find(|(quota, _)| quota.uid == id).unwrap();
        json!(status)
    }

    fn filter(&mut self, pod: &Pod) -> Result<String, Unschedulable> {
        let info = pod_info(pod).unwrap();
        match self
            .scheduler
            .filter(&info, &["a", "b"], Candidates::Best, 0)
        {
            Ok(mut nodes) => Ok(nodes.remove(0)),
            Err(failure) => Err(failure.diagnosis.reason),
        }
    }
}

#[test]
fn a_pods_request_is_read() {
    let annotations = json!({GPUS: "2", GPU_MODEL: "!24GB", POLICY: "spread", APART: " job "});
    let pod = pending(&json!({
        "metadata": {"annotations": annotations, "creationTimestamp": "1970-01-01T00:01:00Z"},
        "spec": {"priority": 7, "preemptionPolicy": "Never"},
    }));
    assert_eq!(pod.meta.priority, 7);
    assert_eq!(pod.meta.anti_affinity.as_deref(), Some("job"));
    let info = pod.info.unwrap();
    assert_eq!(info.requests[0].cards, 2);
    assert_eq!(info.containers, [["app"]]);
    assert_eq!(info.selector.models.avoided, ["24GB"]);
    assert_eq!(info.selector.policy, Some(Policy::Spread));
    assert_eq!(
        (info.created, info.slices, info.may_preempt),
        (60, 1, false)
    );
}

#[test]
fn only_the_pods_of_replica_sets_and_stateful_sets_are_replicas() {
    for (kind, is_replica) in [("ReplicaSet", true), ("StatefulSet", true), ("Job", false)] {
        let owner =
            json!({"apiVersion": "v1", "kind": kind, "name": "o", "uid": "o", "controller": true});
        let pod = pending(&json!({"metadata": {"ownerReferences": [owner]}}));
        assert_eq!(pod.meta.replica_of.is_some(), is_replica, "{kind}");
    }
}

#[test]
fn gates_and_failed_attempts_are_told_apart() {
    for (gates, gate) in [
        (json!(null), Gate::Open),
        (json!([{"name": QUOTA_GATE}]), Gate::Quota),
        (
            json!([{"name": QUOTA_GATE}, {"name": "other"}]),
            Gate::Other,
        ),
    ] {
        assert_eq!(
            pending(&json!({"spec": {"schedulingGates": gates}})).gate,
            gate
        );
    }
    for (reason, has_failed) in [("Unschedulable", true), ("SchedulingGated", false)] {
        let scheduled = json!({"type": "PodScheduled", "status": "False", "reason": reason});
        let pod = pending(&json!({"status": {"conditions": [scheduled]}}));
        assert_eq!(pod.has_failed_scheduling, has_failed);
    }
}

#[test]
fn a_pod_ends_when_it_finishes_or_is_deleted_before_it_has_a_node() {
    for extra in [
        json!({"spec": {"nodeName": "a"}, "status": {"phase": "Succeeded"}}),
        json!({"metadata": {"deletionTimestamp": "1970-01-01T00:01:00Z"}}),
    ] {
        assert!(matches!(event_for(&extra), Event::PodEnded(_)), "{extra}");
    }
}

#[test]
fn a_bound_pod_has_its_placement_and_its_times() {
    let text = r#"{"version":1,"revision":3,"pools":[{"containers":["app"],"share":"4","cards":[{"uuid":"GPU-a","limit":4,"booked":5}]}]}"#;
    let pod = bound(&json!({
        "metadata": {
            "annotations": {PLACEMENT: text},
            "deletionTimestamp": "1970-01-01T00:02:00Z",
            "deletionGracePeriodSeconds": 30,
        },
        "spec": {"nodeName": "a"},
        "status": {"conditions": [
            {"type": "PodScheduled", "status": "True", "lastTransitionTime": "1970-01-01T00:01:00Z"},
            {"type": RESIZED, "status": "False", "message": "no room"},
        ]},
    }));
    assert_eq!(pod.requested.cards, [("GPU-a".into(), Bytes(5))]);
    assert_eq!(pod.placed_at, 60);
    let deletion = pod.deletion.unwrap();
    assert_eq!((deletion.deadline, deletion.grace_period), (120, Some(30)));
    assert_eq!(pod.pending_resize_message.as_deref(), Some("no room"));

    let stored: Placement = serde_json::from_str(text).unwrap();
    let read = pod.assignment.unwrap();
    assert_eq!(read, assignment(&stored));
    assert_eq!(placement(&read), stored);
    assert_eq!(pod.info.unwrap().requested(&read), pod.requested);
}

#[test]
fn an_unreadable_quota_or_placement_fails_closed() {
    let mut cluster = Cluster::new();
    let stranger = pod("t/stranger", "1Gi", &json!({}));
    assert_eq!(cluster.filter(&stranger).unwrap(), "a");
    let newer = json!({"metadata": {"annotations": {PLACEMENT: r#"{"version":9}"#}}, "spec": {"nodeName": "a"}});
    let stranger = Change::Apply(pod("t/stranger", "1Gi", &newer));
    cluster.scheduler.apply(pod_event(&stranger).unwrap());
    assert_eq!(
        cluster.filter(&pod("t/next", "1Gi", &json!({}))).unwrap(),
        "b"
    );

    cluster.quota("t/bad", json!({"spec": {"limit": "150%"}}));
    let why = cluster
        .filter(&pod("t/last", "1Gi", &json!({})))
        .unwrap_err();
    assert!(
        why.to_string().contains("quota \"bad\" has none left"),
        "{why}"
    );
    assert_eq!(
        cluster.status("t/bad")["conditions"][0]["reason"],
        "InvalidSpec"
    );
}

#[test]
fn a_pod_with_no_room_for_its_placement_is_never_bound_and_books_nothing() {
    let mut cluster = Cluster::new();
    let bulky = |id, bytes| {
        let notes = json!({"metadata": {"annotations": {"notes": "x".repeat(bytes)}}});
        pod(id, "80Gi", &notes)
    };
    let why = cluster.filter(&bulky("t/bulky", 262_000)).unwrap_err();
    assert!(
        matches!(
            why,
            Unschedulable::AnnotationsTooLarge { taken: 262_031, .. }
        ),
        "{why}"
    );

    // They can also grow between kube-scheduler's question and its bind.
    cluster.filter(&bulky("t/grows", 0)).unwrap();
    let grown = pod_info(&bulky("t/grows", 262_000)).unwrap();
    assert_eq!(
        cluster.scheduler.begin_bind(&grown, "b", 0).unwrap_err(),
        why
    );

    let fits = bulky("t/fits", 261_700);
    let assigned = cluster
        .scheduler
        .begin_bind(&pod_info(&fits).unwrap(), "b", 0)
        .unwrap();
    let mut annotations = fits.metadata.annotations.unwrap();
    annotations.insert(PLACEMENT.into(), placement(&assigned).to_annotation());
    let size: usize = annotations
        .iter()
        .map(|(key, value)| key.len() + value.len())
        .sum();
    assert!(size < 256 << 10);
}

#[test]
fn a_node_has_its_slices_and_only_our_taints() {
    let taint = |key| json!({"key": key, "effect": "NoSchedule"});
    let node = json!({
        "spec": {"taints": [taint("other"), taint(CONTESTED_TAINT)]},
        "status": {"allocatable": {SLICES: "1k"}},
    });
    let Some(Event::NodeApplied(_, spec)) = node_event(&Change::Apply(object("a", node))) else {
        panic!("the node was not applied");
    };
    assert_eq!(spec.slices, 1000);
    assert_eq!(spec.taints, [Taint::Contested]);
}

#[test]
fn cards_that_are_away_or_withheld_are_reported_and_a_missing_status_is_not() {
    let before = gpu_node("a", 80);
    let closed = GpuNodeStatus::default();
    let away = AwayCard::list(
        before.status.as_ref().unwrap(),
        &closed,
        Timestamp::UNIX_EPOCH,
    );
    let withheld = ["Contested", "Lost", "NotChosen"]
        .map(|reason| json!({"uuid": reason, "reason": reason, "message": ""}));
    let after = json!({"spec": {}, "status": {"away": away, "withheld": withheld}});
    let after = report(object("a", after)).unwrap();
    assert!(!after.is_ready && after.cards.is_empty());
    assert_eq!(after.away, report(before).unwrap().cards);
    assert_eq!([after.contested, after.failed], [["Contested"], ["Lost"]]);
    assert!(report(object("a", json!({"spec": {}}))).is_none());
}

#[test]
fn a_budget_allows_evictions_only_by_a_status_that_is_current() {
    for (observed_generation, allowed) in [(2, 3), (1, 0)] {
        let pdb = json!({
            "metadata": {"generation": 2},
            "spec": {"selector": {"matchLabels": {"safe": "yes"}}},
            "status": {"observedGeneration": observed_generation, "disruptionsAllowed": 3},
        });
        let Some(Event::PdbApplied(spec)) = pdb_event(&Change::Apply(object("t/b", pdb))) else {
            panic!("the budget was not applied");
        };
        assert_eq!(spec.disruptions_allowed, allowed);
        let values = BTreeSet::from(["yes".into()]);
        assert_eq!(spec.pods.0, [LabelRequirement::In("safe".into(), values)]);
    }
    let selects_nothing = Change::Apply(object("t/b", json!({"spec": {}})));
    assert!(matches!(
        pdb_event(&selects_nothing),
        Some(Event::PdbDeleted(_))
    ));
}

#[test]
fn a_status_has_the_figures_and_says_whether_the_guarantee_is_backed() {
    let mut cluster = Cluster::new();
    cluster.quota(
        "t/q",
        json!({"spec": {"limit": "75%", "guaranteed": "50%"}}),
    );
    cluster.filter(&pod("t/p", "70Gi", &json!({}))).unwrap();
    let status = cluster.status("t/q");
    let figures = ["limit", "guaranteed", "booked", "borrowed"].map(|field| &status[field]);
    assert_eq!(figures, ["96Gi", "64Gi", "70Gi", "6Gi"]);
    assert_eq!(
        status["conditions"][0]["message"],
        "26Gi can still be booked"
    );
    assert_eq!(status["conditions"][1]["reason"], "Backed");

    cluster.quota("u/q", json!({"spec": {"guaranteed": "65Gi"}}));
    let backed = &cluster.status("t/q")["conditions"][1];
    assert_eq!(backed["reason"], "Oversubscribed");
    assert_eq!(
        backed["message"],
        "guarantees sum to 129Gi on cards that have 128Gi, as of this status"
    );
}

#[test]
fn a_change_of_one_guarantee_costs_one_write_unless_others_lose_their_backing() {
    let mut cluster = Cluster::new();
    let mut specs = vec![json!({"guaranteed": "1Gi"}); 100];
    for (team, spec) in specs.iter().enumerate() {
        cluster.quota(&format!("{team}/q"), json!({"spec": spec}));
    }
    let writes_after = |first: &str| {
        specs[0]["guaranteed"] = first.into();
        cluster.quota("0/q", json!({"spec": specs[0]}));
        let stale = cluster.statuses.stale(&cluster.scheduler.quota_reports());
        for (quota, status) in &stale {
            let spec = &specs[quota.namespace.parse::<usize>().unwrap()];
            cluster.quota(&quota.uid, json!({"spec": spec, "status": status}));
        }
        stale.len()
    };
    assert_eq!(
        ["1Gi", "2Gi", "30Gi", "31Gi"].map(writes_after),
        [100, 1, 100, 1]
    );
}
