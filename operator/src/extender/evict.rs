//! Evicts the pods that the scheduler has chosen, to make room for one that fits nowhere.

use std::{sync::Arc, time::Instant};

use anyhow::Result;
use tranche_runtime::{EventType, ObjectRef};
use tranche_scheduler::{Eviction, EvictionCause};

use crate::{
    index,
    leader::{Context, now},
    pods::Mode,
};

/// Evicts all of the victims. If a dry run shows that one would be refused, it evicts none.
pub async fn evict_victims(ctx: Arc<Context>, eviction: Eviction) {
    let planned_at = Instant::now();
    let preemptor = &eviction.preemptor;
    for mode in [Mode::DryRun, Mode::Real] {
        for (position, (victim, cause)) in eviction.victims.iter().enumerate() {
            let victim = &index::object_ref(victim);
            if let Err(error) = evict(&ctx, victim, *cause, planned_at, mode).await {
                let error = format!("{error:#}");
                tracing::warn!(victim.namespace, victim.name, error, "cannot evict a pod");
                let evicted = match mode {
                    Mode::DryRun => 0,
                    Mode::Real => position,
                };
                ctx.scheduler
                    .lock()
                    .eviction_failed(&eviction, evicted, Some(position), now());
                ctx.scheduler_changed.send_replace(());
                return;
            }
            if mode == Mode::Real {
                tracing::info!(
                    victim.namespace,
                    victim.name,
                    ?cause,
                    preemptor.namespace,
                    preemptor.name,
                    "evicted a pod"
                );
                report(&ctx, victim, *cause).await;
            }
        }
    }
}

async fn evict(
    ctx: &Context,
    victim: &ObjectRef,
    cause: EvictionCause,
    planned_at: Instant,
    mode: Mode,
) -> Result<()> {
    ctx.fence.confirm(planned_at).await?;
    if cause == EvictionCause::ReclaimedOverBudget {
        let reason = index::eviction_reason(cause).as_str();
        return Ok(ctx.pods.delete(victim, reason, note(cause), mode).await?);
    }
    Ok(ctx.pods.evict(victim, mode).await?)
}

/// The pod that needs the room is not named, because it may be another team's.
fn note(cause: EvictionCause) -> &'static str {
    match cause {
        EvictionCause::Reclaimed => {
            "evicted because its GPU memory was borrowed, and a pod within its quota's guarantee now needs it"
        }
        EvictionCause::ReclaimedOverBudget => {
            "evicted despite its disruption budget, because its GPU memory was borrowed, and a pod within \
             its quota's guarantee has waited as long as that quota allows"
        }
        EvictionCause::Preempted => "evicted because a pod of higher priority needs its GPU memory",
    }
}

async fn report(ctx: &Context, victim: &ObjectRef, cause: EvictionCause) {
    let reason = index::eviction_reason(cause).as_str();
    ctx.metrics.evictions(reason).inc();
    ctx.events
        .publish(victim, EventType::Warning, reason, note(cause))
        .await;
}
