//! A Deployment, a Job or the like: why it cannot create pods, and the state of those that it has.

use std::{cmp::Reverse, collections::HashMap};

use k8s_openapi::{
    api::core::v1::{Event, Pod},
    jiff::Timestamp,
};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::Value;
use tranche_api::has_ended;

use super::{
    evictions::eviction,
    finding::{Finding, Topic},
    pod,
    subject::WorkloadKind,
};
use crate::{
    model::{
        kubernetes_messages::{CreateFailure, create_error},
        objects::{controller_of, event_time, namespace_of, node_of},
        snapshot::Snapshot,
        usage::current_usage,
        workload_advice::{SizeAdvice, size_advice},
    },
    scheduling::{
        capacity::node_capacities,
        pending::{Cause, PendingStatus},
    },
    terminal::{format_bytes, noun_and_names},
};

pub struct Workload {
    pub kind: WorkloadKind,
    pub object: DynamicObject,
    /// A Deployment's ReplicaSets, or a CronJob's Jobs.
    pub children: Vec<DynamicObject>,
    pub pods: Vec<Pod>,
}

/// Pods in the same state. Only the newest is explained.
struct PodGroup<'a> {
    state: PodState,
    newest: &'a Pod,
    others: usize,
}

enum PodState {
    Pending(Cause),
    Placed { topics: Vec<Topic>, has_ended: bool },
}

impl PodState {
    fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Pending(cause), Self::Pending(other_cause)) => cause.is_like(other_cause),
            (
                Self::Placed { topics, has_ended },
                Self::Placed {
                    topics: other_topics,
                    has_ended: other_has_ended,
                },
            ) => topics == other_topics && has_ended == other_has_ended,
            _ => false,
        }
    }

    fn is_healthy(&self) -> bool {
        matches!(self, Self::Placed { topics, .. } if topics[..] == [Topic::Healthy])
    }
}

impl Workload {
    /// Picks a workload's own children and pods out of those in its namespace.
    pub fn new(
        kind: WorkloadKind,
        object: DynamicObject,
        mut children: Vec<DynamicObject>,
        mut pods: Vec<Pod>,
    ) -> Self {
        children.retain(|child| is_controller(&object, child));
        pods.retain(|pod| {
            is_controller(&object, pod) || children.iter().any(|child| is_controller(child, pod))
        });
        Self {
            kind,
            object,
            children,
            pods,
        }
    }

    /// `events` are those of its namespace, oldest first.
    pub fn explain(&self, events: &[Event], snapshot: &Snapshot) -> Vec<Finding> {
        let mut events_by_uid = HashMap::<_, Vec<_>>::new();
        for event in events {
            let uid = event.involved_object.uid.as_deref();
            events_by_uid.entry(uid).or_default().push(event);
        }
        let events_of = |uid: &Option<String>| {
            events_by_uid
                .get(&uid.as_deref())
                .cloned()
                .unwrap_or_default()
        };
        let nodes = node_capacities(snapshot);
        let explain_pod = |pod: &Pod| {
            pod::explain(
                pod,
                &events_of(&pod.metadata.uid),
                snapshot,
                nodes.as_deref(),
            )
        };

        let mut findings = Vec::new();
        findings.extend(
            self.pod_creators().iter().find_map(|creator| {
                self.create_failure(creator, &events_of(&creator.metadata.uid))
            }),
        );
        for group in self.group_pods(explain_pod) {
            let of_pod = explain_pod(group.newest).into_iter();
            findings.extend(of_pod.map(Finding::without_suggested_sizes));
            let name = group.newest.name_any();
            let others = match group.others {
                0 => continue,
                1 => "1 other pod is".into(),
                count => format!("{count} other pods are"),
            };
            let summary = format!("{others} in the same state as pod {name}.");
            findings.push(Finding::new(Topic::Other, summary));
        }
        findings.extend(self.last_eviction(events));
        findings.extend(self.size_advice(snapshot));
        if findings.is_empty() {
            let finding = Finding::new(Topic::Other, format!("{} has no pods.", self.title()));
            findings.push(finding.fix(format!(
                "For details: kubectl describe -n {} {}",
                namespace_of(&self.object),
                self.kind.qualify(&self.object.name_any())
            )));
        }
        findings
    }

    fn size_advice(&self, snapshot: &Snapshot) -> impl Iterator<Item = Finding> {
        let usage_of = |pod: &Pod| current_usage(pod, snapshot.node_of(pod));
        let advice = size_advice(&self.pods, usage_of, Timestamp::MAX);
        advice.into_iter().map(|advice| {
            let SizeAdvice {
                limit,
                suggested,
                how,
                ..
            } = &advice;
            let containers = noun_and_names("container", &advice.containers);
            let (summary, fix) = if suggested > limit {
                (
                    "needs more GPU memory",
                    format!("Raise the limit to at least {suggested}: {how}"),
                )
            } else {
                (
                    "could ask for less GPU memory",
                    format!("If that peak is typical, {suggested} is enough: {how}"),
                )
            };
            Finding::new(Topic::Other, format!("{} {summary}.", self.title()))
                .detail(format!(
                    "The limit of {containers} is {limit}, and the highest peak of any pod was {}.",
                    format_bytes(advice.peak.0)
                ))
                .fix(fix)
        })
    }

    /// Such as `Deployment api`.
    fn title(&self) -> String {
        format!("{} {}", self.kind.as_str(), self.object.name_any())
    }

    /// The objects that create the workload's pods directly.
    fn pod_creators(&self) -> &[DynamicObject] {
        match self.kind.child() {
            Some(_) => &self.children,
            None => std::slice::from_ref(&self.object),
        }
    }

    /// Healthy pods come last.
    fn group_pods(&self, explain: impl Fn(&Pod) -> Vec<Finding>) -> Vec<PodGroup<'_>> {
        let mut pods: Vec<_> = self.pods.iter().collect();
        pods.sort_by_key(|pod| Reverse(pod.creation_timestamp()));
        let mut groups: Vec<PodGroup> = Vec::new();
        for pod in pods {
            let state = match node_of(pod) {
                None => PodState::Pending(PendingStatus::recorded(pod).cause),
                Some(_) => PodState::Placed {
                    topics: explain(pod).iter().map(|finding| finding.topic).collect(),
                    has_ended: has_ended(pod),
                },
            };
            match groups.iter_mut().find(|group| group.state.is_like(&state)) {
                Some(group) => group.others += 1,
                None => groups.push(PodGroup {
                    state,
                    newest: pod,
                    others: 0,
                }),
            }
        }
        groups.sort_by_key(|group| group.state.is_healthy());
        groups
    }

    /// Why the API server refused a pod of `creator`, if that still leaves it short of pods.
    fn create_failure(&self, creator: &DynamicObject, events: &[&Event]) -> Option<Finding> {
        let own_pods = || self.pods.iter().filter(|pod| is_controller(creator, *pod));
        let live_pods = own_pods().filter(|pod| !has_ended(pod)).count();
        if live_pods as u64 >= desired_pods(&creator.data) {
            return None;
        }
        let last_created = own_pods()
            .filter_map(|pod| Some(pod.creation_timestamp()?.0))
            .max();
        let event = events
            .iter()
            .rfind(|event| event.reason.as_deref() == Some("FailedCreate"))
            .filter(|event| event_time(event) >= last_created);
        // A ReplicaSet's condition outlasts its events, but keeps its first message.
        let message = event
            .and_then(|event| event.message.as_deref())
            .or_else(|| true_condition(&creator.data, "ReplicaFailure")?["message"].as_str())?;
        let fix = match CreateFailure::of(message) {
            CreateFailure::WebhookUnreachable | CreateFailure::UntrustedCertificate => {
                "The API server cannot call a webhook. If it is Tranche's, run `tranche doctor`."
            }
            CreateFailure::ResourceQuotaExceeded => {
                "A ResourceQuota is full. The pods are created once it has room, or an administrator \
                 raises it."
            }
            CreateFailure::Other => {
                "Fix the pod template, or the quota or policy that refuses it. Kubernetes keeps trying."
            }
        };
        let finding = Finding::new(
            Topic::Other,
            format!("{} cannot create pods.", self.title()),
        );
        Some(finding.quote("Reason", create_error(message)).fix(fix))
    }

    /// The last eviction of a pod that no longer exists. Only its name shows that it was this
    /// workload's.
    fn last_eviction(&self, events: &[Event]) -> Option<Finding> {
        events.iter().rev().find_map(|event| {
            let name = event.involved_object.name.as_deref()?;
            let finding = eviction(&format!("An earlier pod, {name},"), event)?;
            let (creator_name, _suffix) = name.rsplit_once('-')?;
            let mut owners = [&self.object].into_iter().chain(&self.children);
            let is_own = owners.any(|owner| owner.metadata.name.as_deref() == Some(creator_name));
            let mut uids = self.pods.iter().map(|pod| &pod.metadata.uid);
            let exists = uids.any(|uid| *uid == event.involved_object.uid);
            (is_own && !exists).then_some(finding)
        })
    }
}

fn is_controller(owner: &DynamicObject, object: &impl ResourceExt) -> bool {
    controller_of(object)
        .is_some_and(|controller| owner.metadata.uid.as_ref() == Some(&controller.uid))
}

fn true_condition<'a>(object: &'a Value, type_: &str) -> Option<&'a Value> {
    let mut conditions = object["status"]["conditions"].as_array()?.iter();
    conditions.find(|condition| condition["type"] == type_ && condition["status"] == "True")
}

/// How many pods a ReplicaSet, StatefulSet, DaemonSet or Job should have now.
fn desired_pods(object: &Value) -> u64 {
    let spec = &object["spec"];
    let status = &object["status"];
    let replicas = spec["replicas"].as_u64();
    if let Some(count) = replicas.or(status["desiredNumberScheduled"].as_u64()) {
        return count;
    }
    // Only a Job has neither of those.
    let has_finished = ["Complete", "Failed"]
        .iter()
        .any(|type_| true_condition(object, type_).is_some());
    if has_finished || spec["suspend"] == true {
        return 0;
    }
    let succeeded = status["succeeded"].as_u64().unwrap_or(0);
    let remaining = match spec["completions"].as_u64() {
        Some(completions) => completions.saturating_sub(succeeded),
        None => u64::MAX,
    };
    spec["parallelism"].as_u64().unwrap_or(1).min(remaining)
}
