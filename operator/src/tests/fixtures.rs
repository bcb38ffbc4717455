//! A small cluster, and a leader to run in it.

use std::{sync::Arc, time::Duration};

use clap::{Args, Command, FromArgMatches};
use serde_json::{Value, json};
use tokio::{sync::watch, task::spawn_local};
use tranche_api::{
    condition,
    names::{GPU_MEMORY, PLACEMENT, SLICES},
};

use super::mock::{Mock, until};
use crate::{
    Options, controllers,
    leader::{self, Context, CurrentLeader, LeaseEpoch, Timing},
    metrics::Metrics,
};

/// A tenth of the real times.
pub const TIMING: Timing = Timing {
    confirmation_ttl: Duration::from_millis(500),
    retry_interval: Duration::from_millis(100),
};

/// The nodes `a` and `b`, each with one card of 8 GiB, and a Lease that `host` holds.
pub fn cluster() -> Mock {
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

pub fn card(node: &str) -> String {
    format!("GPU-0000000{node}-0000-0000-0000-000000000000")
}

pub fn waiting_pod() -> Value {
    let container = json!({"name": "app", "resources": {"limits": {SLICES: "4"}}});
    json!({"metadata": {"annotations": {GPU_MEMORY: "1Gi"}}, "spec": {"containers": [container]}})
}

/// `owner` is the kind of its controller.
pub fn placed_pod(node: &str, owner: Option<&str>) -> Value {
    let part = json!({"uuid": card(node), "limit": 1 << 30, "booked": 1 << 30});
    let pool = json!({"share": "1Gi", "containers": ["app"], "cards": [part]});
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

fn options(flags: &[&str]) -> Options {
    let arguments = ["operator", "--identity=host"].iter().chain(flags);
    let matches = Options::augment_args(Command::new("operator")).get_matches_from(arguments);
    Options::from_arg_matches(&matches).unwrap()
}

/// The context of a session that has not been started.
pub fn context(api: &Mock) -> Context {
    let config = leader::Config {
        timing: TIMING,
        ..options(&[]).leader_config()
    };
    let epoch = LeaseEpoch {
        holder: "host_1".into(),
        transitions: 0,
    };
    Context::new(api.client(), config, Metrics::default(), epoch)
}

/// Starts a session with these flags for its controllers. It must be called within [`locally`].
pub fn start(api: &Mock, flags: &[&str]) -> CurrentLeader {
    let (set_leader, leader) = watch::channel(None);
    let ctx = Arc::new(context(api));
    let config = options(flags).controllers_config();
    spawn_local(async move {
        let run_controllers = async |ctx: &Context| controllers::run(ctx, &config).await;
        leader::run_session(ctx, &set_leader, run_controllers).await;
    });
    leader
}

/// Starts a session, and waits until it is ready to place pods.
pub async fn lead(api: &Mock, flags: &[&str]) -> Arc<Context> {
    let leader = start(api, flags);
    until(|| leader.borrow().is_some()).await;
    leader.borrow().clone().unwrap()
}

/// Runs a test on one thread, because a session is not `Send`.
pub fn locally(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, test);
}
