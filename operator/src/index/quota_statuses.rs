//! The statuses of quotas: what each says, and what it should say.

use std::collections::HashMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use tranche_api::{
    ClusterGpuMemoryQuota, GpuMemoryQuota, GpuMemoryQuotaSpec, GpuMemoryQuotaStatus, Rules,
    condition, request::Problems,
};
use tranche_core::{Bytes, QuotaName};
use tranche_runtime::{Change, ObjectRef};
use tranche_scheduler::{Backing, QuotaReport};

use super::objects::object_ref;

/// What the watches have shown of each quota, beyond what the scheduler needs.
#[derive(Default)]
pub struct QuotaStatuses {
    quotas: HashMap<ObjectRef, Observed>,
    default_quota: Option<Observed>,
}

pub(super) struct Observed {
    generation: i64,
    pub spec: GpuMemoryQuotaSpec,
    /// Why its spec cannot be read.
    problem: Option<String>,
    status: Option<GpuMemoryQuotaStatus>,
}

impl QuotaStatuses {
    pub fn new(default_quota: Option<&GpuMemoryQuotaSpec>) -> Self {
        Self {
            quotas: HashMap::new(),
            default_quota: default_quota.map(|spec| Observed::new(spec, Rules::read(spec))),
        }
    }

    pub fn observe(&mut self, change: &Change<GpuMemoryQuota>) {
        self.observe_with(change, |quota| Observed {
            status: quota.status.clone(),
            ..Observed::new(&quota.spec, Rules::read(&quota.spec))
        });
    }

    pub fn observe_cluster_quota(&mut self, change: &Change<ClusterGpuMemoryQuota>) {
        self.observe_with(change, |quota| Observed {
            status: quota.status.clone(),
            ..Observed::new(&quota.spec.quota, Rules::read_cluster(&quota.spec))
        });
    }

    fn observe_with<K: kube::Resource>(&mut self, change: &Change<K>, read: fn(&K) -> Observed) {
        match change {
            Change::Apply(quota) => {
                let observed = Observed {
                    generation: quota.meta().generation.unwrap_or(0),
                    ..read(quota)
                };
                self.quotas.insert(ObjectRef::of(quota), observed);
            }
            Change::Delete(id) => _ = self.quotas.remove(id),
            Change::InitDone { .. } => {}
        }
    }

    /// The quotas whose status is out of date, each with the right one.
    pub fn stale(&self, reports: &[QuotaReport]) -> Vec<(ObjectRef, GpuMemoryQuotaStatus)> {
        let if_stale = |report: &QuotaReport| {
            let id = object_ref(&report.key);
            let observed = self.quotas.get(&id)?;
            let written = observed.status.as_ref();
            let status = observed.status_for(report, written);
            is_stale(written, &status).then_some((id, status))
        };
        reports.iter().filter_map(if_stale).collect()
    }

    pub(super) fn observed(&self, report: &QuotaReport) -> Option<&Observed> {
        match report.name {
            QuotaName::Default => self.default_quota.as_ref(),
            _ => self.quotas.get(&object_ref(&report.key)),
        }
    }
}

/// Whether a status must be written in place of another.
pub(super) fn is_stale(
    written: Option<&GpuMemoryQuotaStatus>,
    status: &GpuMemoryQuotaStatus,
) -> bool {
    written.map(without_sum_of_guarantees) != Some(without_sum_of_guarantees(status))
}

impl Observed {
    fn new(spec: &GpuMemoryQuotaSpec, rules: Result<Rules, Problems>) -> Self {
        Self {
            generation: 0,
            spec: spec.clone(),
            problem: rules.err().map(|problems| problems.0.join("; ")),
            status: None,
        }
    }

    /// A condition that has not changed since the `written` status keeps its time.
    pub fn status_for(
        &self,
        report: &QuotaReport,
        written: Option<&GpuMemoryQuotaStatus>,
    ) -> GpuMemoryQuotaStatus {
        let before = written.map_or(&[][..], |status| &status.conditions);
        let mut conditions = vec![self.within_limit(report, before)];
        if let Some(backing) = &report.backing {
            conditions.push(guarantee_backed(backing, before));
        }
        for condition in &mut conditions {
            condition.observed_generation = Some(self.generation);
        }
        let count = |count: usize| count.try_into().unwrap_or(i32::MAX);
        let is_cluster_quota = matches!(report.name, QuotaName::Cluster(_));
        GpuMemoryQuotaStatus {
            limit: report.limit.map(|limit| limit.to_string()),
            guaranteed: report.guarantee.to_string(),
            booked: report.booked.to_string(),
            used: report.used.to_string(),
            borrowed: (report.booked - report.guarantee).to_string(),
            elastic_limit: report.elastic_limit.map(|limit| limit.to_string()),
            elastic_total: (report.elastic_total > Bytes::ZERO)
                .then(|| report.elastic_total.to_string()),
            waiting_pods: count(report.waiting_pods),
            namespaces: is_cluster_quota.then(|| count(report.namespaces.len())),
            observed_generation: self.generation,
            conditions,
        }
    }

    fn within_limit(&self, report: &QuotaReport, before: &[Condition]) -> Condition {
        let (holds, reason, message) = match (&self.problem, report.limit) {
            (Some(problem), _) => (
                false,
                "InvalidSpec",
                format!("new pods wait until the quota's spec is corrected: {problem}"),
            ),
            (None, Some(limit)) if report.booked > limit => (
                false,
                "OverLimit",
                "more is booked than the limit, so new pods wait until enough of the running ones end".into(),
            ),
            (None, Some(limit)) => (
                true,
                "WithinLimit",
                format!("{} can still be booked", limit - report.booked),
            ),
            (None, None) => (true, "WithinLimit", "there is no limit".into()),
        };
        condition(before, GpuMemoryQuota::WITHIN_LIMIT, holds, reason, message)
    }
}

fn guarantee_backed(backing: &Backing, before: &[Condition]) -> Condition {
    let holds = !backing.is_oversubscribed();
    let reason = if holds { "Backed" } else { "Oversubscribed" };
    let Backing {
        capacity,
        guaranteed,
        team,
    } = backing;
    let message = match team {
        Some(team) => format!(
            "the guarantees within team {team} sum to {guaranteed}, but the team's own is {capacity}, as of this status"
        ),
        None => format!(
            "guarantees sum to {guaranteed} on cards that have {capacity}, as of this status"
        ),
    };
    condition(
        before,
        GpuMemoryQuota::GUARANTEE_BACKED,
        holds,
        reason,
        message,
    )
}

/// A change of the sum of the guarantees alone is not written. Otherwise a change of one quota would cost a write for
/// every other.
fn without_sum_of_guarantees(status: &GpuMemoryQuotaStatus) -> GpuMemoryQuotaStatus {
    let mut status = status.clone();
    for condition in &mut status.conditions {
        if condition.type_ == GpuMemoryQuota::GUARANTEE_BACKED {
            condition.message.clear();
        }
    }
    status
}
