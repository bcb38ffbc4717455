//! What would get a Pending pod a node.

use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use tranche_api::names::{
    APART, COMPUTE_CLASS, COMPUTE_WEIGHT, GPU_MEMORY_LIMIT, GPU_MODEL, GPU_UUIDS, GPUS,
    OWN_SCHEDULER, SLICES,
};
use tranche_core::{Bytes, QuotaName, Share, slices, unschedulable::Unschedulable};

use super::finding::{Finding, RUN_DOCTOR, Topic};
use crate::{
    model::{advice, objects::namespace_of, quota::QuotaInfo, snapshot::Snapshot},
    scheduling::{
        capacity::{CardCapacity, NodeCapacity},
        moves,
        pending::{Cause, PendingStatus},
        request::PodRequest,
        rollout::StalledRollout,
    },
    terminal::{format_names, noun_and_names},
};

/// The most nodes whose faults are listed.
const MAX_UNAVAILABLE_NODES: usize = 3;

/// `nodes` is None if the user may not read `GpuNode`s.
pub fn explain(pod: &Pod, snapshot: &Snapshot, nodes: Option<&[NodeCapacity]>) -> Finding {
    let status = PendingStatus::current(pod, snapshot, nodes);
    let finding = Finding::new(
        Topic::Pending,
        format!("Pod {} is Pending.", pod.name_any()),
    )
    .quote("Reason", &status.message);
    let Some(request) = PodRequest::of(pod) else {
        return finding.fix("Create the pod again.");
    };
    let adviser = Adviser {
        request,
        snapshot,
        nodes,
    };
    let finding = match adviser.largest_share() {
        Some(size) if status.cause.is_shortage() => {
            finding.detail(advice::describe_largest_share(size))
        }
        _ => finding,
    };
    finding.fixes(adviser.fixes(&status.cause))
}

/// What keeps a pod off the cards that are large enough for it.
#[derive(Clone, Copy, PartialEq)]
enum Blocker {
    Bookings,
    AntiAffinity,
}

struct Adviser<'a> {
    request: PodRequest<'a>,
    snapshot: &'a Snapshot,
    nodes: Option<&'a [NodeCapacity<'a>]>,
}

impl<'a> Adviser<'a> {
    fn fixes(&self, cause: &Cause) -> Vec<String> {
        match cause {
            Cause::NotAttempted | Cause::SchedulerError => vec![RUN_DOCTOR.into()],
            Cause::QuotaGate => vec![self.wait_for_quota()],
            Cause::OtherGate => {
                vec!["The program that added the gate, such as a job queue, must remove it.".into()]
            }
            Cause::NoNode => {
                let mut fixes = self.unavailable_nodes();
                if fixes.is_empty() {
                    fixes.push(
                        "GPU memory is not the cause. Check the pod's CPU and memory requests, node \
                         selector, tolerations and volumes."
                            .into(),
                    );
                }
                fixes
            }
            Cause::LargerThanQuota(quota) => self.never_in_quota(&quota.name, Some(quota.limit)),
            Cause::RefusedOtherwise => self.ways_to_get_room(Blocker::Bookings),
            Cause::Refused(diagnosis) => self.fixes_for_refusal(&diagnosis.reason),
        }
    }

    fn fixes_for_refusal(&self, reason: &Unschedulable) -> Vec<String> {
        let mut fixes = Vec::new();
        match reason {
            Unschedulable::QuotaExceeded { needed, quota } => {
                match self.rollout_blocking_quota(*needed - quota.left()) {
                    Some(rollout) => fixes.extend(rollout_fixes(&rollout)),
                    None => fixes.push(self.wait_for_quota()),
                }
                fixes.push(self.raise_quota(&quota.name));
                fixes.extend(self.size_that_starts_now(self.per_card(quota.left())));
            }
            Unschedulable::PodMaximumExceeded { quota, max, .. } => {
                fixes.extend(self.never_in_quota(quota, amount(*max)));
            }
            Unschedulable::LimitAboveQuota { quota, max, .. } => {
                fixes.extend(self.never_in_quota(quota, amount(*max)));
                fixes.push(
                    "A quota with an elasticLimit bounds the sum of its pods' limits instead."
                        .into(),
                );
            }
            Unschedulable::ElasticQuotaExceeded {
                needed,
                quota,
                left,
                total,
            } => {
                if needed > total {
                    return self.never_in_quota(quota, Some(*total));
                }
                fixes.extend([self.wait_for_quota(), self.raise_quota(quota)]);
                fixes.extend(self.size_within(self.per_card(*left)));
            }
            Unschedulable::NoElasticNode { .. } => {
                fixes.push(format!(
                    "Wait until the agents have been upgraded, or create the pod again with its whole \
                     size as its share and no {GPU_MEMORY_LIMIT}."
                ));
            }
            Unschedulable::ComputeWeightExceeded { quota, max, .. } => {
                fixes.push(format!("Set the pod's {COMPUTE_WEIGHT} to {max}, or less."));
                fixes.push(self.raise_quota(quota));
            }
            Unschedulable::LatencyNotAllowed { .. } => {
                fixes.push("An administrator can set compute.allowLatency in each quota that matches the pod.".into());
                fixes.push(format!("Or create the pod again without {COMPUTE_CLASS}."));
            }
            Unschedulable::NoComputeNode { .. } => {
                let problems = self.schedulable_nodes().filter_map(|node| {
                    let problem = node.info.status()?.compute_problem.as_ref()?;
                    Some(format!(
                        "Node {} cannot divide its cards' time: {problem}",
                        node.info.name
                    ))
                });
                fixes.extend(problems.take(MAX_UNAVAILABLE_NODES));
                fixes.push("Without its compute annotations, the pod could start now.".into());
            }
            Unschedulable::CardsOversubscribed { .. } => {
                fixes.push("The pod starts automatically when other pods end. With a smaller limit it may fit now.".into());
                fixes.push(
                    "An administrator can raise the chart value elastic.maxOversubscription."
                        .into(),
                );
            }
            Unschedulable::InsufficientHostMemory { .. } => {
                fixes.push(
                    "A parked pod's GPU memory is kept in host memory, so its limit counts there too. \
                     Lower that limit or the pod's memory request, or wait until other pods end."
                        .into(),
                );
            }
            Unschedulable::InsufficientGpuMemory { most_free, .. } => {
                fixes.extend(self.ways_to_get_room(Blocker::Bookings));
                fixes.extend(self.size_that_starts_now(*most_free));
                fixes.extend(self.why_nothing_is_evicted());
            }
            Unschedulable::InsufficientSlices { .. } => {
                fixes.extend(self.ways_to_get_room(Blocker::Bookings));
            }
            Unschedulable::AntiAffinity { .. } => {
                fixes.extend(self.ways_to_get_room(Blocker::AntiAffinity));
                fixes.push(format!("Or remove the annotation {APART}."));
            }
            Unschedulable::CardsTooSmall { largest, .. } => {
                fixes.push("Waiting will not help, unless a node with a larger card joins.".into());
                fixes.push(format!(
                    "If the program can use several cards, ask for a smaller share of each with {GPUS}."
                ));
                fixes.extend(self.size_within(*largest));
                fixes.extend(self.unavailable_nodes());
            }
            Unschedulable::NoCardsAvailable { .. } => {
                fixes.extend(self.unavailable_nodes());
                fixes.push("Run `tranche doctor` to see what is wrong with each node.".into());
            }
            Unschedulable::NoMatchingCards { .. } => {
                fixes.extend(self.unavailable_nodes());
                fixes.push(format!(
                    "Change {GPU_MODEL} or {GPU_UUIDS} to match a card that `tranche top` shows."
                ));
            }
            Unschedulable::TooFewCards { .. } => {
                fixes.extend(self.unavailable_nodes());
                fixes.push(format!(
                    "Lower {GPUS}. All of a pod's cards must be on one node."
                ));
            }
            Unschedulable::WaitingForEvictions { .. } => {
                fixes.push("The pod starts automatically when those pods have exited.".into());
            }
            Unschedulable::WaitingForOtherTeams { .. } => {
                fixes.push(
                    "The pod starts automatically when there is room and it is its team's turn."
                        .into(),
                );
                fixes.push(
                    "An administrator can raise the weight or the guarantee of the team's quota."
                        .into(),
                );
            }
            Unschedulable::AnnotationsTooLarge { .. } => {
                fixes.push("Remove the pod's largest annotations.".into());
            }
            Unschedulable::AlreadyBinding => fixes.push(RUN_DOCTOR.into()),
        }
        fixes
    }

    // Quotas.

    fn wait_for_quota(&self) -> String {
        format!(
            "The pod starts automatically when other pods in the quota end or shrink. \
             `tranche top -n {}` shows those of this namespace.",
            namespace_of(self.request.pod)
        )
    }

    fn raise_quota(&self, quota: &QuotaName) -> String {
        let namespace = namespace_of(self.request.pod);
        let raise = "An administrator can raise the quota";
        match quota {
            QuotaName::Namespaced(name) => {
                format!("{raise}: kubectl edit gpumemoryquota {name} -n {namespace}")
            }
            QuotaName::Cluster(name) => {
                format!("{raise}: kubectl edit clustergpumemoryquota {name}")
            }
            QuotaName::Default => format!(
                "An administrator can give namespace {namespace} a GpuMemoryQuota of its own, or add it to a team."
            ),
        }
    }

    /// `max` is the most that the quota allows a pod, over all of its cards.
    fn never_in_quota(&self, quota: &QuotaName, max: Option<Bytes>) -> Vec<String> {
        let mut fixes = vec![
            "Waiting will not help, because the quota never allows a pod this large.".into(),
            self.raise_quota(quota),
        ];
        fixes.extend(max.and_then(|max| self.size_within(self.per_card(max))));
        fixes
    }

    fn rollout_blocking_quota(&self, missing: Bytes) -> Option<StalledRollout<'a>> {
        let rollout = StalledRollout::of(self.request.pod, self.snapshot)?;
        let freed: Bytes = rollout.old_bookings().sum();
        (freed >= missing).then_some(rollout)
    }

    // Smaller sizes.

    fn per_card(&self, total: Bytes) -> Bytes {
        Bytes(total.0 / self.request.card_count() as u64)
    }

    /// For a pod on one card, which may be any of the models that it accepts.
    fn largest_share(&self) -> Option<Bytes> {
        let selector = &self.request.request.selector;
        if self.request.card_count() > 1 || !selector.uuids.is_empty() {
            return None;
        }
        self.snapshot
            .largest_share(self.request.pod, |model| selector.accepts_model(model))
    }

    fn card_with_most_free(&self) -> Option<&'a CardCapacity<'a>> {
        let best = self
            .request
            .best_card(self.schedulable_nodes(), |card| card.free());
        best.map(|(_, card)| card)
    }

    /// What the pod asks of each card. A fraction is taken of the card that has most free.
    fn requested_size(&self) -> Bytes {
        let card = self.card_with_most_free();
        self.request
            .size_on(card.map_or(Bytes::ZERO, CardCapacity::capacity))
    }

    /// Suggests a size within `bound` for each card, which the cards and the quotas all have room for.
    fn size_that_starts_now(&self, bound: Bytes) -> Option<String> {
        let on_cards = self.card_with_most_free().map(CardCapacity::free);
        let on_cards = on_cards.or_else(|| self.largest_share());
        let in_quotas = self
            .snapshot
            .quotas_of(self.request.pod)
            .filter(|quota| quota.covers_all_cards())
            .filter_map(|quota| Some(self.per_card(quota.headroom()?)));
        self.size_within(in_quotas.chain(on_cards).fold(bound, Bytes::min))
    }

    /// Suggests a size within `bound` for each card. A pod with several pools gets no suggestion.
    fn size_within(&self, bound: Bytes) -> Option<String> {
        let [pool] = &self.request.request.pools[..] else {
            return None;
        };
        let size = advice::size_within(bound, self.requested_size())?;
        Some(if pool.source == SLICES {
            let count = slices::count(size.times(self.request.card_count()));
            format!("Or create the pod again with {SLICES}: {count}, or fewer.")
        } else {
            // The share must fit within the same bound, and cannot be above the limit.
            let mut key = pool.limit_source();
            if key != pool.source && pool.need.share.of(Bytes::ZERO) > size {
                key = format!("{} and {key}", pool.source);
            }
            format!("Or create the pod again with {key}: {size}, or less.")
        })
    }

    // Room on cards.

    fn schedulable_nodes(&self) -> impl Iterator<Item = &'a NodeCapacity<'a>> + use<'a> {
        let nodes = self.nodes.unwrap_or_default();
        nodes.iter().filter(|node| node.is_schedulable)
    }

    fn node_with_room(&self) -> Option<&'a NodeCapacity<'a>> {
        self.schedulable_nodes()
            .find(|node| self.request.fits(node))
    }

    /// Whether it would be enough for other pods to leave, as far as the user can tell.
    fn can_waiting_help(&self) -> bool {
        let mut nodes = self.schedulable_nodes();
        self.nodes.is_none() || nodes.any(|node| self.request.fits_when_empty(node))
    }

    fn ways_to_get_room(&self, blocker: Blocker) -> Vec<String> {
        if let Some(node) = self.node_with_room() {
            return vec![format!(
                "Node {} now has room for the pod. The pod will start there, unless that room is \
                 reserved for another pod, or the node lacks the CPU, memory or volumes that it needs.",
                node.info.name
            )];
        }
        let mut fixes = Vec::new();
        if let Some(rollout) = self.rollout_blocking_cards(blocker) {
            fixes.extend(rollout_fixes(&rollout));
        } else if self.can_waiting_help() {
            fixes.push(
                "The pod starts automatically when there is room. `tranche top -A` shows what other \
                 pods have booked."
                    .into(),
            );
        }
        fixes.extend(self.unavailable_nodes());
        if let Some(plan) = self
            .nodes
            .and_then(|nodes| moves::plan(&self.request, nodes))
        {
            let names: Vec<_> = plan
                .pods
                .iter()
                .map(|pod| self.display_name(*pod))
                .collect();
            let they = if names.len() == 1 {
                "it fits on another card"
            } else {
                "they fit on other cards"
            };
            fixes.push(format!(
                "Restarting {} would make room on node {}, because {they}.",
                noun_and_names("pod", &names),
                plan.node.info.name,
            ));
        }
        fixes
    }

    fn rollout_blocking_cards(&self, blocker: Blocker) -> Option<StalledRollout<'a>> {
        let rollout = StalledRollout::of(self.request.pod, self.snapshot)?;
        let is_blocking = if self.nodes.is_some() {
            self.schedulable_nodes()
                .any(|node| self.request.fits_without(node, |pod| rollout.replaces(pod)))
        } else if blocker == Blocker::AntiAffinity {
            let mut old_pods = rollout.old_pods.iter();
            old_pods.any(|pod| self.request.has_anti_affinity(pod))
        } else {
            rollout
                .old_bookings()
                .any(|size| size >= self.requested_size())
        };
        is_blocking.then_some(rollout)
    }

    /// Names the nodes that could take the pod if they were not cordoned, faulty or in maintenance.
    fn unavailable_nodes(&self) -> Vec<String> {
        let mut cordoned = Vec::new();
        let mut faulty = Vec::new();
        for node in self.nodes.unwrap_or_default() {
            let info = node.info;
            let name = &info.name;
            if self.request.fits(node) {
                if let Some(why) = info.why_unavailable() {
                    faulty.push(format!(
                        "Node {name} has room for the pod, but takes no new pods: {why}"
                    ));
                } else if info.is_cordoned() {
                    cordoned.push(name.clone());
                }
            } else if self.request.could_ever_fit(node) && !self.request.fits_when_empty(node) {
                let card_failure = info.failed_cards().next().map(|card| card.message.clone());
                if let Some(why) = info.why_unavailable().or(card_failure) {
                    faulty.push(format!(
                        "Node {name} has a large enough card, but that card is out of service: {why}"
                    ));
                }
            }
        }
        let mut fixes = Vec::new();
        match &cordoned[..] {
            [] => {}
            [only] => fixes.push(format!(
                "Node {only} has room for the pod, but is cordoned: kubectl uncordon {only}"
            )),
            [first, ..] => fixes.push(format!(
                "Nodes {} have room for the pod, but are cordoned: kubectl uncordon {first}",
                format_names(&cordoned)
            )),
        }
        fixes.extend(faulty.into_iter().take(MAX_UNAVAILABLE_NODES));
        fixes
    }

    // Preemption.

    /// Why no other pod is evicted to make room, and what would change that.
    fn why_nothing_is_evicted(&self) -> Option<String> {
        if self.node_with_room().is_some() || !self.can_waiting_help() {
            return None;
        }
        let pod = self.request.pod;
        if pod.labels().contains_key(OWN_SCHEDULER) {
            return Some(
                "Tranche evicts no other pod for it, because it keeps its own scheduler.".into(),
            );
        }
        if pod.spec.as_ref()?.preemption_policy.as_deref() == Some("Never") {
            return Some(
                "No other pod is evicted for it, because its preemptionPolicy is Never.".into(),
            );
        }
        let quotas = self.snapshot.quotas_of(pod);
        let guarantees: Vec<_> = quotas
            .filter(|quota| quota.guaranteed > Some(Bytes::ZERO))
            .collect();
        let needed = self.requested_size().times(self.request.card_count());
        let is_exceeded =
            |quota: &&QuotaInfo| quota.booked.map(|booked| booked + needed) > quota.guaranteed;
        // It is enough to be within the namespace's own guarantees, or within the team's.
        let (of_team, own): (Vec<_>, Vec<_>) = guarantees
            .iter()
            .copied()
            .partition(|quota| quota.is_cluster_quota());
        let has_room =
            |quotas: &[&QuotaInfo]| !quotas.is_empty() && !quotas.iter().any(is_exceeded);
        let exceeded = guarantees.iter().copied().find(is_exceeded);
        let exceeded = exceeded.filter(|_| !has_room(&own) && !has_room(&of_team));
        let is_guaranteed = !guarantees.is_empty() && exceeded.is_none();
        let is_evictable = |other: &Pod| {
            priority(other) < priority(pod)
                || (is_guaranteed && other.namespace() != pod.namespace())
        };

        if let Some(pdbs) = self.blocking_pdbs(is_evictable) {
            return Some(format!(
                "Other pods could be evicted for it, but PodDisruptionBudget {} allows no disruption now.",
                format_names(&pdbs)
            ));
        }
        if guarantees.is_empty() {
            return Some(
                "With a higher priority, or a guarantee in its quota, the pod could evict others."
                    .into(),
            );
        }
        if let Some(quota) = exceeded {
            return Some(format!(
                "The pod does not fit within the {} that {} guarantees. With a higher \
                 priority, or a larger guarantee, it could evict other pods.",
                quota.guaranteed?, quota.name
            ));
        }
        Some(
            match guarantees
                .iter()
                .find_map(|quota| quota.guarantee_problem())
            {
                Some(why) => format!(
                    "The pod is within its quota's guarantee, but the cards cannot provide that: {why}"
                ),
                None => {
                    "The pod is within its quota's guarantee, but the pods on the cards cannot be \
                     evicted. Each is protected by a PodDisruptionBudget, its own guarantee or a \
                     system priority."
                        .into()
                }
            },
        )
    }

    /// The PodDisruptionBudgets on a node where nothing else keeps the pod from evicting enough.
    fn blocking_pdbs(&self, is_evictable: impl Fn(&Pod) -> bool) -> Option<Vec<String>> {
        let pdbs = &self.snapshot.pdbs;
        let is_unprotected =
            |pod: &Pod| is_evictable(pod) && !pdbs.iter().any(|pdb| blocks_eviction(pdb, pod));
        let node = self.schedulable_nodes().find(|node| {
            self.request.fits_without(node, &is_evictable)
                && !self.request.fits_without(node, is_unprotected)
        })?;
        let bookings = || node.cards.iter().flat_map(|card| &card.bookings);
        let blocking = pdbs.iter().filter(|pdb| {
            bookings().any(|booking| is_evictable(booking.pod) && blocks_eviction(pdb, booking.pod))
        });
        Some(blocking.map(|pdb| self.display_name(pdb)).collect())
    }

    /// An object's name, with its namespace if that is not the Pending pod's.
    fn display_name(&self, object: &impl ResourceExt) -> String {
        if object.namespace() == self.request.pod.namespace() {
            object.name_any()
        } else {
            format!("{}/{}", namespace_of(object), object.name_any())
        }
    }
}

fn rollout_fixes(rollout: &StalledRollout) -> [String; 2] {
    let name = rollout.deployment.name_any();
    let cause = format!(
        "The rolling update of Deployment {name} is stuck. This pod needs the room of an old pod, \
         which is not stopped until this pod is ready."
    );
    let fix = if rollout.surges() {
        let namespace = namespace_of(rollout.deployment);
        let patch = r#"{"spec":{"strategy":{"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}}}"#;
        format!(
            "Set maxSurge: 0, so that an old pod stops first: kubectl patch -n {namespace} \
             deployment {name} -p '{patch}'"
        )
    } else {
        "Raise maxUnavailable in the Deployment's strategy, so that more old pods stop first."
            .into()
    };
    [cause, fix]
}

fn amount(size: Share) -> Option<Bytes> {
    match size {
        Share::Amount(amount) => Some(amount),
        Share::Fraction(_) => None,
    }
}

fn priority(pod: &Pod) -> i32 {
    pod.spec
        .as_ref()
        .and_then(|spec| spec.priority)
        .unwrap_or(0)
}

fn blocks_eviction(pdb: &PodDisruptionBudget, pod: &Pod) -> bool {
    let status = pdb.status.as_ref();
    let selects_pod = || {
        let selector = pdb.spec.as_ref().and_then(|spec| spec.selector.clone());
        let selector = selector.and_then(|selector| Selector::try_from(selector).ok());
        selector.is_some_and(|selector| selector.matches(pod.labels()))
    };
    pdb.metadata.namespace == pod.metadata.namespace
        && status.is_none_or(|status| status.disruptions_allowed <= 0)
        && selects_pod()
}
