//! Changing the share of a pod that has been placed.
//!
//! A raise is booked before it is written. A cut lowers the limit at once, and the booking only as
//! the node reports the memory free. Either is done once the node reports the new limit in force.

use std::{sync::Arc, time::Instant};

use k8s_openapi::api::core::v1::Pod;
use tranche_api::{
    names::RESIZED,
    placement::{APPLYING, PlacedPool, Placement},
    pod_condition,
};
use tranche_core::{Bytes, Share, fit::DeviceRequest, slices};
use tranche_runtime::ObjectRef;

use super::{Books, Time, booking::Booking, claim::Claim, site::Site};

/// How long a write is given before it is made again.
const RETRY: Time = 2;
/// How often the figures in a raise's reason for waiting are brought up to date.
const RETELL: Time = 10;

/// What a pod's owner is told of a resize.
#[derive(Clone, Debug, PartialEq)]
pub struct News {
    /// Whether the pod now has what it asks for.
    pub is_granted: bool,
    /// One word, for a condition and an event.
    pub reason: &'static str,
    /// With the figures.
    pub message: String,
    /// False for a step that every resize goes through.
    pub needs_event: bool,
}

/// A write to one version of a pod.
#[derive(Clone, Debug)]
pub struct Amendment {
    /// The pod.
    pub pod: ObjectRef,
    /// The write must fail on any other `resourceVersion`.
    pub version: String,
    /// When that version was first seen.
    pub seen: Instant,
    /// The new placement, if it changes.
    pub placement: Option<Placement>,
    /// The new condition, if it changes.
    pub news: Option<News>,
}

/// A placed pod that asks for another size, or has yet to give back what was cut.
pub(super) struct Resize {
    pub claim: Arc<Claim>,
    placement: Placement,
    seen: Instant,
    /// The reason for waiting that its condition gives.
    complaint: Option<String>,
    retry_at: Time,
    retell_at: Time,
}

impl Resize {
    /// None for a pod that needs nothing. `before` is what was noted of an earlier version.
    pub fn of(pod: &Pod, placement: Placement, before: Option<Self>) -> Option<Self> {
        let claim = Claim::of(pod)
            .ok()
            .filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        let waits = pod_condition(pod, RESIZED).filter(|it| it.status == "False");
        let same_wish = before.filter(|before| before.claim.needs == claim.needs);
        let resize = Self {
            complaint: waits.map(|it| it.message.clone().unwrap_or_default()),
            retell_at: same_wish.map_or(0, |before| before.retell_at),
            retry_at: 0,
            seen: Instant::now(),
            claim,
            placement,
        };
        let mut grants = resize.placement.pools.iter().flat_map(|pool| &pool.cards);
        (resize.is_due() || resize.complaint.is_some() || grants.any(|it| it.booked > it.limit))
            .then_some(resize)
    }

    /// Whether the pod asks for another size than it has.
    pub fn is_due(&self) -> bool {
        self.placement
            .pools
            .iter()
            .any(|pool| self.new_need(pool).is_some())
    }

    fn new_need(&self, pool: &PlacedPool) -> Option<&DeviceRequest> {
        self.claim
            .need_of(pool)
            .filter(|need| need.share.to_string() != pool.share)
    }
}

impl Books {
    /// The writes that resizes now call for. What they would raise is booked from now on, until the
    /// watch shows the pod in any later version.
    pub fn amendments(&mut self, now: Time) -> Vec<Amendment> {
        let due = self
            .resizes
            .values()
            .filter(|resize| resize.retry_at <= now);
        let mut due: Vec<_> = due
            .map(|resize| (resize.seen, resize.claim.clone()))
            .collect();
        due.sort_by_key(|(seen, claim)| (std::cmp::Reverse(claim.who.priority), *seen));
        due.iter()
            .filter_map(|(_, claim)| self.amend(claim, now))
            .collect()
    }

    fn amend(&mut self, claim: &Claim, now: Time) -> Option<Amendment> {
        let resize = self.resizes.get(claim.uid())?;
        let site = &self.fleet.sites[*self.slots.get(claim.uid())?];
        let booking = site.booking(claim.uid())?;
        let mut placement = resize.placement.clone();
        give_back(&mut placement, site, claim.uid());
        let mut hindrance = None;
        for (at, pool) in resize.placement.pools.iter().enumerate() {
            let Some(need) = resize.new_need(pool) else {
                continue;
            };
            match self.resized(&placement, at, need, claim, site, booking) {
                Ok(resized) => placement = resized,
                Err(news) => hindrance = hindrance.or(Some(news)),
            }
        }
        let has_new_limits = !limits(&placement).eq(limits(&resize.placement));
        let is_open = resize.is_due() || resize.complaint.is_some();
        let news = hindrance
            .or_else(|| is_open.then(|| progress(claim, &resize.placement, has_new_limits, site)))
            .filter(|news| {
                let is_worth_telling = |told: &String| {
                    *told != news.message && (has_new_limits || resize.retell_at <= now)
                };
                news.is_granted || resize.complaint.as_ref().is_none_or(is_worth_telling)
            });
        let placement = (placement != resize.placement).then(|| {
            placement.revision += 1;
            placement
        });
        if placement.is_none() && news.is_none() {
            return None;
        }
        let (pod, version) = (claim.who.id.clone(), claim.version.clone());
        let amendment = Amendment {
            pod,
            version,
            seen: resize.seen,
            placement,
            news,
        };
        if let Some(wanted) = amendment.placement.as_ref().map(|it| claim.load(it)) {
            self.edit(claim.uid(), |booking| {
                booking
                    .load
                    .cards
                    .iter_mut()
                    .for_each(|(uuid, bytes)| *bytes = wanted.on(uuid).max(*bytes));
            });
        }
        let resize = self.resizes.get_mut(claim.uid())?;
        (resize.retry_at, resize.retell_at) = (now + RETRY, now + RETELL);
        Some(amendment)
    }

    /// A placement with one pool at its new size, or why that must wait.
    fn resized(
        &self,
        placement: &Placement,
        pool: usize,
        need: &DeviceRequest,
        claim: &Claim,
        site: &Site,
        booking: &Booking,
    ) -> Result<Placement, News> {
        let (asked, kept) = (need.share, &placement.pools[pool].share);
        let wait = |reason, why: String| News {
            is_granted: false,
            reason,
            message: format!("the pod asks for {asked} and keeps {kept}, because {why}"),
            needs_event: true,
        };
        let (mut resized, mut rises) = (placement.clone(), false);
        resized.pools[pool].share = asked.to_string();
        for grant in &mut resized.pools[pool].cards {
            let capacity = match (site.card(&grant.uuid), need.share) {
                (Some(card), _) => site.rooms[card].capacity,
                // A cut needs nothing of the card.
                (None, Share::Amount(size)) if size.0 <= grant.limit => size,
                (None, _) => return Err(wait("NoRoom", "its card is not on offer".into())),
            };
            let size = need.size_on(capacity).ok_or_else(|| {
                wait(
                    "TooSmall",
                    format!(
                        "that is below {} on its card",
                        slices::size(need.containers)
                    ),
                )
            })?;
            rises |= size.0 > grant.limit;
            (grant.limit, grant.booked) = (size.0, grant.booked.max(size.0));
        }
        if !rises {
            return Ok(resized);
        }
        let load = claim.load(&resized);
        let cards = load.cards.iter().filter_map(|(uuid, bytes)| {
            Some((
                uuid,
                site.rooms[site.card(uuid)?],
                *bytes,
                *bytes - booking.load.on(uuid),
            ))
        });
        for terms in self.search(claim).terms {
            let (name, rules) = (&terms.quota.id.name, &terms.quota.rules);
            let counted = cards
                .clone()
                .filter(|(uuid, ..)| site.is_selected(&rules.gpus, uuid));
            let (all, more): (Bytes, Bytes) = (
                counted.clone().map(|it| it.2).sum(),
                counted.clone().map(|it| it.3).sum(),
            );
            let too_large = counted
                .clone()
                .any(|(_, room, bytes, _)| bytes > terms.most_of(room.capacity));
            if let Some(most) = rules
                .max
                .filter(|most| too_large || Share::Amount(all).surely_exceeds(*most))
            {
                return Err(wait(
                    "OverQuota",
                    format!("quota {name} allows a pod at most {most}"),
                ));
            }
            if more > terms.limit - terms.taken {
                let left = terms.describe_left();
                return Err(wait(
                    "OverQuota",
                    format!("it needs {more} more and {left}"),
                ));
            }
        }
        match cards.clone().find(|(_, room, _, more)| *more > room.free()) {
            Some((_, room, _, more)) => Err(wait(
                "NoRoom",
                format!("it needs {more} more and its card has {} free", room.free()),
            )),
            None if site.is_open() => Ok(resized),
            None => Err(wait(
                "NoRoom",
                "its node is not ready (see kubectl get gpunodes)".into(),
            )),
        }
    }
}

fn limits(placement: &Placement) -> impl Iterator<Item = u64> {
    placement
        .pools
        .iter()
        .flat_map(|pool| &pool.cards)
        .map(|grant| grant.limit)
}

/// How far a size that has been granted has got. `written` is the placement that the pod has now.
fn progress(claim: &Claim, written: &Placement, has_new_limits: bool, site: &Site) -> News {
    let granted = format!("the pod has been granted {}", claim.describe());
    // A pod starts with the placement that it was bound with, or a later one.
    let applied = site.use_of(claim.uid()).map_or(0, |report| report.revision);
    if !has_new_limits && applied >= written.revision {
        return News {
            is_granted: true,
            reason: "Resized",
            message: granted,
            needs_event: true,
        };
    }
    let stuck = site.stuck_resizes.iter().find(|stuck| {
        !has_new_limits && stuck.uid == claim.uid() && stuck.revision == written.revision
    });
    let mut message = format!("{granted}, which its node has yet to apply");
    if let Some(stuck) = stuck {
        message = format!(
            "{message}: {}",
            &stuck.message[..stuck.message.floor_char_boundary(512)]
        );
    }
    News {
        is_granted: false,
        reason: APPLYING,
        message,
        needs_event: stuck.is_some(),
    }
}

/// Lowers what is booked beyond each limit to what the node saw in use with that limit in force.
fn give_back(placement: &mut Placement, site: &Site, uid: &str) {
    let report = site
        .use_of(uid)
        .filter(|report| report.revision == placement.revision);
    for seen in report.iter().flat_map(|report| &report.grants) {
        let grants = placement
            .pools
            .get_mut(seen.pool)
            .into_iter()
            .flat_map(|pool| &mut pool.cards);
        for grant in
            grants.filter(|grant| grant.uuid == seen.uuid && grant.limit == seen.limit_bytes)
        {
            grant.booked = grant.booked.min(seen.used_bytes).max(grant.limit);
        }
    }
}
