//! Changing the share, the limit or the compute of a pod that has been placed.
//!
//! Growth is booked before it is written. A shrink lowers the limit at once, and the booking only as the
//! node reports the memory free. Either is done once the node reports the new limit in force.

use std::{fmt::Display, time::Instant};

use tranche_core::{Bytes, Share, compute::Compute, fit::PoolRequest, slices};

use crate::{
    cache::booking::{Booking, Resize},
    elastic, quota,
    snapshot::{NodeView, Snapshot},
    types::{
        assignment::{Assignment, Requested},
        node::PodUsage,
        object::{ObjectKey, Timestamp},
    },
};

/// The most of an agent's message that a condition repeats.
const MAX_QUOTED_BYTES: usize = 512;

/// How far a resize has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResizeStatus {
    /// The pod has what it asks for.
    Resized,
    /// The new size is booked, and the node has yet to report it in force.
    Applying,
    /// The pod's card or node cannot take the growth.
    NoRoom,
    /// One of its quotas cannot.
    OverQuota,
    /// The new share is a fraction that comes to too little on its card.
    TooSmall,
}

/// What a pod's owner is told of a resize.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResizeCondition {
    /// The condition's reason. It is true only for [`ResizeStatus::Resized`].
    pub status: ResizeStatus,
    /// With the figures.
    pub message: String,
    /// False for a step that every resize goes through.
    pub needs_event: bool,
}

/// A write to one version of a pod.
#[derive(Clone, Debug)]
pub struct ResizePatch {
    /// The pod.
    pub pod: ObjectKey,
    /// The write must fail on any other `resourceVersion`.
    pub version: String,
    /// When that version was first seen.
    pub seen: Instant,
    /// The new assignment, if it changes.
    pub assignment: Option<Assignment>,
    /// The new condition, if it changes.
    pub condition: Option<ResizeCondition>,
}

/// The write that a pod's resize now calls for, if any.
pub fn plan(snapshot: &Snapshot, uid: &str, now: Timestamp) -> Option<ResizePatch> {
    let (node, booking) = snapshot.cache.booking(uid)?;
    let planner = Planner {
        snapshot,
        node: snapshot.node(node),
        booking,
        resize: booking.resize()?,
    };
    planner.patch(now)
}

/// Why a pool keeps its old size for now.
struct Obstacle {
    status: ResizeStatus,
    cause: String,
}

impl Obstacle {
    fn new(status: ResizeStatus, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        Self { status, cause }
    }
}

/// What a resize does to one card.
struct Growth<'a> {
    uuid: &'a str,
    card: usize,
    /// What the pod would book of it in all.
    total: Bytes,
    /// How much more that is than now.
    more: Bytes,
}

struct Planner<'a> {
    snapshot: &'a Snapshot<'a>,
    node: NodeView<'a>,
    booking: &'a Booking,
    resize: &'a Resize,
}

impl Planner<'_> {
    fn patch(&self, now: Timestamp) -> Option<ResizePatch> {
        let resize = self.resize;
        let written = &resize.assignment;
        let mut assignment = written.clone();
        if let Some(usage) = self.node.usage_of(self.booking.uid()) {
            release_unused(&mut assignment, usage);
        }
        let mut condition = None;
        for (index, pool) in written.pools.iter().enumerate() {
            let Some(request) = resize.changed_request(pool) else {
                continue;
            };
            match self.resize_pool(&assignment, index, request) {
                Ok(resized) => assignment = resized,
                Err(Obstacle { status, cause }) => {
                    condition.get_or_insert(ResizeCondition {
                        status,
                        message: format!(
                            "the pod asks for {} but keeps {}, because {cause}",
                            describe(request.share, request.elastic.map(|elastic| elastic.limit)),
                            describe(&pool.share, pool.limit.as_ref()),
                        ),
                        needs_event: true,
                    });
                }
            }
        }

        match self.check_compute() {
            Ok(()) => assignment.compute = resize.wanted_compute(),
            Err(Obstacle { status, cause }) => {
                let kept = written.compute.unwrap_or_default();
                condition.get_or_insert(ResizeCondition {
                    status,
                    message: format!("the pod keeps {kept}, because {cause}"),
                    needs_event: true,
                });
            }
        }

        let has_new_sizes =
            !sizes(&assignment).eq(sizes(written)) || assignment.compute != written.compute;
        if condition.is_none() && (resize.is_due() || resize.pending_message.is_some()) {
            condition = Some(if has_new_sizes {
                self.applying(None)
            } else {
                self.progress_on_node()
            });
        }
        let may_refresh = has_new_sizes || resize.refresh_message_at <= now;
        let condition = condition.filter(|condition| match &resize.pending_message {
            Some(pending) if condition.status != ResizeStatus::Resized => {
                *pending != condition.message && may_refresh
            }
            _ => true,
        });
        let assignment = (assignment != *written).then(|| Assignment {
            revision: written.revision + 1,
            ..assignment
        });
        (assignment.is_some() || condition.is_some()).then(|| ResizePatch {
            pod: resize.pod.meta.key.clone(),
            version: resize.pod.version.clone(),
            seen: resize.seen,
            assignment,
            condition,
        })
    }

    /// An assignment with one pool at its new size, or why that must wait.
    fn resize_pool(
        &self,
        assignment: &Assignment,
        pool: usize,
        request: &PoolRequest,
    ) -> Result<Assignment, Obstacle> {
        let mut resized = assignment.clone();
        let mut grows = false;
        resized.pools[pool].share = request.share.to_string();
        resized.pools[pool].limit = request.elastic.map(|elastic| elastic.limit.to_string());
        for card in &mut resized.pools[pool].cards {
            let capacity = match (
                self.node.card_index(&card.uuid),
                request.share,
                request.limit(),
            ) {
                (Some(index), ..) => self.node.cards[index].capacity,
                // A shrink needs nothing of the card.
                (None, Share::Amount(size), Share::Amount(limit))
                    if size <= card.resources.request && limit <= card.resources.limit =>
                {
                    limit
                }
                (None, ..) => {
                    let cause = "its card is not available (see kubectl get gpunodes)";
                    return Err(Obstacle::new(ResizeStatus::NoRoom, cause));
                }
            };
            let Some(size) = request.size_on(capacity) else {
                let least = slices::size(request.containers);
                let cause = format!("on its card that is less than the minimum of {least}");
                return Err(Obstacle::new(ResizeStatus::TooSmall, cause));
            };
            let limit = request.limit_on(capacity);
            grows |= size > card.resources.request || limit > card.resources.limit;
            card.resources.resize(size, limit);
        }
        if grows {
            self.check_growth(&resized)?;
        }
        Ok(resized)
    }

    /// A pod that is above a newer maximum may keep its weight, or lower it.
    fn check_compute(&self) -> Result<(), Obstacle> {
        let now = self.resize.assignment.compute;
        let Some(wanted) = self
            .resize
            .wanted_compute()
            .filter(|wanted| Some(*wanted) != now)
        else {
            return Ok(());
        };
        if !self.node.report.divides_compute {
            let cause = "its node cannot divide its cards' time (see kubectl get gpunodes -o yaml)";
            return Err(Obstacle::new(ResizeStatus::NoRoom, cause));
        }
        if wanted.weight() <= now.unwrap_or_default().weight() {
            return Ok(());
        }
        let weight_alone = Compute {
            is_latency: false,
            ..wanted
        };
        for headroom in quota::headrooms(self.snapshot, &self.resize.pod.meta) {
            let mut cards = self.resize.assignment.cards();
            if cards.any(|card| {
                self.node
                    .is_selected(&headroom.quota.spec.cards, &card.uuid)
            }) && let Some(refusal) = headroom.refusal_of_compute(Some(weight_alone))
            {
                return Err(Obstacle::new(ResizeStatus::OverQuota, refusal.sentence()));
            }
        }
        Ok(())
    }

    fn check_growth(&self, resized: &Assignment) -> Result<(), Obstacle> {
        let wanted = self.resize.pod.requested(resized);
        let growths: Vec<_> = wanted
            .cards
            .iter()
            .filter_map(|(uuid, total)| {
                Some(Growth {
                    uuid,
                    card: self.node.card_index(uuid)?,
                    total: *total,
                    more: *total - self.booking.requested.on(uuid),
                })
            })
            .collect();
        self.check_quotas(&growths)?;
        self.check_limits(&wanted)?;
        for Growth { card, more, .. } in growths {
            let free = self.node.free(card);
            if more > free {
                let cause = format!("it needs {more} more and its card has {free} free");
                return Err(Obstacle::new(ResizeStatus::NoRoom, cause));
            }
        }
        if !self.node.is_schedulable() {
            let cause = "its node is not ready (see kubectl get gpunodes)";
            return Err(Obstacle::new(ResizeStatus::NoRoom, cause));
        }
        Ok(())
    }

    /// An elastic pod's limits rise only where it could be placed with them.
    fn check_limits(&self, wanted: &Requested) -> Result<(), Obstacle> {
        let now = &self.booking.requested;
        let cards = wanted.limits.iter();
        let cards: Vec<_> = cards
            .filter_map(|(uuid, limit)| Some((self.node.card_index(uuid)?, uuid.as_str(), *limit)))
            .collect();
        if cards
            .iter()
            .all(|(_, uuid, limit)| *limit <= now.limit_on(uuid))
        {
            return Ok(());
        }
        for headroom in quota::headrooms(self.snapshot, &self.resize.pod.meta) {
            let quota = headroom.quota;
            let mut counted = cards
                .iter()
                .filter(|(_, uuid, _)| self.node.is_selected(&quota.spec.cards, uuid));
            let total = counted.clone().map(|(.., limit)| *limit).sum();
            let own = quota.charge_for_limits(&self.node, self.booking);
            if total > headroom.room_for_limits(own)
                || counted.any(|(card, _, limit)| {
                    *limit > headroom.max_limit_on_card(self.node.cards[*card].capacity)
                })
            {
                let needed = if headroom.elastic_limit.is_some() {
                    total - own
                } else {
                    total
                };
                let cause = headroom.refusal_of_limits(needed).sentence();
                return Err(Obstacle::new(ResizeStatus::OverQuota, cause));
            }
        }
        let no_room = |cause: String| Err(Obstacle::new(ResizeStatus::NoRoom, cause));
        let most = self.snapshot.cache.settings().max_oversubscription;
        for (card, uuid, limit) in cards {
            let reachable = self.node.free(card) + now.on(uuid);
            if limit > reachable {
                return no_room(format!(
                    "other pods' bookings leave it only {reachable} of its card"
                ));
            }
            let room = elastic::room_for_limits(&self.node, card, self.node.taken(card), &[], most);
            if limit - now.limit_on(uuid) > room {
                return no_room(format!(
                    "the limits on its card would add up to over {most} times its capacity"
                ));
            }
        }
        let more = wanted.host_memory - now.host_memory;
        if more > elastic::free_host_memory(self.node, &[]) {
            return no_room(format!(
                "its node lacks {more} more of host memory, in case it is parked"
            ));
        }
        Ok(())
    }

    fn check_quotas(&self, growths: &[Growth]) -> Result<(), Obstacle> {
        for headroom in quota::headrooms(self.snapshot, &self.resize.pod.meta) {
            let spec = &headroom.quota.spec;
            let counted = || {
                let growths = growths.iter();
                growths.filter(|growth| self.node.is_selected(&spec.cards, growth.uuid))
            };
            if let Some(max) = spec.max_per_pod {
                let total = counted().map(|growth| growth.total).sum();
                let exceeds_on_card = |growth: &Growth| {
                    growth.total > headroom.max_on_card(self.node.cards[growth.card].capacity)
                };
                if counted().any(exceeds_on_card) || Share::Amount(total).surely_exceeds(max) {
                    let name = headroom.quota.name();
                    let cause = format!("{name} allows a pod at most {max}");
                    return Err(Obstacle::new(ResizeStatus::OverQuota, cause));
                }
            }
            let more: Bytes = counted().map(|growth| growth.more).sum();
            if more > headroom.left() {
                let cause = format!("it needs {more} more and {}", headroom.balance());
                return Err(Obstacle::new(ResizeStatus::OverQuota, cause));
            }
        }
        Ok(())
    }

    /// How far the node has got with the limits that are written on the pod.
    fn progress_on_node(&self) -> ResizeCondition {
        let uid = self.booking.uid();
        let revision = self.resize.assignment.revision;
        // A pod starts with the assignment that it was bound with, or a later one.
        let applied = self.node.usage_of(uid).map_or(0, |usage| usage.revision);
        if applied >= revision {
            return ResizeCondition {
                status: ResizeStatus::Resized,
                message: self.given(),
                needs_event: true,
            };
        }
        let mut stuck_resizes = self.node.report.stuck_resizes.iter();
        let stuck = stuck_resizes.find(|stuck| stuck.uid == uid && stuck.revision == revision);
        self.applying(stuck.map(|stuck| stuck.message.as_str()))
    }

    /// `failure` is what the agent says, if it has tried and failed.
    fn applying(&self, failure: Option<&str>) -> ResizeCondition {
        let mut message = format!("{}, which its node has yet to apply", self.given());
        if let Some(failure) = failure {
            message += ": ";
            message += &failure[..failure.floor_char_boundary(MAX_QUOTED_BYTES)];
        }
        ResizeCondition {
            status: ResizeStatus::Applying,
            message,
            needs_event: failure.is_some(),
        }
    }

    fn given(&self) -> String {
        match self.resize.wanted_compute() {
            Some(compute) => format!("{}, with {compute}", self.given_memory()),
            None => self.given_memory(),
        }
    }

    fn given_memory(&self) -> String {
        let pod = &self.resize.pod;
        if !pod.is_elastic() {
            return format!("the pod has been given {}", pod.demand());
        }
        let pools = pod.requests.iter();
        let pools =
            pools.map(|pool| describe(pool.share, pool.elastic.map(|elastic| elastic.limit)));
        format!(
            "the pod has been given {}",
            pools.collect::<Vec<_>>().join(" + ")
        )
    }
}

fn describe(share: impl Display, limit: Option<impl Display>) -> String {
    match limit {
        Some(limit) => format!("{share} with a limit of {limit}"),
        None => share.to_string(),
    }
}

/// The share and the limit on each card.
fn sizes(assignment: &Assignment) -> impl Iterator<Item = (Bytes, Bytes)> {
    assignment
        .cards()
        .map(|card| (card.resources.request, card.resources.limit))
}

/// Lowers what is still booked after a shrink to what the node saw in use with the new limit in force.
/// What an elastic pool holds beyond its new share is burst from then on, and needs no booking.
fn release_unused(assignment: &mut Assignment, usage: &PodUsage) {
    if usage.revision != assignment.revision {
        return;
    }
    for seen in &usage.cards {
        let Some(pool) = assignment.pools.get_mut(seen.pool) else {
            continue;
        };
        let used = if pool.limit.is_some() {
            Bytes::ZERO
        } else {
            seen.used
        };
        for card in &mut pool.cards {
            if card.uuid == seen.uuid && card.resources.limit == seen.limit {
                card.resources.release_unused(used);
            }
        }
    }
}
