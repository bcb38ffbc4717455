//! Tells each elastic pod's owner whether it is parked, and evicts the pods that cannot be parked for a
//! booking.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::{Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{Api, Client, api::ListParams};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tranche_api::{
    names::{GPU_MEMORY, PARKED},
    pod_condition,
    reasons::{EventReason, ParkedReason},
};
use tranche_runtime::{EventType, Events};

use crate::{
    channels::changed,
    elastic::{ElasticReport, PodReport},
    policy::{evict, write_conditions},
};

/// The least time between two writes for one pod. States that last for less may not be shown.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The least time between two events of one pod with one reason. Busy pods are parked at every turn.
const EVENT_INTERVAL: Duration = Duration::from_secs(300);
const TIMEOUT: Duration = Duration::from_secs(5);
const NO_ANSWER: &str = "the API server did not answer";

/// What has been done about one pod.
#[derive(Default)]
struct History {
    condition: Option<PodCondition>,
    events: HashMap<EventReason, Instant>,
    is_evicted: bool,
}

pub struct ParkingStatus<'a> {
    pub client: &'a Client,
    pub events: &'a Events,
    pub eviction_count: &'a watch::Sender<u64>,
}

impl ParkingStatus<'_> {
    pub async fn run(self, mut reports: watch::Receiver<Arc<ElasticReport>>) -> Infallible {
        let mut histories = HashMap::<String, History>::new();
        loop {
            let report = reports.borrow_and_update().clone();
            histories.retain(|uid, _| report.pods.contains_key(uid));
            let mut has_failed = false;
            for (uid, pod) in report.pods.iter().filter(|(_, pod)| !pod.has_ended) {
                let history = histories.entry(uid.clone()).or_default();
                let evicted = self.evict_if_due(pod, history).await;
                if let Err(error) = evicted.and(self.write_condition(pod, history).await) {
                    let error = format!("{error:#}");
                    tracing::warn!(
                        pod.id.namespace,
                        pod.id.name,
                        error,
                        "cannot update an elastic pod"
                    );
                    has_failed = true;
                }
            }
            if has_failed {
                sleep(RETRY_INTERVAL).await;
            } else {
                sleep(MIN_INTERVAL).await;
                changed(&mut reports).await;
            }
        }
    }

    async fn evict_if_due(&self, pod: &PodReport, history: &mut History) -> Result<()> {
        if !pod.is_to_be_evicted || history.is_evicted {
            return Ok(());
        }
        let why = pod
            .why_not_parked
            .as_deref()
            .unwrap_or("it did not leave the card in time");
        let note = format!(
            "another pod has booked the GPU memory that this one held beyond its share, and this one \
             could not be parked, because {why}. To be sure of the memory, raise its {GPU_MEMORY}"
        );
        let reason = EventReason::BurstEvicted;
        let evicted = write(evict(self.client, &pod.id, reason, &note, Vec::new())).await;
        if let Err(error) = &evicted {
            let note = format!("the node could not evict the pod, and will try again: {error}");
            self.publish(pod, history, EventReason::EvictionFailed, &note)
                .await;
        }
        evicted?;
        history.is_evicted = true;
        self.eviction_count.send_modify(|count| *count += 1);
        self.publish(pod, history, reason, &note).await;
        Ok(())
    }

    async fn write_condition(&self, pod: &PodReport, history: &mut History) -> Result<()> {
        // An earlier agent's condition says since when the pod has been in its state. Agents may not `get`.
        if history.condition.is_none() {
            let api = Api::<Pod>::namespaced(self.client.clone(), &pod.id.namespace);
            let by_name = ListParams::default().fields(&format!("metadata.name={}", pod.id.name));
            let listed = timeout(TIMEOUT, api.list(&by_name))
                .await
                .context(NO_ANSWER)??;
            let mut conditions = listed
                .iter()
                .filter_map(|found| pod_condition(found, PARKED));
            history.condition = conditions.next().cloned();
        }
        let condition = condition_of(pod, history.condition.as_ref(), Timestamp::now());
        if history.condition.as_ref() == Some(&condition) {
            return Ok(());
        }
        write(write_conditions(self.client, &pod.id, &[&condition])).await?;

        let before = history.condition.replace(condition);
        let was_parked = before.is_some_and(|before| before.status == "True");
        let reason = match pod.state {
            ParkedReason::Parked | ParkedReason::Waking if !was_parked => EventReason::Parked,
            ParkedReason::CannotPark => EventReason::CannotPark,
            ParkedReason::NoRoom => EventReason::NoRoom,
            _ => return Ok(()),
        };
        self.publish(pod, history, reason, &pod.message()).await;
        Ok(())
    }

    async fn publish(
        &self,
        pod: &PodReport,
        history: &mut History,
        reason: EventReason,
        note: &str,
    ) {
        history.events.retain(|_, at| at.elapsed() < EVENT_INTERVAL);
        if history.events.contains_key(&reason) {
            return;
        }
        history.events.insert(reason, Instant::now());
        let kind = match reason {
            EventReason::Parked => EventType::Normal,
            _ => EventType::Warning,
        };
        self.events
            .publish(&pod.id, kind, reason.as_str(), note)
            .await;
    }
}

/// A pod that has gone needs no write.
async fn write<T>(request: impl Future<Output = kube::Result<T>>) -> Result<()> {
    match timeout(TIMEOUT, request).await.context(NO_ANSWER)? {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => Ok(result.map(drop)?),
    }
}

/// Its probe time is when the pod came to be in its present state.
fn condition_of(pod: &PodReport, before: Option<&PodCondition>, now: Timestamp) -> PodCondition {
    let status = if pod.state.is_parked() {
        "True"
    } else {
        "False"
    };
    let reason = Some(pod.state.to_string());
    let same_status = before.filter(|before| before.status == status);
    let same_reason = before.filter(|before| before.reason == reason);
    let or_now = |time: Option<Time>| Some(time.unwrap_or(Time(now)));
    PodCondition {
        type_: PARKED.into(),
        status: status.into(),
        last_transition_time: or_now(same_status.and_then(|it| it.last_transition_time.clone())),
        last_probe_time: or_now(same_reason.and_then(|it| it.last_probe_time.clone())),
        reason,
        message: Some(pod.message()),
        ..PodCondition::default()
    }
}
