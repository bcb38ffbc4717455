//! Taking over as leader, whatever is wrong with single objects.

use std::time::Instant;

use serde_json::json;
use tokio::time::sleep;
use tranche_api::{names::TOUCHED, reasons::EventReason};
use tranche_scheduler::Candidates;

use super::{
    fixtures::{TIMING, cluster, context, lead, locally, placed_pod, start, waiting_pod},
    mock::until,
};
use crate::{index, leader::now};

#[test]
fn every_waiting_pod_is_changed_first_if_need_be_by_a_condition() {
    locally(async {
        let api = cluster();
        for name in ["plain", "full"] {
            api.put("pods", name, &waiting_pod());
        }
        api.put("pods", "placed", &placed_pod("a", None));
        let placed = api.get("pods", "placed");
        api.refuse(|path, body| {
            (path.starts_with("pods/full") && body["metadata"].is_object()).then_some(422)
        });
        lead(&api, &[]).await;
        assert!(api.get("pods", "plain").unwrap()["metadata"]["annotations"][TOUCHED].is_string());
        assert_eq!(
            api.get("pods", "full").unwrap()["status"]["conditions"][0]["type"],
            TOUCHED
        );
        assert_eq!(api.get("pods", "placed"), placed);
        assert!(api.names("events").is_empty());
    });
}

#[test]
fn pods_that_refuse_every_change_are_given_up_once_the_last_leader_cannot_write() {
    locally(async {
        let api = cluster();
        let old_api = cluster();
        // More of them than are written at once.
        for name in (0..40)
            .map(|number| format!("bad{number}"))
            .chain(["good".into()])
        {
            api.put("pods", &name, &waiting_pod());
        }
        api.refuse(|path, _| path.starts_with("pods/bad").then_some(403));
        let old = context(&old_api);
        let seen = Instant::now();
        old.fence.confirm(seen).await.unwrap();
        old_api.put(
            "leases",
            "tranche",
            &json!({"spec": {"holderIdentity": "other_1"}}),
        );

        lead(&api, &[]).await;
        assert!(old.fence.confirm(seen).await.is_err());
        assert!(api.get("pods", "good").unwrap()["metadata"]["annotations"][TOUCHED].is_string());
        api.expect_event("bad0", EventReason::NotWritable, "refused with 403")
            .await;
    });
}

#[test]
fn a_busy_api_server_is_waited_for() {
    locally(async {
        let api = cluster();
        api.put("pods", "p", &waiting_pod());
        api.refuse(|path, _| path.starts_with("pods/p").then_some(429));
        let leader = start(&api, &[]);
        sleep(TIMING.confirmation_ttl * 3).await;
        assert!(leader.borrow().is_none());
        api.refuse(|_, _| None);
        until(|| leader.borrow().is_some()).await;
    });
}

#[test]
fn an_unreadable_object_or_a_missing_crd_costs_only_itself() {
    locally(async {
        let api = cluster();
        let used =
            json!({"namespace": "ns", "name": "p", "uid": "p", "revision": "x", "grants": []});
        api.put("gpunodes", "a", &json!({"status": {"pods": [used]}}));
        api.put("pods", "odd", &placed_pod("b", None));
        let managed = json!([{"time": "9999-12-31T23:59:59Z"}]);
        api.put(
            "pods",
            "odd",
            &json!({"metadata": {"managedFields": managed}}),
        );
        api.refuse(|path, _| (path == "gpumemoryquotas").then_some(404));
        let ctx = lead(&api, &[]).await;

        let nodes_for = |share: &str| {
            let mut pod = waiting_pod();
            json_patch::merge(&mut pod, &json!({"metadata": {"uid": share}}));
            pod["metadata"]["annotations"][tranche_api::names::GPU_MEMORY] = share.into();
            let info = index::pod_info(&serde_json::from_value(pod).unwrap()).unwrap();
            ctx.scheduler
                .lock()
                .filter(&info, &["a", "b"], Candidates::All, now())
                .unwrap_or_default()
        };
        assert!(nodes_for("8Gi").is_empty());
        assert_eq!(nodes_for("7Gi"), ["b"]);
    });
}
