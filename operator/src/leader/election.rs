//! Starts a session when this replica's `kube-scheduler` takes the Lease, and ends it when that changes.

use std::{convert::Infallible, future::pending, sync::Arc};

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, runtime::watcher};
use tokio::sync::watch;
use tranche_runtime::{Change, watch_objects};

use super::{config::Config, context::Context, fence::LeaseEpoch, session};
use crate::metrics::Metrics;

/// Keeps the current session in `leader`, and runs `controllers` during each one.
pub async fn run(
    client: Client,
    config: &Config,
    metrics: &Metrics,
    leader: watch::Sender<Option<Arc<Context>>>,
    controllers: impl AsyncFn(&Context),
) -> Result<()> {
    let (set_epoch, mut our_epoch) = watch::channel(None);
    let run_sessions = async {
        loop {
            let epoch = our_epoch.borrow_and_update().clone();
            let lead = async {
                let Some(epoch) = epoch else {
                    return pending().await;
                };
                let ctx = Context::new(client.clone(), config.clone(), metrics.clone(), epoch);
                session::run(Arc::new(ctx), &leader, &controllers).await;
            };
            tokio::select! {
                () = lead => {}
                changed = our_epoch.changed() => changed?,
            }
            leader.send_replace(None);
        }
    };
    tokio::select! {
        result = run_sessions => result,
        never = watch_lease(client.clone(), config, set_epoch) => match never {},
    }
}

/// Keeps the Lease's epoch in `our_epoch` while this replica's scheduler holds it, and `None` otherwise.
async fn watch_lease(
    client: Client,
    config: &Config,
    our_epoch: watch::Sender<Option<LeaseEpoch>>,
) -> Infallible {
    // A scheduler signs with its host name and an id that is new each time it starts.
    let our_prefix = format!("{}_", config.identity);
    let by_name = watcher::Config::default().fields(&format!("metadata.name={}", config.name));
    let on_change = |change| {
        let epoch = match change {
            Change::Apply(lease) => LeaseEpoch::of(&lease),
            Change::Delete(_) => None,
            Change::InitDone { .. } => return,
        };
        let epoch = epoch.filter(|epoch| epoch.holder.starts_with(&our_prefix));
        // A renewal changes the Lease but not its epoch, and must not end the session.
        if *our_epoch.borrow() != epoch {
            our_epoch.send_replace(epoch);
        }
    };
    watch_objects(Api::<Lease>::default_namespaced(client), by_name, on_change).await
}
