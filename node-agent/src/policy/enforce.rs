//! Acts on what the audit finds of each pod: sets its condition, warns it, or deletes it.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};
use tokio::{sync::watch, time::timeout};
use tranche_api::{condition, names::LIMITED, pod_condition, reasons::EventReason};
use tranche_device_plugin::Kubelet;
use tranche_runtime::{EventType, Events};

use super::{
    audit::Evaluation,
    eviction::{evict, write_conditions},
    limit_status::LimitStatus,
};
use crate::{channels::next, config::Options};

const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a failed write, which doubles with each.
const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How long a pod with no status is remembered, so that one which uses a card in bursts is not
/// warned each time.
const HISTORY_RETENTION: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Report,
    Evict,
}

/// Attempts at one action that have failed in a row.
struct Failures {
    action: Action,
    backoff: Duration,
    next_try: Instant,
}

/// What a pod was last told.
struct Reported {
    reason: String,
    message: String,
}

/// What has been done about one pod.
struct History {
    last_seen: Instant,
    reported: Option<Reported>,
    /// Whether it has been evicted, or found to be deleted.
    is_gone: bool,
    failures: Option<Failures>,
}

impl Reported {
    fn of(pod: &Pod) -> Option<Self> {
        let condition = pod_condition(pod, LIMITED)?;
        Some(Self {
            reason: condition.reason.clone()?,
            message: condition.message.clone()?,
        })
    }

    /// The figures of a violation change all the time. Those of a limit change with a resize.
    fn covers(&self, status: &LimitStatus) -> bool {
        self.reason == status.finding.reason()
            && (!status.finding.is_in_force() || self.message == status.message)
    }
}

impl History {
    fn new(reported: Option<Reported>) -> Self {
        Self {
            last_seen: Instant::now(),
            reported,
            is_gone: false,
            failures: None,
        }
    }

    fn is_due(&self, status: &LimitStatus, action: Action, now: Instant) -> bool {
        let was_reported = self
            .reported
            .as_ref()
            .is_some_and(|last| last.covers(status));
        let must_wait = self
            .failures
            .as_ref()
            .is_some_and(|failures| failures.action == action && now < failures.next_try);
        !self.is_gone && !must_wait && (action == Action::Evict || !was_reported)
    }

    fn note_success(&mut self, status: &LimitStatus, action: Action) {
        self.reported = Some(Reported {
            reason: status.finding.reason().into(),
            message: status.message.clone(),
        });
        self.is_gone = action == Action::Evict;
        self.failures = None;
    }

    /// Says whether the failure is the first in a row.
    fn note_failure(&mut self, action: Action, now: Instant) -> bool {
        let earlier = self
            .failures
            .take()
            .filter(|failures| failures.action == action);
        let backoff = match &earlier {
            Some(last) => MAX_BACKOFF.min(2 * last.backoff),
            None => INITIAL_BACKOFF,
        };
        self.failures = Some(Failures {
            action,
            backoff,
            next_try: now + backoff,
        });
        earlier.is_none()
    }
}

pub struct Enforcer<'a> {
    client: Client,
    events: &'a Events,
    may_evict: bool,
    eviction_count: &'a watch::Sender<u64>,
    /// By the pod's UID.
    histories: HashMap<String, History>,
}

impl<'a> Enforcer<'a> {
    pub fn new(
        client: Client,
        events: &'a Events,
        options: &Options,
        eviction_count: &'a watch::Sender<u64>,
    ) -> Self {
        Self {
            client,
            events,
            may_evict: options.evict,
            eviction_count,
            histories: HashMap::new(),
        }
    }

    pub async fn run(
        mut self,
        kubelet: &Kubelet,
        mut evaluations: watch::Receiver<Option<Arc<Evaluation>>>,
    ) -> Infallible {
        // After a restart, most pods have their condition already.
        for pod in kubelet.pods().await.unwrap_or_default() {
            if let Some(uid) = pod.uid() {
                self.histories.insert(uid, History::new(Reported::of(&pod)));
            }
        }
        loop {
            let statuses = next(&mut evaluations).await.statuses.clone();
            self.enforce_all(statuses, Instant::now()).await;
        }
    }

    async fn enforce_all(&mut self, mut statuses: Vec<LimitStatus>, now: Instant) {
        // The most urgent come first.
        statuses.sort_by_key(|status| (!status.is_eviction_due, status.finding.is_in_force()));
        for status in &statuses {
            let uid = &status.pod.uid;
            let mut history = self
                .histories
                .remove(uid)
                .unwrap_or_else(|| History::new(None));
            history.last_seen = now;
            self.enforce(status, &mut history, now).await;
            self.histories.insert(uid.clone(), history);
        }
        self.histories
            .retain(|_, history| now - history.last_seen < HISTORY_RETENTION);
    }

    async fn enforce(&self, status: &LimitStatus, history: &mut History, now: Instant) {
        let action = if status.is_eviction_due && self.may_evict {
            Action::Evict
        } else {
            Action::Report
        };
        if !history.is_due(status, action, now) {
            return;
        }
        let pod = &status.pod;
        match self.perform(status, action).await {
            Ok(()) => {
                history.note_success(status, action);
                if action == Action::Evict {
                    self.eviction_count.send_modify(|count| *count += 1);
                }
                if !status.finding.is_in_force() {
                    self.warn(status, action).await;
                }
            }
            Err(error) if means_gone(&error, action) => history.is_gone = true,
            Err(error) if action == Action::Report => {
                history.note_failure(action, now);
                tracing::warn!(pod.namespace, pod.name, %error, "cannot set a pod's condition");
            }
            Err(error) => {
                tracing::warn!(pod.namespace, pod.name, %error, "cannot evict a pod");
                let is_first_failure = history.note_failure(action, now);
                if is_first_failure {
                    let note = format!(
                        "the node could not evict the pod, and will try again: {error}. It is to \
                         be evicted because {}",
                        status.message
                    );
                    let reason = EventReason::EvictionFailed.as_str();
                    self.events
                        .publish(pod, EventType::Warning, reason, &note)
                        .await;
                }
            }
        }
    }

    async fn perform(&self, status: &LimitStatus, action: Action) -> Result<()> {
        let LimitStatus {
            pod,
            finding,
            message,
            ..
        } = status;
        let (is_in_force, reason) = (finding.is_in_force(), finding.reason());
        let limited = || condition(&[], LIMITED, is_in_force, reason, message.clone());
        let conditions = Vec::from_iter(finding.has_share().then(limited));
        let write = async {
            match action {
                Action::Report => write_conditions(&self.client, pod, &conditions).await,
                Action::Evict => {
                    evict(
                        &self.client,
                        pod,
                        eviction_reason(status),
                        message,
                        conditions,
                    )
                    .await
                }
            }
        };
        let written = timeout(WRITE_TIMEOUT, write).await;
        Ok(written.context("the API server did not answer")??)
    }

    async fn warn(&self, status: &LimitStatus, action: Action) {
        let LimitStatus { pod, message, .. } = status;
        let reason = event_reason(status, action);
        tracing::warn!(
            pod.namespace,
            pod.name,
            reason,
            detail = message,
            "a limit is not in force"
        );
        let summary = match action {
            Action::Report => "GPU memory",
            Action::Evict if status.finding.has_share() => {
                "evicted for staying over its GPU memory"
            }
            Action::Evict => "evicted for staying on other pods' GPU memory",
        };
        let note = format!("{summary}: {message}");
        self.events
            .publish(pod, EventType::Warning, reason, &note)
            .await;
    }
}

fn event_reason(status: &LimitStatus, action: Action) -> &'static str {
    let has_share = status.finding.has_share();
    match action {
        Action::Report if has_share => status.finding.reason(),
        Action::Report => EventReason::WithoutShare.as_str(),
        Action::Evict => eviction_reason(status).as_str(),
    }
}

fn eviction_reason(status: &LimitStatus) -> EventReason {
    if status.finding.has_share() {
        EventReason::OverLimit
    } else {
        EventReason::TakenWithoutShare
    }
}

/// Whether the pod has been deleted, or its name has passed to another. An admission policy or a
/// webhook may refuse with any other status.
fn means_gone(error: &anyhow::Error, action: Action) -> bool {
    let Some(kube::Error::Api(response)) = error.downcast_ref() else {
        return false;
    };
    match (response.code, action) {
        (404, _) => true,
        (409, Action::Evict) => response.message.contains("UID"),
        (422, Action::Report) => response.message.contains("metadata.uid"),
        _ => false,
    }
}

#[cfg(test)]
mod tests;
