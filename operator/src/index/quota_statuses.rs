//! The statuses of `GpuMemoryQuota`s: what each says, and what it should say.

use std::collections::HashMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use tranche_api::{GpuMemoryQuota, GpuMemoryQuotaStatus, Rules, condition};
use tranche_runtime::{Change, ObjectRef};
use tranche_scheduler::{Backing, QuotaReport};

use super::objects::object_ref;

/// What the watch has shown of each quota, beyond what the scheduler needs.
#[derive(Default)]
pub struct QuotaStatuses(HashMap<ObjectRef, Observed>);

struct Observed {
    generation: i64,
    /// Why its spec cannot be read.
    problem: Option<String>,
    status: Option<GpuMemoryQuotaStatus>,
}

impl QuotaStatuses {
    pub fn observe(&mut self, change: &Change<GpuMemoryQuota>) {
        match change {
            Change::Apply(quota) => {
                let problems = Rules::read(&quota.spec).err();
                let observed = Observed {
                    generation: quota.metadata.generation.unwrap_or(0),
                    problem: problems.map(|problems| problems.0.join("; ")),
                    status: quota.status.clone(),
                };
                self.0.insert(ObjectRef::of(quota), observed);
            }
            Change::Delete(id) => _ = self.0.remove(id),
            Change::InitDone { .. } => {}
        }
    }

    /// The quotas whose status is out of date, each with the right one.
    pub fn stale(&self, reports: &[QuotaReport]) -> Vec<(ObjectRef, GpuMemoryQuotaStatus)> {
        let if_stale = |report: &QuotaReport| {
            let id = object_ref(&report.key);
            let observed = self.0.get(&id)?;
            let status = observed.status_for(report);
            let written = observed.status.as_ref().map(without_sum_of_guarantees);
            (written != Some(without_sum_of_guarantees(&status))).then_some((id, status))
        };
        reports.iter().filter_map(if_stale).collect()
    }
}

impl Observed {
    fn status_for(&self, report: &QuotaReport) -> GpuMemoryQuotaStatus {
        let mut conditions = vec![self.within_limit(report)];
        if let Some(backing) = report.backing {
            conditions.push(self.guarantee_backed(backing));
        }
        for condition in &mut conditions {
            condition.observed_generation = Some(self.generation);
        }
        GpuMemoryQuotaStatus {
            limit: report.limit.map(|limit| limit.to_string()),
            guaranteed: report.guarantee.to_string(),
            booked: report.booked.to_string(),
            used: report.used.to_string(),
            borrowed: (report.booked - report.guarantee).to_string(),
            waiting_pods: report.waiting_pods.try_into().unwrap_or(i32::MAX),
            observed_generation: self.generation,
            conditions,
        }
    }

    fn within_limit(&self, report: &QuotaReport) -> Condition {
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
        condition(
            self.conditions(),
            GpuMemoryQuota::WITHIN_LIMIT,
            holds,
            reason,
            message,
        )
    }

    fn guarantee_backed(&self, backing: Backing) -> Condition {
        let holds = !backing.is_oversubscribed();
        let reason = if holds { "Backed" } else { "Oversubscribed" };
        let message = format!(
            "guarantees sum to {} on cards that have {}, as of this status",
            backing.guaranteed, backing.capacity
        );
        condition(
            self.conditions(),
            GpuMemoryQuota::GUARANTEE_BACKED,
            holds,
            reason,
            message,
        )
    }

    fn conditions(&self) -> &[Condition] {
        self.status
            .as_ref()
            .map_or(&[], |status| &status.conditions)
    }
}

/// A change of that sum alone is not written. Otherwise a change of one quota would cost a write for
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
