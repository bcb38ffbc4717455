//! A Deployment, a Job or their like: why it cannot make pods, and what there is to say of those that it has.

use std::{
    cmp::Reverse,
    collections::HashMap,
    mem::{Discriminant, discriminant},
};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams},
};
use serde_json::Value;
use tranche_api::has_ended;

use super::{
    Finding, Paragraph, Topic, ended,
    obstacle::{Cause, PendingStatus},
    pod, room,
    subject::Kind,
};
use crate::{
    cluster::{Cluster, if_visible},
    snapshot::{Snapshot, controller_of, node_of},
};

pub struct Workload {
    pub kind: Kind,
    pub object: DynamicObject,
    /// A Deployment's ReplicaSets, or a CronJob's Jobs.
    pub delegates: Vec<DynamicObject>,
    pub pods: Vec<Pod>,
}

pub fn api(cluster: &Cluster, kind: Kind) -> Api<DynamicObject> {
    Api::namespaced_with(cluster.client.clone(), &cluster.namespace, &kind.resource())
}

impl Workload {
    pub async fn fetch(cluster: &Cluster, kind: Kind, name: &str) -> Result<Self> {
        let object = cluster.ask(api(cluster, kind).get(name)).await?;
        let mut workload = Self {
            kind,
            object,
            delegates: Vec::new(),
            pods: Vec::new(),
        };
        if let Some(delegate) = kind.delegate() {
            let all = cluster
                .ask(api(cluster, delegate).list(&ListParams::default()))
                .await;
            let all = if_visible(all)?.into_iter().flatten();
            workload.delegates = all.filter(|made| workload.has_made(made)).collect();
        }
        let all: Vec<Pod> = cluster.list(cluster.here(), ListParams::default()).await?;
        workload.pods = all
            .into_iter()
            .filter(|pod| workload.has_made(pod))
            .collect();
        Ok(workload)
    }

    fn makers(&self) -> impl Iterator<Item = &DynamicObject> {
        [&self.object].into_iter().chain(&self.delegates)
    }

    fn has_made(&self, object: &impl ResourceExt) -> bool {
        let owner = controller_of(object).map(|owner| &owner.uid);
        owner.is_some()
            && self
                .makers()
                .any(|maker| maker.metadata.uid.as_ref() == owner)
    }

    /// `events` are those of its namespace, oldest first.
    pub fn explain(&self, events: &[Event], facts: &Snapshot) -> Vec<Paragraph> {
        let mut by_object = HashMap::<_, Vec<_>>::new();
        for event in events {
            by_object
                .entry(&event.involved_object.uid)
                .or_default()
                .push(event);
        }
        let events_of = |uid| by_object.get(uid).map_or(&[][..], Vec::as_slice);
        let subject = self.kind.label(&self.object.name_any());
        let about_itself = |finding| Paragraph {
            subject: subject.clone(),
            finding,
        };

        let refusal = self
            .makers()
            .find_map(|maker| self.refusal(maker, events_of(&maker.metadata.uid)));
        let mut paragraphs: Vec<_> = refusal.map(about_itself).into_iter().collect();

        // Of pods that are in the same state, only the newest is explained.
        let sites = room::sites(facts);
        let explain =
            |pod| pod::explain(pod, events_of(&pod.metadata.uid), facts, sites.as_deref());
        let mut pods: Vec<_> = self.pods.iter().collect();
        pods.sort_by_key(|pod| Reverse(pod.creation_timestamp()));
        let mut groups: Vec<(State, &Pod, usize)> = Vec::new();
        for pod in pods {
            let state = match node_of(pod) {
                None => State::Waiting(discriminant(&PendingStatus::as_told(pod).obstacle)),
                Some(_) => State::Placed {
                    topics: explain(pod).iter().map(|finding| finding.topic).collect(),
                    has_ended: has_ended(pod),
                },
            };
            match groups.iter_mut().find(|(known, ..)| *known == state) {
                Some((.., others)) => *others += 1,
                None => groups.push((state, pod, 0)),
            }
        }
        groups.sort_by_key(|(state, ..)| state.is_well());
        for (_, pod, others) in groups {
            let subject = match others {
                0 => pod.name_any(),
                1 => format!("{}, like 1 other pod,", pod.name_any()),
                _ => format!("{}, like {others} other pods,", pod.name_any()),
            };
            let about = |finding| Paragraph {
                subject: subject.clone(),
                finding,
            };
            paragraphs.extend(explain(pod).into_iter().map(about));
        }

        paragraphs.extend(self.last_eviction(events));
        if paragraphs.is_empty() {
            let fix = format!(
                "See: kubectl describe -n {} {subject}",
                self.object.namespace().unwrap_or_default()
            );
            paragraphs.push(about_itself(Finding::new(
                Topic::Gone,
                "has no pods",
                &[&fix],
            )));
        }
        paragraphs
    }

    /// What the API server said to one maker of pods, if that still keeps it short of them.
    fn refusal(&self, maker: &DynamicObject, events: &[&Event]) -> Option<Finding> {
        let is_own = |pod: &&Pod| {
            controller_of(*pod).is_some_and(|owner| maker.metadata.uid.as_ref() == Some(&owner.uid))
        };
        let own = self.pods.iter().filter(is_own);
        let alive = own.clone().filter(|pod| !has_ended(pod)).count();
        let is_delegating = self.kind.delegate().is_some() && maker.uid() == self.object.uid();
        if is_delegating || alive as u64 >= wanted_pods(&maker.data) {
            return None;
        }
        let newest = own.filter_map(|pod| pod.creation_timestamp()).max();
        let last = events
            .iter()
            .rfind(|event| event.reason.as_deref() == Some("FailedCreate"));
        let recent = last.filter(|event| super::time_of(event) >= newest.map(|time| time.0));
        // A ReplicaSet's condition outlasts its events, but keeps its first message.
        let message = recent
            .and_then(|event| event.message.as_deref())
            .or_else(|| true_condition(&maker.data, "ReplicaFailure")?["message"].as_str())?;
        let fix = if message.contains("failed calling webhook") {
            "A webhook cannot be reached. If it is Tranche's, run `tranche doctor`."
        } else if message.contains("exceeded quota") {
            "That is a ResourceQuota. Pods are made when it has room, or an administrator raises it."
        } else {
            "Mend its pod template, or the quota or policy that refuses it. Its controller keeps trying."
        };
        let reason = message.trim_start_matches("(combined from similar events): ");
        let reason = reason.trim_start_matches("Error creating: ");
        Some(Finding::new(
            Topic::Failure,
            format!("cannot create pods: {reason}"),
            &[fix],
        ))
    }

    /// That of one of its pods that has gone, which is known only by its name.
    fn last_eviction(&self, events: &[Event]) -> Option<Paragraph> {
        events.iter().rev().find_map(|event| {
            let finding = ended::eviction(&[event])?;
            let name = event.involved_object.name.as_deref()?;
            let (stem, _) = name.rsplit_once('-')?;
            let is_own = self
                .makers()
                .any(|maker| maker.metadata.name.as_deref() == Some(stem));
            let has_gone = self
                .pods
                .iter()
                .all(|pod| pod.metadata.uid != event.involved_object.uid);
            (is_own && has_gone).then(|| Paragraph {
                subject: format!("An earlier pod, {name},"),
                finding,
            })
        })
    }
}

#[derive(PartialEq)]
enum State {
    Waiting(Discriminant<Cause>),
    Placed { topics: Vec<Topic>, has_ended: bool },
}

impl State {
    fn is_well(&self) -> bool {
        matches!(self, Self::Placed { topics, .. } if topics[..] == [Topic::Well])
    }
}

fn true_condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    let conditions = object["status"]["conditions"].as_array()?;
    conditions
        .iter()
        .find(|condition| condition["type"] == kind && condition["status"] == "True")
}

/// How many pods a ReplicaSet, StatefulSet, DaemonSet or Job should have now.
fn wanted_pods(object: &Value) -> u64 {
    let (spec, status) = (&object["spec"], &object["status"]);
    if let Some(count) = spec["replicas"]
        .as_u64()
        .or(status["desiredNumberScheduled"].as_u64())
    {
        return count;
    }
    let has_finished = ["Complete", "Failed"]
        .iter()
        .any(|kind| true_condition(object, kind).is_some());
    if has_finished || spec["suspend"] == true {
        return 0;
    }
    let succeeded = status["succeeded"].as_u64().unwrap_or(0);
    let left = spec["completions"]
        .as_u64()
        .map_or(u64::MAX, |all| all.saturating_sub(succeeded));
    spec["parallelism"].as_u64().unwrap_or(1).min(left)
}
