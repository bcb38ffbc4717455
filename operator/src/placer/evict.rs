//! Carrying out the evictions that the books call for.

use std::{collections::HashSet, sync::Arc, time::Instant};

use anyhow::Result;
use kube::api::PostParams;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::sleep;
use tranche_controller::Id;

use super::term::{RETRY, Term, now};
use crate::books::{Cause, Eviction};

/// Evicts all of the victims or, as far as the API server can foretell, none.
pub async fn evict(term: Arc<Term>, eviction: Eviction) {
    let (claimant, planned) = (&eviction.claimant, Instant::now());
    for dry_run in [true, false] {
        for (at, (victim, cause)) in eviction.victims.iter().enumerate() {
            if let Err(error) = ask(&term, victim, planned, dry_run).await {
                tracing::warn!(
                    victim.namespace,
                    victim.name,
                    error = format!("{error:#}"),
                    "cannot evict a pod"
                );
                let first = if dry_run { 0 } else { at };
                return term.books.lock().eviction_failed(&eviction, first, at, now());
            }
            if dry_run {
                continue;
            }
            tracing::info!(
                victim.namespace,
                victim.name,
                ?cause,
                claimant.namespace,
                claimant.name,
                "evicted"
            );
            term.tell_evicted(victim, *cause).await;
        }
    }
}

impl Term {
    /// NVIDIA's GPU Operator evicts only pods that ask for its own resources, and cannot unload a
    /// driver that others hold.
    pub(super) async fn clear_for_upgrades(&self) {
        if !self.options.evict_for_driver_upgrade {
            return;
        }
        let mut told = HashSet::new();
        loop {
            sleep(RETRY).await;
            let (pods, planned) = (self.books.lock().in_way_of_upgrades(), Instant::now());
            told.retain(|pod| pods.contains(pod));
            for pod in pods {
                match ask(self, &pod, planned, false).await {
                    Ok(()) => {
                        tracing::info!(pod.namespace, pod.name, "evicted for a driver upgrade");
                        self.tell_evicted(&pod, Cause::DriverUpgrade).await;
                    }
                    Err(error) if told.insert(pod.clone()) => {
                        let error = format!("{error:#}");
                        tracing::warn!(
                            pod.namespace,
                            pod.name,
                            error,
                            "a pod holds up a driver upgrade"
                        );
                    }
                    Err(_) => {}
                }
            }
        }
    }

    async fn tell_evicted(&self, victim: &Id, cause: Cause) {
        // The other pod is not named: it may be another team's.
        let note = match cause {
            Cause::Reclaimed => {
                "evicted because its GPU memory was borrowed, and a pod within its guarantee needs it"
            }
            Cause::Preempted => "evicted because a pod of higher priority needs its GPU memory",
            Cause::DriverUpgrade => "evicted because its node's GPU driver is being upgraded",
        };
        self.evictions.add(&[("cause", cause.reason())], 1);
        self.events.tell(victim, false, cause.reason(), note).await;
    }
}

/// Through the eviction API, which holds to disruption budgets and the pod's own grace period.
async fn ask(term: &Term, pod: &Id, planned: Instant, dry_run: bool) -> Result<()> {
    term.confirm(planned).await?;
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    });
    let (pods, params) = (term.pods(pod), PostParams { dry_run, ..PostParams::default() });
    match pods.create_subresource::<_, IgnoredAny>("eviction", &pod.name, &params, &eviction).await
    {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => Ok(result.map(drop)?),
    }
}
