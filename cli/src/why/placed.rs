//! A pod that has a node: its limit, its size and its card.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{
    GrantUse, has_ended,
    names::{LIMITED, RESIZED, SLICES},
    placement::{APPLYING, Grant, PlacedPool, Placement},
    pod_condition,
};
use tranche_core::{Bytes, CUDA_CONTEXT, slices};

use super::{Finding, Topic, containers, ended::AROUND_THE_GUARD, room::PodRequest};
use crate::{
    advice,
    nodes::{NodeInfo, shortfall},
    snapshot::{Snapshot, controller_of},
    terminal::short,
};

pub struct Placed<'a> {
    pub pod: &'a Pod,
    pub placement: Placement,
    /// None if the user may not see it.
    pub host: Option<&'a NodeInfo>,
    facts: &'a Snapshot,
}

impl<'a> Placed<'a> {
    pub fn new(pod: &'a Pod, placement: Placement, facts: &'a Snapshot) -> Self {
        Self {
            pod,
            placement,
            host: facts.host_of(pod),
            facts,
        }
    }

    /// What its node last reported, however long ago.
    fn last_use(&self) -> &'a [GrantUse] {
        self.host.map_or(&[], |host| {
            host.grants_of(&self.pod.uid().unwrap_or_default())
        })
    }

    /// What one pool uses now, as far as that is known.
    pub fn use_of(&self, pool: usize) -> Vec<&'a GrantUse> {
        let is_current = self.host.is_some_and(|host| host.silence().is_none());
        self.last_use()
            .iter()
            .filter(|seen| is_current && seen.pool == pool)
            .collect()
    }

    fn grants(&self) -> impl Iterator<Item = (&Grant, Option<&'a GrantUse>)> {
        self.placement
            .pools
            .iter()
            .enumerate()
            .flat_map(move |(number, pool)| {
                pool.cards.iter().map(move |grant| {
                    (
                        grant,
                        self.use_of(number)
                            .into_iter()
                            .find(|seen| seen.uuid == grant.uuid),
                    )
                })
            })
    }

    /// Each pool's last refusal, by its node's figures.
    pub fn refusals(&self) -> Vec<Finding> {
        self.last_use()
            .iter()
            .filter_map(|seen| self.refusal(seen))
            .collect()
    }

    fn refusal(&self, seen: &GrantUse) -> Option<Finding> {
        let (last, pool) = (seen.last_refusal?, self.placement.pools.get(seen.pool)?);
        let (limit, count) = (Bytes(seen.limit_bytes), seen.refusals);
        let times = if count == 1 {
            "once".into()
        } else {
            format!("{count} times")
        };
        let whose = if self.placement.pools.len() > 1 {
            format!(" for {}", pool.containers.join(" and "))
        } else {
            String::new()
        };
        let what = format!(
            "has hit its limit{whose} {times}. The limit is {limit}, and the last time it was refused {last}"
        );
        let mut fixes = Vec::new();
        if last.needed() <= limit {
            fixes.push("The limit has been raised, and that request would now fit it.".into());
            fixes.extend(advice::restart(self.pod, &pool.containers));
        } else {
            fixes.extend(self.raise(pool, &seen.uuid, last.needed()));
            fixes.push(format!(
                "Or use less: smaller batches, or fewer processes, whose CUDA contexts take up to {CUDA_CONTEXT} each."
            ));
            fixes.push("If the program carried on, it only had to empty a cache.".into());
        }
        Some(Finding {
            topic: Topic::Refusal,
            what,
            fixes,
        })
    }

    /// How to give a pool at least `needed` of a card, or why that cannot be done.
    pub fn raise(&self, pool: &PlacedPool, uuid: &str, needed: Bytes) -> Vec<String> {
        let card = self.host.and_then(|host| host.card(uuid));
        let capacity = card.map_or(Bytes::MAX, |card| card.capacity());
        if needed > capacity {
            return vec![format!(
                "Its card has only {capacity}, so it needs a larger one: {}",
                self.recreate(pool, advice::rounded(needed))
            )];
        }
        let size = advice::rounded(needed).min(capacity);
        let mut fixes = vec![format!(
            "Give it more, which later requests may need too: {}",
            self.resize(pool, size)
        )];
        let booked = pool
            .cards
            .iter()
            .find(|grant| grant.uuid == uuid)
            .map(|grant| grant.booked);
        let more = size - Bytes(booked.unwrap_or(0));
        let free = card.map(|card| {
            card.capacity() - Bytes(card.booked_bytes) - Bytes(card.unbooked_use_bytes)
        });
        if let Some(free) = free.filter(|free| *free < more && !has_ended(self.pod)) {
            fixes.push(format!(
                "Its card has {free} free, so that raise would wait for room."
            ));
        }
        let quotas = self.facts.quotas_of(self.pod);
        for standing in quotas.filter(|standing| standing.rules.gpus.selects_all()) {
            let name = standing.quota.name_any();
            if let Some(most) = standing.rules.max.filter(|most| most.of(capacity) < size) {
                fixes.push(format!("Quota {name} allows a pod at most {most}, so an administrator must raise that first."));
            } else if let Some(left) = standing.left().filter(|left| *left < more) {
                fixes.push(format!(
                    "Quota {name} has {left} left, so that raise would wait."
                ));
            }
        }
        fixes.extend(advice::restart(self.pod, &pool.containers));
        if controller_of(self.pod).is_some() {
            fixes.push("Change its template too, or the next pod gets the old size.".into());
        }
        fixes
    }

    fn resize(&self, pool: &PlacedPool, size: Bytes) -> String {
        let (name, namespace) = (
            self.pod.name_any(),
            self.pod.namespace().unwrap_or_default(),
        );
        match advice::size_key(self.pod, pool).filter(|_| !has_ended(self.pod)) {
            Some(key) => {
                format!("kubectl annotate --overwrite -n {namespace} pod {name} {key}={size}")
            }
            None => self.recreate(pool, size),
        }
    }

    fn recreate(&self, pool: &PlacedPool, size: Bytes) -> String {
        match advice::size_key(self.pod, pool) {
            Some(key) => format!("create it again with {key}: {size}"),
            None => {
                let count = slices::count(size.times(pool.cards.len()));
                format!("create it again with {count} of {SLICES}")
            }
        }
    }

    /// What is wrong with a pod that has not ended, refusals aside.
    pub fn troubles(&self) -> Vec<Finding> {
        let each = [
            self.silent_node(),
            self.failed_card(),
            self.crowded_card(),
            self.pending_resize().or_else(|| self.unapplied_resize()),
            self.held_after_cut(),
            self.limit_not_in_force(),
        ];
        each.into_iter()
            .flatten()
            .chain(containers::not_started(self))
            .collect()
    }

    fn unmet(&self, kind: &str) -> Option<(&str, &str)> {
        let condition = pod_condition(self.pod, kind).filter(|found| found.status == "False")?;
        let [reason, message] =
            [&condition.reason, &condition.message].map(|text| text.as_deref().unwrap_or_default());
        Some((reason, message))
    }

    fn silent_node(&self) -> Option<Finding> {
        let host = self.host?;
        Some(Finding::new(
            Topic::Node,
            format!(
                "is on {}, of which nothing is known at present: {}",
                host.name,
                host.silence()?
            ),
            &["`tranche doctor` says what is wrong with the node."],
        ))
    }

    fn failed_card(&self) -> Option<Finding> {
        let is_own = |uuid: &str| self.grants().any(|(grant, _)| grant.uuid == uuid);
        let card = self.host?.failed_cards().find(|card| is_own(&card.uuid))?;
        Some(Finding::new(
            Topic::FailedCard,
            format!("is on a card that has failed: {}", card.message),
            &["Create it again, and it gets another."],
        ))
    }

    fn crowded_card(&self) -> Option<Finding> {
        let host = self.host.filter(|host| host.silence().is_none())?;
        let mut cards = self
            .grants()
            .filter_map(|(grant, _)| host.card(&grant.uuid));
        let (card, missing) = cards.find_map(|card| Some((card, shortfall(card)?)))?;
        Some(Finding::new(
            Topic::Crowding,
            format!(
                "can run out of memory within its share: {} of what is booked on {} is held by something that has not booked it",
                short(missing.0),
                card.uuid
            ),
            &["`tranche doctor` names that, if it is a pod."],
        ))
    }

    fn pending_resize(&self) -> Option<Finding> {
        let (reason, message) = self.unmet(RESIZED)?;
        let cards = self
            .grants()
            .filter_map(|(grant, _)| self.host?.card(&grant.uuid));
        let capacity = cards.map(|card| card.capacity()).min();
        let exceeded = PodRequest::of(self.pod)
            .zip(capacity)
            .filter(|(seeker, capacity)| {
                seeker
                    .request
                    .pools
                    .iter()
                    .any(|pool| pool.need.share.of(*capacity) > *capacity)
            });
        let fix = if let Some((_, capacity)) = exceeded {
            format!(
                "Its card has only {capacity}. Ask for less, or create it again for a larger card."
            )
        } else if reason == APPLYING {
            "If this lasts, run `tranche doctor`.".into()
        } else if reason == "TooSmall" {
            "Ask for a larger size.".into()
        } else if message.contains("allows a pod at most") {
            "Ask for less, or have an administrator raise the quota's perPod.max.".into()
        } else {
            "It gets that by itself when there is room. `tranche top` shows who has what.".into()
        };
        Some(Finding::new(
            Topic::Resize,
            format!("waits for its new size: {message}"),
            &[&fix],
        ))
    }

    fn unapplied_resize(&self) -> Option<Finding> {
        let (granted, in_force) = self.grants().find_map(|(grant, seen)| {
            let in_force = seen?.limit_bytes;
            (in_force != grant.limit).then_some((Bytes(grant.limit), Bytes(in_force)))
        })?;
        let mut stuck = self
            .host?
            .report
            .status
            .iter()
            .flat_map(|status| &status.stuck_resizes);
        let cause = stuck.find(|stuck| self.pod.metadata.uid.as_ref() == Some(&stuck.uid));
        let cause = cause
            .map(|stuck| format!(": {}", stuck.message))
            .unwrap_or_default();
        Some(Finding::new(
            Topic::Resize,
            format!(
                "has been granted {granted}, but its node last reported a limit of {in_force}{cause}"
            ),
            &["If this lasts, run `tranche doctor`."],
        ))
    }

    fn held_after_cut(&self) -> Option<Finding> {
        let what = self
            .grants()
            .find_map(|(grant, seen)| advice::held_after_cut(grant, seen))?;
        Some(Finding::new(
            Topic::Cut,
            what,
            &[
                "It gets no more memory until it is under its limit, and what it holds stays booked.",
                "Have the program free the rest or restart it, or raise its size again.",
            ],
        ))
    }

    fn limit_not_in_force(&self) -> Option<Finding> {
        let (reason, message) = self.unmet(LIMITED)?;
        let fix = if reason == "NoPool" {
            "Create it again."
        } else {
            AROUND_THE_GUARD
        };
        Some(Finding::new(
            Topic::Limit,
            format!("is not held by its limit: {message}"),
            &[fix],
        ))
    }

    pub fn all_is_well(&self) -> Finding {
        let (mut parts, mut fixes) = (Vec::new(), Vec::new());
        let others = containers::without_card(self);
        for (number, pool) in self.placement.pools.iter().enumerate() {
            let own = self.use_of(number);
            let whose = if self.placement.pools.len() > 1 || !others.is_empty() {
                format!(" for {}", pool.containers.join(" and "))
            } else {
                String::new()
            };
            for grant in &pool.cards {
                let used = match own.iter().find(|seen| seen.uuid == grant.uuid) {
                    None => String::new(),
                    Some(seen) if seen.peak_bytes == 0 => ", which it has not used".into(),
                    Some(seen) => format!(
                        ", of which it uses {} and has used {} at most",
                        short(seen.used_bytes),
                        short(seen.peak_bytes)
                    ),
                };
                parts.push(format!(
                    "{} of {}{whose}{used}",
                    Bytes(grant.limit),
                    grant.uuid
                ));
            }
            fixes.extend(advice::smaller(&own).map(|size| {
                format!(
                    "If that peak is its usual, {size} would do: {}",
                    self.resize(pool, size)
                )
            }));
        }
        if !others.is_empty() {
            fixes.push(containers::how_to_share(&others));
        }
        let state = if has_ended(self.pod) {
            "has ended, with no sign that it lacked GPU memory. It had"
        } else {
            "lacks no GPU memory. It has"
        };
        Finding {
            topic: Topic::Well,
            what: format!("{state} {}", parts.join("; and ")),
            fixes,
        }
    }
}
