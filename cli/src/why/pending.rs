//! What would get a waiting pod a node.

use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use tranche_api::names::{APART, GPU_MODEL, GPU_UUIDS, GPUS, SLICES};
use tranche_core::{Bytes, slices};

use super::{
    Finding, Topic,
    obstacle::{Cause, PendingStatus},
    rollout::Rollout,
    room::{self, CardCapacity, NodeCapacity, PodRequest},
};
use crate::{advice, snapshot::Snapshot, terminal::some_of};

const BY_ITSELF: &str =
    "It starts by itself when there is room. `tranche top -A` shows who has what.";
const DOCTOR: &str = "If this lasts, run `tranche doctor`.";

/// `sites` is None if the user may not see cards.
pub fn explain(pod: &Pod, facts: &Snapshot, sites: Option<&[NodeCapacity]>) -> Finding {
    let PendingStatus { obstacle, reason } = PendingStatus::now(pod, facts, sites);
    let fixes = match PodRequest::of(pod) {
        Some(seeker) => Adviser {
            seeker,
            facts,
            sites,
        }
        .fixes(&obstacle),
        None => vec!["Create it again.".into()],
    };
    Finding {
        topic: Topic::Waiting,
        what: format!("is waiting: {reason}"),
        fixes,
    }
}

struct Adviser<'a> {
    seeker: PodRequest<'a>,
    facts: &'a Snapshot,
    sites: Option<&'a [NodeCapacity<'a>]>,
}

impl<'a> Adviser<'a> {
    fn fixes(&self, obstacle: &Cause) -> Vec<String> {
        let namespace = self.seeker.pod.namespace().unwrap_or_default();
        let raise = |quota| {
            format!(
                "An administrator can raise the quota: kubectl edit gpumemoryquota {quota} -n {namespace}"
            )
        };
        let when_the_team_ends = format!(
            "It starts by itself when the team's pods end or shrink. `tranche top -n {namespace}` shows them."
        );
        let mut fixes = Vec::new();
        match obstacle {
            Cause::Unseen | Cause::SchedulerError => fixes.push(DOCTOR.into()),
            Cause::QuotaGate => fixes.push(when_the_team_ends),
            Cause::OtherGate => {
                fixes.push("Whatever set that gate, such as a queue, must remove it.".into());
            }
            Cause::Departures => fixes.push("It starts by itself when they have left.".into()),
            Cause::QuotaFull {
                quota,
                needed,
                left,
            } => {
                match self.rollout_in_quota(*needed - left.unwrap_or_default()) {
                    Some(rollout) => fixes.extend(rollout.cure()),
                    None => fixes.push(when_the_team_ends),
                }
                fixes.push(raise(quota));
                fixes.extend(left.and_then(|left| self.smaller_for_now(self.per_card(left))));
            }
            Cause::QuotaTooSmall { quota, most } => {
                fixes.push("Waiting will not help: the quota never allows a pod so large.".into());
                fixes.push(raise(quota));
                fixes.extend(most.and_then(|most| self.smaller(self.per_card(most))));
            }
            Cause::CardsTooSmall { largest } => {
                fixes.push("Waiting will not help, unless a node with a larger card joins.".into());
                fixes.push(format!("A program that can use several cards can have a smaller share of each, with {GPUS}."));
                fixes.extend(largest.and_then(|largest| self.smaller(largest)));
                fixes.extend(self.nodes_out_of_use());
            }
            Cause::CardsFull { most_free } => {
                fixes.extend(self.ways_to_room(obstacle));
                fixes.extend(most_free.and_then(|free| self.smaller_for_now(free)));
                fixes.extend(self.eviction());
            }
            Cause::Apart => {
                fixes.extend(self.ways_to_room(obstacle));
                fixes.push(format!("Or remove {APART}."));
            }
            Cause::Annotations => fixes.push("Remove its largest annotations.".into()),
            Cause::OtherRoom => fixes.extend(self.ways_to_room(obstacle)),
            Cause::NoCardOnOffer => {
                fixes.extend(self.nodes_out_of_use());
                fixes.push("`tranche doctor` says what is wrong with each node.".into());
            }
            Cause::NoSuchModel => {
                fixes.extend(self.nodes_out_of_use());
                fixes.push(format!(
                    "Change {GPU_MODEL} or {GPU_UUIDS} to match a card that `tranche top` shows."
                ));
            }
            Cause::TooFewCards => {
                fixes.extend(self.nodes_out_of_use());
                fixes.push(format!(
                    "Lower {GPUS}: all of a pod's cards are on one node."
                ));
            }
            Cause::NoNode => {
                fixes.extend(self.nodes_out_of_use());
                if fixes.is_empty() {
                    fixes.push("GPU memory is not in its way. Check its CPU and memory requests, node selector, tolerations and volumes.".into());
                }
            }
        }
        fixes
    }

    fn open_sites(&self) -> impl Iterator<Item = &'a NodeCapacity<'a>> {
        self.sites.into_iter().flatten().filter(|site| site.is_open)
    }

    /// Whether other pods' leaving would be enough, as far as the user can see.
    fn could_have_room(&self) -> bool {
        self.sites.is_none()
            || self
                .open_sites()
                .any(|site| self.seeker.fits_when_empty(site))
    }

    fn per_card(&self, total: Bytes) -> Bytes {
        Bytes(total.0 / self.seeker.cards() as u64)
    }

    /// What it asks of each card. A fraction is taken of the card that has most free.
    fn size(&self) -> Bytes {
        let roomiest = self
            .seeker
            .best_by(self.open_sites(), |room: &CardCapacity| room.free());
        self.seeker
            .size_on(roomiest.map_or(Bytes::ZERO, |(_, room)| room.card.capacity()))
    }

    /// A size that would start at once, where there is `room` for each card by one bound.
    fn smaller_for_now(&self, room: Bytes) -> Option<String> {
        let roomiest = self
            .seeker
            .best_by(self.open_sites(), |room: &CardCapacity| room.free());
        let on_cards = roomiest.map(|(_, room)| room.free());
        let quotas = self.facts.quotas_of(self.seeker.pod);
        let in_quotas = quotas
            .filter(|standing| standing.rules.gpus.selects_all())
            .filter_map(|standing| standing.left().map(|left| self.per_card(left)));
        self.smaller(in_quotas.chain(on_cards).fold(room, Bytes::min))
    }

    fn smaller(&self, room: Bytes) -> Option<String> {
        let [pool] = &self.seeker.request.pools[..] else {
            return None;
        };
        let size = advice::within(room, self.size())?;
        Some(if pool.source == SLICES {
            let count = slices::count(size.times(self.seeker.cards()));
            format!("Or create it again with {count} of {SLICES}, or fewer.")
        } else {
            format!("Or create it again with {}: {size}, or less.", pool.source)
        })
    }

    fn rollout_in_quota(&self, missing: Bytes) -> Option<Rollout<'a>> {
        let rollout = Rollout::stalled_at(self.seeker.pod, self.facts)?;
        let bookings = rollout.old.iter().flat_map(|old| room::bookings(old));
        (bookings.map(|(_, size)| size).sum::<Bytes>() >= missing).then_some(rollout)
    }

    fn rollout_on_cards(&self, obstacle: &Cause) -> Option<Rollout<'a>> {
        let rollout = Rollout::stalled_at(self.seeker.pod, self.facts)?;
        let is_in_the_way = if self.sites.is_some() {
            let leaves = |pod: &Pod| rollout.includes(pod);
            self.open_sites()
                .any(|site| self.seeker.fits_without(site, leaves))
        } else if *obstacle == Cause::Apart {
            rollout.old.iter().any(|old| self.seeker.shuns(old))
        } else {
            let mut bookings = rollout.old.iter().flat_map(|old| room::bookings(old));
            bookings.any(|(_, size)| size >= self.size())
        };
        is_in_the_way.then_some(rollout)
    }

    fn ways_to_room(&self, obstacle: &Cause) -> Vec<String> {
        let mut ways = Vec::new();
        let with_room = self.open_sites().find(|site| self.seeker.fits(site));
        if let Some(rollout) = self
            .rollout_on_cards(obstacle)
            .filter(|_| with_room.is_none())
        {
            ways.extend(rollout.cure());
        } else if let Some(site) = with_room {
            ways.push(format!(
                "{} now has room for it. It starts there, unless that room is held for another pod or the node lacks CPU, memory or a volume for it.",
                site.host.name
            ));
            return ways;
        } else if self.could_have_room() {
            ways.push(BY_ITSELF.into());
        }
        ways.extend(self.nodes_out_of_use());
        if let Some((site, movers)) = self.sites.and_then(|sites| self.seeker.moves(sites)) {
            let names: Vec<_> = movers.iter().map(|mover| self.name_of(*mover)).collect();
            ways.push(format!(
                "Restarting {} would make room on {}: other cards have room for {}.",
                names.join(" and "),
                site.host.name,
                if names.len() == 1 {
                    "that pod"
                } else {
                    "those pods"
                },
            ));
        }
        ways
    }

    /// The nodes that would have room for it, but for a cordon, a fault or maintenance.
    fn nodes_out_of_use(&self) -> Vec<String> {
        let (mut cordoned, mut closed) = (Vec::new(), Vec::new());
        for site in self.sites.into_iter().flatten() {
            let (host, name) = (site.host, &site.host.name);
            if self.seeker.fits(site) {
                match host.closure() {
                    Some(why) => {
                        closed.push(format!("{name} has room for it, but takes no pods: {why}"))
                    }
                    None if host.is_cordoned() => cordoned.push(name.clone()),
                    None => {}
                }
            } else if self.seeker.fits_once_back(site) && !self.seeker.fits_when_empty(site) {
                let failure = host.failed_cards().next().map(|card| card.message.clone());
                closed.extend(
                    host.closure()
                        .or(failure)
                        .map(|why| format!("{name} has a card for it that is away for now: {why}")),
                );
            }
        }
        let uncordon = cordoned.first().map(|first| {
            format!(
                "There is room for it on {}, but for a cordon: kubectl uncordon {first}",
                some_of(&cordoned)
            )
        });
        uncordon
            .into_iter()
            .chain(closed.into_iter().take(3))
            .collect()
    }

    /// Why no pod is evicted for it, and what would change that.
    fn eviction(&self) -> Option<String> {
        if self.open_sites().any(|site| self.seeker.fits(site)) || !self.could_have_room() {
            return None;
        }
        let spec = self.seeker.pod.spec.as_ref()?;
        if spec.preemption_policy.as_deref() == Some("Never") {
            return Some("No pod is evicted for it, because its preemptionPolicy is Never.".into());
        }
        let quotas = self.facts.quotas_of(self.seeker.pod);
        let guarantees: Vec<_> = quotas
            .filter(|standing| standing.guaranteed > Some(Bytes::ZERO))
            .collect();
        let needed = self.size().times(self.seeker.cards());
        let exceeded = guarantees
            .iter()
            .find(|standing| standing.booked.map(|booked| booked + needed) > standing.guaranteed);
        let is_guaranteed = !guarantees.is_empty() && exceeded.is_none();
        let is_evictable = |other: &Pod| {
            let priority = other.spec.as_ref().and_then(|spec| spec.priority);
            priority.unwrap_or(0) < spec.priority.unwrap_or(0)
                || (is_guaranteed && other.namespace() != self.seeker.pod.namespace())
        };
        if let Some(budgets) = self.budgets_in_the_way(is_evictable) {
            return Some(format!(
                "Pods would be evicted for it, but for the PodDisruptionBudget {}, which allows no disruption now.",
                some_of(&budgets)
            ));
        }
        let unbacked = guarantees
            .iter()
            .find_map(|standing| standing.complaint("GuaranteeBacked"));
        Some(match (exceeded, unbacked) {
            _ if guarantees.is_empty() => {
                "A higher priority, or a guarantee in its quota, lets it evict other pods.".into()
            }
            (Some(standing), _) => format!(
                "It would take its team past the {} that quota {} guarantees. A higher priority, or a larger guarantee, lets it evict other pods.",
                standing.guaranteed?,
                standing.quota.name_any()
            ),
            (None, Some(why)) => format!("It is within its quota's guarantee, but {why}."),
            (None, None) => "It is within its quota's guarantee, but the pods in its way cannot be evicted: a PodDisruptionBudget, a guarantee of their own or a system priority protects them.".into(),
        })
    }

    /// The spent budgets on a node where only they keep it from evicting enough.
    fn budgets_in_the_way(&self, is_evictable: impl Fn(&Pod) -> bool) -> Option<Vec<String>> {
        let is_sheltered = |pod: &Pod| {
            self.facts
                .budgets
                .iter()
                .any(|budget| shelters(budget, pod))
        };
        let site = self.open_sites().find(|site| {
            self.seeker.fits_without(site, &is_evictable)
                && !self
                    .seeker
                    .fits_without(site, |pod| is_evictable(pod) && !is_sheltered(pod))
        })?;
        let tenants = || site.rooms.iter().flat_map(|room| &room.tenants);
        let budgets = self.facts.budgets.iter().filter(|budget| {
            tenants().any(|(tenant, _)| is_evictable(tenant) && shelters(budget, tenant))
        });
        Some(budgets.map(|budget| self.name_of(budget)).collect())
    }

    /// With its namespace, if that is not the pod's.
    fn name_of(&self, object: &impl ResourceExt) -> String {
        match object
            .namespace()
            .filter(|own| Some(own) != self.seeker.pod.namespace().as_ref())
        {
            Some(namespace) => format!("{namespace}/{}", object.name_any()),
            None => object.name_any(),
        }
    }
}

fn shelters(budget: &PodDisruptionBudget, pod: &Pod) -> bool {
    let selects = || {
        let selector = Selector::try_from(budget.spec.as_ref()?.selector.clone()?).ok()?;
        Some(selector.matches(pod.labels()))
    };
    budget.metadata.namespace == pod.metadata.namespace
        && budget
            .status
            .as_ref()
            .is_none_or(|status| status.disruptions_allowed <= 0)
        && selects() == Some(true)
}
