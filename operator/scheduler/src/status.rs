//! What each quota's status should say.

use std::collections::HashMap;

use tranche_api::{GpuMemoryQuotaStatus, GpuSelector, condition};
use tranche_core::Bytes;
use tranche_runtime::ObjectRef;

use super::{Books, quotas::Quota};

/// The sum of the guarantees that only a selector's cards can meet.
type Promised<'a> = HashMap<&'a GpuSelector, Bytes>;

const BACKED: &str = "GuaranteeBacked";

/// A status without the sum of all guarantees. If a change of that were written, then a change of one
/// quota would cost a write for every other.
fn gist(status: &GpuMemoryQuotaStatus) -> GpuMemoryQuotaStatus {
    let mut gist = status.clone();
    for condition in gist
        .conditions
        .iter_mut()
        .filter(|condition| condition.type_ == BACKED)
    {
        condition.message.clear();
    }
    gist
}

impl Books {
    /// The quotas whose status is out of date, each with the right one.
    pub fn stale_quotas(&self) -> Vec<(ObjectRef, GpuMemoryQuotaStatus)> {
        let waiting = self.waiting_by_quota();
        let promised = self.promised();
        let stale = self.quotas.all().filter_map(|quota| {
            let status = self.status(
                quota,
                waiting.get(&quota.id).copied().unwrap_or(0),
                &promised,
            );
            let is_current = quota
                .status
                .as_ref()
                .is_some_and(|old| gist(old) == gist(&status));
            (!is_current).then(|| (quota.id.clone(), status))
        });
        stale.collect()
    }

    pub(super) fn waiting_by_quota(&self) -> HashMap<&ObjectRef, i32> {
        let mut waiting = HashMap::new();
        for who in self.waiting.refused() {
            self.quotas
                .covering(who)
                .for_each(|quota| *waiting.entry(&quota.id).or_default() += 1);
        }
        waiting
    }

    /// Guarantees that divide another of the same namespace are part of it, and are not added to it.
    fn promised(&self) -> Promised<'_> {
        let mut parts = HashMap::<_, HashMap<_, (Bytes, Bytes)>>::new();
        for quota in self
            .quotas
            .all()
            .filter(|quota| quota.rules.guaranteed.is_some())
        {
            let teams = parts.entry(&quota.rules.gpus).or_default();
            let (whole, divided) = teams.entry(&quota.id.namespace).or_default();
            match quota.guarantee(&self.fleet) {
                amount if quota.rules.pods.selects_all() => *whole = amount.max(*whole),
                amount => *divided += amount,
            }
        }
        let on = |selector: &GpuSelector| {
            let mut teams = HashMap::<_, (Bytes, Bytes)>::new();
            let cards = self.fleet.selection(selector);
            for (other, amounts) in &parts {
                let theirs = self.fleet.selection(other);
                // A selector of no cards is within every other, and takes nothing from any.
                if *other != selector
                    && (theirs.capacity == Bytes::ZERO || !theirs.is_within(cards))
                {
                    continue;
                }
                let same_cards = theirs.capacity == cards.capacity;
                for (namespace, (whole, divided)) in amounts {
                    let (on_all, on_some) = teams.entry(namespace).or_default();
                    match *whole.max(divided) {
                        amount if same_cards => *on_all = amount.max(*on_all),
                        amount => *on_some += amount,
                    }
                }
            }
            teams
                .into_values()
                .map(|(on_all, on_some)| on_all.max(on_some))
                .sum()
        };
        parts
            .keys()
            .map(|selector| (*selector, on(selector)))
            .collect()
    }

    fn status(
        &self,
        quota: &Quota,
        waiting_pods: i32,
        promised: &Promised,
    ) -> GpuMemoryQuotaStatus {
        let (limit, guarantee) = (quota.limit(&self.fleet), quota.guarantee(&self.fleet));
        let booked = quota.tally.booked;
        let (within, reason, message) = match &quota.problem {
            Some(problem) => (
                false,
                "InvalidSpec",
                format!("new pods wait, because of {problem}"),
            ),
            None if booked > limit => (
                false,
                "OverLimit",
                "new pods wait until enough of the running ones end".into(),
            ),
            None if limit == Bytes::MAX => (true, "WithinLimit", "there is no limit".into()),
            None => (
                true,
                "WithinLimit",
                format!("{} can still be booked", limit - booked),
            ),
        };
        let before = quota
            .status
            .as_ref()
            .map_or(&[][..], |status| &status.conditions);
        let mut conditions = vec![condition(before, "WithinLimit", within, reason, message)];
        if quota.rules.guaranteed.is_some() {
            let own = (
                self.fleet.selection(&quota.rules.gpus),
                promised[&quota.rules.gpus],
            );
            let all = promised
                .iter()
                .map(|(selector, sum)| (self.fleet.selection(selector), *sum));
            let short = all.filter(|(cards, sum)| *sum > cards.capacity && own.0.is_within(cards));
            let worst = short.min_by_key(|(cards, sum)| (cards.capacity, *sum));
            let (cards, sum) = worst.unwrap_or(own);
            let message = format!(
                "guarantees sum to {sum} on cards that have {}, as of this status",
                cards.capacity
            );
            let reason = if worst.is_some() {
                "Oversubscribed"
            } else {
                "Backed"
            };
            conditions.push(condition(before, BACKED, worst.is_none(), reason, message));
        }
        conditions
            .iter_mut()
            .for_each(|it| it.observed_generation = Some(quota.generation));
        GpuMemoryQuotaStatus {
            limit: quota.rules.limit.map(|_| limit.to_string()),
            guaranteed: guarantee.to_string(),
            booked: booked.to_string(),
            used: quota.tally.used.to_string(),
            borrowed: (booked - guarantee).to_string(),
            waiting_pods,
            observed_generation: quota.generation,
            conditions,
        }
    }
}
