//! The loop that `driver_upgrade`, `failed_cards` and `no_room` share. It evicts the pods that must leave
//! a node or a card, and tells each pod that stays why it does.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::ResourceExt;
use tranche_api::reasons::EventReason;
use tranche_runtime::{EventType, ObjectRef};

use super::trigger::Trigger;
use crate::{
    leader::{Context, MAX_PARALLEL_WRITES},
    pods::Mode,
};

/// The label that a Deployment gives its ReplicaSets' pods.
pub const TEMPLATE_HASH: &str = "pod-template-hash";

/// How soon a pod that was spared is looked at again. A controller may have adopted it by then.
const REVIEW_INTERVAL: Duration = Duration::from_secs(60);
/// How soon the event on a pod that stays is written again. Events usually expire after an hour.
const EVENT_INTERVAL: Duration = Duration::from_mins(30);

/// One reason for pods to leave.
pub trait Evacuation {
    /// The reason of the event on a pod that is evicted.
    const EVICTED: EventReason;
    /// The reason of the event on a pod that stays.
    const NOT_EVICTED: EventReason;
    /// Why the pods must leave, as a clause for both events.
    const CAUSE: &'static str;

    /// The pods that must leave, now or after a grace period.
    fn candidates(&mut self, ctx: &Context) -> Vec<Candidate>;

    /// Why this pod may not be evicted, and what its owner can do about that.
    fn reason_to_spare(&self, pod: &Pod) -> Option<String>;
}

/// Spares all but the pods of Deployments and StatefulSets, which are made again at no cost to their
/// owners. An eviction would count against a Job, and would be the end of a bare pod.
pub fn reason_if_not_replaced(pod: &Pod) -> Option<String> {
    let replaces_pod = |owner: &OwnerReference| {
        let is_deployment = owner.kind == "ReplicaSet" && pod.labels().contains_key(TEMPLATE_HASH);
        owner.controller == Some(true)
            && owner.api_version.starts_with("apps/")
            && (is_deployment || owner.kind == "StatefulSet")
    };
    let is_replaced = pod.owner_references().iter().any(replaces_pod);
    let reason = "it belongs to no Deployment or StatefulSet. Create it again to get another card";
    (!is_replaced).then(|| reason.into())
}

pub struct Candidate {
    pub pod: ObjectRef,
    /// False during the grace period.
    pub is_due: bool,
}

/// What is remembered of a pod from one pass to the next.
#[derive(Default)]
struct Progress {
    next_attempt: Option<Instant>,
    /// The reason that the pod was last given for staying, and when.
    last_event: Option<(String, Instant)>,
}

enum Outcome {
    Evicted,
    Gone,
    /// The evacuation's own rules keep the pod.
    Spared(String),
    /// The API server keeps it, usually for a disruption budget.
    Refused(String),
}

pub async fn run<E: Evacuation>(ctx: &Context, mut evacuation: E) {
    ctx.metrics.evictions(E::EVICTED.as_str());
    let mut trigger = Trigger::new(&ctx.scheduler_changed, ctx.config.timing.retry_interval);
    let mut due = HashMap::<ObjectRef, Progress>::new();
    loop {
        let candidates = evacuation.candidates(ctx);
        let mut earlier = std::mem::take(&mut due);
        if candidates.is_empty() {
            trigger.next_change().await;
            continue;
        }
        for candidate in candidates.into_iter().filter(|candidate| candidate.is_due) {
            let progress = earlier.remove(&candidate.pod).unwrap_or_default();
            // A pod on two failed cards is a candidate twice.
            due.entry(candidate.pod).or_insert(progress);
        }
        let planned_at = Instant::now();
        let ready = due
            .iter_mut()
            .filter(|(_, progress)| progress.next_attempt.is_none_or(|at| at <= planned_at));
        stream::iter(ready)
            .for_each_concurrent(MAX_PARALLEL_WRITES, |(pod, progress)| {
                evict_and_report(ctx, &evacuation, pod, progress, planned_at)
            })
            .await;
        trigger.next_interval().await;
    }
}

async fn evict_and_report<E: Evacuation>(
    ctx: &Context,
    evacuation: &E,
    pod: &ObjectRef,
    progress: &mut Progress,
    planned_at: Instant,
) {
    let outcome = try_to_evict(ctx, evacuation, pod, planned_at).await;
    let pause = match outcome {
        Ok(Outcome::Refused(_)) | Err(_) => ctx.config.timing.retry_interval * 2,
        Ok(_) => REVIEW_INTERVAL,
    };
    progress.next_attempt = Some(Instant::now() + pause);
    match outcome {
        Ok(Outcome::Gone) => {}
        Ok(Outcome::Evicted) => {
            let reason = E::EVICTED.as_str();
            tracing::info!(pod.namespace, pod.name, cause = reason, "evicted a pod");
            ctx.metrics.evictions(reason).inc();
            let note = format!("evicted because {}", E::CAUSE);
            ctx.events
                .publish(pod, EventType::Warning, reason, &note)
                .await;
        }
        Ok(Outcome::Spared(why) | Outcome::Refused(why)) => {
            if let Some((last_why, at)) = &progress.last_event
                && *last_why == why
                && at.elapsed() <= EVENT_INTERVAL
            {
                return;
            }
            let note = format!("{}, but the pod is not evicted: {why}", E::CAUSE);
            tracing::warn!(
                pod.namespace,
                pod.name,
                note,
                "a pod that should leave is not evicted"
            );
            ctx.events
                .publish(pod, EventType::Warning, E::NOT_EVICTED.as_str(), &note)
                .await;
            progress.last_event = Some((why, Instant::now()));
        }
        Err(error) => {
            let error = format!("{error:#}");
            tracing::warn!(pod.namespace, pod.name, error, "cannot evict a pod");
        }
    }
}

async fn try_to_evict(
    ctx: &Context,
    evacuation: &impl Evacuation,
    id: &ObjectRef,
    planned_at: Instant,
) -> Result<Outcome> {
    let pod = ctx.pods.get(id).await?;
    let Some(pod) = pod.filter(|pod| pod.metadata.deletion_timestamp.is_none()) else {
        return Ok(Outcome::Gone);
    };
    if let Some(why) = evacuation.reason_to_spare(&pod) {
        return Ok(Outcome::Spared(why));
    }
    ctx.fence.confirm(planned_at).await?;
    match ctx.pods.evict(id, Mode::Real).await {
        Ok(()) => Ok(Outcome::Evicted),
        Err(kube::Error::Api(status)) => Ok(Outcome::Refused(status.message)),
        Err(error) => Err(error.into()),
    }
}
