//! Keeps the status of each `GpuMemoryQuota` and `ClusterGpuMemoryQuota` up to date.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::Duration,
};

use futures::{StreamExt, stream};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_api::{ClusterGpuMemoryQuota, GpuMemoryQuota, GpuMemoryQuotaStatus};
use tranche_runtime::ObjectRef;
use tranche_scheduler::Seconds;

use super::trigger::Trigger;
use crate::leader::{Context, now};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two writes of one quota's status, unless its spec has changed.
const SECONDS_BETWEEN_WRITES: Seconds = 5;
/// A status is less urgent than the other controllers' writes, so fewer are sent at once.
const MAX_PARALLEL_STATUS_WRITES: usize = 4;

pub async fn run(ctx: &Context) {
    let mut trigger = Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL);
    // By the quota's UID and the generation of its spec.
    let mut written_at = HashMap::new();
    loop {
        let reports = ctx.scheduler.lock().quota_reports();
        let stale = ctx.quota_statuses.lock().stale(&reports);
        if stale.is_empty() {
            trigger.next_change().await;
            continue;
        }
        written_at.retain(|_, at| now() - *at < SECONDS_BETWEEN_WRITES);
        let mut due = Vec::new();
        for (quota, status) in stale {
            let key = (quota.uid.clone(), status.observed_generation);
            if let Entry::Vacant(entry) = written_at.entry(key) {
                entry.insert(now());
                due.push((quota, status));
            }
        }
        stream::iter(&due)
            .for_each_concurrent(MAX_PARALLEL_STATUS_WRITES, |(quota, status)| {
                write(ctx, quota, status)
            })
            .await;
        trigger.next_interval().await;
    }
}

async fn write(ctx: &Context, quota: &ObjectRef, status: &GpuMemoryQuotaStatus) {
    let mut patch = json!({"status": status});
    // A merge patch removes an old limit only if it says null.
    patch["status"]["limit"] = json!(status.limit);
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    let result = if quota.namespace.is_empty() {
        let api = Api::<ClusterGpuMemoryQuota>::all(ctx.client.clone());
        api.patch_status(&quota.name, &params, &patch)
            .await
            .map(drop)
    } else {
        let api = Api::<GpuMemoryQuota>::namespaced(ctx.client.clone(), &quota.namespace);
        api.patch_status(&quota.name, &params, &patch)
            .await
            .map(drop)
    };
    match result {
        Ok(()) => {}
        Err(kube::Error::Api(status)) if status.code == 404 => {}
        Err(error) => {
            tracing::warn!(quota.namespace, quota.name, %error, "cannot write a quota's status");
        }
    }
}
