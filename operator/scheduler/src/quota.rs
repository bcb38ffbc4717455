//! How much more a pod's quotas allow it.

use tranche_core::{
    Bytes, Share,
    compute::Compute,
    fit::Mask,
    unschedulable::{QuotaBalance, Unschedulable},
};

use crate::{cache::quota::Quota, snapshot::Snapshot, types::pod::PodMeta};

/// Where one of a pod's quotas stands in a snapshot.
#[derive(Clone)]
pub struct QuotaHeadroom<'a> {
    pub quota: &'a Quota,
    /// The cards that count, by node index.
    pub masks: &'a [Mask],
    pub limit: Bytes,
    pub guarantee: Bytes,
    nominated: Bytes,
    /// What counts against the limit: bookings and nominations. A question may suppose more or less.
    pub taken: Bytes,
    pub elastic_limit: Option<Bytes>,
    /// The same as `taken`, for that.
    pub limits_taken: Bytes,
}

/// One for each quota that covers the pod.
pub fn headrooms<'a>(snapshot: &Snapshot<'a>, pod: &'a PodMeta) -> Vec<QuotaHeadroom<'a>> {
    let nodes = snapshot.nodes();
    let headroom = |quota: &'a Quota| {
        let nominated = snapshot.nominated_in(quota, Quota::charge);
        let elastic_limit = quota.elastic_limit(nodes);
        let limits_nominated =
            elastic_limit.map(|_| snapshot.nominated_in(quota, Quota::charge_for_limits));
        QuotaHeadroom {
            quota,
            masks: &nodes.selection(&quota.spec.cards).masks,
            limit: quota.limit(nodes),
            guarantee: quota.guarantee(nodes),
            nominated,
            taken: quota.usage.booked + nominated,
            elastic_limit,
            limits_taken: quota.usage.limits + limits_nominated.unwrap_or_default(),
        }
    };
    snapshot
        .cache
        .quotas()
        .covering(pod)
        .map(headroom)
        .collect()
}

impl QuotaHeadroom<'_> {
    pub fn left(&self) -> Bytes {
        self.limit - self.taken
    }

    /// The most that the pod may book in all, by the limit and by `perPod.max`, once others have given
    /// back `freed`.
    pub fn room(&self, freed: Bytes) -> Bytes {
        let room = self.limit - (self.taken - freed);
        match self.quota.spec.max_per_pod {
            Some(Share::Amount(max)) => room.min(max),
            _ => room,
        }
    }

    /// The most that the pod may book of one card.
    pub fn max_on_card(&self, capacity: Bytes) -> Bytes {
        let max = self.quota.spec.max_per_pod;
        max.map_or(Bytes::MAX, |max| max.of(capacity))
    }

    /// The most that an elastic pod's limits may come to in all, once others' have fallen by `freed`.
    pub fn room_for_limits(&self, freed: Bytes) -> Bytes {
        match (self.elastic_limit, self.quota.spec.max_per_pod) {
            (Some(total), _) => total - (self.limits_taken - freed),
            (None, Some(Share::Amount(max))) => self.limit.min(max),
            (None, _) => self.limit,
        }
    }

    /// The most that they may come to on one card.
    pub fn max_limit_on_card(&self, capacity: Bytes) -> Bytes {
        match self.elastic_limit {
            Some(_) => Bytes::MAX,
            None => self.max_on_card(capacity),
        }
    }

    /// The reason to give an elastic pod whose limits of `needed` it refuses.
    pub fn refusal_of_limits(&self, needed: Bytes) -> Unschedulable {
        let quota = self.quota.name();
        if let Some(total) = self.elastic_limit {
            let left = total - self.limits_taken;
            return Unschedulable::ElasticQuotaExceeded {
                needed,
                quota,
                left,
                total,
            };
        }
        let max = self.quota.spec.max_per_pod.filter(|_| needed <= self.limit);
        let max = max.unwrap_or(Share::Amount(self.limit));
        Unschedulable::LimitAboveQuota { needed, quota, max }
    }

    /// Why it refuses what a pod asks of its cards' time, if it does.
    pub fn refusal_of_compute(&self, compute: Option<Compute>) -> Option<Unschedulable> {
        Unschedulable::for_compute(compute?, self.quota.spec.compute, || self.quota.name())
    }

    pub fn has_guarantee(&self) -> bool {
        self.guarantee > Bytes::ZERO
    }

    /// What counts against the guarantee. Terminating pods do not.
    pub fn guarantee_taken(&self) -> Bytes {
        self.quota.usage.staying() + self.nominated
    }

    pub fn counts_every_card(&self) -> bool {
        self.quota.spec.cards.selects_all()
    }

    /// The figures for a message.
    pub fn balance(&self) -> QuotaBalance {
        QuotaBalance {
            name: self.quota.name(),
            limit: self.limit,
            booked: self.quota.usage.booked,
            reserved: self.nominated,
        }
    }
}
