//! Whether a scheduler holds the Lease, and whether the operator beside it places pods.

use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::Pod},
    jiff::Timestamp,
};

use super::check::Check;
use crate::model::objects::container_statuses;

/// The Lease is renewed every second. The rest allows for a wrong clock on this machine.
const LEASE_TIMEOUT_SECONDS: i64 = 30;

/// The state of the operator in the leading scheduler's pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OperatorState {
    /// It says that it places pods.
    Leading,
    /// It says that it does not.
    Standby,
    /// It does not answer, and the kubelet finds it not ready.
    Unresponsive,
    Unknown,
}

impl OperatorState {
    /// `metrics` is None if they could not be fetched.
    pub fn of(pod: &Pod, metrics: Option<&str>) -> Self {
        let mut lines = metrics.unwrap_or_default().lines();
        let is_not_ready =
            container_statuses(pod).any(|status| status.name == "operator" && !status.ready);
        match lines.find_map(|line| line.strip_prefix("tranche_leader ")) {
            Some(value) if value.starts_with('1') => Self::Leading,
            Some(_) => Self::Standby,
            None if is_not_ready => Self::Unresponsive,
            None => Self::Unknown,
        }
    }
}

/// The name of the pod whose scheduler holds the Lease.
pub fn leader(lease: &Lease, now: Timestamp) -> Option<&str> {
    let spec = lease.spec.as_ref()?;
    let age = now.as_second() - spec.renew_time.as_ref()?.0.as_second();
    // kube-scheduler's identity is its host name, an underscore and a UUID.
    let name = spec.holder_identity.as_ref()?.split('_').next()?;
    (age < LEASE_TIMEOUT_SECONDS && !name.is_empty()).then_some(name)
}

pub fn check(leader: Option<&str>, operator: OperatorState, namespace: &str) -> Check {
    let Some(leader) = leader else {
        let message = "no replica is the leader, so pods with a share stay Pending";
        return Check::fail("scheduler", message).fix(format!(
            "Read its log: kubectl logs -n {namespace} deployment/tranche-operator -c scheduler"
        ));
    };
    let failure = |problem: &str| {
        let message =
            format!("{leader} is the leader, but {problem}, so pods with a share stay Pending");
        Check::fail("scheduler", message).fix(format!(
            "Read its log: kubectl logs -n {namespace} {leader} -c operator"
        ))
    };
    match operator {
        OperatorState::Leading => {
            let message = format!("{leader} is the leader, and its operator is placing pods");
            Check::ok("scheduler", message)
        }
        OperatorState::Unknown => Check::ok("scheduler", format!("{leader} is the leader")),
        OperatorState::Standby => failure("its operator has not started to place pods"),
        OperatorState::Unresponsive => failure("its operator does not answer"),
    }
}
