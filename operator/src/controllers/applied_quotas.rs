//! Shows each cluster quota, and the default quota, in the namespaces that it covers.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams},
    runtime::watcher,
};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tranche_api::AppliedGpuMemoryQuota;
use tranche_runtime::{Change, watch_objects};

use super::trigger::Trigger;
use crate::{
    index::{AppliedKey, AppliedQuotas},
    leader::{Context, FIELD_MANAGER},
};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two writes of one object.
const TIME_BETWEEN_WRITES: Duration = Duration::from_secs(5);
/// One booking can make thousands of objects stale, and nothing waits for them.
const MAX_WRITES_PER_PASS: usize = 20;
const MAX_PARALLEL_WRITES: usize = 4;

pub async fn run(ctx: &Context) {
    let existing = Mutex::new(AppliedQuotas::default());
    let listed = SetOnce::new();
    let watch = watch_objects(
        Api::all(ctx.client.clone()),
        watcher::Config::default(),
        |change| {
            if matches!(change, Change::InitDone { .. }) {
                // Later lists find it set already.
                let _ = listed.set(());
            }
            existing.lock().observe(change);
        },
    );
    let update = async {
        listed.wait().await;
        keep_current(ctx, &existing).await;
    };
    tokio::select! {
        () = update => {}
        never = watch => match never {},
    }
}

async fn keep_current(ctx: &Context, existing: &Mutex<AppliedQuotas>) {
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    let mut written_at = HashMap::<AppliedKey, Instant>::new();
    loop {
        let reports = ctx.scheduler.lock().quota_reports();
        let mut changes = existing
            .lock()
            .changes(&reports, &ctx.quota_statuses.lock());
        let is_recent = |at: &Instant| at.elapsed() < TIME_BETWEEN_WRITES;
        if changes.is_empty() {
            written_at.retain(|_, at| is_recent(at));
            trigger.next_change().await;
            continue;
        }
        changes.retain(|(key, _)| !written_at.get(key).is_some_and(is_recent));
        changes.sort_by_cached_key(|(key, _)| written_at.get(key).copied());
        changes.truncate(MAX_WRITES_PER_PASS);
        for (key, quota) in &changes {
            match quota {
                Some(_) => written_at.insert(key.clone(), Instant::now()),
                None => written_at.remove(key),
            };
        }
        stream::iter(changes)
            .for_each_concurrent(MAX_PARALLEL_WRITES, |(key, quota)| write(ctx, key, quota))
            .await;
        trigger.next_interval().await;
    }
}

async fn write(ctx: &Context, (namespace, name): AppliedKey, quota: Option<AppliedGpuMemoryQuota>) {
    let api = Api::<AppliedGpuMemoryQuota>::namespaced(ctx.client.clone(), &namespace);
    let result = match quota {
        Some(quota) => {
            let params = PatchParams::apply(FIELD_MANAGER).force();
            api.patch(&name, &params, &Patch::Apply(quota))
                .await
                .map(drop)
        }
        None => api.delete(&name, &DeleteParams::default()).await.map(drop),
    };
    match result {
        Ok(()) => {}
        Err(kube::Error::Api(status)) if status.code == 404 || is_terminating(&status) => {}
        Err(error) => tracing::warn!(namespace, name, %error, "cannot write an applied quota"),
    }
}

/// Whether the request was refused because its namespace is being deleted.
fn is_terminating(status: &kube::core::Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    causes.any(|cause| cause.reason == "NamespaceTerminating")
}
