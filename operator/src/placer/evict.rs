//! Carrying out the evictions that the books call for.

use std::{sync::Arc, time::Instant};

use anyhow::Result;
use kube::api::PostParams;
use serde::de::IgnoredAny;
use serde_json::json;
use tranche_runtime::{EventType, ObjectRef};

use super::term::{Term, now};
use tranche_scheduler::{Cause, Eviction};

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
                return term
                    .books
                    .lock()
                    .eviction_failed(&eviction, first, at, now());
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
    /// The eviction API holds to disruption budgets and the pod's own grace period. The term must have
    /// been confirmed.
    pub(super) async fn request_eviction(
        &self,
        pod: &ObjectRef,
        params: &PostParams,
    ) -> kube::Result<()> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let pods = self.pods(pod);
        match pods
            .create_subresource("eviction", &pod.name, params, &eviction)
            .await
        {
            Ok(IgnoredAny) => Ok(()),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn tell_evicted(&self, victim: &ObjectRef, cause: Cause) {
        // The other pod is not named: it may be another team's.
        let note = match cause {
            Cause::Reclaimed => {
                "evicted because its GPU memory was borrowed, and a pod within its guarantee needs it"
            }
            Cause::Preempted => "evicted because a pod of higher priority needs its GPU memory",
            Cause::DriverUpgrade => "evicted because its node's GPU driver is being upgraded",
        };
        self.evictions.add(&[("cause", cause.reason())], 1);
        self.events
            .publish(victim, EventType::Warning, cause.reason(), note)
            .await;
    }
}

async fn ask(term: &Term, pod: &ObjectRef, planned: Instant, dry_run: bool) -> Result<()> {
    term.confirm(planned).await?;
    Ok(term
        .request_eviction(
            pod,
            &PostParams {
                dry_run,
                ..PostParams::default()
            },
        )
        .await?)
}
