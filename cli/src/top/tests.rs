use insta::assert_snapshot;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{cluster::cluster_view, table, view::View};
use crate::{
    fixtures::{node, pod, quota, snapshot, team_quota},
    model::snapshot::{Scope, Snapshot},
};

fn view_of(snapshot: &Snapshot) -> View {
    cluster_view(snapshot, "team", Timestamp::MAX)
}

fn uncoloured_table(snapshot: &Snapshot) -> String {
    console::strip_ansi_codes(&table::render(&view_of(snapshot))).into()
}

/// A namespace with an idle pod, a Pending pod and a quota.
fn busy_namespace() -> Snapshot {
    let notebook = pod("notebook", "20Gi").on("node1", 0).ready().build();
    let node1 = node("node1", &[24])
        .using(&notebook, 2688)
        .with("gpuNode/status/cards/0/bookedBytes", json!(20u64 << 30))
        .with("gpuNode/status/cards/0/usedBytes", json!(2688u64 << 20));
    let status = json!({
        "limit": "24Gi", "booked": "20Gi", "used": "2688Mi", "guaranteed": "8Gi", "waitingPods": 1,
    });
    let trainer = pod("trainer", "8Gi").over_quota("8Gi", "4Gi").build();
    Snapshot {
        scope: Scope::OneNamespace,
        quotas: vec![quota(status)],
        ..snapshot([node1], [notebook, trainer])
    }
}

#[test]
fn the_tables_show_cards_pods_pending_pods_and_quotas() {
    let output = uncoloured_table(&busy_namespace());
    assert_snapshot!(output, @r#"
    NODE   CARD     MODEL                         USED   PEAK  LIMIT  REFUSED  BOOKED
    node1  node1-0  L4     ███▒▒▒▒▒▒▒▒▒▒▒▒▒▒···  2.6Gi  2.6Gi   24Gi        0    20Gi

    POD       NODE   CARD                            USED   PEAK  LIMIT  REFUSED
    notebook  node1  node1-0  ███·················  2.6Gi  2.6Gi   20Gi        0  could shrink to 3.5Gi

    PENDING  WHY
    trainer  the pod needs 8Gi of GPU memory, but quota "q" has only 4Gi left (limit: 24Gi, booked: 20Gi)

    QUOTA                         USED   PEAK  LIMIT  REFUSED  BOOKED  GUARANTEED  WAITING
    q      ███▒▒▒▒▒▒▒▒▒▒▒▒▒▒···  2.6Gi  2.6Gi   24Gi        0    20Gi         8Gi        1

    WORKLOAD       PEAK  LIMIT  SUGGESTED  TO APPLY THAT
    pod/notebook  2.6Gi   20Gi      3.5Gi  kubectl annotate --overwrite -n team pod notebook tranche.dev/gpu-memory=3584Mi
    "#);
}

#[test]
fn a_user_who_may_not_read_gpu_nodes_is_told_what_is_missing() {
    let output = uncoloured_table(&Snapshot {
        nodes: None,
        ..busy_namespace()
    });
    assert_snapshot!(output, @r#"
    POD       NODE   CARD                           USED  PEAK  LIMIT  REFUSED
    notebook  node1  node1-0  ····················     -     -   20Gi        -

    PENDING  WHY
    trainer  the pod needs 8Gi of GPU memory, but quota "q" has only 4Gi left (limit: 24Gi, booked: 20Gi)

    QUOTA                         USED  PEAK  LIMIT  REFUSED  BOOKED  GUARANTEED  WAITING
    q      ███▒▒▒▒▒▒▒▒▒▒▒▒▒▒···  2.6Gi     -   24Gi        -    20Gi         8Gi        1

    The pods' figures can be a minute old, and cards are not shown. For more, an administrator can give you the ClusterRole tranche-observer.
    "#);
}

#[test]
fn the_json_keeps_its_keys() {
    let json = serde_json::to_string_pretty(&view_of(&busy_namespace())).unwrap();
    assert_snapshot!(json, @r#"
    {
      "cards": [
        {
          "node": "node1",
          "uuid": "node1-0",
          "model": "L4",
          "bookedBytes": 21474836480,
          "limitBytes": 25769803776,
          "usedBytes": 2818572288,
          "peakBytes": 2818572288,
          "refusals": 0,
          "problem": null
        }
      ],
      "pools": [
        {
          "namespace": "team",
          "name": "notebook",
          "containers": [
            "app"
          ],
          "node": "node1",
          "card": "node1-0",
          "limitBytes": 21474836480,
          "usedBytes": 2818572288,
          "peakBytes": 2818572288,
          "refusals": 0,
          "suggestedBytes": 3758096384,
          "problem": null
        }
      ],
      "waiting": [
        {
          "namespace": "team",
          "name": "trainer",
          "why": "the pod needs 8Gi of GPU memory, but quota \"q\" has only 4Gi left (limit: 24Gi, booked: 20Gi)"
        }
      ],
      "quotas": [
        {
          "namespace": "team",
          "name": "q",
          "kind": "GpuMemoryQuota",
          "bookedBytes": 21474836480,
          "guaranteedBytes": 8589934592,
          "waitingPods": 1,
          "limitBytes": 25769803776,
          "usedBytes": 2818572288,
          "peakBytes": 2818572288,
          "refusals": 0
        }
      ],
      "finished": [],
      "advice": [
        {
          "namespace": "team",
          "workload": "pod/notebook",
          "containers": [
            "app"
          ],
          "peakBytes": 2818572288,
          "limitBytes": 21474836480,
          "suggestedBytes": 3758096384,
          "how": "kubectl annotate --overwrite -n team pod notebook tranche.dev/gpu-memory=3584Mi"
        }
      ],
      "largestShareBytes": null,
      "notes": []
    }
    "#);
}

#[test]
fn a_node_whose_report_is_stale_has_no_figures_of_use() {
    let idle = || pod("idle", "20Gi").on("n", 0).ready().build();
    let healthy = || node("n", &[24]).using(&idle(), 1024);
    let view = view_of(&snapshot([healthy()], [idle()]));
    assert_eq!(view.cards[0].problem, None);
    assert_eq!(view.pools[0].problem, None);
    assert_eq!(view.pools[0].suggested_bytes, Some(1536 << 20));

    for (stale, why) in [
        (healthy().not_ready(), "NotReady"),
        (healthy().without_slices(), "lost contact"),
    ] {
        let view = view_of(&snapshot([stale], [idle()]));
        let card = &view.cards[0];
        let pool = &view.pools[0];
        assert!(card.problem.as_ref().unwrap().contains(why));
        assert!(view.notes[0].contains(why));
        assert_eq!(pool.problem, card.problem);
        assert_eq!(card.figures.used_bytes, None);
        assert_eq!(pool.figures.used_bytes, None);
        assert_eq!(pool.suggested_bytes, None);
    }
}

#[test]
fn a_pod_that_uses_more_than_its_lowered_limit_is_marked() {
    let shrunk = pod("shrunk", "2Gi").on("n", 0).booking(5248).build();
    let view = view_of(&snapshot([node("n", &[24]).using(&shrunk, 5248)], [shrunk]));
    assert_eq!(
        view.pools[0].problem.as_deref(),
        Some("its limit was lowered to 2Gi, but it still uses 5.1Gi")
    );
}

#[test]
fn a_watch_fits_the_screen_and_counts_the_lines_that_it_hides() {
    assert_eq!(
        table::redraw_screen("1\n2\n3\n4\n5\n", (4, 80)),
        "\x1b[H1\x1b[K\n2\x1b[K\nand 3 more lines\x1b[K\n\x1b[J"
    );
}

#[test]
fn a_user_of_one_namespace_sees_use_peaks_advice_and_the_teams_quota() {
    let running = |name, size| pod(name, size).on("n", 0).ready();
    let replica = |name| {
        running(name, "10Gi")
            .owned_by("ReplicaSet", "web-5d9c")
            .with("metadata/labels/pod-template-hash", "5d9c".into())
    };
    let finished = pod("train-x", "4Gi")
        .on("n", 0)
        .owned_by("Job", "train")
        .reporting(3072, 2)
        .with("status/phase", "Failed".into());
    let pods = [
        replica("web-1").reporting(1024, 0),
        replica("web-2").reporting(2048, 0),
    ];
    let status = json!({"limit": "50Gi", "booked": "44Gi", "guaranteed": "0"});
    let output = uncoloured_table(&Snapshot {
        scope: Scope::OneNamespace,
        pods: pods.map(|pod| pod.build()).into(),
        finished: vec![finished.build()],
        quotas: vec![team_quota(json!({"limit": "50Gi"}), status)],
        ..Snapshot::default()
    });
    assert_snapshot!(output, @r#"
    POD    NODE  CARD                         USED  PEAK  LIMIT  REFUSED
    web-1  n     n-0   █▒··················  512Mi   1Gi   10Gi        0  could shrink to 1.5Gi
    web-2  n     n-0   ██▒▒················    1Gi   2Gi   10Gi        0  could shrink to 2.5Gi

    FINISHED  PEAK  LIMIT  REFUSED
    train-x    3Gi    4Gi        2

    QUOTA                                   USED  PEAK  LIMIT  REFUSED  BOOKED  GUARANTEED  WAITING
    vision (cluster)  ▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒··     -     -   50Gi        -    44Gi           0        0

    WORKLOAD        PEAK  LIMIT  SUGGESTED  TO APPLY THAT
    deployment/web   2Gi   10Gi      2.5Gi  kubectl patch -n team deployment/web -p '{"spec":{"template":{"metadata":{"annotations":{"tranche.dev/gpu-memory":"2560Mi"}}}}}'
    job/train        3Gi    4Gi        6Gi  create it again with tranche.dev/gpu-memory: 6Gi

    The pods' figures can be a minute old, and cards are not shown. For more, an administrator can give you the ClusterRole tranche-observer.
    "#);
}

#[test]
fn elastic_pods_add_their_bursts_and_parked_memory() {
    let [busy, idle] =
        ["busy", "idle"].map(|name| pod(name, "20Gi").on("n", 0).elastic("1Gi").ready().build());
    let fixed = pod("fixed", "2Gi").on("n", 0).build();
    let node = node("n", &[24])
        .using(&busy, 4096)
        .holding(&idle, 0, 8192)
        .using(&fixed, 2048);
    let all = snapshot([node], [busy, idle, fixed]);
    assert_snapshot!(uncoloured_table(&all), @"
    NODE  CARD  MODEL                        USED  PEAK  LIMIT  REFUSED  BOOKED  BURST  PARKED
    n     n-0   L4     ····················     0   6Gi   24Gi        0       0    3Gi     8Gi

    NAMESPACE  POD    NODE  CARD                        USED  PEAK  LIMIT  REFUSED  SHARE  BURST  PARKED  STATE
    team       busy   n     n-0   ████················   4Gi   4Gi   20Gi        0    1Gi    3Gi       0  Awake
    team       idle   n     n-0   ····················     0     0   20Gi        0    1Gi      0     8Gi  Parked
    team       fixed  n     n-0   ████████████████████   2Gi   2Gi    2Gi        0    2Gi      -       -  -
    ");
    let view = json!(view_of(&all));
    assert_eq!(view["cards"][0]["burstBytes"], 3u64 << 30);
    assert_eq!(view["pools"][1]["parkedBytes"], 8u64 << 30);
    assert_eq!(view["pools"][2].get("parkedBytes"), None);
}
