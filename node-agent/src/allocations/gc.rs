//! Clearing away the files of pods that have ended, and the libraries that only they used.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::time::sleep;
use tranche_api::has_ended;
use tranche_device_plugin::Kubelet;

use crate::{placements::pods_with_processes, provider::Pools, store::PodRecord};

const PERIOD: Duration = Duration::from_secs(5);
/// The kubelet makes a pod's folder a little after it admits the pod.
const YOUTH: Duration = Duration::from_secs(5);
/// Long enough for the audit to tell of a pod's last refusal.
const WAKE: Duration = Duration::from_secs(8);

pub async fn run(pools: &Pools, kubelet: &Kubelet) -> Infallible {
    loop {
        sleep(PERIOD).await;
        if let Err(error) = sweep(pools, kubelet).await {
            tracing::warn!(error = format!("{error:#}"), "cannot clear away ended pods");
        }
    }
}

/// A kubelet that has just started knows of no pods, and one that is still setting a pod up has no
/// folder for it. So a pod has gone if the kubelet says that it has ended, or if both signs agree,
/// and it has no process left.
async fn sweep(pools: &Pools, kubelet: &Kubelet) -> Result<()> {
    let is_old = |pod: &PodRecord| {
        pod.containers
            .values()
            .all(|it| !it.at.elapsed().is_ok_and(|age| age < YOUTH))
    };
    let mut due = Vec::new();
    for (uid, pod) in pools
        .store
        .lock()
        .pods
        .iter()
        .filter(|(_, pod)| is_old(pod))
    {
        let has_folder = pools.kubelet_pods.join(uid).exists();
        if pod
            .ended
            .map_or(!has_folder, |then| then.elapsed() >= WAKE || !has_folder)
        {
            due.push((uid.clone(), has_folder));
        }
    }
    if !due.is_empty() {
        let pods = kubelet.pods().await?;
        let listed = |uid| {
            pods.iter()
                .find(|pod| pod.metadata.uid.as_ref() == Some(uid))
        };
        let running = pods_with_processes();
        let mut store = pools.store.lock();
        for (uid, has_folder) in &due {
            if listed(uid).map_or(!has_folder, has_ended)
                && !running.contains(uid)
                && let Err(error) = store.remove(uid)
            {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot clear away an ended pod"
                );
            }
        }
        pools.reconcile(&mut store);
    }
    let store = pools.store.lock();
    if store.has_every_pod {
        store.remove_unused_libraries()?;
    }
    Ok(())
}
