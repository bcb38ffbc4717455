//! Garbage collection: the files of pods that have ended, and the libraries that only they used.

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::sleep;
use tranche_api::has_ended;
use tranche_device_plugin::Kubelet;

use super::{manager::Manager, record::PodRecord, snapshot::Snapshot};
use crate::{blocking::unblock, host::cgroup::pods_with_processes};

const INTERVAL: Duration = Duration::from_secs(5);
/// The kubelet makes a pod's folder a little after it admits the pod.
const MIN_AGE: Duration = Duration::from_secs(5);
/// How long an ended pod's files are kept, so that the audit can report its last refusal.
const RETENTION: Duration = Duration::from_secs(8);

/// A pod that may have gone.
struct Candidate {
    uid: String,
    has_kubelet_folder: bool,
}

pub async fn run(manager: &Arc<Manager>, kubelet: &Kubelet) -> Infallible {
    loop {
        sleep(INTERVAL).await;
        if let Err(error) = collect(manager.clone(), kubelet).await {
            let error = format!("{error:#}");
            tracing::warn!(error, "cannot remove the files of ended pods");
        }
    }
}

async fn collect(manager: Arc<Manager>, kubelet: &Kubelet) -> Result<()> {
    let candidates = candidates(&manager.snapshot(), kubelet.pods_folder());
    let mut ended = Vec::new();
    if !candidates.is_empty() {
        let listed = kubelet.pods().await?;
        ended.extend(candidates.into_iter().filter(|pod| pod.has_ended(&listed)));
    }
    unblock(move || {
        release(&manager, &ended);
        manager.remove_unused_libraries()
    })
    .await
}

fn candidates(snapshot: &Snapshot, kubelet_pods: &Path) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for (uid, record) in &snapshot.records {
        if is_recently_allocated(record) {
            continue;
        }
        let has_kubelet_folder = kubelet_pods.join(uid).exists();
        let is_past_retention = record.ended_at.is_some_and(|at| at.elapsed() >= RETENTION);
        if is_past_retention || !has_kubelet_folder {
            candidates.push(Candidate {
                uid: uid.clone(),
                has_kubelet_folder,
            });
        }
    }
    candidates
}

fn is_recently_allocated(record: &PodRecord) -> bool {
    record.containers.values().any(|allocation| {
        let age = allocation.allocated_at.elapsed();
        age.is_ok_and(|age| age < MIN_AGE)
    })
}

impl Candidate {
    /// A kubelet that has just started lists no pods, and one that is still setting a pod up has no
    /// folder for it. So a pod has ended if the kubelet says so, or if both signs agree.
    fn has_ended(&self, listed: &[Pod]) -> bool {
        let uid = Some(&self.uid);
        match listed.iter().find(|pod| pod.metadata.uid.as_ref() == uid) {
            Some(pod) => has_ended(pod),
            None => !self.has_kubelet_folder,
        }
    }
}

/// Releases those that have no process left.
fn release(manager: &Manager, ended: &[Candidate]) {
    if ended.is_empty() {
        return;
    }
    let running = pods_with_processes();
    for pod in ended.iter().filter(|pod| !running.contains(&pod.uid)) {
        if let Err(error) = manager.release(&pod.uid) {
            let error = format!("{error:#}");
            tracing::warn!(error, "cannot remove the files of an ended pod");
        }
    }
}
