//! How much more a pod's quotas allow it.

use tranche_core::{Bytes, Share, fit::Mask, unschedulable::QuotaBalance};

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
}

/// One for each quota that covers the pod.
pub fn headrooms<'a>(snapshot: &Snapshot<'a>, pod: &'a PodMeta) -> Vec<QuotaHeadroom<'a>> {
    let nodes = snapshot.nodes();
    let headroom = |quota: &'a Quota| {
        let nominated = snapshot.nominated_in(quota);
        QuotaHeadroom {
            quota,
            masks: &nodes.selection(&quota.spec.cards).masks,
            limit: quota.limit(nodes),
            guarantee: quota.guarantee(nodes),
            nominated,
            taken: quota.usage.booked + nominated,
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
