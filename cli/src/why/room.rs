//! Where a waiting pod would fit, now or if other pods left.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{AwayCard, Card, names::APART, placement::Placement, request::Request};
use tranche_core::{Bytes, Policy, fit};

use super::eligibility;
use crate::{
    nodes::NodeInfo,
    snapshot::{Scope, Snapshot, controller_of, node_of},
};

/// The most pods that anyone is asked to move, and the most cards on which that is tried.
const MOST_MOVES: usize = 4;
const CARDS_TRIED: usize = 16;

/// One node's cards, and the pods on them that the user may see.
pub struct NodeCapacity<'a> {
    pub host: &'a NodeInfo,
    pub is_open: bool,
    pub rooms: Vec<CardCapacity<'a>>,
}

pub struct CardCapacity<'a> {
    pub card: &'a Card,
    /// Booked, or in use outside any booking.
    taken: Bytes,
    /// Each with what it has booked here.
    pub tenants: Vec<(&'a Pod, Bytes)>,
}

impl CardCapacity<'_> {
    pub fn free(&self) -> Bytes {
        self.card.capacity() - self.taken
    }
}

/// What a pod has booked of each card.
pub fn bookings(pod: &Pod) -> Vec<(String, Bytes)> {
    match (Placement::of(pod), &pod.spec) {
        (Ok(placement), Some(spec)) => placement.booked(spec).into_iter().collect(),
        _ => Vec::new(),
    }
}

/// None if the user may not see cards.
pub fn sites(facts: &Snapshot) -> Option<Vec<NodeCapacity<'_>>> {
    let mut tenants = HashMap::<_, Vec<_>>::new();
    for pod in &facts.pods {
        for (uuid, size) in bookings(pod) {
            tenants
                .entry((node_of(pod), uuid))
                .or_default()
                .push((pod, size));
        }
    }
    let mut sites = Vec::new();
    for host in &facts.fleet.as_ref()?.hosts {
        let mut rooms = Vec::new();
        for card in host.report.cards() {
            let tenants = tenants
                .remove(&(Some(&*host.name), card.uuid.clone()))
                .unwrap_or_default();
            let seen: Bytes = tenants.iter().map(|(_, size)| *size).sum();
            // The node's own figure lags, but counts the pods that the user may not see.
            let booked = match facts.reach {
                Scope::AllNamespaces => seen,
                Scope::OneNamespace => seen.max(Bytes(card.booked_bytes)),
            };
            rooms.push(CardCapacity {
                card,
                taken: booked + Bytes(card.unbooked_use_bytes),
                tenants,
            });
        }
        sites.push(NodeCapacity {
            host,
            is_open: host.is_open(),
            rooms,
        });
    }
    Some(sites)
}

/// A pod, and what it asks for.
pub struct PodRequest<'a> {
    pub pod: &'a Pod,
    pub request: Request,
}

impl<'a> PodRequest<'a> {
    pub fn of(pod: &'a Pod) -> Option<Self> {
        let request = Request::read(&pod.metadata, pod.spec.as_ref()?).ok()?;
        (!request.pools.is_empty()).then_some(Self { pod, request })
    }

    /// How many cards each of its pools is on.
    pub fn cards(&self) -> usize {
        self.request.pools.first().map_or(1, |pool| pool.need.cards)
    }

    /// What it would book of each of its cards, if they had this capacity.
    pub fn size_on(&self, capacity: Bytes) -> Bytes {
        let needs = self.request.pools.iter().map(|pool| &pool.need);
        fit::peak(needs.map(|need| (&need.stages, need.share.of(capacity))))
    }

    pub fn may_use(&self, site: &NodeCapacity) -> bool {
        let both = self.pod.spec.as_ref().zip(site.host.node.as_ref());
        both.is_none_or(|(spec, node)| eligibility::allows(spec, node))
    }

    fn accepts(&self, room: &CardCapacity) -> bool {
        let wishes = &self.request.selector;
        wishes.accepts_model(&room.card.model) && wishes.accepts_uuid(&room.card.uuid)
    }

    /// Whether either pod asks not to share a card with the other.
    pub fn shuns(&self, other: &Pod) -> bool {
        let keys = [self.pod, other].map(|pod| pod.annotations().get(APART));
        let is_alike = |key: &String| {
            let own = self.pod.labels().get(key.trim());
            own.is_some() && own == other.labels().get(key.trim())
        };
        keys.into_iter().flatten().any(is_alike) && self.pod.namespace() == other.namespace()
    }

    pub fn fits(&self, site: &NodeCapacity) -> bool {
        self.fits_without(site, |_| false)
    }

    /// Whether it would fit once some pods had left.
    pub fn fits_without(&self, site: &NodeCapacity, leaves: impl Fn(&Pod) -> bool) -> bool {
        self.fits_in(site, |room| {
            let mut taken = room.taken;
            for (tenant, size) in &room.tenants {
                if leaves(tenant) {
                    taken -= *size;
                } else if self.shuns(tenant) {
                    return Bytes::ZERO;
                }
            }
            room.card.capacity() - taken
        })
    }

    pub fn fits_when_empty(&self, site: &NodeCapacity) -> bool {
        self.fits_in(site, |room| room.card.capacity())
    }

    /// Whether it would fit if the node's cards that have failed or are in maintenance were back, and empty.
    pub fn fits_once_back(&self, site: &NodeCapacity) -> bool {
        let away = site
            .host
            .report
            .status
            .iter()
            .flat_map(|status| &status.away);
        let away: Vec<_> = away.map(AwayCard::card).collect();
        let cards = site.host.report.cards().iter().chain(&away);
        let rooms = cards.map(|card| CardCapacity {
            card,
            taken: Bytes::ZERO,
            tenants: Vec::new(),
        });
        self.fits(&NodeCapacity {
            rooms: rooms.collect(),
            ..*site
        })
    }

    fn fits_in(&self, site: &NodeCapacity, free: impl Fn(&CardCapacity) -> Bytes) -> bool {
        let accepted = site.rooms.iter().filter(|room| self.accepts(room));
        let cards: Vec<_> = accepted
            .map(|room| fit::Card {
                capacity: room.card.capacity(),
                free: free(room),
            })
            .collect();
        self.may_use(site)
            && fit::best(&cards, &self.request.needs(), &[], Policy::Spread).is_some()
    }

    /// The most that all of its cards could each have by some measure, and the last of those cards.
    pub fn best_by<'s>(
        &self,
        sites: impl IntoIterator<Item = &'s NodeCapacity<'s>>,
        measure: impl Fn(&CardCapacity) -> Bytes,
    ) -> Option<(&'s NodeCapacity<'s>, &'s CardCapacity<'s>)> {
        let usable = sites.into_iter().filter(|site| self.may_use(site));
        let each = usable.filter_map(|site| {
            let mut rooms: Vec<_> = site
                .rooms
                .iter()
                .filter(|room| self.accepts(room))
                .collect();
            rooms.sort_by_key(|room| measure(room));
            Some((site, rooms.into_iter().nth_back(self.cards() - 1)?))
        });
        each.min_by_key(|(_, room)| std::cmp::Reverse(measure(room)))
    }

    /// A node on which it would fit if these pods went to other cards, where they would fit too.
    pub fn moves<'s>(
        &self,
        sites: &'s [NodeCapacity<'s>],
    ) -> Option<(&'s NodeCapacity<'s>, Vec<&'s Pod>)> {
        let open = sites
            .iter()
            .filter(|site| site.is_open && self.may_use(site));
        let mut rooms: Vec<_> = open
            .flat_map(|site| site.rooms.iter().map(move |room| (site, room)))
            .filter(|(_, room)| self.accepts(room))
            .filter(|(_, room)| self.size_on(room.card.capacity()) <= room.card.capacity())
            .collect();
        rooms.sort_by_key(|(_, room)| self.size_on(room.card.capacity()) - room.free());
        let plans = rooms
            .into_iter()
            .take(CARDS_TRIED)
            .filter_map(|(site, room)| {
                let movers = self.clear(site, room, sites)?;
                Some((site, movers))
            });
        plans.min_by_key(|(_, movers)| movers.len())
    }

    /// The pods to move off one card.
    fn clear<'s>(
        &self,
        site: &NodeCapacity,
        room: &CardCapacity<'s>,
        sites: &[NodeCapacity],
    ) -> Option<Vec<&'s Pod>> {
        let missing = self.size_on(room.card.capacity()) - room.free();
        let mut tenants = room.tenants.clone();
        // The smallest that is enough alone, and then the largest.
        tenants.sort_by_key(|(_, size)| (*size < missing, size.0.abs_diff(missing.0)));
        let mut arrivals = HashMap::<&str, Bytes>::new();
        let mut movers: Vec<&Pod> = Vec::new();
        for (tenant, _) in tenants {
            let is_tied = controller_of(tenant).is_some_and(|owner| owner.kind == "DaemonSet");
            let Some(mover) = PodRequest::of(tenant).filter(|mover| mover.cards() == 1 && !is_tied)
            else {
                continue;
            };
            let open = sites
                .iter()
                .filter(|site| site.is_open && mover.may_use(site));
            let target = open.flat_map(|site| &site.rooms).find(|other| {
                let arriving = arrivals.get(&*other.card.uuid).copied().unwrap_or_default();
                other.card.uuid != room.card.uuid
                    && mover.accepts(other)
                    && mover.size_on(other.card.capacity()) + arriving <= other.free()
                    && !other
                        .tenants
                        .iter()
                        .any(|(neighbour, _)| mover.shuns(neighbour))
            });
            let Some(target) = target else { continue };
            *arrivals.entry(&target.card.uuid).or_default() +=
                mover.size_on(target.card.capacity());
            movers.push(tenant);
            if self.fits_without(site, |pod| {
                movers.iter().any(|mover| mover.uid() == pod.uid())
            }) {
                return Some(movers);
            }
            if movers.len() == MOST_MOVES {
                break;
            }
        }
        None
    }
}
