//! Driver upgrades and failed cards.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::time::sleep;
use tranche_api::reasons::EventReason;

use super::{
    fixtures::{TIMING, card, cluster, lead, locally, placed_pod},
    mock::{Mock, until},
};

fn upgrading() -> Mock {
    let api = cluster();
    let labels = json!({"nvidia.com/gpu-driver-upgrade-state": "pod-deletion-required"});
    api.put(
        "nodes",
        "a",
        &json!({"metadata": {"labels": labels}, "spec": {"unschedulable": true}}),
    );
    api.put("pods", "elsewhere", &placed_pod("b", Some("Job")));
    for (name, owner) in [
        ("owned", Some("Job")),
        ("data", Some("Job")),
        ("bare", None),
        ("both", None),
    ] {
        api.put("pods", name, &placed_pod("a", owner));
    }
    for name in ["data", "both"] {
        api.put(
            "pods",
            name,
            &json!({"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}}),
        );
    }
    api
}

#[test]
fn an_upgrade_destroys_only_what_it_is_allowed_to() {
    let (force, delete) = (
        "--driver-upgrade-force",
        "--driver-upgrade-delete-empty-dir",
    );
    let cases: [(&[&str], &[&str], &str); 5] = [
        (&[], &["bare", "both", "data"], "operator.driverUpgrade."),
        (&[force], &["both", "data"], "deleteEmptyDir=true"),
        (&[delete], &["bare", "both"], "force=true"),
        (&[force, delete], &[], ""),
        (
            &[force, delete, "--evict-for-driver-upgrade=false"],
            &["bare", "both", "data", "owned"],
            "evictForDriverUpgrade=true",
        ),
    ];
    let check = async |(flags, staying, fix): (&[&str], &[&str], &str)| {
        let api = upgrading();
        lead(&api, flags).await;
        for pod in ["bare", "both", "data", "owned"] {
            let stays = staying.contains(&pod);
            if stays {
                api.expect_event(pod, EventReason::DriverUpgradeBlocked, fix)
                    .await;
            } else {
                api.expect_event(pod, EventReason::DriverUpgrade, "evicted because")
                    .await;
            }
            assert_eq!(
                api.get("pods", pod).is_some(),
                stays,
                "{pod} with {flags:?}"
            );
        }
        assert!(api.get("pods", "elsewhere").is_some() && api.events("elsewhere").is_empty());
    };
    locally(async { drop(futures::future::join_all(cases.map(check)).await) });
}

#[test]
fn a_pod_whose_budget_refuses_is_told_once_and_evicted_later() {
    locally(async {
        let api = upgrading();
        api.refuse(|path, _| path.ends_with("eviction").then_some(429));
        lead(&api, &[]).await;
        api.expect_event(
            "owned",
            EventReason::DriverUpgradeBlocked,
            "refused with 429",
        )
        .await;
        sleep(TIMING.retry_interval * 6).await;
        assert_eq!(api.events("owned").len(), 1);
        api.refuse(|_, _| None);
        until(|| api.get("pods", "owned").is_none()).await;
    });
}

#[test]
fn a_deposed_leader_evicts_nobody() {
    locally(async {
        let api = upgrading();
        api.put(
            "leases",
            "tranche",
            &json!({"spec": {"holderIdentity": "other_1"}}),
        );
        lead(&api, &[]).await;
        api.expect_event("bare", EventReason::DriverUpgradeBlocked, "")
            .await;
        sleep(TIMING.retry_interval * 3).await;
        assert!(api.get("pods", "owned").is_some());
    });
}

fn withhold(api: &Mock, node: &str, reason: Option<&str>) {
    let withheld = |reason| json!({"uuid": card(node), "reason": reason, "message": ""});
    let withheld: Vec<Value> = reason.into_iter().map(withheld).collect();
    api.put("gpunodes", node, &json!({"status": {"withheld": withheld}}));
}

#[test]
fn only_servers_leave_a_failed_card_and_only_once_it_has_stayed_so() {
    let check = async |reason| {
        let api = cluster();
        let of_deployment = json!({"metadata": {"labels": {"pod-template-hash": "h"}}});
        for (name, node) in [("deployed", "a"), ("elsewhere", "b")] {
            api.put("pods", name, &placed_pod(node, Some("ReplicaSet")));
            api.put("pods", name, &of_deployment);
        }
        for kind in ["StatefulSet", "ReplicaSet", "DaemonSet", "Job"] {
            api.put("pods", kind, &placed_pod("a", Some(kind)));
        }
        api.put("pods", "bare", &placed_pod("a", None));
        withhold(&api, "a", Some(reason));
        withhold(&api, "b", Some("Contested"));
        lead(&api, &["--evict-from-failed-card-after=2s"]).await;

        // A card that recovers gets the whole grace period again.
        sleep(Duration::from_millis(300)).await;
        withhold(&api, "a", None);
        sleep(Duration::from_millis(1000)).await;
        withhold(&api, "a", Some(reason));
        let failed = Instant::now();
        until(|| !api.names("events").is_empty()).await;
        assert!(failed.elapsed() >= Duration::from_secs(2));

        for pod in ["deployed", "StatefulSet"] {
            api.expect_event(pod, EventReason::CardEvicted, "its GPU has failed")
                .await;
        }
        for pod in ["ReplicaSet", "DaemonSet", "Job", "bare"] {
            api.expect_event(pod, EventReason::CardNotEvicted, "Create it again")
                .await;
        }
        assert_eq!(
            api.names("pods"),
            ["DaemonSet", "Job", "ReplicaSet", "bare", "elsewhere"]
        );
    };
    locally(async { drop(futures::future::join_all(["Unhealthy", "Lost"].map(check)).await) });
}
