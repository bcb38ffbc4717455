//! A read-only view of the cache, for questions of the form "what if?".
//!
//! The cache's totals have only what is booked. A snapshot adds the nominations that a question must
//! heed, so leaving one out changes nothing that would have to be put back.

use std::{collections::HashSet, ops::Deref};

use tranche_core::Bytes;

use crate::{
    cache::{
        booking::{Booking, Rank},
        node_info::{NodeIndex, NodeInfo},
        nodes::Nodes,
        quota::Quota,
        store::{Cache, Nomination},
    },
    types::pod::PodMeta,
};

#[derive(Clone)]
pub struct Snapshot<'a> {
    pub cache: &'a Cache,
    /// In order of node.
    nominations: Vec<(NodeIndex, &'a Booking)>,
}

impl<'a> Snapshot<'a> {
    /// The cache with all of its nominations.
    pub fn of(cache: &'a Cache) -> Self {
        let uids = cache.indexes().nominated.iter();
        let mut nominations: Vec<_> = uids.filter_map(|uid| cache.booking(uid)).collect();
        nominations.sort_by_key(|(node, _)| *node);
        Self { cache, nominations }
    }

    /// Without a pod's own nomination, which is no obstacle to it.
    pub fn without_pod(mut self, uid: &str) -> Self {
        self.nominations.retain(|(_, pod)| pod.uid() != uid);
        self
    }

    pub fn without_ranks(&self, is_ignored: impl Fn(Rank, &PodMeta) -> bool) -> Self {
        let mut snapshot = self.clone();
        snapshot.nominations.retain(|(_, pod)| {
            pod.nomination()
                .is_some_and(|(rank, _)| !is_ignored(rank, &pod.meta))
        });
        snapshot
    }

    /// With more nominations, each in place of any that its pod has.
    pub fn with(mut self, added: impl Iterator<Item = &'a Nomination>) -> Self {
        let added: Vec<_> = added.map(|added| (added.node, &added.booking)).collect();
        let uids: HashSet<_> = added.iter().map(|(_, pod)| pod.uid()).collect();
        self.nominations
            .retain(|(_, pod)| !uids.contains(pod.uid()));
        self.nominations.extend(added);
        self.nominations.sort_by_key(|(node, _)| *node);
        self
    }

    pub fn nomination_count(&self) -> usize {
        self.nominations.len()
    }

    pub fn nodes(&self) -> &'a Nodes {
        self.cache.nodes()
    }

    pub fn node(&self, index: NodeIndex) -> NodeView<'_> {
        let start = self.nominations.partition_point(|(node, _)| *node < index);
        let rest = &self.nominations[start..];
        let count = rest.iter().take_while(|(node, _)| *node == index).count();
        NodeView {
            info: &self.nodes()[index],
            nominations: &rest[..count],
        }
    }

    /// What the nominations take of a quota, by one of its charges.
    pub fn nominated_in(
        &self,
        quota: &Quota,
        charge: impl Fn(&Quota, &NodeInfo, &Booking) -> Bytes,
    ) -> Bytes {
        let nominations = self.nominations.iter();
        nominations
            .filter(|(_, pod)| quota.covers(&pod.meta))
            .map(|(node, pod)| charge(quota, &self.nodes()[*node], pod))
            .sum()
    }
}

/// A node with the nominations that a snapshot has on it.
#[derive(Clone, Copy)]
pub struct NodeView<'a> {
    info: &'a NodeInfo,
    nominations: &'a [(NodeIndex, &'a Booking)],
}

impl Deref for NodeView<'_> {
    type Target = NodeInfo;

    fn deref(&self) -> &NodeInfo {
        self.info
    }
}

impl<'a> NodeView<'a> {
    /// What is booked, nominated, or used outside any booking. It can pass the card's capacity.
    pub fn taken(&self, card: usize) -> Bytes {
        let mut taken = self.cards[card].taken;
        for (_, pod) in self.nominations {
            let on_card = self.parts(pod).filter(|(index, _)| *index == card);
            taken += on_card.map(|(_, bytes)| bytes).sum();
        }
        taken
    }

    pub fn has_nominations(&self) -> bool {
        !self.nominations.is_empty()
    }

    pub fn free(&self, card: usize) -> Bytes {
        self.cards[card].capacity - self.taken(card)
    }

    /// The bookings and the nominations.
    pub fn occupants(&self) -> impl Iterator<Item = &'a Booking> + use<'a> {
        let nominated = self.nominations.iter().map(|(_, pod)| *pod);
        self.info.bookings().chain(nominated)
    }
}
