//! Evicting the pods that must leave a node or a card, and telling those that stay why they do.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use tokio::time::sleep;
use tranche_runtime::{EventType, Lenient, ObjectRef};

use super::{
    failed_cards::FailedCards,
    term::{PARALLEL, RETRY, Term},
};

/// How soon an eviction that was refused is asked for again.
const AFTER_REFUSAL: Duration = Duration::from_secs(2);
/// How soon any other pod is looked at again. It may have been adopted.
const REVIEW: Duration = Duration::from_secs(60);
/// Events usually last an hour.
const RETELL: Duration = Duration::from_mins(30);

/// One reason for pods to leave.
pub trait Evacuation {
    /// The reason of the event on a pod that is evicted.
    const EVICTED: &'static str;
    /// The reason of the event on one that stays.
    const STAYS: &'static str;
    /// Why they must leave, for both events.
    const CAUSE: &'static str;

    /// The pods that should have left by now.
    fn due(&mut self, term: &Term) -> Vec<ObjectRef>;

    /// Why this one may not be evicted, and what to do about that.
    fn objection(&self, pod: &Pod) -> Option<String>;
}

struct Progress {
    next_look: Instant,
    /// Why it was last told that it stays, and when.
    told: Option<(String, Instant)>,
}

enum Outcome {
    Evicted,
    Gone,
    Spared(String),
    Refused(String),
}

impl Term {
    /// Moves the pods that must not stay where they are, for as long as the term lasts.
    pub(super) async fn move_pods(&self) {
        tokio::join!(
            self.evacuate(self.options.driver_upgrades),
            self.evacuate(FailedCards::new(self.options.evict_from_failed_card_after)),
            self.keep_replicas_apart(),
        );
    }

    async fn evacuate<E: Evacuation>(&self, mut evacuation: E) {
        self.evictions.add(&[("cause", E::EVICTED)], 0);
        let mut known = HashMap::<ObjectRef, Progress>::new();
        loop {
            sleep(RETRY).await;
            let due = evacuation.due(self);
            let planned = Instant::now();
            let with_progress = |pod: ObjectRef| {
                let progress = known.remove(&pod);
                (
                    pod,
                    progress.unwrap_or(Progress {
                        next_look: planned,
                        told: None,
                    }),
                )
            };
            known = due.into_iter().map(with_progress).collect();
            let ready = known
                .iter_mut()
                .filter(|(_, progress)| progress.next_look <= planned);
            let advance = stream::iter(ready).for_each_concurrent(PARALLEL, |(pod, progress)| {
                self.advance(&evacuation, pod, progress, planned)
            });
            advance.await;
        }
    }

    async fn advance<E: Evacuation>(
        &self,
        evacuation: &E,
        pod: &ObjectRef,
        progress: &mut Progress,
        planned: Instant,
    ) {
        let outcome = self.try_to_evict(evacuation, pod, planned).await;
        let may_pass = matches!(outcome, Ok(Outcome::Refused(_)) | Err(_));
        progress.next_look = Instant::now() + if may_pass { AFTER_REFUSAL } else { REVIEW };
        match outcome {
            Ok(Outcome::Gone) => {}
            Ok(Outcome::Evicted) => {
                tracing::info!(pod.namespace, pod.name, cause = E::EVICTED, "evicted");
                self.evictions.add(&[("cause", E::EVICTED)], 1);
                let note = format!("evicted because {}", E::CAUSE);
                self.events
                    .publish(pod, EventType::Warning, E::EVICTED, &note)
                    .await;
            }
            Ok(Outcome::Spared(why) | Outcome::Refused(why)) => {
                let told = progress.told.as_ref();
                if told.is_none_or(|(before, when)| *before != why || when.elapsed() > RETELL) {
                    let note = format!("{}, but the pod is not evicted: {why}", E::CAUSE);
                    tracing::warn!(pod.namespace, pod.name, note, "a pod stays where it is");
                    self.events
                        .publish(pod, EventType::Warning, E::STAYS, &note)
                        .await;
                    progress.told = Some((why, Instant::now()));
                }
            }
            Err(error) => {
                let error = format!("{error:#}");
                tracing::warn!(pod.namespace, pod.name, error, "cannot evict a pod");
            }
        }
    }

    async fn try_to_evict(
        &self,
        evacuation: &impl Evacuation,
        id: &ObjectRef,
        planned: Instant,
    ) -> Result<Outcome> {
        let pod = Lenient::api(self.pods(id)).get_opt(&id.name).await?;
        let is_staying =
            |pod: &Pod| ObjectRef::of(pod) == *id && pod.metadata.deletion_timestamp.is_none();
        let Some(pod) = pod.and_then(Lenient::into_readable).filter(is_staying) else {
            return Ok(Outcome::Gone);
        };
        if let Some(why) = evacuation.objection(&pod) {
            return Ok(Outcome::Spared(why));
        }
        self.confirm(planned).await?;
        match self.request_eviction(id, &PostParams::default()).await {
            Ok(()) => Ok(Outcome::Evicted),
            Err(kube::Error::Api(status)) => Ok(Outcome::Refused(status.message)),
            Err(error) => Err(error.into()),
        }
    }
}
