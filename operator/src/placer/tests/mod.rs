//! A whole leader against a mock API.

mod evacuations;
mod fence;
mod mock;
mod replicas;

use std::sync::Arc;

use clap::{Args, Command, FromArgMatches};
use serde_json::{Value, json};
use tokio::{sync::watch, task::spawn_local};
use tranche_api::{
    condition,
    names::{GPU_MEMORY, PLACEMENT, SLICES},
};

use self::mock::Mock;
use super::{Office, term::Term};
use crate::{Options, metrics::Metrics};

/// The nodes `a` and `b`, each with one card of 8 GiB, and a Lease that `host` holds.
fn cluster() -> Mock {
    let api = Mock::default();
    api.put(
        "leases",
        "tranche",
        &json!({"spec": {"holderIdentity": "host_1"}}),
    );
    for node in ["a", "b"] {
        api.put(
            "nodes",
            node,
            &json!({"status": {"allocatable": {SLICES: "32"}}}),
        );
        let size = 8u64 << 30;
        let card =
            json!({"uuid": card(node), "model": "M", "totalBytes": size, "capacityBytes": size});
        let ready = condition(&[], "Ready", true, "Ready", String::new());
        let status = json!({"cards": [card], "conditions": [ready]});
        api.put("gpunodes", node, &json!({"spec": {}, "status": status}));
    }
    api
}

fn card(node: &str) -> String {
    format!("GPU-0000000{node}-0000-0000-0000-000000000000")
}

fn waiting_pod() -> Value {
    let container = json!({"name": "app", "resources": {"limits": {SLICES: "4"}}});
    json!({"metadata": {"annotations": {GPU_MEMORY: "1Gi"}}, "spec": {"containers": [container]}})
}

/// `owner` is the kind of its controller.
fn placed_pod(node: &str, owner: Option<&str>) -> Value {
    let grant = json!({"uuid": card(node), "limit": 1 << 30, "booked": 1 << 30});
    let pool = json!({"share": "1Gi", "containers": ["app"], "cards": [grant]});
    let mut pod = waiting_pod();
    pod["metadata"]["annotations"][PLACEMENT] =
        json!({"version": 1, "pools": [pool]}).to_string().into();
    pod["spec"]["nodeName"] = node.into();
    if let Some(kind) = owner {
        let group = if kind == "Job" { "batch/v1" } else { "apps/v1" };
        let owner =
            json!({"apiVersion": group, "kind": kind, "name": "o", "uid": "o", "controller": true});
        pod["metadata"]["ownerReferences"] = json!([owner]);
    }
    pod
}

fn term(api: &Mock, flags: &[&str]) -> Arc<Term> {
    let arguments = ["operator", "--identity=host"].iter().chain(flags);
    let matches = Options::augment_args(Command::new("operator")).get_matches_from(arguments);
    let options = Options::from_arg_matches(&matches).unwrap();
    Term::new(
        api.client(),
        &options,
        &Metrics::default(),
        ("host_1".into(), 0),
    )
}

/// Starts a leader. It must be called within [`locally`].
fn start(api: &Mock, flags: &[&str]) -> Office {
    let (set_office, office) = watch::channel(None);
    let term = term(api, flags);
    spawn_local(async move { term.serve(&set_office).await });
    office
}

/// The same, once it has taken office.
async fn lead(api: &Mock, flags: &[&str]) -> Arc<Term> {
    let office = start(api, flags);
    mock::until(|| office.borrow().is_some()).await;
    office.borrow().clone().unwrap()
}

fn locally(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, test);
}
