//! Tells the cluster of verdicts: a condition on each pod, events, and evictions.

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::json;
use tokio::{sync::watch, time::timeout};
use tranche_api::{
    condition,
    names::{
        LIMITED,
        events::{EVICTION_FAILED, OVER_LIMIT, TAKEN_WITHOUT_SHARE, WITHOUT_SHARE},
    },
    pod_condition,
};
use tranche_device_plugin::Kubelet;
use tranche_runtime::{EventType, Events, metrics::Counts};

use super::verdict::Verdict;
use crate::Options;

/// What an evicted pod gets, whatever it asked for: its neighbours are short of memory meanwhile.
const GRACE_SECONDS: u32 = 5;
const PATIENCE: Duration = Duration::from_secs(5);
/// The pause after a failed write. It doubles, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a pod with no verdict is remembered, so that one which uses a card in bursts is not told
/// each time.
const MEMORY: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Report,
    Evict,
}

/// Attempts at one action that have failed in a row.
struct Failures {
    action: Action,
    pause: Duration,
    next_try: Instant,
}

/// What has been done about one pod.
struct History {
    last_verdict: Instant,
    /// The reason and the message that it was last given.
    told: Option<(String, String)>,
    /// Whether it has been evicted, or found to be deleted.
    is_gone: bool,
    failures: Option<Failures>,
}

impl History {
    fn new(told: Option<(String, String)>) -> Self {
        Self {
            last_verdict: Instant::now(),
            told,
            is_gone: false,
            failures: None,
        }
    }

    fn is_due(&self, verdict: &Verdict, action: Action, now: Instant) -> bool {
        // The figures of a fault change all the time. Those of a limit change with a resize.
        let was_told = self.told.as_ref().is_some_and(|(reason, message)| {
            reason == verdict.finding.reason()
                && (!verdict.finding.is_in_force() || *message == verdict.message)
        });
        let must_wait = self
            .failures
            .as_ref()
            .is_some_and(|failures| failures.action == action && now < failures.next_try);
        !self.is_gone && !must_wait && (action == Action::Evict || !was_told)
    }

    /// Notes a failure, and says whether it is the first in a row.
    fn fail(&mut self, action: Action, now: Instant) -> bool {
        let earlier = self
            .failures
            .take()
            .filter(|failures| failures.action == action);
        let pause = earlier
            .as_ref()
            .map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause));
        self.failures = Some(Failures {
            action,
            pause,
            next_try: now + pause,
        });
        earlier.is_none()
    }
}

pub struct Notifier<'a> {
    client: Client,
    events: &'a Events,
    options: &'a Options,
    evictions: &'a Counts,
    /// By UID.
    pods: HashMap<String, History>,
}

impl<'a> Notifier<'a> {
    pub fn new(
        client: Client,
        events: &'a Events,
        options: &'a Options,
        evictions: &'a Counts,
    ) -> Self {
        evictions.add(&[("node", &options.node_name)], 0);
        Self {
            client,
            events,
            options,
            evictions,
            pods: HashMap::new(),
        }
    }

    pub async fn run(
        mut self,
        kubelet: &Kubelet,
        mut verdicts: watch::Receiver<Vec<Verdict>>,
    ) -> Infallible {
        // After a restart, most pods have their condition already.
        for pod in kubelet.pods().await.unwrap_or_default() {
            let said = pod_condition(&pod, LIMITED);
            let said = said.and_then(|it| it.reason.clone().zip(it.message.clone()));
            self.pods
                .extend(pod.uid().map(|uid| (uid, History::new(said))));
        }
        while verdicts.changed().await.is_ok() {
            let current = verdicts.borrow_and_update().clone();
            self.tell_all(current, Instant::now()).await;
        }
        std::future::pending().await
    }

    async fn tell_all(&mut self, mut verdicts: Vec<Verdict>, now: Instant) {
        verdicts.sort_by_key(|verdict| (!verdict.evict, verdict.finding.is_in_force()));
        for verdict in &verdicts {
            let uid = &verdict.pod.uid;
            let mut history = self.pods.remove(uid).unwrap_or_else(|| History::new(None));
            history.last_verdict = now;
            self.tell(verdict, &mut history, now).await;
            self.pods.insert(uid.clone(), history);
        }
        self.pods
            .retain(|_, history| now - history.last_verdict < MEMORY);
    }

    async fn tell(&self, verdict: &Verdict, history: &mut History, now: Instant) {
        let action = if verdict.evict && self.options.evict {
            Action::Evict
        } else {
            Action::Report
        };
        if !history.is_due(verdict, action, now) {
            return;
        }
        let write = async {
            match action {
                Action::Report => self.write_conditions(verdict, action).await,
                Action::Evict => self.evict(verdict).await,
            }
        };
        let Verdict {
            pod,
            finding,
            message,
            ..
        } = verdict;
        let answer = timeout(PATIENCE, write)
            .await
            .context("the API server did not answer");
        match answer.and_then(|written| Ok(written?)) {
            Ok(()) => {
                history.told = Some((finding.reason().into(), message.clone()));
                history.is_gone = action == Action::Evict;
                history.failures = None;
                self.evictions
                    .add(&[("node", &self.options.node_name)], history.is_gone.into());
                if !finding.is_in_force() {
                    self.warn(verdict, action).await;
                }
            }
            Err(error) if means_gone(&error, action) => history.is_gone = true,
            Err(error) => {
                let is_first = history.fail(action, now);
                if action == Action::Report {
                    tracing::warn!(pod.namespace, pod.name, %error, "cannot report on a pod");
                    return;
                }
                tracing::warn!(pod.namespace, pod.name, %error, "cannot evict a pod");
                if is_first {
                    let note = format!(
                        "the node could not evict the pod, and will try again: {error}. GPU memory: {message}"
                    );
                    self.events
                        .publish(pod, EventType::Warning, EVICTION_FAILED, &note)
                        .await;
                }
            }
        }
    }

    fn pods_beside(&self, verdict: &Verdict) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &verdict.pod.namespace)
    }

    async fn write_conditions(&self, verdict: &Verdict, action: Action) -> kube::Result<()> {
        let Verdict {
            pod,
            finding,
            message,
            ..
        } = verdict;
        let mut conditions = Vec::new();
        if finding.has_share() {
            let (holds, reason) = (finding.is_in_force(), finding.reason());
            conditions.push(condition(&[], LIMITED, holds, reason, message.clone()));
        }
        if action == Action::Evict {
            let reason = event_reason(verdict, action);
            conditions.push(condition(
                &[],
                "DisruptionTarget",
                true,
                reason,
                message.clone(),
            ));
        }
        if conditions.is_empty() {
            return Ok(());
        }
        // A UID cannot be changed, so naming it keeps this off a successor of the same name.
        let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": conditions}});
        let (params, patch) = (PatchParams::default(), Patch::Strategic(patch));
        self.pods_beside(verdict)
            .patch_status(&pod.name, &params, &patch)
            .await
            .map(drop)
    }

    /// Not through the eviction API, where a pod could shelter behind its own budget.
    async fn evict(&self, verdict: &Verdict) -> kube::Result<()> {
        let (pods, pod) = (self.pods_beside(verdict), &verdict.pod);
        let this_pod = Preconditions {
            uid: Some(pod.uid.clone()),
            resource_version: None,
        };
        let params = DeleteParams::default()
            .grace_period(GRACE_SECONDS)
            .preconditions(this_pod);
        // A pod that will stay must not be marked as disrupted, which Jobs act on.
        pods.delete(&pod.name, &params.clone().dry_run()).await?;
        if let Err(error) = self.write_conditions(verdict, Action::Evict).await {
            tracing::warn!(pod.namespace, pod.name, %error, "cannot say why a pod is evicted");
        }
        pods.delete(&pod.name, &params).await.map(drop)
    }

    async fn warn(&self, verdict: &Verdict, action: Action) {
        let Verdict {
            pod,
            finding,
            message,
            ..
        } = verdict;
        let reason = event_reason(verdict, action);
        tracing::warn!(
            pod.namespace,
            pod.name,
            reason,
            detail = message,
            "a limit is not in force"
        );
        let lead = match action {
            Action::Report => "GPU memory",
            Action::Evict if finding.has_share() => "evicted for staying over its GPU memory",
            Action::Evict => "evicted for staying on other pods' GPU memory",
        };
        self.events
            .publish(
                pod,
                EventType::Warning,
                reason,
                &format!("{lead}: {message}"),
            )
            .await;
    }
}

fn event_reason(verdict: &Verdict, action: Action) -> &'static str {
    match (action, verdict.finding.has_share()) {
        (Action::Report, true) => verdict.finding.reason(),
        (Action::Report, false) => WITHOUT_SHARE,
        (Action::Evict, true) => OVER_LIMIT,
        (Action::Evict, false) => TAKEN_WITHOUT_SHARE,
    }
}

/// Whether the pod has been deleted, or its name has passed to another. An admission policy or a
/// webhook may refuse with any other status.
fn means_gone(error: &anyhow::Error, action: Action) -> bool {
    let Some(kube::Error::Api(status)) = error.downcast_ref() else {
        return false;
    };
    match (status.code, action) {
        (404, _) => true,
        (409, Action::Evict) => status.message.contains("UID"),
        (422, Action::Report) => status.message.contains("metadata.uid"),
        _ => false,
    }
}

#[cfg(test)]
#[path = "enforce/tests.rs"]
mod tests;
