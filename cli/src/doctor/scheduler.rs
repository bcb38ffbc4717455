//! Whether pods are being placed and started: by who leads, and by the pods that there are.

use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Event, Pod},
    },
    jiff::Timestamp,
};
use kube::ResourceExt;
use tranche_api::{names::LIMITED, placement::Placement, pod_condition};

use super::{Check, Level};
use crate::{
    snapshot::node_of,
    terminal::some_of,
    why::{Cause, PendingStatus, refused_by_agent},
};

/// A Lease is renewed every second, and a pod is looked at sooner. This allows for a clock that is wrong.
const STALE_SECONDS: i64 = 30;
/// What an agent says of a container that waits for a deleted pod's memory, or for a closed node, which
/// is judged on its own.
const EXPECTED_WAITS: [&str; 2] = ["a deleted pod still runs there", "shares no GPU for now"];

/// Whether the operator beside the leading scheduler places pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OperatorState {
    Held,
    /// It answers, and says that it does not.
    Vacant,
    /// It does not answer, and the kubelet finds it not ready.
    Away,
    Unknown,
}

impl OperatorState {
    /// `metrics` is None if they could not be read.
    pub fn of(pod: &Pod, metrics: Option<&str>) -> Self {
        let mut lines = metrics.into_iter().flat_map(str::lines);
        let mut statuses = pod
            .status
            .iter()
            .flat_map(|all| all.container_statuses.iter().flatten());
        match lines.find_map(|line| line.strip_prefix("tranche_leader ")) {
            Some(value) if value.starts_with('1') => Self::Held,
            Some(_) => Self::Vacant,
            None if statuses.any(|status| status.name == "operator" && !status.ready) => Self::Away,
            None => Self::Unknown,
        }
    }
}

/// The pod whose scheduler holds the Lease.
pub fn leader(lease: &Lease, now: Timestamp) -> Option<&str> {
    let spec = lease.spec.as_ref()?;
    let is_fresh = now.as_second() - spec.renew_time.as_ref()?.0.as_second() < STALE_SECONDS;
    spec.holder_identity
        .as_ref()?
        .split('_')
        .next()
        .filter(|name| is_fresh && !name.is_empty())
}

pub fn scheduler(leader: Option<&str>, office: OperatorState, namespace: &str) -> Check {
    let Some(leader) = leader else {
        let fix =
            format!("See: kubectl logs -n {namespace} deployment/tranche-operator -c scheduler");
        return Check::fail(
            "scheduler",
            "none leads, so no pod with a share is placed",
            fix,
        );
    };
    let state = match office {
        OperatorState::Held => {
            return Check::ok(
                "scheduler",
                format!("{leader} leads, and its operator is in office"),
            );
        }
        OperatorState::Unknown => return Check::ok("scheduler", format!("{leader} leads")),
        OperatorState::Vacant => "has not taken office",
        OperatorState::Away => "does not answer",
    };
    Check::fail(
        "scheduler",
        format!("{leader} leads, but its operator {state}, so no pod with a share is placed"),
        format!("See: kubectl logs -n {namespace} {leader} -c operator"),
    )
}

/// What Tranche itself does wrong to these pods. Waiting for room is no fault. `namespace` is the release's,
/// and `unwritable` are the events of pods whose updates are refused.
pub fn pods(pods: &[Pod], unwritable: &[Event], namespace: &str, now: Timestamp) -> Vec<Check> {
    let logs = |container| {
        format!(
            "See: kubectl logs -n {namespace} -l app.kubernetes.io/component=operator -c {container}"
        )
    };
    let is_old = |pod: &Pod| {
        let created = pod.creation_timestamp();
        created.is_some_and(|time| now.as_second() - time.0.as_second() >= STALE_SECONDS)
    };
    let waits_for = |pod: &Pod, obstacle| {
        let wait = PendingStatus::as_told(pod);
        let is_due = node_of(pod).is_none() && pod.metadata.deletion_timestamp.is_none();
        (is_due && wait.obstacle == obstacle).then_some(wait.reason)
    };
    let among = |level, fault: &dyn Fn(&Pod) -> Option<String>, fix: String| {
        let faulty: Vec<_> = pods
            .iter()
            .filter_map(|pod| Some((pod, fault(pod)?)))
            .collect();
        let name =
            |pod: &Pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
        let names: Vec<_> = faulty.iter().map(|(pod, _)| name(pod)).collect();
        let (_, first) = faulty.first()?;
        Some(Check::new(
            level,
            "pods",
            format!("{}: {first}", some_of(&names)),
            fix,
        ))
    };
    let unseen = |pod: &Pod| waits_for(pod, Cause::Unseen).filter(|_| is_old(pod));
    let unplaced = |pod: &Pod| waits_for(pod, Cause::SchedulerError);
    let frozen = |pod: &Pod| {
        let told = unwritable
            .iter()
            .find(|event| event.involved_object.uid == pod.metadata.uid);
        told.filter(|_| node_of(pod).is_none())?.message.clone()
    };
    let unreadable = |pod: &Pod| {
        node_of(pod)
            .and(Placement::of(pod).err())
            .map(|why| why.to_string())
    };
    let unstarted = |pod: &Pod| {
        let is_fault = |why: &&str| !EXPECTED_WAITS.iter().any(|wait| why.contains(wait));
        refused_by_agent(pod).filter(is_fault).map(String::from)
    };
    let unlimited = |pod: &Pod| {
        let unmet = pod_condition(pod, LIMITED).filter(|limited| limited.status == "False")?;
        Some(format!(
            "not held by its limit: {}",
            unmet.message.as_deref()?
        ))
    };
    let why = || "`tranche why NAMESPACE/POD` says more.".to_owned();
    let checks = [
        among(Level::Fail, &unseen, logs("scheduler")),
        among(Level::Fail, &unplaced, logs("operator")),
        among(
            Level::Fail,
            &unreadable,
            "Its node takes no other pod until it is deleted.".into(),
        ),
        among(Level::Fail, &frozen, why()),
        among(Level::Fail, &unstarted, why()),
        among(Level::Note, &unlimited, why()),
    ];
    checks.into_iter().flatten().collect()
}
